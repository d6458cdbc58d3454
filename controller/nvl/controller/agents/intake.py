"""Validating agents' reports and converting them from protobuf, and findings back to it."""

import dataclasses
import math
import re
from collections.abc import Sized

from nvl.common.text import shorten
from nvl.core.nodes.host_findings import REPORT_PREFIX
from nvl.core.state import inputs
from nvl.core.state.findings import Finding, Remedy, Scope, Verdict
from nvl.core.state.hardware import Gpu, Hardware, Nic
from nvl.core.state.node import Exit, Limit, PastRun, RunHistory, TaskKind
from nvl.core.state.progress import Load, Progress, Training, TrainingPhase
from nvl.core.state.replica import Serving
from nvl.options.spec import MAX_NODES, MAX_SECONDS
from nvl.proto.v1 import control_pb2, hardware_pb2

_MAX_ITEMS = 256
#: The numbers that follow one must still fit their field.
_MAX_NUMBER = 2**31
_MAX_NAME = 128
_MAX_TEXT = 1024
_MAX_LAST_LINES = 4096
_HOST = re.compile(r"[A-Za-z0-9_.:%-]{1,253}")

_VERDICTS = {
    hardware_pb2.VERDICT_IGNORE: Verdict.IGNORE,
    hardware_pb2.VERDICT_APP_FAULT: Verdict.APP_FAULT,
    hardware_pb2.VERDICT_DEGRADED: Verdict.DEGRADED,
    hardware_pb2.VERDICT_FATAL: Verdict.FATAL,
}
_SCOPES = {
    hardware_pb2.SCOPE_LOCAL: Scope.LOCAL,
    hardware_pb2.SCOPE_FABRIC: Scope.FABRIC,
    hardware_pb2.SCOPE_RECOVERY: Scope.RECOVERY,
}
_PHASES = {phase.value: phase for phase in TrainingPhase}
_LIMITS = {control_pb2.LIMIT_MEMORY: Limit.MEMORY, control_pb2.LIMIT_PROCESSES: Limit.PROCESSES}
_TASKS = {
    control_pb2.TASK_KIND_REMEDIATION: TaskKind.REMEDIATION,
    control_pb2.TASK_KIND_BURN_IN: TaskKind.BURN_IN,
}


def read_report(
    message: control_pb2.Report,
    hello: control_pb2.Hello,
    last_hardware: Hardware,
    clock_ahead_seconds: float = 0,
) -> inputs.Report:
    """Raises `Invalid` for what no agent would send. Long prose is cut, not refused."""
    if not message.boot_id:
        raise inputs.Invalid("the report has no boot id")
    if not _HOST.fullmatch(hello.address):
        raise inputs.Invalid(f"the address {hello.address[:80]!r} is no host name or IP address")
    _count(
        "findings or runs", message.conditions, message.logged, message.runs, message.census.runs
    )
    _count("counts of lines", message.line_counts)
    _count("hosts", message.hosts)
    _count("actions", message.actions)
    _count("parts", message.host_faults, message.unchecked_parts)
    return inputs.Report(
        node=hello.node,
        boot_id=_name(message.boot_id),
        hardware=_hardware(message.hardware) if message.HasField("hardware") else last_hardware,
        address=hello.address,
        agent_version=_name(hello.version),
        not_ready=shorten(message.not_ready, _MAX_TEXT),
        conditions=tuple(map(_finding, message.conditions)),
        logged=tuple(
            inputs.Logged(_name(entry.boot_id), entry.sequence, _finding(entry.finding))
            for entry in message.logged
        ),
        live_jobs=frozenset(_name(run.job_id) for run in message.runs if _is_live(run)),
        exits=tuple(_exit(run, clock_ahead_seconds) for run in message.runs if run.HasField("end")),
        answered_inquiry=message.answered_inquiry,
        is_over_limit=any(run.is_over_limit for run in message.runs),
        line_counts={_name(key): count for key, count in message.line_counts.items()},
        cleared=min(message.cleared, _MAX_NUMBER) if message.HasField("cleared") else None,
        tasks=frozenset(_TASKS[kind] for kind in message.tasks if kind in _TASKS),
        task_end=_task_end(message.task_end) if message.HasField("task_end") else None,
        gpus_in_use=message.gpus_in_use,
        run_history=_run_history(message.census, clock_ahead_seconds)
        if message.HasField("census")
        else None,
        runs=tuple(map(_run, message.runs)),
        imex_running=message.imex_running if message.HasField("imex_running") else None,
        port_taken=_port_taken(message.port_taken) if message.HasField("port_taken") else None,
        hosts=frozenset((_name(host.job_id), host.uid) for host in message.hosts),
        has_failed_hook=message.has_failed_hook,
        pod_generation=_pod_generation(message.pod_run) if message.HasField("pod_run") else None,
        uncontained=shorten(message.uncontained, _MAX_TEXT)
        if message.HasField("uncontained")
        else "its agent is of an older release, which sets no limits",
        serving=_serving(message.serving) if message.HasField("serving") else None,
        actions={_name(name): reboots for name, reboots in message.actions.items()},
        can_check=message.can_check,
        is_checking=message.HasField("check_run") and _is_live(message.check_run),
        check_exit=_exit(message.check_run) if message.check_run.HasField("end") else None,
        host_faults=dict.fromkeys(map(_name, message.unchecked_parts))
        | {_name(fault.part): _host_fault(fault) for fault in message.host_faults},
    )


def _serving(message: control_pb2.Serving) -> Serving:
    job_id, problem = _name(message.job_id), shorten(message.problem, 200)
    return Serving(job_id, message.launch, message.is_ready, message.is_idle, problem)


def _host_fault(message: control_pb2.HostFault) -> inputs.HostFault:
    if message.part.startswith(REPORT_PREFIX):
        raise inputs.Invalid(f"{message.part[:80]!r} is no part of a host")
    finding = dataclasses.replace(_finding(message.finding), scope=Scope.LOCAL)
    return inputs.HostFault(finding, max(1, _amount(message.settle_seconds)))


def _is_live(run: control_pb2.Run) -> bool:
    return run.holds_gpus or not run.HasField("end")


def _pod_generation(message: control_pb2.Run) -> tuple[str, int]:
    return _name(message.job_id), min(message.generation, _MAX_NUMBER)


def _run(message: control_pb2.Run) -> inputs.Run:
    return inputs.Run(
        _name(message.job_id),
        min(message.launch, _MAX_NUMBER),
        min(message.generation, _MAX_NUMBER),
        _name(message.job_name),
        _name(message.user),
        min(message.job_number, _MAX_NUMBER),
        min(message.nodes, MAX_NODES),
        message.was_stopped,
        message.was_warned,
    )


def _port_taken(message: control_pb2.PortTaken) -> tuple[str, int, int]:
    return _name(message.job_id), message.generation, message.free_port


def _run_history(message: control_pb2.Census, clock_ahead_seconds: float) -> RunHistory:
    """One run for each job, or a node could be given two of its ranks."""
    since = message.complete_since - clock_ahead_seconds
    is_whole = message.HasField("complete_since") and math.isfinite(since)
    runs = {seen.run.job_id: _past_run(seen, is_whole=is_whole) for seen in message.runs}
    return RunHistory(runs, since if is_whole else math.inf)


def _past_run(message: control_pb2.Sighting, *, is_whole: bool) -> PastRun:
    """An agent that does not say how far back its records go does not record warnings either."""
    run = message.run
    return PastRun(
        _name(run.job_id),
        run.launch,
        min(message.generation, _MAX_NUMBER),
        message.rank,
        tuple(message.gpus[:_MAX_ITEMS]),
        message.master_addr if _HOST.fullmatch(message.master_addr) else "",
        message.master_port,
        _exit(run) if run.HasField("end") else None,
        was_warned=run.was_warned or (run.HasField("end") and not is_whole),
        was_stopped=run.was_stopped,
    )


def read_progress(node: str, message: control_pb2.Progress) -> Progress:
    """A job's own processes are behind these figures, so odd ones are clamped, not refused."""
    return Progress(
        node,
        _name(message.job_id),
        message.launch,
        _training(message.training) if message.HasField("training") else None,
        _amount(message.idle_seconds) if message.HasField("idle_seconds") else None,
        _amount(message.longest_idle_seconds),
        _amount(message.power_limit_watts),
        _amount(message.most_power_watts),
        shorten(message.problem, 200),
        shorten(message.standby_output, 200) if message.HasField("standby_output") else None,
        _amount(message.quiet_seconds) if message.HasField("quiet_seconds") else None,
        _load(message.load) if message.HasField("load") else None,
    )


def _load(message: control_pb2.Load) -> Load:
    known = {field.name: value for field, value in message.ListFields() if 0 <= value < math.inf}
    return Load(**known)


def _training(message: control_pb2.Training) -> Training:
    has, percentiles = message.HasField, message.step_seconds
    return Training(
        _PHASES.get(message.phase, TrainingPhase.JOINING),
        message.generation,
        message.step,
        _amount(message.working_seconds) if has("working_seconds") else None,
        message.is_continued,
        min(message.tensor_parallel, MAX_NODES) or 1,
        message.is_per_gpu,
        tuple(message.lost[:_MAX_ITEMS]),
        _amount(message.checkpoint_age_seconds) if has("checkpoint_age_seconds") else None,
        message.checkpoint_request,
        _amount(message.saving_seconds),
        tuple(map(_amount, percentiles)) if len(percentiles) == 3 else (),
        _amount(message.busy_seconds),
        min(_amount(message.communication_share), 1),
        message.slowest_gpu if has("slowest_gpu") else None,
        _amount(message.undone_seconds),
        message.has_untimed_waits,
    )


def _amount(value: float) -> float:
    return min(value, MAX_SECONDS) if value > 0 else 0


def verdict_of(number: hardware_pb2.Verdict.ValueType) -> Verdict | None:
    return _VERDICTS.get(number)


def finding_to_proto(finding: Finding) -> hardware_pb2.Finding:
    fields = dataclasses.asdict(finding)
    del fields["is_deferred"]
    fields["verdict"], fields["scope"] = (
        f"VERDICT_{finding.verdict.name}",
        f"SCOPE_{finding.scope.name}",
    )
    return hardware_pb2.Finding(**fields)


def _task_end(message: control_pb2.TaskEnd) -> inputs.TaskEnd:
    return inputs.TaskEnd(
        message.id, shorten(message.problem, 200), message.last_lines[-_MAX_TEXT:]
    )


def _hardware(message: hardware_pb2.Hardware) -> Hardware:
    _count("GPUs or NICs", message.gpus, message.nics)
    return Hardware(
        domain=_name(message.domain),
        standalone=message.standalone,
        chassis_serial=_name(message.chassis_serial),
        tray=message.tray if message.HasField("tray") else None,
        slot=message.slot if message.HasField("slot") else None,
        driver_version=_name(message.driver_version),
        gpus=tuple(map(_gpu, message.gpus)),
        nics=tuple(
            Nic(*map(_name, (n.name, n.guid, n.link_layer, n.interface, n.firmware)))
            for n in message.nics
        ),
        kernel=_name(message.kernel),
        host_serial=_name(message.host_serial),
        host_uuid=_name(message.host_uuid),
    )


def _gpu(message: hardware_pb2.Gpu) -> Gpu:
    uuid, name, pci, serial = map(_name, (message.uuid, message.name, message.pci, message.serial))
    links = min(message.link_count, _MAX_ITEMS)
    return Gpu(message.index, uuid, name, pci, serial, links, _name(message.vbios))


def _finding(message: hardware_pb2.Finding) -> Finding:
    return Finding(
        code=_name(message.code),
        # A newer agent's verdict that this release does not know must not fail a node.
        verdict=_VERDICTS.get(message.verdict, Verdict.DEGRADED),
        summary=shorten(message.summary, 200),
        pci=_name(message.pci),
        evidence=shorten(message.evidence, _MAX_TEXT),
        action=shorten(message.action, _MAX_TEXT),
        scope=_SCOPES.get(message.scope, Scope.LOCAL),
        links=tuple(message.links[:_MAX_ITEMS]),
        remedy=Remedy(message.remedy) if message.remedy in list(Remedy) else Remedy.NONE,
        drains=message.drains,
    )


def _exit(run: control_pb2.Run, clock_ahead_seconds: float = 0) -> Exit:
    if not math.isfinite(run.end.at):
        raise inputs.Invalid("a run's end has no usable time")
    status = run.end.status if run.end.HasField("status") else None
    last_lines = run.end.last_lines[-_MAX_LAST_LINES:]
    at = run.end.at - clock_ahead_seconds
    job_id, user = _name(run.job_id), _name(run.user)
    exceeded = _LIMITS.get(run.end.exceeded) if status else None
    return Exit(job_id, run.launch, status, at, last_lines, run.end.not_started, user, exceeded)


def _name(text: str) -> str:
    if len(text) > _MAX_NAME or not text.isprintable():
        raise inputs.Invalid(f"{text[:40]!r} is unprintable or over {_MAX_NAME} characters")
    return text


def _count(what: str, *lists: Sized) -> None:
    if any(len(items) > _MAX_ITEMS for items in lists):
        raise inputs.Invalid(f"the report has more than {_MAX_ITEMS} {what}")
