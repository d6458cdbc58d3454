"""How the benchmarks turn several runs into a row."""

import pytest

from tests.bench.comparison import Pair, contest, table


@pytest.mark.parametrize(
    ("runs", "cells"),
    [
        (
            [(0.001, 0.004), (0.002, 0.2), (0.0104, 0.0208)],
            "2.0 ms (1.0 to 10) | 21 ms (4.0 to 200) | 4.0 times (2.0 to 100) faster",
        ),
        (
            [(3, 1), (4, 2)],
            "3.5 s (3.0 to 4.0) | 1.5 s (1.0 to 2.0) | **2.5 times (2.0 to 3.0) slower**",
        ),
        (
            [(1, 2), (1, 2), (3, 2)],
            "1.0 s (1.0 to 3.0) | 2.0 s (2.0 to 2.0) | "
            "no clear winner: 0.50 times (0.50 to 1.5) as long",
        ),
    ],
)
def test_a_ratio_is_taken_within_each_run_and_a_loss_is_shown(runs, cells):
    shown = table(("ours", "theirs", "we are"), [{"it": Pair(*run)} for run in runs], contest)
    assert shown.splitlines()[-1] == f"| it | {cells} |"
