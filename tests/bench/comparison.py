"""Figures beside their peers', over several whole runs, as rows for the manual's tables."""

import math
import statistics
from typing import NamedTuple


class Size(NamedTuple):
    """Of a benchmark that is repeated."""

    runs: int = 3
    racks: int = 128
    #: The share that it takes of its usual jobs, faults and seconds.
    share: float = 1

    @property
    def nodes(self):
        return 18 * self.racks

    def scaled(self, count):
        return math.ceil(count * self.share)


#: Only shows that a benchmark works.
TINY = Size(1, 12, 0.1)


class Pair(NamedTuple):
    """One run's figures. `peer` is None where nothing compares."""

    ours: float
    peer: float | None = None
    unit: str = " s"


def pair(ours, peer=None):
    return Pair(statistics.median(ours), peer and statistics.median(peer))


def _figure(value):
    """Two significant digits, since a second run reproduces no more."""
    places = 1 - math.floor(math.log10(float(f"{value:.2g}"))) if value else 0
    return f"{round(value, places):,.{max(0, places)}f}"


def ranged(values, unit=""):
    if unit == " s" and statistics.median(values) < 1:
        return ranged([each * 1e3 for each in values], " ms")
    middle, low, high = (_figure(pick(values)) for pick in (statistics.median, min, max))
    return f"{middle}{unit} ({low} to {high})"


def multiple(ratios):
    return ranged(ratios, " times")


def contest(ratios):
    """A side wins only if it won every run."""
    if min(ratios) > 1:
        return f"**{multiple(ratios)} slower**"
    if max(ratios) < 1:
        return f"{multiple([1 / ratio for ratio in ratios])} faster"
    return f"no clear winner: {multiple(ratios)} as long"


def table(heads, runs, judge):
    """Each of `runs` has a `Pair` by label. A ratio, ours to the peer's, is taken within a run."""
    rows = [("Figure", *heads)]
    for label in runs[0]:
        ours, peers, (unit, *_) = zip(*(run[label] for run in runs), strict=True)
        compared = "", ""
        if None not in peers:
            # Counts have no unit, and no ratio, since they may be 0.
            ratios = unit and [mine / theirs for mine, theirs in zip(ours, peers, strict=True)]
            compared = ranged(peers, unit), ratios and judge(ratios)
        rows.append((label, ranged(ours, unit), *compared))
    head, *body = (f"| {' | '.join(cells)} |" for cells in rows)
    return "\n".join([head, "|---|---|---|---|", *body])


def compare(title, heads, whole_run, size, judge=multiple):
    print(f"\n{title}; whole runs: {size.runs}\n", flush=True)
    print(table(heads, [whole_run(size) for _ in range(size.runs)], judge), flush=True)
