"""Drawing a node's GPUs over time: a row of bars for each figure and GPU."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from math import ceil
from statistics import fmean
from typing import NamedTuple

from nvl.cli.render.output import BARS, Data, heading, moment, table
from nvl.common.tables import HISTORY_STEP_SECONDS

_MOST_BARS = 60


class _Figure(NamedTuple):
    title: str
    field: str
    unit: str
    #: How steps that share a bar become one.
    merge: Callable[[Sequence[float]], float] = fmean
    per_unit: float = 1
    #: The least value that the tallest bar stands for.
    top: float = 1


_FIGURES = (
    _Figure("Use", "utilization_percent", "%", top=100),
    _Figure("Memory", "memory_used_mib", " GiB", max, 1024),
    _Figure("Temperature", "temperature_celsius", " C", max, top=100),
    _Figure("Power", "power_watts", " W"),
    _Figure("Clock", "clock_mhz", " MHz", min),
    _Figure("NVLink sent", "nvlink_sent_megabytes_per_second", " GB/s", per_unit=1000),
    _Figure("Throttled", "throttled_percent", "%", top=100),
)


def draw(title: str, samples: list[Data]) -> None:
    """Bars start at zero. A gap is a time with no reading."""
    times = [datetime.fromisoformat(sample["at"]).timestamp() for sample in samples]
    start, steps = min(times), (max(times) - min(times)) // HISTORY_STEP_SECONDS + 1
    bar_seconds = HISTORY_STEP_SECONDS * ceil((steps - 1) / _MOST_BARS or 1)
    places = [int((at - start) // bar_seconds) for at in times]
    heading(f"{title}, from {moment(samples[0]['at'])}; each bar is {bar_seconds} s")
    rows = []
    for figure in _FIGURES:
        by_gpu: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for place, sample in zip(places, samples, strict=True):
            if sample[figure.field] is not None:
                by_gpu[sample["gpu"]][place].append(sample[figure.field])
        top = max((max(values) for own in by_gpu.values() for values in own.values()), default=0)
        if top or figure.field != "throttled_percent":
            rows += [
                (figure.title, f"GPU {gpu}", *_row(figure, own, max(places) + 1, top))
                for gpu, own in sorted(by_gpu.items())
            ]
    table([], rows, "  ")


def _row(figure: _Figure, values: dict[int, list[float]], width: int, top: float) -> list[str]:
    merged = {place: figure.merge(own) for place, own in values.items()}
    scale = (len(BARS) - 1) / max(top, figure.top)
    bars = "".join(BARS[round(merged[n] * scale)] if n in merged else " " for n in range(width))
    least, most = (f"{pick(merged.values()) / figure.per_unit:,.0f}" for pick in (min, max))
    return [bars, f"{most}{figure.unit}" if least == most else f"{least} to {most}{figure.unit}"]
