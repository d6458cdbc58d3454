"""Playing a trace of faults, and one of jobs, through the real core on a virtual clock.

Agents are instant and never silent, and a warned job exits at once.
"""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from nvl.common.nvl72 import places
from nvl.core.scheduling.explain import slices_the_fleet_could_hold
from nvl.core.state import inputs
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import Event, EventKind
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.hardware import Hardware
from nvl.core.state.job import Job, JobState
from nvl.core.state.node import Exit
from nvl.core.state.policy import MAX_UNFINISHED_JOBS, Mode, Policy
from nvl.core.step import next_step_at, step_to_rest
from nvl.options.spec import JobSpec
from nvl.planning.replay.policies import PlacementPolicy
from nvl.planning.replay.setup import FILLER, Setup
from nvl.planning.replay.work import WorkPeriod
from nvl.planning.traces.faults import Outage
from nvl.planning.traces.jobs import TracedJob

# The core takes a time of zero for none at all.
_EPOCH = 86400.0
_FAULT = Finding("trace", Verdict.FATAL, "a fault in the trace")
_NEVER = 2**31
#: By the event that tells of it, why a job was stopped.
_CAUSES = {
    **dict.fromkeys(
        (EventKind.MEMBER_SWAPPED, EventKind.SLICE_MOVED, EventKind.JOB_REQUEUED), "faults"
    ),
    **dict.fromkeys((EventKind.MEMBER_REDUCED, EventKind.MEMBER_RESTORED), "faults"),
    EventKind.JOB_MOVED: "moves",
    EventKind.JOB_PREEMPTED: "preemption",
}


@dataclass
class Totals:
    seconds: float = 0
    #: In node-seconds. `members` is the jobs' own, without filler.
    healthy: float = 0
    members: float = 0
    filler: float = 0
    useful: float = 0
    #: By what stopped the job: faults, moves or preemption.
    lost: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    events: Counter[str] = field(default_factory=Counter)
    #: For each traced job: the nodes that it asked for, and how long it waited to start.
    waits: list[tuple[int, float]] = field(default_factory=list)
    too_large: int = 0
    unfinished: int = 0
    #: Against a fleet without faults. Only the policies for groups measure it.
    throughput_loss: float | None = None


@dataclass
class _Run:
    job: Job
    #: Those that it asked for, and so that do useful work.
    nodes: int
    work_left: float
    submitted: float
    generation: int = 0
    period: WorkPeriod | None = None


class Replay:
    def __init__(self, setup: Setup, outages: Mapping[str, list[Outage]]) -> None:
        self._setup = setup
        self._now, self._order = 0.0, itertools.count()
        self._agenda: list[tuple[float, int, Callable[[], list[inputs.Input]]]] = []
        self._totals = Totals()
        self._runs: dict[str, _Run] = {}
        self._running: dict[str, _Run] = {}
        self._fillers = self._busy = self._jobs_to_come = 0
        self._boots: Counter[str] = Counter()
        self._held_back: list[TracedJob] = []
        self._hardware = {
            place.name: Hardware(place.rack_name, False, place.rack_name, place.tray)
            for place in places(setup.racks)
        }
        self._down: set[str] = set()
        policy = Policy(
            mode=Mode.ENFORCE,
            silence_seconds=math.inf,
            probation_seconds=setup.probation_seconds,
            budget_nodes=_NEVER,
            failure_limit=_NEVER,
            rack_names={hardware.domain: hardware.domain for hardware in self._hardware.values()},
        )
        self._cluster = Cluster(policy, inputs.Instant(_EPOCH, 0))
        self._put([self._report(name) for name in self._hardware])
        for name, node_outages in outages.items():
            for outage in node_outages:
                self._at(outage.start_seconds, partial(self._fail, name, outage))
        for job in setup.jobs or ():
            self._jobs_to_come += 1
            self._at(job.submitted_seconds, partial(self._arrive, job))

    def play(self, until: float, on_time: Callable[[float], None]) -> Totals:
        """With a job trace it ends with the last job, and `until` means nothing."""
        has_jobs = self._setup.jobs is not None
        self._fill_queue()
        while not has_jobs or self._jobs_to_come or self._runs:
            due = self._agenda[0][0] if self._agenda else math.inf
            when = max(self._now, min(due, next_step_at(self._cluster)))
            if when > (math.inf if has_jobs else until) or math.isinf(when):
                break
            self._advance(when)
            batch: list[inputs.Input] = []
            for action in self._take_due():
                batch += action()
            self._put(batch)
            self._fill_queue()
            on_time(when)
        self._advance(self._now if has_jobs else until)
        return self._close()

    def _at(self, when: float, action: Callable[[], list[inputs.Input]]) -> None:
        if not math.isinf(when):
            heapq.heappush(self._agenda, (when, next(self._order), action))

    def _take_due(self) -> list[Callable[[], list[inputs.Input]]]:
        """What these schedule for the same instant comes in a later step, as a repair must."""
        due = []
        while self._agenda and self._agenda[0][0] <= self._now:
            due.append(heapq.heappop(self._agenda)[2])
        return due

    def _advance(self, when: float) -> None:
        seconds, totals = when - self._now, self._totals
        totals.healthy += seconds * (len(self._hardware) - len(self._down))
        totals.members += seconds * self._busy
        totals.filler += seconds * self._fillers
        totals.seconds = self._now = when

    # What the hardware and the users do

    def _report(self, name: str) -> inputs.Report:
        conditions = (_FAULT,) if name in self._down else ()
        return inputs.Report(
            name, str(self._boots[name]), self._hardware[name], conditions=conditions
        )

    def _fail(self, name: str, outage: Outage) -> list[inputs.Input]:
        self._down.add(name)
        self._at(outage.end_seconds, partial(self._repair, name))
        return [self._report(name)]

    def _repair(self, name: str) -> list[inputs.Input]:
        self._down.remove(name)
        self._boots[name] += 1
        return [self._report(name)]

    def _arrive(self, job: TracedJob) -> list[inputs.Input]:
        self._held_back.append(job)
        return []

    def _exit(self, job: Job, generation: int) -> list[inputs.Input]:
        if (job.state, job.generation) != (JobState.RUNNING, generation):
            return []
        return [
            replace(self._report(name), exits=(Exit(job.id, launch, 0, _EPOCH + self._now),))
            for name, launch in zip(job.ranks, job.launches, strict=True)
        ]

    def _fill_queue(self) -> None:
        setup, cluster = self._setup, self._cluster
        room = MAX_UNFINISHED_JOBS - len(self._hardware) - len(self._runs)
        arriving, self._held_back = self._held_back[:room], self._held_back[room:]
        for traced in arriving:
            self._jobs_to_come -= 1
            nodes = setup.nodes_for(traced)
            spec = setup.spec(nodes)
            if spec.nodes > (spec.slice_size or 1) * slices_the_fleet_could_hold(
                cluster, spec.slice_size or 1
            ):
                self._totals.too_large += 1
            else:
                self._submit(spec, nodes, traced.duration_seconds, traced.submitted_seconds)
        endless = setup.spec(setup.slice_size)
        while setup.jobs is None and len(self._running) == len(self._runs):
            self._submit(endless, endless.nodes, math.inf, self._now)
        while setup.has_filler and not any(job.id not in self._runs for job in cluster.pending):
            self._submit(FILLER, 0, math.inf, self._now)

    def _submit(self, spec: JobSpec, nodes: int, work: float, submitted: float) -> None:
        number = next(self._order)
        submit = inputs.Submit(f"{number:032x}", replace(spec, name=f"job{number}"))
        events = self._step([submit])
        if spec is not FILLER:
            self._runs[submit.job_id] = _Run(
                self._cluster.jobs[submit.job_id], nodes, work, submitted
            )
        self._follow(events)

    # What the core makes of it

    def _put(self, batch: list[inputs.Input]) -> None:
        self._follow(self._step(batch))

    def _step(self, batch: list[inputs.Input]) -> list[Event]:
        if self._setup.placement in (PlacementPolicy.DEFRAG, PlacementPolicy.LENDING):
            batch = [*self._checkpoints(), *batch]
        return step_to_rest(self._cluster, batch, inputs.Instant(_EPOCH + self._now, self._now))

    def _checkpoints(self) -> Iterator[inputs.Input]:
        for run in self._running.values():
            saved_at = _EPOCH + run.period.saved_at(self._now) if run.period else 0
            if saved_at > (run.job.saved_at or 0):
                yield inputs.Checkpointed(run.job.id, saved_at)

    def _follow(self, events: list[Event]) -> None:
        cluster, causes = self._cluster, dict[str, str]()
        for event in events:
            job = cluster.jobs.get(event.job_id or "")
            if job and event.kind == EventKind.JOB_WARNED:
                self._at(self._now, partial(self._exit, job, job.generation))
            if job and job.id in self._runs:
                self._totals.events[event.kind] += 1
                causes[job.id] = causes.get(job.id) or _CAUSES.get(event.kind, "")
        for job_id, cause in causes.items():
            self._account(self._runs[job_id], cause)
        self._fillers = sum(job.id not in self._runs for job in cluster.preemptible.values())

    def _account(self, run: _Run, cause: str) -> None:
        job, totals = run.job, self._totals
        is_running = job.state is JobState.RUNNING
        if run.period and not (is_running and job.generation == run.generation):
            saved, unsaved = (run.work_left, 0.0) if job.is_finished else run.period.work(self._now)
            saved = min(saved, run.work_left)
            totals.useful += saved * run.nodes
            totals.lost[cause] += unsaved * run.nodes
            run.work_left, run.period = run.work_left - saved, None
            self._busy -= job.spec.nodes
            del self._running[job.id]
        if job.is_finished:
            del self._runs[job.id]
        elif is_running and run.period is None:
            if not run.generation and self._setup.jobs is not None:
                totals.waits.append((run.nodes, self._now - run.submitted))
            costs = self._setup.costs
            restart = costs.restart if run.generation else 0.0
            run.period = WorkPeriod(self._now, self._now + restart, self._speed(job), costs)
            run.generation, self._running[job.id] = job.generation, run
            self._busy += job.spec.nodes
            self._at(run.period.ends_at(run.work_left), partial(self._exit, job, job.generation))

    def _speed(self, job: Job) -> float:
        size, racks = self._setup.slice_size, [self._hardware[name].domain for name in job.ranks]
        spans = any(len(set(racks[rank : rank + size])) > 1 for rank in range(0, len(racks), size))
        return (
            1 - self._setup.costs.spanning_loss
            if spans and self._setup.placement is PlacementPolicy.BLIND
            else 1
        )

    def _close(self) -> Totals:
        """Unsaved work counts as useful. A job that never started has waited until now."""
        totals = self._totals
        for run in self._runs.values():
            if run.period:
                totals.useful += sum(run.period.work(self._now)) * run.nodes
            if self._setup.jobs is not None:
                totals.unfinished += 1
                totals.waits += [(run.nodes, self._now - run.submitted)] * (not run.generation)
        return totals
