"""Taking up a new policy. It holds at once, and each record is then looked at again in turn."""

from collections import deque
from itertools import islice

from nvl.core.alerts import brakes
from nvl.core.nodes import racks
from nvl.core.state.cluster import Cluster
from nvl.core.state.inputs import NewPolicy
from nvl.core.state.outside import NVLCTL
from nvl.core.state.work_lists import EVERY_RACK, ROLLOUT

_AT_ONCE = 8


def take_policy(cluster: Cluster, news: NewPolicy) -> None:
    old, new = cluster.policy, news.policy
    cluster.set_policy(new)
    brakes.note_mode(cluster)
    # Whose a rack is follows from its name, and no step may see that half changed.
    if new.rack_names != old.rack_names:
        for node in [*cluster.nodes.values()]:
            racks.locate(cluster, node)
    if new.outside != old.outside:
        cluster.follow_schedulers()
    cluster.transient.defrag_searches.clear()
    work = cluster.work
    work.checks.add(EVERY_RACK)
    work.rollout.add(ROLLOUT)
    jobs = [job.id for job in cluster.jobs.values() if job.generation or job.scheduler != NVLCTL]
    # In the order of a step, which puts blame before recovery.
    everything = (
        (work.parts, cluster.faulty_parts),
        (work.racks, cluster.racks),
        (work.nodes, cluster.nodes),
        (work.outside_jobs, cluster.outside_jobs),
        (work.jobs, jobs),
        (work.services, cluster.services),
        (work.spares, cluster.racks),
        (work.check_runs, cluster.check_runs),
        (work.checks, cluster.racks),
    )
    work.backlog = deque((agenda, iter([*names])) for agenda, names in everything)


def advance(cluster: Cluster) -> None:
    """A few records at each step, so that no fault waits for a look at the whole fleet."""
    if not (backlog := cluster.work.backlog):
        return
    agenda, names = backlog[0]
    some = [*islice(names, _AT_ONCE)]
    for name in some:
        agenda.add(name)
    if agenda is cluster.work.nodes:
        cluster.reassign(some)
    if len(some) < _AT_ONCE:
        backlog.popleft()
