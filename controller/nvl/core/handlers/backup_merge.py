"""Merging a backup into a live store that has a different history.

Where the two disagree and neither is plainly newer, the safer record wins: a hold, a failure, a
revocation or a pause stays, and a job that may have run is looked for.
"""

from collections.abc import Iterator
from dataclasses import replace

from nvl.core.handlers import access
from nvl.core.jobs.lifecycle import finish
from nvl.core.nodes import racks
from nvl.core.outside import tracking
from nvl.core.recovery import after_restore
from nvl.core.state.cluster import Cluster
from nvl.core.state.job import Job, JobPhase, JobState
from nvl.core.state.node import Node, TaskKind, Tray
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.policy import MAX_LOG_CURSORS
from nvl.core.state.reasons import JobReason
from nvl.core.state.records import Record
from nvl.core.state.rollout import Rollout
from nvl.core.state.service import Service


def merge(old: Cluster, live: Cluster, made_at: float) -> list[Record]:
    """`old` is the backup's cluster, as of `made_at`. Both clusters are changed."""
    for job in [job for job in old.jobs.values() if not job.is_finished]:
        after_restore.mark_unconfirmed(old, job, made_at)
        newer = live.jobs.get(job.id)
        if newer and newer.is_unrecorded and newer.state is JobState.CANCELLED:
            finish(old, job, JobReason.CANCELLED, newer.reason)
    for node in old.nodes.values():
        _disarm(node)
    counters = old.counters
    counters.port = max(counters.port, live.counters.port)
    counters.task = max(counters.task, live.counters.task)
    brakes = live.brakes
    brakes.paused = brakes.paused or old.brakes.paused
    brakes.is_halted |= old.brakes.is_halted
    holders = dict(old.holders) | {
        name: access.merged(old.holders.get(name, holder), holder)
        for name, holder in live.holders.items()
    }
    return [
        *_jobs(old, live),
        *_outside_jobs(old, live),
        *_services(old, live),
        *_rollout(old, live),
        *{**old.stacks, **live.stacks}.values(),
        *live.check_runs.values(),
        *_hardware(old, live),
        *_alerts(old, live),
        *{**old.tokens, **live.tokens}.values(),
        *holders.values(),
        _site(old, live),
        brakes,
        counters,
    ]


def _disarm(node: Node) -> None:
    """What the backup was about to do to a node may have been done, or called off, since."""
    node.planned_holds = [
        replace(planned, hold=replace(planned.hold, deadline=None, at_checkpoint=False))
        for planned in node.planned_holds
    ]
    if node.task and node.task.kind is TaskKind.MAINTENANCE:
        node.task = None


def settle(cluster: Cluster, live_jobs: set[str]) -> None:
    """Call on the cluster that the merged records make. `live_jobs` has the live store's ids."""
    for rack in cluster.racks.values():
        if len(cluster.domains(rack.name)) > 1:
            racks.give_name(cluster, rack)
    for job in cluster.unconfirmed.values():
        namesake = cluster.latest_by_name[job.name]
        if namesake is not job and namesake.id in live_jobs and not job.is_finished:
            why = "a job of its name has been submitted since"
            after_restore.hold(cluster, job, JobReason.NAME_TAKEN, why)


def _jobs(old: Cluster, live: Cluster) -> list[Job]:
    jobs, counters = dict(old.jobs), old.counters
    counters.job = max(counters.job, live.counters.job)
    for job in live.jobs.values():
        if job.id not in jobs:
            counters.job += 1
            jobs[job.id] = replace(job, number=counters.job)
        elif _knows_more(job, jobs[job.id]):
            jobs[job.id] = replace(job, number=jobs[job.id].number)
    return list(jobs.values())


def _knows_more(live: Job, old: Job) -> bool:
    if live.is_unrecorded:
        return False
    if live.state is not JobState.PENDING:
        return True
    is_waiting = live.is_in_queue or live.phase is JobPhase.DEPENDENT
    return is_waiting and not old.is_finished and live.generation >= old.generation


def _outside_jobs(old: Cluster, live: Cluster) -> Iterator[OutsideJob]:
    """The scheduler has told the live store the facts, but not what only nvlctl knew."""
    for job in {**old.outside_jobs, **live.outside_jobs}.values():
        known = old.outside_jobs.get(job.id, job)
        if known is not job and not tracking.is_another_job(known, job.facts):
            seen, job.harms = job.harms, known.harms
            for harm in seen:
                job.add_harm(harm)
            if known.facts.attempt == job.facts.attempt and job.run_id in ("", known.run_id):
                job.run_id, job.run_token = known.run_id, known.run_token
                job.interrupted_run_id = job.interrupted_run_id or known.interrupted_run_id
        yield job


def _services(old: Cluster, live: Cluster) -> Iterator[Service]:
    """A name that has been given to another service since stays with that one."""
    names = {service.name for service in live.services.values()}
    yield from (service for service in old.services.values() if service.name not in names)
    yield from live.services.values()


def _rollout(old: Cluster, live: Cluster) -> Iterator[Rollout]:
    """Nothing tells how far the backup's has gone since, so it waits for a person."""
    if live.rollout:
        yield live.rollout
    elif rollout := old.rollout:
        if rollout.is_active:
            rollout.stopped = "a backup was restored, and it may have gone further since"
            rollout.failed |= dict.fromkeys(rollout.visits, "was having its turn in the backup")
            rollout.visits = {}
        yield rollout


def _hardware(old: Cluster, live: Cluster) -> Iterator[Record]:
    trays = dict(old.trays)
    for node in live.nodes.values():
        if earlier := old.nodes.get(node.name):
            if node.cleared > earlier.cleared:
                trays.pop(earlier.serial, None)
            _add_cursors(node, earlier)
            node.checks = earlier.checks | node.checks
            _add_holds_and_failure(node, earlier, is_working=node.name in live.members)
    for serial, tray in live.trays.items():
        trays[serial] = _both_trays(tray, trays.get(serial, tray))
    nodes = {**old.nodes, **live.nodes}
    in_use = {node.rack_id for node in nodes.values()}
    for rack in live.racks.values():
        is_idle = live.members.keys().isdisjoint(live.rack_nodes[rack.id])
        if (known := old.racks.get(rack.id)) and is_idle:
            rack.fault = rack.fault or known.fault
    yield from (rack for rack in {**old.racks, **live.racks}.values() if rack.id in in_use)
    yield from nodes.values()
    yield from trays.values()
    yield from {**old.chassis, **live.chassis}.values()


def _add_cursors(node: Node, earlier: Node) -> None:
    """A log line that the backup had dealt with does not count again if it is told again."""
    cursors = {s: max(n, earlier.log_cursors.get(s, n)) for s, n in node.log_cursors.items()}
    node.log_cursors = dict([*(earlier.log_cursors | cursors).items()][-MAX_LOG_CURSORS:])


def _add_holds_and_failure(node: Node, earlier: Node, *, is_working: bool) -> None:
    """Nothing in a backup takes work off a node that the live store has given it."""
    for owner, hold in earlier.owned_holds:
        if (owner, hold.reason) not in [(name, held.reason) for name, held in node.owned_holds]:
            gentle = replace(hold, deadline=None, at_checkpoint=False)
            node.put_hold(owner, gentle if is_working else hold)
    node.planned_holds = node.planned_holds or earlier.planned_holds
    if node.cleared <= earlier.cleared and not (is_working or node.failure):
        node.failure, node.owes_burn_in = earlier.failure, earlier.owes_burn_in
        node.owed_checks, node.awaits_checks = earlier.owed_checks, earlier.awaits_checks
        node.suspicion = node.suspicion or earlier.suspicion
        if node.boot_id == earlier.boot_id:
            node.logged = node.logged or earlier.logged


def _both_trays(one: Tray, other: Tray) -> Tray:
    return Tray(
        one.serial,
        sorted({*one.failed_at, *other.failed_at}),
        one.barred_for or other.barred_for,
        sorted({*one.rebooted_at, *other.rebooted_at}),
    )


def _alerts(old: Cluster, live: Cluster) -> Iterator[Record]:
    """Those that no longer hold are resolved when their subjects are next reviewed."""
    counters = old.counters
    known = {(each.alert.key, each.alert.starts_at) for each in old.incidents.all.values()}
    yield from {**live.alerts, **old.alerts}.values()
    yield from old.incidents.all.values()
    for incident in live.incidents.all.values():
        alert = incident.alert
        is_open = alert.ends_at is None
        if not (alert.key in old.alerts if is_open else (alert.key, alert.starts_at) in known):
            counters.incident += 1
            yield replace(incident, number=counters.incident)


def _site(old: Cluster, live: Cluster) -> Record:
    site = live.site
    site.alarms = old.site.alarms | site.alarms
    site.last_silence = max(site.last_silence, old.site.last_silence)
    for number, silence in old.site.silences.items():
        if site.silences.setdefault(number, silence) != silence:
            site.last_silence += 1
            site.silences[site.last_silence] = replace(silence, number=site.last_silence)
    return site
