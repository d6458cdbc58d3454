"""The Alerting service: silences, and testing receivers. `interceptor` has checked the role."""

import asyncio
import time

import structlog

from nvl.controller.integrations.tasks import Integrations
from nvl.controller.rpc.interceptor import Context, caller
from nvl.controller.store import receipts
from nvl.controller.store.writer import Writer
from nvl.core.alerts import silences
from nvl.core.state import inputs
from nvl.core.state.alert import Alert, AlertName, Severity
from nvl.core.state.site import Silence
from nvl.proto.v1 import alerting_pb2 as pb
from nvl.proto.v1.alerting_pb2_grpc import AlertingServicer

log = structlog.get_logger()


class Alerting(AlertingServicer):
    def __init__(self, writer: Writer, integrations: Integrations) -> None:
        self._writer = writer
        self._integrations = integrations

    async def AddSilence(self, request: pb.AddSilenceRequest, context: Context) -> pb.Silence:
        matchers: dict[str, tuple[str, ...]] = {}
        for matcher in request.matchers:
            values = *matchers.get(matcher.label, ()), *matcher.values
            matchers[matcher.label] = (*dict.fromkeys(values),)
        starts_at, actor = request.starts_at.seconds or None, caller(context).name
        command = inputs.AddSilence(matchers, request.seconds, request.reason, actor, starts_at)
        await self._writer.apply(command)
        async with self._writer.reading() as cluster:
            if made := silences.made_by(cluster, command):
                return _view(made)
        raise inputs.NotFound("the silence was added, and has ended already")

    async def ListSilences(
        self, _: pb.ListSilencesRequest, _context: Context
    ) -> pb.ListSilencesResponse:
        async with self._writer.reading() as cluster:
            return pb.ListSilencesResponse(silences=map(_view, cluster.site.silences.values()))

    async def EndSilence(self, request: pb.EndSilenceRequest, context: Context) -> pb.Silence:
        async with self._writer.reading() as cluster:
            view = pb.Silence(number=request.number)
            if receipts.receipt(inputs.EndSilence) not in cluster.site.receipts:
                view = _view(silences.find(cluster, request.number))
        await self._writer.apply(inputs.EndSilence(request.number, caller(context).name))
        view.ends_at.GetCurrentTime()
        return view

    async def TestReceivers(
        self, request: pb.TestReceiversRequest, context: Context
    ) -> pb.TestReceiversResponse:
        known, actor = self._integrations.receivers, caller(context).name
        if not known:
            raise inputs.Refused("the controller's config has no [webhook] or [receivers.NAME]")
        if unknown := [name for name in request.receivers if name not in known]:
            raise inputs.NotFound(
                f"no receiver is named {unknown[0][:80]!r}; there are {', '.join(known)}"
            )
        chosen = [known[name] for name in dict.fromkeys(request.receivers or known)]
        severity = Severity.CRITICAL if request.critical else Severity.WARNING
        notes = {"summary": f"{actor} is testing this receiver", "action": "None is needed."}
        alert = Alert(AlertName.TEST, {}, severity, notes, time.time())
        log.info("receivers_tested", actor=actor, receivers=[each.name for each in chosen])
        problems = await asyncio.gather(*(receiver.test(alert) for receiver in chosen))
        return pb.TestReceiversResponse(
            results=[
                pb.ReceiverResult(
                    receiver=each.name, kind=each.config.kind, delivered=not why, problem=why
                )
                for each, why in zip(chosen, problems, strict=True)
            ]
        )


def _view(silence: Silence) -> pb.Silence:
    view = pb.Silence(number=silence.number, reason=silence.reason, actor=silence.actor)
    for label, values in silence.matchers.items():
        view.matchers.add(label=label, values=values)
    view.starts_at.FromMilliseconds(int(silence.starts_at * 1e3))
    view.ends_at.FromMilliseconds(int(silence.ends_at * 1e3))
    return view
