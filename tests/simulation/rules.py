"""The architecture's rules, judged against what really happened and not what the core believes."""

from collections import deque

from nvl.core.state.job import JobState
from nvl.core.state.policy import KEPT_FINDINGS, KEPT_GENERATIONS

_RECOVERIES = {"member_swapped", "slice_moved", "job_requeued", "job_restarted"}
_INDEXES = ("members", "spares", "claims", "planned", "preemptible", "reduced", "silent")
_INDEXES += ("unconfirmed", "unrecorded")
_RECORDS = ("counters", "brakes", "racks", "trays", "nodes", "jobs", "alerts")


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
        assert len(tray.live) == 1, f"{tray.name} has two runs at once"
        key = tray.name, record.job_id, record.launch
        assert key not in self._started, f"{tray.name} has started one run twice"
        self._started.add(key)
        _, last = self._finished.get(record.job_id, (None, record.launch))
        assert record.launch <= last, f"{record.job_name} had finished, and runs again"

    def note_store_lost(self):
        """What only the store knew is gone. That a job has done its work, agents know too."""
        self.submitted, self.cancelled, self.held = set(), set(), {}
        self._wanted, self._was_braked, self._has_lost_store = set(), False, True
        self._finished = {
            job_id: end for job_id, end in self._finished.items() if end[0] is JobState.SUCCEEDED
        }

    def note_releases(self, job_ids):
        assert self._has_lost_store or not job_ids, "a job is held although no store was lost"
        for job_id in job_ids:
            self._finished.pop(job_id, None)

    def note_stop(self, tray, run):
        key = tray.name, run.record.job_id, run.record.launch
        assert key not in self._wanted, f"{tray.name} has stopped a run that is still wanted"
        is_allowed = run.record.job_id in self.may_stop or not self.is_calm
        assert is_allowed, f"for no reason, {tray.name} has stopped {run.record.job_name}"

    def check_step(self, cluster, changes):
        if changes.records:
            self._check_placement(cluster)
            self._check_blame(cluster)
            self._check_generations(cluster)
        is_braked = bool(cluster.brakes.paused or cluster.brakes.is_halted)
        for event in changes.events:
            assert event.actor
            assert event.message
            job = cluster.latest_by_name.get(event.job)
            if event.kind in _RECOVERIES and event.actor == "controller":
                was_warned = self._has_lost_store and job.id in self.may_stop
                assert was_warned or not self.is_calm, f"for no reason, {event.message}"
                is_retry = event.kind == "job_restarted" and job.id in self.crashed
                is_asked = any(cluster.nodes[name].marked_down for name in event.nodes)
                is_free = event.kind == "job_restarted" and "ready again" not in event.message
                is_allowed = is_retry or is_free or is_asked
                assert is_allowed or not (is_braked and self._was_braked), "while braked"
            assert event.kind != "job_preempted" or job.spec.preemptible
            assert event.kind != "job_warned" or job.spec.restartable or not self.is_calm
        self._was_braked = is_braked

    def _check_placement(self, cluster):
        members, spares, self._wanted = [], [], set()
        for job in cluster.jobs.values():
            assert len(job.history) <= KEPT_GENERATIONS
            for part in () if job.is_finished else job.slices.values():
                members += part.members
                spares += part.spares
                assert len(part.members) == job.slice_size
                racks = {cluster.nodes[name].rack_id for name in part.members + part.spares}
                assert racks == {part.rack_id}, "a slice spans racks"
            if job.state is JobState.RUNNING:
                assert len(set(job.ranks)) == job.spec.nodes, "a job runs in part"
                runs = zip(job.ranks, job.launches, strict=True)
                self._wanted |= {(name, job.id, launch) for name, launch in runs}
        assert len(members) == len(set(members)), "a node has two owners"
        assert len(spares) == len(set(spares)), "a spare has two owners"
        assert all(cluster.occupant(name).spec.preemptible for name in {*members} & {*spares})

    def _check_generations(self, cluster):
        for job in cluster.jobs.values():
            if job.is_finished and not job.is_unrecorded:
                self._finished.setdefault(job.id, (job.state, job.generation))
            if job.state is JobState.RUNNING:
                number, names = self._generations.get(job.id, (0, ()))
                if job.generation > number:
                    assert not self._runs_unreached(job, names), f"{job.name} has a second copy"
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
            assert not node.failure or node.name in self.faulty, f"{node.name} is healthy"
            assert len(node.logged) <= KEPT_FINDINGS
        for job in cluster.jobs.values():
            if (job.retries_used or job.state is JobState.FAILED) and not job.is_unrecorded:
                assert job.id in self.crashed, f"{job.name} pays for a fault: {job.reason}"

    def check_store(self, loaded):
        """What was acknowledged is there."""
        assert self.submitted <= loaded.jobs.keys(), "a submission is lost"
        assert all(loaded.jobs[each].is_finished for each in self.cancelled), "a cancel is undone"
        for name, is_held in self.held.items():
            assert bool(loaded.nodes[name].holds) == is_held, f"the hold of {name} is not as told"

    def check_as_stored(self, cluster):
        loaded = self._world.load(cluster.now, cluster)
        self.check_store(loaded)
        for part in (*_RECORDS, *_INDEXES):
            assert getattr(loaded, part) == getattr(cluster, part), f"{part} is not as stored"
        assert [*loaded.pending] == [*cluster.pending], "the queue is not as stored"

    def check_settled(self, cluster):
        self.check_as_stored(cluster)
        # A job that is known only in part is left running, for a person to cancel.
        left = cluster.unrecorded.keys() | cluster.unconfirmed.keys()
        assert self._has_lost_store or not left
        assert all(any(job_id in c.live_jobs for c in cluster.contacts.values()) for job_id in left)
        for node in cluster.nodes.values():
            assert cluster.is_schedulable(node) or cluster.contacts[node.name].live_jobs & left
        assert not cluster.troubles
        assert not cluster.has_more_to_do
        assert {alert.name for alert in cluster.alerts.values()} <= {"JobFailed", "SparesExhausted"}
        assert not any(job.is_promised or job.leaves_for for job in cluster.planned.values())
        for job in cluster.pending:
            fitting = cluster.capacity.slices_that_fit(job.slice_size)
            assert fitting < job.slice_count, f"{job.name} waits, and would fit"
        running = set()
        for tray in self._world.trays:
            assert not tray.logged
            done = [run for run in tray.runs[-1:] if run.end and run.end.HasField("status")]
            ended = {(tray.name, run.record.job_id, run.record.launch) for run in done}
            known = [run.record for run in tray.live if run.record.job_id not in left]
            running |= {(tray.name, record.job_id, record.launch) for record in known}
            running |= ended & self._wanted if done and not done[0].end.status else set()
        assert running == self._wanted, "the nodes do not run what the controller thinks they do"
