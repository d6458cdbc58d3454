"""Finding the GPUs that a job has and does not use."""

from nvl.common.tables import BLIND, Table
from nvl.core.jobs import shards
from nvl.core.nodes import outside_scheduler
from nvl.core.state.node import Node
from nvl.core.state.view import ClusterView


def idle_gpus(cluster: ClusterView, node: Node, table: Table | None) -> tuple[str, list[int]]:
    """A job's name, and its idle GPUs on the node. `table` is the node's latest of GPUs.

    An outside scheduler does not say which GPUs a job has. One that is alone is taken to have all.
    """
    if table is None or node.silent or "idle_seconds" not in table.columns:
        return "", []
    least = cluster.policy.idle_gpu_seconds
    pairs = zip(table.rows, table.column("idle_seconds"), strict=True)
    if not (idle := {row for row, seconds in pairs if least <= seconds < BLIND}):
        return "", []
    if running := cluster.running_rank(node.name):
        job = running[0]
        name, since, gpus = job.name, job.history[-1].at, shards.gpus_of(cluster, job, node.name)
    elif len(jobs := outside_scheduler.plain_jobs_on(cluster, node)) == 1:
        name, since = jobs[0].name, jobs[0].facts.started_at
        gpus = tuple(gpu.index for gpu in node.hardware.gpus)
    else:
        return "", []
    has_had_time = cluster.now.unix - since >= least
    return name, [gpu for gpu in gpus if has_had_time and str(gpu) in idle]
