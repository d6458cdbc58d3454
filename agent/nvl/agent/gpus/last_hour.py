"""The GPUs' last hour, in steps of half a minute. It is saved, so that it outlasts a crash."""

import contextlib
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from nvl.agent import state
from nvl.common.tables import (
    HISTORY_SECONDS,
    HISTORY_STEP_SECONDS,
    MAX_HISTORY_SAMPLES,
    SLOWDOWNS,
    Table,
)
from nvl.proto.v1.hardware_pb2 import GpuSample

_UNKNOWN = 2**32 - 1
_SLOWED = sum(SLOWDOWNS)


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


#: By field of GpuSample: its column, how a step's readings become one, and the field's unit. After
#: the time and the GPU, this is also the stored order.
_FIELDS: dict[str, tuple[str, Callable[[Sequence[float]], float], float]] = {
    "utilization_percent": ("utilization_percent", _mean, 1),
    "power_watts": ("power_milliwatts", _mean, 1e3),
    "nvlink_sent_megabytes_per_second": ("nvlink_rate", _mean, 1e6),
    "memory_used_mib": ("memory_used_bytes", max, 2**20),
    "temperature_celsius": ("temperature_celsius", max, 1),
    "clock_mhz": ("clock_mhz", min, 1),
    "throttled_percent": ("is_slowed", _mean, 0.01),
}
_WIDTH = 2 + len(_FIELDS)


class LastHour:
    def __init__(self, path: Path, clock: Callable[[], float] = time.time) -> None:
        self._path, self._clock = path, clock
        #: The steps that have ended, row after row.
        self._rows = array("I")
        with contextlib.suppress(TypeError, OverflowError):
            stored = array("I", (state.load(path) or {}).get("rows", ()))
            self._rows = stored[len(stored) % _WIDTH :]
        #: When the present step began, and its tables. The first may be the last step's last.
        self._began = 0
        self._tables: list[Table] = []
        self._carried = 0

    def add(self, table: Table) -> None:
        began = int(self._clock()) // HISTORY_STEP_SECONDS * HISTORY_STEP_SECONDS
        if began != self._began and self._tables:
            self._rows, self._tables, self._carried = self._all_rows(), self._tables[-1:], 1
            self.save()
        self._began = began
        self._tables.append(table)

    def save(self) -> None:
        # A full or read-only disk has a finding of its own.
        with contextlib.suppress(OSError):
            state.save(self._path, {"rows": self._all_rows().tolist()})

    def samples(self) -> Iterator[GpuSample]:
        rows = self._all_rows()
        for start in range(0, len(rows), _WIDTH):
            at, gpu, *values = rows[start : start + _WIDTH]
            sample = GpuSample(gpu=gpu)
            sample.at.seconds = at
            for name, value in zip(_FIELDS, values, strict=True):
                if value != _UNKNOWN:
                    setattr(sample, name, value)
            yield sample

    def _all_rows(self) -> "array[int]":
        rows, oldest = self._rows, self._clock() - HISTORY_SECONDS
        expired = next((n for n, at in enumerate(rows[::_WIDTH]) if at >= oldest), len(rows))
        rows = rows[expired * _WIDTH :]
        for gpu, readings in self._readings().items() if self._began >= oldest else ():
            rows.extend((self._began, int(gpu)))
            for column, merge, unit in _FIELDS.values():
                known = [reading[column] for reading in readings if column in reading]
                rows.append(min(round(merge(known) / unit), _UNKNOWN) if known else _UNKNOWN)
        return rows[-MAX_HISTORY_SAMPLES * _WIDTH :]

    def _readings(self) -> dict[str, list[dict[str, float]]]:
        """Of the present step, by GPU."""
        readings: dict[str, list[dict[str, float]]] = defaultdict(list)
        sent: dict[str, tuple[float, float]] = {}
        for position, table in enumerate(self._tables):
            for index, gpu in enumerate(table.rows):
                row: dict[str, float] = dict(table.row(index))
                if "clock_events" in row:
                    row["is_slowed"] = bool(int(row["clock_events"]) & _SLOWED)
                if (total := row.get("nvlink_tx_bytes")) is not None:
                    before, then = sent.get(gpu, (total, table.read_at_seconds))
                    if (seconds := table.read_at_seconds - then) > 0 and total >= before:
                        row["nvlink_rate"] = (total - before) / seconds
                    sent[gpu] = total, table.read_at_seconds
                if position >= self._carried:
                    readings[gpu].append(row)
        return readings
