"""What each agent is told, from committed state."""

from nvl.controller.agents.intake import finding_to_proto
from nvl.core.alerts import brakes
from nvl.core.jobs import progress, shards
from nvl.core.nodes import imex, outside_scheduler
from nvl.core.outside import stalls
from nvl.core.state.checks import BURN_IN, CheckRun, Trial
from nvl.core.state.job import Job, JobState
from nvl.core.state.node import Node, TaskKind
from nvl.core.state.view import ClusterView
from nvl.options import messages
from nvl.proto.v1 import control_pb2 as pb

#: A check has nothing to save, but `dcgmi` must tell its host engine to stop.
_CHECK_GRACE_SECONDS = 0.5


def describe(
    assignment: pb.Assignment, cluster: ClusterView, name: str, plans: dict[str, pb.JobPlan]
) -> None:
    """All but its stamp and rack. `plans` keeps what a job's members share, by its id."""
    node = cluster.nodes[name]
    assignment.stop_grace_seconds = cluster.policy.stop_grace_seconds
    assignment.heartbeat_seconds = cluster.policy.silence_seconds / 4
    assignment.acknowledged.update(node.log_cursors)
    for owner, hold in node.owned_holds:
        assignment.holds[owner] = "; ".join(
            filter(None, [assignment.holds.get(owner), hold.reason])
        )
    assignment.is_spare = name in cluster.spares
    assignment.cleared, assignment.inquiry = node.cleared, cluster.contacts[name].inquiry
    assignment.master_port_first = cluster.policy.master_port_first
    assignment.master_port_count = cluster.policy.master_port_count
    assignment.wants_census = bool(cluster.unconfirmed)
    live = cluster.contacts[name].live_jobs
    assignment.known_jobs.extend(each for each in live if _is_answered_for(cluster, each))
    if (task := node.task) and task.kind is not TaskKind.POWER_CYCLE:
        assignment.task.id, assignment.task.action = task.id, task.action
        assignment.task.kind = pb.TaskKind.Value(f"TASK_KIND_{task.kind.name}")
        assignment.task.seconds = task.deadline - cluster.now.unix
        if node.failure:
            assignment.task.cause.CopyFrom(finding_to_proto(node.failure.cause.finding))
    if node.is_outside:
        _describe_outside(cluster, assignment.outside, node)
    running = cluster.running_rank(name)
    member = assignment.outside.pod if running and running[0].group else assignment.member
    if job := running[0] if running else progress.standby_for(cluster, name):
        if job.id not in plans:
            plans[job.id] = _plan(cluster, job)
        (member.job if running else assignment.standby).CopyFrom(plans[job.id])
    if running:
        _describe_member(cluster, member, *running)
    elif not job and (run := cluster.testing.get(name)) and (trial := run.trial_on(name)):
        _describe_trial(cluster, assignment.member, run, trial)
        assignment.member.rank = trial.nodes.index(name)


def _describe_trial(cluster: ClusterView, member: pb.Member, run: CheckRun, trial: Trial) -> None:
    check, plan, nodes = run.check, member.job, cluster.known_nodes(trial.nodes)
    plan.name, plan.user, plan.directory = f"check-{check.name}", check.user, check.directory
    plan.MergeFrom(
        pb.JobPlan(command=check.command, environment=check.environment, umask=check.umask)
    )
    plan.output_pattern = "/dev/null"
    plan.id, plan.generation, member.launch = trial.id, trial.launch, trial.launch
    plan.master_addr, plan.master_port = nodes[0].address, trial.port
    policy = cluster.policy
    plan.stop_grace_seconds = min(
        policy.stop_grace_seconds, policy.yield_seconds, _CHECK_GRACE_SECONDS
    )
    plan.check.limit_seconds, plan.check.is_sites = check.timeout_seconds, check.is_sites
    plan.check.is_burn_in = check.name == BURN_IN
    for node in nodes:
        gpus = [gpu.index for gpu in node.hardware.gpus]
        plan.members.add(node=node.name, gpus=gpus, rack=cluster.rack_name(node.rack_id or ""))
        plan.gpus_per_node = max(plan.gpus_per_node, len(gpus))


def _describe_outside(cluster: ClusterView, orders: pb.OutsideOrders, node: Node) -> None:
    """A hook that fails makes the scheduler drain the node, so brakes apply to it."""
    orders.SetInParent()
    orders.has_groups = cluster.has_groups
    if not brakes.why_stopped(cluster):
        orders.unfit = outside_scheduler.why_unfit(cluster, node)
    if watched := stalls.watched_on(cluster, node.name):
        orders.watched_job = watched.attempt_id


def _is_answered_for(cluster: ClusterView, job_id: str) -> bool:
    """To name a job to an agent has its unwanted runs stopped."""
    if (job := cluster.jobs.get(job_id)) is None:
        return job_id in cluster.forgotten
    return job.state is JobState.CANCELLED if job.is_unrecorded else not job.is_unconfirmed


def _describe_member(cluster: ClusterView, member: pb.Member, job: Job, rank: int) -> None:
    policy = cluster.policy
    member.rank, member.launch = rank, job.launches[rank]
    member.inquiry = cluster.contacts[job.ranks[rank]].inquiry
    if job.warned_at is not None or (job.notice and rank in job.notice.ranks):
        member.warning = job.spec.warning_signal or policy.warning_signal
    if job.spec.degradable and policy.power_boost_watts:
        member.may_boost = True
        member.boost_watts.update(shards.boost_watts(cluster, job, job.ranks[rank]))


def rack_peers(cluster: ClusterView, rack_id: str) -> pb.RackPeers:
    """Of the whole rack, whatever its partitions."""
    rack = cluster.racks[rack_id]
    nodes = cluster.nodes_in(rack.name)
    addresses = [node.address for node in nodes]
    return pb.RackPeers(
        addresses=addresses,
        is_busy=any(imex.may_be_in_use(cluster, node) for node in nodes),
        removed=[address for address in rack.past_addresses if address not in addresses],
    )


def _plan(cluster: ClusterView, job: Job) -> pb.JobPlan:
    plan = messages.to_plan(job.spec)
    plan.id, plan.number, plan.generation = job.id, job.number, job.generation
    plan.master_addr, plan.master_port = job.master_addr, job.master_port
    plan.checkpoint_request = job.checkpoint_request
    if job.allocation:
        plan.host_uid = job.allocation.uid
        plan.ClearField("command")
    if job.replica:
        service = plan.service
        service.name, service.port = job.name.rpartition(".")[0], job.service_port
        service.ready_path = job.replica.ready_path
        service.is_leaving = job.replica.left_at is not None
    if job.spec.preemptible:
        policy = cluster.policy
        plan.stop_grace_seconds = min(policy.stop_grace_seconds, policy.yield_seconds)
    for rank, name in enumerate(job.ranks):
        index, gpus = rank // job.slice_size, shards.gpus_of(cluster, job, name)
        rack = cluster.rack_name(job.slices[index].rack_id)
        address = cluster.nodes[name].address
        plan.members.add(node=name, gpus=gpus, rack=rack, slice=index, address=address)
    if sharding := job.sharding:
        plan.gpus_per_node, plan.tensor_parallel = sharding.gpus_per_node, sharding.tensor_parallel
        for replica in shards.replicas(cluster, job):
            plan.replicas.add(slots=replica.slots, share=replica.share)
    else:
        plan.gpus_per_node = max((gpu + 1 for peer in plan.members for gpu in peer.gpus), default=0)
    return plan
