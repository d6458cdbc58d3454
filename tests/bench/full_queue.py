"""One submission with a full queue, against the same with an empty one."""

import random
import time
import uuid

from nvl.core.state.inputs import Cancel, Submit
from nvl.core.state.policy import MAX_UNFINISHED_JOBS
from nvl.core.step import step, step_to_rest
from nvl.options.spec import JobSpec
from tests.bench import core_scale, fleet
from tests.bench.comparison import compare, pair
from tests.bench.printing import scratch

#: About 2 KB, as a batch script's is.
ENVIRONMENT = {f"VARIABLE_{number}": f"/opt/site/{number:032}" for number in range(40)}
#: By label. Beside a job of 16 with no spares, each rack has two nodes that are free.
_SUBMISSIONS = {
    "starts": {"nodes": 2},
    "waits": {"nodes": 4},
    "goes to the front and starts": {"nodes": 2, "priority": 1},
}


def waiting(size):
    """The options of as many jobs as may wait. 20 users have 900 kinds, none of which fits."""
    for number in range(size.scaled(MAX_UNFINISHED_JOBS - size.racks - 100)):
        rng = random.Random(number)
        yield {
            "name": f"waits{number}",
            "user": f"user{rng.randrange(20)}",
            "nodes": rng.choice([3, 4, 6, 8, 12, 16, 18, 32, 64]),
            "time_limit_seconds": rng.choice([None, 1800, 3600, 14400, 86400]),
        }


def queue_up(client, size):
    """All under one user's name, since a client has one certificate."""
    for options in waiting(size):
        options.pop("user")
        client.submit(options.pop("name"), command=["true"], environment=ENVIRONMENT, **options)


def _cluster(size, jobs):
    cluster = core_scale.build(size.racks, full=0)
    running = [{"name": f"runs{n}", "nodes": 16, "spares": 0} for n in range(size.racks)]
    for number, options in enumerate([*running, *jobs]):
        spec = JobSpec(**{"user": "ana", "command": ("x",)} | options)
        step_to_rest(cluster, [Submit(f"{number:032x}", spec)], cluster.now)
    return cluster


def _step(cluster, options):
    spec = JobSpec("timed", "ana", command=("x",), **options)
    submit = Submit(uuid.uuid4().hex, spec, is_by_operator=True)
    began = time.perf_counter()
    step(cluster, [submit], cluster.now)
    seconds = time.perf_counter() - began
    assert not cluster.has_more_to_do
    assert (submit.job_id in cluster.pending) == (options is _SUBMISSIONS["waits"])
    step_to_rest(cluster, [Cancel(submit.job_id, "ana")], cluster.now)
    return seconds


def _call(client, options):
    time.sleep(0.02)
    began = time.perf_counter()
    job = client.submit("timed", command=["true"], environment=ENVIRONMENT, **options)
    seconds = time.perf_counter() - began
    assert bool(job.slices) != (options is _SUBMISSIONS["waits"])
    client.cancel(job.id)
    return seconds


def in_the_core(size):
    clusters, figures = [_cluster(size, jobs) for jobs in (waiting(size), [])], {}
    for label, options in _SUBMISSIONS.items():
        turns = [[_step(each, options) for each in clusters] for _ in range(100)]
        figures[f"In the core, a job that {label}"] = pair(*zip(*turns, strict=True))
    return figures


def for_a_client(size):
    def calls(client):
        count = size.scaled(50)
        return [[_call(client, each) for _ in range(count)] for each in _SUBMISSIONS.values()]

    with scratch() as folder, fleet.loaded(folder, racks=size.racks) as (_, client):
        for number in range(size.racks):
            client.submit(f"runs{number}", nodes=16, spares=0, command=["true"])
        fleet.settle()
        empty = calls(client)
        queue_up(client, size)
        full = calls(client)
    return {
        f"For a client, a job that {label}": pair(*sides)
        for label, *sides in zip(_SUBMISSIONS, full, empty, strict=True)
    }


def report(size):
    def whole_run(size):
        return in_the_core(size) | for_a_client(size)

    title = f"One submission on {size.nodes:,} nodes"
    compare(title, ("A full queue", "An empty one", "Ratio"), whole_run, size)
