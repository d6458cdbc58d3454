"""Tables of counters and gauges, and their packed form in telemetry.proto."""

import functools
from array import array
from dataclasses import dataclass

from nvl.proto.v1 import telemetry_pb2

#: The value is unsupported or could not be read.
MISSING = 2**64 - 1
#: The counter is stuck at its maximum.
BLIND = 2**64 - 2

#: NVML's clock event bits that slow a GPU. Its power cap is left out: every busy GPU sits at it.
SLOWDOWNS = {
    0x8: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
#: The values of a link's `state` in which it works: active, and asleep.
LINK_UP = (1, 2)

#: Of the GPUs' history that a node keeps.
HISTORY_SECONDS, HISTORY_STEP_SECONDS = 3600, 30
MAX_HISTORY_SAMPLES = 2048

MAX_ROWS = 1024
MAX_COLUMNS = 64
_MAX_NAME_LENGTH = 64


@dataclass(frozen=True, slots=True)
class Table:
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    #: Row by row. x86-64 and aarch64 are little-endian, as the wire format is.
    values: "array[int]"
    read_at_seconds: float

    def row(self, index: int) -> dict[str, int]:
        """One row by column name, without the missing values."""
        width = len(self.columns)
        values = self.values[index * width : (index + 1) * width]
        return {
            name: value
            for name, value in zip(self.columns, values, strict=True)
            if value != MISSING
        }

    def column(self, name: str) -> "array[int]":
        return self.values[self.columns.index(name) :: len(self.columns)]

    def same_shape(self, other: "Table") -> bool:
        return self.rows == other.rows and self.columns == other.columns


def pack(table: Table, previous: Table | None) -> telemetry_pb2.Table:
    """`previous` is the same table as last sent on this stream."""
    packed = telemetry_pb2.Table(
        read_at_seconds=table.read_at_seconds, values=table.values.tobytes()
    )
    if previous is None or not table.same_shape(previous):
        packed.layout.CopyFrom(telemetry_pb2.Layout(rows=table.rows, columns=table.columns))
    return packed


@functools.lru_cache(maxsize=64)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """Most of a fleet has the same layouts."""
    return names


def unpack(packed: telemetry_pb2.Table, previous: Table | None) -> Table:
    """Raises ValueError for a malformed table."""
    if packed.HasField("layout"):
        rows, columns = tuple(packed.layout.rows), tuple(packed.layout.columns)
        if len(rows) > MAX_ROWS or len(columns) > MAX_COLUMNS:
            raise ValueError(f"a table has over {MAX_ROWS} rows or {MAX_COLUMNS} columns")
        if not all(0 < len(name) <= _MAX_NAME_LENGTH for name in rows + columns):
            raise ValueError(f"a row or column name is empty or over {_MAX_NAME_LENGTH} long")
        rows, columns = _shared(rows), _shared(columns)
    elif previous is not None:
        rows, columns = previous.rows, previous.columns
    else:
        raise ValueError("a table came before its layout")
    if len(packed.values) != 8 * len(rows) * len(columns):
        raise ValueError("a table's values do not fill its layout")
    if not abs(packed.read_at_seconds) < 1e12:
        raise ValueError("a table's time is not a usable number")
    return Table(rows, columns, array("Q", packed.values), packed.read_at_seconds)
