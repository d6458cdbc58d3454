"""Groups of pods through random faults, commands, restarts and restores."""

import contextlib

from hypothesis import given
from hypothesis import strategies as st

from nvl.core.scheduling.explain import could_fit, reason_of
from nvl.core.state import inputs
from nvl.core.state.group import PodState
from nvl.core.state.job import JobState
from nvl.core.state.reasons import JobReason
from nvl.options.spec import JobSpec, Recovery
from tests.support.pod_groups import Site, id_of

NODES = [f"r{rack}-n{tray:02}" for rack in (1, 2, 3, 4) for tray in range(1, 5)]
node, name = st.sampled_from(NODES), st.sampled_from("abcd")
options = st.fixed_dictionaries(
    {
        "nodes": st.sampled_from([1, 2, 4]),
        "slice_size": st.sampled_from([None, 1]),
        "spares": st.integers(0, 1),
        "recovery": st.sampled_from(Recovery),
        "restartable": st.booleans(),
        "unsuited": st.sampled_from([(), (), NODES[:5]]),
    }
)
steps = st.one_of(
    st.tuples(st.just("add"), name, options),
    st.tuples(st.just("add"), name, options),
    st.tuples(st.sampled_from(["remove", "guard", "take_care", "lose_pod", "submit"]), name),
    st.tuples(st.sampled_from(["fail", "repair", "evict", "refuse", "silence"]), node),
    st.tuples(st.sampled_from(["restart", "back_up", "restore", "lose_store", "wait"])),
)


class Play(Site):
    def __init__(self):
        super().__init__((4, 4, 4, 4), ours=["r4"], replace_after_seconds=8, silence_seconds=4)
        self.backup = self.back_up()

    def play(self, verb, subject=None, options=None):
        is_whole = {name: self._is_whole(name) for name in self.pods}
        removed = len(self.removed)
        with contextlib.suppress(inputs.Refused):
            self._act(verb, subject, options)
        self.settle()
        if verb in ("restart", "lose_store", "lose_pod", "submit", "guard"):
            hurt = {name for name, *_ in self.removed[removed:]}
            assert not any(map(is_whole.get, hurt)), "a sound group lost a pod"

    def _act(self, verb, subject, options):
        actions = {
            "add": lambda: self.pods.get(subject) or self.add(subject, **options),
            "remove": lambda: self.remove(subject),
            "guard": lambda: self.guarded.add(subject),
            "take_care": lambda: self.careful.add(subject),
            "lose_pod": lambda: self.pods.get(subject) and self.lose_pod(subject, 0),
            "submit": lambda: self.submit(JobSpec(subject, "ana", 2, ("x",))),
            "fail": lambda: self.fail(subject),
            "repair": lambda: self.reboot([subject], not_ready=""),
            "evict": lambda: self.put(inputs.Drain((subject,), "work", "ana", evict=True)),
            "refuse": lambda: self.refusing.add(subject),
            "silence": lambda: self.cut_off([subject]),
            "restart": self.restart,
            "back_up": lambda: setattr(self, "backup", self.back_up()),
            "restore": lambda: self.restore(self.backup),
            "lose_store": lambda: (self.stored.clear(), self.restart()),
            "wait": lambda: self.wait(10),
        }
        actions[verb]()
        if verb in ("restart", "restore", "lose_store"):
            self.report(self.nodes)

    def _is_whole(self, name):
        job, pods = self.cluster.jobs.get(id_of(name)), self.pods[name].values()
        is_calm = (
            job
            and job.state is JobState.RUNNING
            and not (job.spec.restartable or job.id in self.cluster.troubles)
        )
        return is_calm and all(
            (pod.state, pod.launch) == (PodState.RUNNING, job.launches[pod.rank])
            and self.cluster.nodes[pod.node].is_fit
            and self.nodes[pod.node].is_reachable
            for pod in pods
        )

    def heal(self):
        self.guarded.clear()
        self.refusing.clear()
        self.reconnect(self.nodes)
        self.reboot([n.name for n in self.cluster.nodes.values() if n.failure], not_ready="")
        self.put(inputs.Resume("ana"))
        with contextlib.suppress(inputs.Refused):
            self.put(inputs.Undrain((*NODES,), "ana", "ana", is_all=True))
        self.wait(10)
        self.careful.clear()
        while any(group.refused_until for group in self.cluster.groups.values()):
            self.tick(120)
        self.wait(10)


@given(st.lists(steps, min_size=5, max_size=25))
def test_whatever_happens_each_group_ends_whole_or_waits_whole(story):
    site = Play()
    for step in story:
        site.play(*step)
        assert not any(
            site.cluster.nodes[n].is_outside
            for n, seat in site.cluster.members.items()
            if not site.cluster.jobs[seat.job_id].group
        )
    site.heal()
    for name, pods in site.pods.items():
        if pods and (job := site.group(name)).state is JobState.RUNNING:
            assert [(pod.state, pod.node) for pod in pods.values()] == [
                (PodState.RUNNING, node) for node in job.ranks
            ]
        elif pods:
            assert {pod.state for pod in pods.values()} == {PodState.GATED}
            assert job.is_in_queue
            assert could_fit(site.cluster, job)
            assert JobReason.NODES_DUE not in reason_of(site.cluster, job)[0]
