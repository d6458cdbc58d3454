"""The architecture's rules, judged against what really happened and not what the core believes."""

from collections import deque
from enum import Enum

from nvl.core.state.alert import AlertName
from nvl.core.state.events import CONTROLLER, EventKind
from nvl.core.state.job import JobState
from nvl.core.state.policy import MAX_FINDINGS, MAX_GENERATIONS
from nvl.core.state.reasons import JobReason

_RECOVERIES = {
    EventKind.MEMBER_SWAPPED,
    EventKind.SLICE_MOVED,
    EventKind.JOB_REQUEUED,
    EventKind.JOB_RESTARTED,
}
_LASTING_ALERTS = {AlertName.JOB_FAILED, AlertName.SPARES_EXHAUSTED}
_INDEXES = ("members", "spares", "reserved", "planned", "preemptible", "reduced", "silent")
_INDEXES += ("unconfirmed", "unrecorded")
_RECORDS = ("counters", "brakes", "racks", "trays", "nodes", "jobs", "alerts")


class Rule(Enum):
    ONE_RUN_AT_A_TIME = "a node has one run at a time"
    RUN_STARTS_ONCE = "a node starts each run once"
    FINISHED_JOB_STAYS_FINISHED = "a job that has finished does not run again"
    NO_SECOND_COPY = "a job is not started again while it runs out of reach"
    WANTED_RUN_GOES_ON = "a node does not stop a run that is still wanted"
    NO_NEEDLESS_STOP = "a node stops no run without a reason"
    NO_NEEDLESS_RECOVERY = "no job is recovered without a reason"
    HELD_ONLY_AFTER_LOST_STORE = "a job is held only after a store was lost"
    BRAKES_STOP_RECOVERY = "nothing is recovered while automation is paused or halted"
    DISTURBED_ONLY_IF_ALLOWED = "a job is moved or preempted only if it allows that"
    EVENT_SAYS_WHO_AND_WHY = "an event has an actor and a message"
    HISTORY_IS_BOUNDED = "a job's generations and a node's findings have a limit"
    SLICE_IN_ONE_RACK = "a slice is in one rack"
    JOB_RUNS_WHOLE = "a job runs whole or not at all"
    ONE_OWNER = "a node has one owner"
    HEALTHY_NODE_NOT_FAILED = "a node fails only for a fault of its own"
    JOB_PAYS_ONLY_FOR_CRASHES = "a job fails or spends a retry only for a crash of its own"
    SUBMISSION_IS_STORED = "a submission that was acknowledged is not lost"
    CANCEL_IS_STORED = "a cancel that was acknowledged is not undone"
    HOLD_IS_STORED = "a node's hold is as it was acknowledged"
    STATE_IS_AS_STORED = "the store gives back the controller's state"
    COMES_TO_REST = "the cluster comes to rest"
    ALL_RECOVERS = "once faults end, nodes return to service and nothing is left half done"
    JOB_THAT_FITS_RUNS = "no job waits that would fit"
    NODES_RUN_WHAT_IS_WANTED = "the nodes run what the controller thinks they do"


class RuleBroken(AssertionError):
    def __init__(self, rule, *subjects):
        super().__init__(rule.value, *subjects)
        self.rule = rule


def require(holds, rule, *subjects):
    if not holds:
        raise RuleBroken(rule, *subjects)


class Rules:
    def __init__(self, world):
        self._world = world
        #: The latest that were sent, by any leader.
        self.assignments = deque(maxlen=40)
        #: The nodes that have had a fatal fault, and the jobs that have had a crash of their own.
        self.faulty, self.crashed = set(), set()
        #: Until something befalls a node or a person asks for it, no job may be disturbed.
        self.is_calm = True
        #: What people have been told is done.
        self.submitted, self.cancelled, self.held = set(), set(), {}
        #: The jobs that have been cancelled, or that allow themselves to be moved.
        self.may_stop = set()
        #: By job: how it ended and at which generation; and its last generation, with its nodes.
        self._finished, self._generations = {}, {}
        self._has_lost_store = False
        self._started = set()
        #: Each node, job and launch that the last committed step wanted.
        self._wanted, self._was_braked = set(), False

    def note_start(self, tray, record):
        require(len(tray.live) == 1, Rule.ONE_RUN_AT_A_TIME, tray.name)
        key = tray.name, record.job_id, record.launch
        require(key not in self._started, Rule.RUN_STARTS_ONCE, *key)
        self._started.add(key)
        _, last = self._finished.get(record.job_id, (None, record.launch))
        require(record.launch <= last, Rule.FINISHED_JOB_STAYS_FINISHED, record.job_name)

    def note_store_lost(self):
        """What only the store knew is gone. That a job has done its work, agents know too."""
        self.submitted, self.cancelled, self.held = set(), set(), {}
        self._wanted, self._was_braked, self._has_lost_store = set(), False, True
        self._finished = {
            job_id: end for job_id, end in self._finished.items() if end[0] is JobState.SUCCEEDED
        }

    def note_releases(self, job_ids):
        require(self._has_lost_store or not job_ids, Rule.HELD_ONLY_AFTER_LOST_STORE, *job_ids)
        for job_id in job_ids:
            self._finished.pop(job_id, None)

    def note_stop(self, tray, run):
        key = tray.name, run.record.job_id, run.record.launch
        require(key not in self._wanted, Rule.WANTED_RUN_GOES_ON, *key)
        is_allowed = run.record.job_id in self.may_stop or not self.is_calm
        require(is_allowed, Rule.NO_NEEDLESS_STOP, tray.name, run.record.job_name)

    def check_step(self, cluster, changes):
        if changes.records:
            self._check_placement(cluster)
            self._check_blame(cluster)
            self._check_generations(cluster)
        is_braked = bool(cluster.brakes.paused or cluster.brakes.is_halted)
        for event in changes.events:
            require(event.actor and event.message, Rule.EVENT_SAYS_WHO_AND_WHY, event)
            job = cluster.jobs.get(event.job_id)
            if event.kind in _RECOVERIES and event.actor == CONTROLLER:
                was_warned = self._has_lost_store and job.id in self.may_stop
                require(was_warned or not self.is_calm, Rule.NO_NEEDLESS_RECOVERY, event)
                is_retry = event.kind is EventKind.JOB_RESTARTED and job.id in self.crashed
                is_asked = any(cluster.nodes[name].marked_down for name in event.nodes)
                begun = {each.reason_code for each in job.history if each.at == event.at}
                is_free = event.kind is EventKind.JOB_RESTARTED and JobReason.NODE_BACK not in begun
                is_allowed = is_retry or is_free or is_asked
                is_withheld = is_braked and self._was_braked
                require(is_allowed or not is_withheld, Rule.BRAKES_STOP_RECOVERY, event)
            if event.kind is EventKind.JOB_PREEMPTED:
                require(job.spec.preemptible, Rule.DISTURBED_ONLY_IF_ALLOWED, event)
            if event.kind is EventKind.JOB_WARNED and self.is_calm:
                require(job.spec.restartable, Rule.DISTURBED_ONLY_IF_ALLOWED, event)
        self._was_braked = is_braked

    def _check_placement(self, cluster):
        members, spares, self._wanted = [], [], set()
        for job in cluster.jobs.values():
            require(len(job.history) <= MAX_GENERATIONS, Rule.HISTORY_IS_BOUNDED, job.name)
            for part in () if job.is_finished else job.slices.values():
                members += part.members
                spares += part.spares
                require(len(part.members) == job.slice_size, Rule.JOB_RUNS_WHOLE, job.name)
                racks = {cluster.nodes[name].rack_id for name in part.members + part.spares}
                require(racks == {part.rack_id}, Rule.SLICE_IN_ONE_RACK, job.name)
            if job.state is JobState.RUNNING:
                require(len(set(job.ranks)) == job.spec.nodes, Rule.JOB_RUNS_WHOLE, job.name)
                runs = zip(job.ranks, job.launches, strict=True)
                self._wanted |= {(name, job.id, launch) for name, launch in runs}
        for names in (members, spares):
            require(len(names) == len(set(names)), Rule.ONE_OWNER, names)
        for name in {*members} & {*spares}:
            require(cluster.occupant(name).spec.preemptible, Rule.ONE_OWNER, name)

    def _check_generations(self, cluster):
        for job in cluster.jobs.values():
            if job.is_finished and not job.is_unrecorded:
                self._finished.setdefault(job.id, (job.state, job.generation))
            if job.state is JobState.RUNNING:
                number, names = self._generations.get(job.id, (0, ()))
                if job.generation > number:
                    require(not self._runs_unreached(job, names), Rule.NO_SECOND_COPY, job.name)
                    self._generations[job.id] = job.generation, job.ranks

    def _runs_unreached(self, job, names):
        """Whether all of these have long been cut off, and a sound one of them still runs it."""
        world = self._world
        trays = [tray for tray in world.trays if tray.name in names]
        long_ago = world.now - world.policy.silence_seconds
        return all(tray.is_cut_off and tray.cut_off_at < long_ago for tray in trays) and any(
            run.record.job_id == job.id and not run.is_stopping
            for tray in trays
            for run in tray.live
            if tray.name not in self.faulty
        )

    def _check_blame(self, cluster):
        for node in cluster.nodes.values():
            if node.failure:
                require(node.name in self.faulty, Rule.HEALTHY_NODE_NOT_FAILED, node.name)
            require(len(node.logged) <= MAX_FINDINGS, Rule.HISTORY_IS_BOUNDED, node.name)
        for job in cluster.jobs.values():
            if (job.retries_used or job.state is JobState.FAILED) and not job.is_unrecorded:
                rule = Rule.JOB_PAYS_ONLY_FOR_CRASHES
                require(job.id in self.crashed, rule, job.name, job.reason)

    def check_store(self, loaded):
        """What was acknowledged is there."""
        require(self.submitted <= loaded.jobs.keys(), Rule.SUBMISSION_IS_STORED)
        for job in map(loaded.jobs.get, self.cancelled):
            require(job and job.is_finished, Rule.CANCEL_IS_STORED, job)
        for name, is_held in self.held.items():
            require(bool(loaded.nodes[name].holds) == is_held, Rule.HOLD_IS_STORED, name)

    def check_as_stored(self, cluster):
        loaded = self._world.load(cluster.now, cluster)
        self.check_store(loaded)
        for part in (*_RECORDS, *_INDEXES):
            require(getattr(loaded, part) == getattr(cluster, part), Rule.STATE_IS_AS_STORED, part)
        require([*loaded.pending] == [*cluster.pending], Rule.STATE_IS_AS_STORED, "pending")

    def check_settled(self, cluster):
        self.check_as_stored(cluster)
        # A job that is known only in part is left running, for a person to cancel.
        left = cluster.unrecorded.keys() | cluster.unconfirmed.keys()
        for job_id in left:
            is_live = any(job_id in contact.live_jobs for contact in cluster.contacts.values())
            require(self._has_lost_store and is_live, Rule.ALL_RECOVERS, job_id)
        for node in cluster.nodes.values():
            is_in_use = cluster.contacts[node.name].live_jobs & left
            require(cluster.is_schedulable(node) or is_in_use, Rule.ALL_RECOVERS, node.name)
        require(not cluster.troubles, Rule.ALL_RECOVERS, cluster.troubles)
        require(not cluster.has_more_to_do, Rule.COMES_TO_REST)
        for alert in cluster.alerts.values():
            require(alert.name in _LASTING_ALERTS, Rule.ALL_RECOVERS, alert)
        for job in cluster.planned.values():
            require(not (job.is_promised or job.leaves_for), Rule.ALL_RECOVERS, job.name)
        for job in cluster.pending:
            fitting = cluster.capacity.slices_that_fit(job.slice_size)
            require(fitting < job.slice_count, Rule.JOB_THAT_FITS_RUNS, job.name)
        self._check_trays(left)

    def _check_trays(self, left):
        running = set()
        for tray in self._world.trays:
            require(not tray.logged, Rule.ALL_RECOVERS, tray.name, tray.logged)
            done = [run for run in tray.runs[-1:] if run.end and run.end.HasField("status")]
            ended = {(tray.name, run.record.job_id, run.record.launch) for run in done}
            known = [run.record for run in tray.live if run.record.job_id not in left]
            running |= {(tray.name, record.job_id, record.launch) for record in known}
            running |= ended & self._wanted if done and not done[0].end.status else set()
        require(running == self._wanted, Rule.NODES_RUN_WHAT_IS_WANTED, running ^ self._wanted)
