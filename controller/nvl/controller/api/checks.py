"""The Checks service."""

from dataclasses import replace

from nvl.controller.api import views
from nvl.controller.api.job_calls import with_secret
from nvl.controller.config.checks import BUILT_IN, MAX_CHECK_SECONDS, canonical_name
from nvl.controller.rpc.interceptor import Context, Forbidden, caller
from nvl.controller.store import receipts
from nvl.controller.store.writer import Writer
from nvl.core.checks import runs
from nvl.core.state import inputs
from nvl.core.state.checks import COMMAND, Check, CheckRun, CheckScope
from nvl.core.state.view import ClusterView
from nvl.options.spec import BadOption, JobSpec, check_spec
from nvl.proto.v1 import checks_pb2 as pb
from nvl.proto.v1.checks_pb2_grpc import ChecksServicer

#: Of the failed trials in one answer, so many have their last lines.
_MAX_OUTPUTS = 64


class Checks(ChecksServicer):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def ListChecks(self, _: pb.ListChecksRequest, context: Context) -> pb.ListChecksResponse:
        async with self._writer.reading() as cluster:
            configured = cluster.policy.checks
        others = (check for name, check in BUILT_IN.items() if name not in configured)
        return pb.ListChecksResponse(
            checks=[
                pb.Check(
                    name=check.name,
                    scope=check.scope,
                    configured=check.name in configured,
                    when=check.when,
                    every_seconds=check.every_seconds,
                    command=check.command if views.is_operator(caller(context)) else (),
                )
                for check in (*configured.values(), *others)
            ]
        )

    async def StartCheck(self, request: pb.StartCheckRequest, context: Context) -> pb.CheckRun:
        who, run_id = caller(context), receipts.unique("check")[:16].hex()
        async with self._writer.reading() as cluster:
            check = (
                _named(cluster, request, context) if request.check else _given(request, who.name)
            )
        nodes, is_operator = tuple(request.nodes), views.is_operator(who)
        command = inputs.StartCheck(run_id, _adjusted(check, request), nodes, who.name, is_operator)
        await self._writer.apply(command)
        return await self.GetCheckRun(pb.CheckRunRequest(id=run_id), context)

    async def GetCheckRun(self, request: pb.CheckRunRequest, context: Context) -> pb.CheckRun:
        async with self._writer.reading() as cluster:
            return run_view(_own_run(cluster, request.id, context))

    async def StopCheck(self, request: pb.CheckRunRequest, context: Context) -> pb.CheckRun:
        async with self._writer.reading() as cluster:
            _own_run(cluster, request.id, context)
        await self._writer.apply(inputs.StopCheck(request.id, caller(context).name))
        return await self.GetCheckRun(request, context)


def _own_run(cluster: ClusterView, run_id: str, context: Context) -> CheckRun:
    run, who = runs.find(cluster, run_id), caller(context)
    if not run.actor or not (views.is_operator(who) or run.actor == who.name):
        raise Forbidden(f"that run belongs to {run.actor or 'the controller'}")
    return run


def _named(cluster: ClusterView, request: pb.StartCheckRequest, context: Context) -> Check:
    if not views.is_operator(caller(context)):
        raise Forbidden("only an operator may run the site's checks; give a command after --")
    if request.command:
        raise inputs.Invalid("give either a check's name or a command")
    known = BUILT_IN | {**cluster.policy.checks}
    if (check := known.get(canonical_name(request.check))) is None:
        raise inputs.NotFound(f"no check is named {request.check[:80]!r}; try {', '.join(known)}")
    return check


def _given(request: pb.StartCheckRequest, user: str) -> Check:
    command, directory = tuple(request.command), request.directory or "/"
    umask, given = request.umask if request.HasField("umask") else None, dict(request.environment)
    spec = JobSpec(COMMAND, user, 1, command, directory=directory, environment=given, umask=umask)
    try:
        check_spec(spec)
    except BadOption as error:
        raise inputs.Invalid(str(error)) from None
    return Check(
        COMMAND, command, CheckScope.NODE, user, directory, with_secret(spec).environment, umask
    )


def _adjusted(check: Check, request: pb.StartCheckRequest) -> Check:
    if request.scope:
        if request.scope not in [*CheckScope]:
            raise inputs.Invalid(f"the scope must be one of {', '.join(CheckScope)}")
        check = replace(check, scope=CheckScope(request.scope))
    if request.HasField("timeout_seconds"):
        if not 1 <= request.timeout_seconds <= MAX_CHECK_SECONDS:
            raise inputs.Invalid(f"a check's time limit must be from 1 to {MAX_CHECK_SECONDS:,} s")
        check = replace(check, timeout_seconds=request.timeout_seconds)
    if request.HasField("tolerance"):
        if not 0 <= request.tolerance <= 1:
            raise inputs.Invalid("the tolerance must be from 0 to 1, such as 0.1 for 10%")
        check = replace(check, tolerance=request.tolerance)
    return check


def run_view(run: CheckRun) -> pb.CheckRun:
    view = pb.CheckRun(id=run.id, check=run.check.name, unit=run.check.unit)
    view.rounds = run.trials[-1].round if run.trials else 0
    if run.finished_at is None:
        return view
    view.finished, view.broken, view.problem = True, run.is_broken, run.problem
    view.lacks_peers = run.lacks_peers
    view.MergeFrom(pb.CheckRun(suspects=run.suspects, evidence=run.suspects, untested=run.untested))
    with_output = [trial.id for trial in run.trials if trial.last_lines][:_MAX_OUTPUTS]
    for trial in run.trials:
        detail = trial.flaw or trial.cause
        view.results.add(
            nodes=trial.nodes,
            passed=not detail,
            inconclusive=not trial.is_conclusive,
            value=trial.value,
            round=trial.round,
            detail=detail,
            last_lines=trial.last_lines if trial.id in with_output else "",
        )
    return view
