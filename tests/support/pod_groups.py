"""A fleet with groups of pods, which plays their scheduler, their owners and the bridge."""

import hashlib
import itertools
from dataclasses import replace

from nvl.core.outside import pod_orders
from nvl.core.outside.pod_orders import Removal, Remove, Steer
from nvl.core.state import inputs
from nvl.core.state.group import GroupFacts, Pod, PodState
from nvl.core.state.outside import OutsideNode, OutsideScheduler
from nvl.core.state.reasons import JobReason
from nvl.options.spec import JobSpec
from tests.support.fleet import Fleet


class Site(Fleet):
    def __init__(self, racks=(6, 6), ours=(), **settings):
        scheduler = OutsideScheduler("k", "K", frozenset(ours), has_groups=True, refusal_seconds=5)
        usual = {"probation_seconds": 0, "failure_limit": 99, "moves_per_job_hour": 1}
        super().__init__(racks, outside=scheduler, **usual | settings)
        #: By group: its facts but for its pods, and its pods by rank.
        self.owners, self.pods = {}, {}
        #: Groups whose pods may not be evicted; nodes that take no pod; and each removal.
        self.guarded, self.refusing, self.removed = set(), set(), []
        #: Groups of which only one pod at a time may be away.
        self.careful = set()
        #: Nodes that the scheduler does not hear.
        self.lost = set()
        self._ids = map(str, itertools.count())
        self.settle()

    def group(self, name):
        return self.cluster.job(f"k/{name}")

    def add(self, name, nodes, unsuited=(), **options):
        spec = JobSpec(f"k/{name}", "k:team", nodes, (), **options)
        self.owners[name] = GroupFacts(spec, unsuited=frozenset(unsuited))
        self.pods[name] = {rank: self._new_pod(rank) for rank in range(nodes)}
        self.settle()

    def remove(self, name):
        self.owners[name], self.pods[name] = GroupFacts(end=(JobReason.CANCELLED, "gone")), {}
        self.settle()

    def lose_pod(self, name, rank):
        self.pods[name][rank] = self._new_pod(rank)
        self.settle()

    def fail(self, *names):
        self.log(names)
        self.settle()

    def wait(self, seconds):
        for _ in range(seconds):
            self.tick(1)
            self.settle()

    def settle(self):
        for _ in range(100):
            self._tell()
            if not self._obey_orders():
                return self.check()
        raise AssertionError("the pods never come to rest")

    def _new_pod(self, rank):
        return Pod(next(self._ids), rank, PodState.GATED)

    def _tell(self):
        on = {name: set() for name in self.cluster.nodes}
        for name, pods in self.pods.items():
            for pod in filter(lambda pod: pod.has_node, pods.values()):
                on.setdefault(pod.node, set()).add(id_of(name))
        nodes = {
            n: OutsideNode(bool(ids), False, groups=frozenset(ids), is_lost=n in self.lost)
            for n, ids in on.items()
        }
        reports = [
            inputs.GroupReport(id_of(name), replace(facts, pods=(*self.pods[name].values(),)))
            for name, facts in self.owners.items()
        ]
        self.put(inputs.OutsideReport(nodes), *reports)
        for name in self.owners:
            inquiry = self.cluster.eviction_inquiries.get(id_of(name))
            if inquiry and inquiry.answered_at is None:
                self.put(inputs.EvictionAnswer(id_of(name), "budget" * (not self._may_evict(name))))

    def _may_evict(self, name):
        is_whole = all(pod.state is PodState.RUNNING for pod in self.pods[name].values())
        return name not in self.guarded and (is_whole or name not in self.careful)

    def _obey_orders(self):
        before = {name: dict(pods) for name, pods in self.pods.items()}
        for name, pods in self.pods.items():
            job = self.cluster.jobs.get(id_of(name))
            orders = pod_orders.orders(self.cluster, job) if job else {}
            for rank, pod in pods.items():
                match orders.get(pod.id):
                    case Steer(node, told_rank, launch):
                        assert told_rank == rank
                        assert self.cluster.nodes[node].is_outside
                        assert node not in self.owners[name].unsuited
                        others = (p for each in self.pods.values() for p in each.values())
                        assert node not in [p.node for p in others], "a node would have two pods"
                        state = PodState.STEERED if node in self.refusing else PodState.RUNNING
                        refusal = "no room" * (node in self.refusing)
                        pods[rank] = Pod(pod.id, rank, state, node, launch, refusal=refusal)
                    case Remove(how, _, node) if how is not Removal.EVICT or self._may_evict(name):
                        self.removed.append((name, rank, how))
                        pods[rank] = self._new_pod(rank)
        return before != self.pods


def id_of(name):
    return hashlib.sha256(name.encode()).hexdigest()[:32]
