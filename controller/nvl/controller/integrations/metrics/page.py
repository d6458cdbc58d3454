"""Prometheus's text format, for the series that grow with the fleet.

prometheus_client makes an object of each sample and writes them all in one go, which would hold up
the loop for seconds at a million series.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_LINES_PER_PIECE = 2048


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    help: str

    @property
    def header(self) -> str:
        kind = "counter" if self.name.endswith("_total") else "gauge"
        return f"# HELP {self.name} {self.help}\n# TYPE {self.name} {kind}\n"


def labels(**pairs: object) -> str:
    return ",".join(f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in pairs.items())


class Page:
    def __init__(self) -> None:
        self._lines: defaultdict[Metric, list[str]] = defaultdict(list)

    def add(self, metric: Metric, value: float, *labelled: str) -> None:
        """Each of `labelled` is made by `labels`."""
        braces = f"{{{','.join(labelled)}}}" if labelled else ""
        self._lines[metric].append(f"{metric.name}{braces} {+value}\n")

    def pieces(self) -> Iterator[str]:
        for metric, lines in self._lines.items():
            yield metric.header
            for start in range(0, len(lines), _LINES_PER_PIECE):
                yield "".join(lines[start : start + _LINES_PER_PIECE])
