"""Prometheus series for the state of nodes, racks, jobs, alerts and automation."""

from collections import Counter

from nvl.common.service import release
from nvl.controller.integrations.metrics.page import Metric, Page, labels
from nvl.controller.store.paced_reads import read_in_turns, read_racks
from nvl.controller.store.writer import Writer
from nvl.core.alerts import brakes
from nvl.core.nodes import outside_scheduler
from nvl.core.scheduling import spares
from nvl.core.state.alert import Alert
from nvl.core.state.job import Job, JobState
from nvl.core.state.node import Health, Node, Rack
from nvl.core.state.view import ClusterView

BUILD = Metric("nvl_build_info", "The controller's release and mode, in labels.")
RUNNING = Metric("nvl_automation_running", "1 unless observing, paused or halted.")
HALTED = Metric("nvl_automation_halted", "1 while automation has overrun its budget.")
PAUSED = Metric("nvl_automation_paused", "1 while a person has paused automation.")
BUDGET = Metric("nvl_automation_budget_nodes", "How many nodes may leave service in the window.")
SPENT = Metric("nvl_automation_spent_nodes", "How many nodes have left service in the window.")
ALERTS = Metric("nvl_alerts_firing", "The alerts that are firing.")
SILENCES = Metric("nvl_silences", "The silences in force.")

HEALTH = Metric("nvl_node_health", "1 for the node's health, and 0 for the others.")
SCHEDULABLE = Metric("nvl_node_schedulable", "1 if only its present job keeps new work off it.")
HOLDS = Metric("nvl_node_holds", "The holds on the node.")
NODE_JOB = Metric("nvl_node_job_info", "1 for each job that runs on the node. A spare has none.")

RACK_IN_SERVICE = Metric(
    "nvl_rack_in_service", "0 while the rack's NVLink fabric is out of service."
)
USE = Metric("nvl_rack_nodes", "The rack's nodes, by use. A lent spare is its borrower's member.")

JOBS = Metric("nvl_jobs", "Unfinished jobs, by state.")
WAIT = Metric("nvl_queue_longest_wait_seconds", "How long the oldest pending job has waited.")
NODES = Metric("nvl_job_nodes", "A running job's members.")
GENERATION = Metric("nvl_job_generation", "Rises with each swap, move or restart of a running job.")
SPARES = Metric("nvl_job_spares", "The spares that a running job has.")
WANTED = Metric("nvl_job_wanted_spares", "The spares that a running job wants.")
BARE = Metric("nvl_job_bare_slices", "A running job's slices that want spares and have none.")

_HEALTHS = {health: labels(health=health) for health in Health}
_USES = ("member", "spare", "free", "kept", "unavailable")


def place(cluster: ClusterView, node: Node) -> str:
    return labels(node=node.name, rack=cluster.rack_name(node.rack_id) if node.rack_id else "")


async def describe(writer: Writer, page: Page) -> None:
    async with writer.reading() as cluster:
        _automation(cluster, page)
    await read_in_turns(writer, lambda c: c.nodes, lambda c, node: _node(c, node, page))
    await read_racks(writer, lambda c, rack: _rack(c, rack, page))
    await _jobs(writer, page)
    firing: Counter[str] = Counter()

    def count(_: ClusterView, alert: Alert) -> None:
        silenced = str(alert.is_silenced).lower()
        firing[labels(name=alert.name, severity=alert.severity, silenced=silenced)] += 1

    await read_in_turns(writer, lambda c: c.alerts, count)
    for kind, number in firing.items():
        page.add(ALERTS, number, kind)


def _automation(cluster: ClusterView, page: Page) -> None:
    page.add(BUILD, 1, labels(version=release(), mode=cluster.policy.mode))
    page.add(RUNNING, not brakes.why_stopped(cluster))
    page.add(HALTED, cluster.brakes.is_halted)
    page.add(PAUSED, bool(cluster.brakes.paused))
    page.add(BUDGET, brakes.limit(cluster))
    page.add(SPENT, len(brakes.spent(cluster)))
    page.add(SILENCES, len(cluster.site.silences))


def _node(cluster: ClusterView, node: Node, page: Page) -> None:
    where, health = place(cluster, node), node.health
    # What the store says of a node that has not called since a restart may be days old.
    if node.name in cluster.unheard and health is not Health.FAILED:
        health = Health.UNKNOWN
    for each, label in _HEALTHS.items():
        page.add(HEALTH, each is health, where, label)
    page.add(SCHEDULABLE, cluster.is_schedulable(node), where)
    page.add(HOLDS, len(node.holds), where)
    running = cluster.running_rank(node.name)
    own = running[0] if running else cluster.unseated_job(node.name)
    users = {job.name: job.facts.user for job in outside_scheduler.plain_jobs_on(cluster, node)}
    for name, user in (users | ({own.name: own.spec.user} if own else {})).items():
        page.add(NODE_JOB, 1, where, labels(job_name=name, user=user))


def _rack(cluster: ClusterView, rack: Rack, page: Page) -> None:
    where = labels(rack=rack.name)
    page.add(RACK_IN_SERVICE, rack.fault is None, where)
    uses = Counter(_use(cluster, node.name) for node in cluster.nodes_in(rack.name))
    for use in _USES:
        page.add(USE, uses[use], where, labels(use=use))


def _use(cluster: ClusterView, name: str) -> str:
    if seat := cluster.seat(name):
        return "spare" if seat.rank is None else "member"
    if name in cluster.capacity:
        return "free"
    return "kept" if cluster.is_schedulable(cluster.nodes[name]) else "unavailable"


async def _jobs(writer: Writer, page: Page) -> None:
    states: Counter[JobState] = Counter()
    waits = [0.0]

    def look(cluster: ClusterView, job: Job) -> None:
        states[job.shown_state] += 1
        if job.shown_state is JobState.PENDING:
            waits.append(cluster.now.unix - (job.requeued_at or job.submitted_at))
        elif job.state is JobState.RUNNING:
            # Prometheus has its own use for a label called `job`.
            which = labels(job_name=job.name, user=job.spec.user)
            page.add(NODES, job.spec.nodes, which)
            page.add(GENERATION, job.generation, which)
            page.add(SPARES, sum(len(part.spares) for part in job.slices.values()), which)
            page.add(WANTED, job.spares_wanted * job.slice_count, which)
            page.add(BARE, len(spares.slices_without_spares(cluster, job)), which)

    await read_in_turns(writer, lambda c: c.latest_by_name, look)
    for state in (JobState.PENDING, JobState.RUNNING):
        page.add(JOBS, states[state], labels(state=state))
    page.add(WAIT, max(waits))
