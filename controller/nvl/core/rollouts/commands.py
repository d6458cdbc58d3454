"""Commands on the rollout: start, stop and resume. Each checks before it changes anything."""

from nvl.core.alerts import alerts
from nvl.core.recovery.drains import named_nodes
from nvl.core.rollouts import turns, visits
from nvl.core.state.alert import AlertName
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import Invalid, NotFound, Refused
from nvl.core.state.rollout import ResumeRollout, Rollout, StartRollout, StopRollout
from nvl.core.state.view import ClusterView
from nvl.core.state.words import counted, first_and_more

_MAX_REASON_LENGTH, _MAX_AT_ONCE, _MAX_SECONDS = 400, 256, 86400


def start(cluster: Cluster, command: StartRollout) -> None:
    if not command.reason.strip() or len(command.reason) > _MAX_REASON_LENGTH:
        raise Invalid(f"a rollout needs a reason, of at most {_MAX_REASON_LENGTH} characters")
    if not 1 <= command.at_once <= _MAX_AT_ONCE:
        raise Invalid(f"--at-once must be from 1 to {_MAX_AT_ONCE}")
    if not 1 <= command.timeout_seconds <= _MAX_SECONDS:
        raise Invalid("--timeout must be from 1 s to a day")
    names = [*named_nodes(cluster, command.nodes, command.racks)]
    if not names:
        raise Invalid("name the nodes, or give --rack")
    _check_action(cluster, command.action, names)
    if (last := cluster.rollout) and last.is_active:
        raise Refused(
            f"rollout {last.number} is under way; wait for it, or `nvlctl maintenance stop`"
        )
    if all(turns.why_skipped(cluster, name) for name in names):
        has_failed = last and not last.failed.keys().isdisjoint(names)
        advice = "; `nvlctl maintenance resume --retry` tries a failed node again"
        raise Refused(
            f"a rollout skips nodes that are out of service, and that would leave none of "
            f"{first_and_more(names)}{advice if has_failed else ''}"
        )
    alerts.resolve(cluster, AlertName.ROLLOUT_STOPPED, {})
    rollout = Rollout(
        last.number + 1 if last else 1,
        command.action,
        command.reason,
        command.actor,
        cluster.now.unix,
        command.at_once,
        command.timeout_seconds,
        names,
    )
    cluster.save(rollout)
    message = f"started on {counted(len(names), 'node')}: {rollout.hold_reason}"
    if last and (left := {*last.waiting}.difference(names)):
        message += f"; it leaves out {counted(len(left), 'node')} of rollout {last.number}"
    cluster.log(EventKind.ROLLOUT_STARTED, message, actor=command.actor)


def _check_action(cluster: ClusterView, action: str, names: list[str]) -> None:
    heard = [name for name in names if cluster.contacts[name].connected]
    if not heard:
        raise Refused(f"no agent is connected on {first_and_more(names)}")
    if lacking := [name for name in heard if action not in cluster.contacts[name].actions]:
        known = ", ".join(cluster.contacts[lacking[0]].actions) or "none"
        raise Invalid(
            f"the agent of {first_and_more(lacking)} has no action {action[:80]!r} "
            f"(it has {known}); add it under [maintenance] in its config"
        )


def latest(cluster: ClusterView) -> Rollout:
    if (rollout := cluster.rollout) is None:
        raise NotFound("there has been no rollout; `nvlctl maintenance start` begins one")
    return rollout


def _unfinished(cluster: ClusterView) -> Rollout:
    rollout = latest(cluster)
    if rollout.finished_at is not None:
        raise Refused(f"rollout {rollout.number} has already finished")
    return rollout


def stop(cluster: Cluster, command: StopRollout) -> None:
    rollout = _unfinished(cluster)
    alerts.resolve(cluster, AlertName.ROLLOUT_STOPPED, {})
    if not rollout.stopped:
        visits.stop(cluster, rollout, f"{command.actor} stopped it", command.actor)


def resume(cluster: Cluster, command: ResumeRollout) -> None:
    retries = command.retries and bool(latest(cluster).failed)
    rollout = latest(cluster) if retries else _unfinished(cluster)
    if retries:
        ready = [node for node in cluster.known_nodes(rollout.failed) if visits.can_act(node)]
        if not ready:
            raise Refused(
                f"{first_and_more([*rollout.failed])} is failed, silent or drained for another "
                "reason; `nvlctl node show` says which"
            )
        for node in ready:
            visits.retry(rollout, node)
    if rollout.stopped or retries:
        rollout.stopped, rollout.finished_at = "", None
        cluster.save(rollout)
        alerts.resolve(cluster, AlertName.ROLLOUT_STOPPED, {})
        cluster.log(
            EventKind.ROLLOUT_STARTED, f"resumed: {rollout.hold_reason}", actor=command.actor
        )
