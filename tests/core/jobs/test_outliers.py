"""Stragglers are found among uneven jobs, as in the benchmark."""

from tests.bench import stragglers
from tests.bench.suspects import shares


def test_uneven_jobs_name_next_to_no_wrong_node_and_most_slow_ones():
    ours, slowest = stragglers.measure(range(200))
    assert shares(ours)[0] > 0.97
    assert shares(ours)[1] > max(0.8, shares(slowest)[1])
