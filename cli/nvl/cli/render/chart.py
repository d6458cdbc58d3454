"""Drawing line charts as SVG. Each is built as a tree, so a label can never become markup."""

from collections.abc import Callable, Mapping, Sequence
from math import ceil, floor, log10
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from nvl.common.text import printable

_WIDTH, _HEIGHT = 760, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 96, 620, 48, 384
_LEGEND_ROW = 20
# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes help in print.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
_DASHES = ("none", "8 3", "none", "3 3", "10 3 2 3")


class Axis(NamedTuple):
    title: str
    label: Callable[[float], str]


def line_chart(
    title: str,
    x: Axis,
    y: Axis,
    lines: Mapping[str, Sequence[tuple[float, float]]],
    marks: Sequence[float] = (),
) -> str:
    """Both axes start at zero. Each of `marks` is an upright line at that x."""
    points = [point for line in lines.values() for point in line]
    x_ticks, y_ticks = (_ticks(max(values)) for values in zip(*points, strict=True))

    def across(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / x_ticks[-1], 1)

    def up(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / y_ticks[-1], 1)

    height = max(_HEIGHT, _TOP + _LEGEND_ROW * (len(lines) + 1))
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {height}")
    svg.attrib |= {"role": "img", "font-family": "sans-serif", "font-size": "13"}
    _add(svg, "title", title)
    _add(svg, "rect", width=_WIDTH, height=height, fill="white")
    _add(svg, "text", title, x=_LEFT, y=28, font_size=16, font_weight="bold")
    for tick in y_ticks:
        _add(svg, "line", x1=_LEFT, x2=_RIGHT, y1=up(tick), y2=up(tick), stroke="#ddd")
        _add(svg, "text", y.label(tick), x=_LEFT - 8, y=up(tick) + 4, text_anchor="end")
    for tick in x_ticks:
        _add(svg, "text", x.label(tick), x=across(tick), y=_BOTTOM + 20, text_anchor="middle")
    _add(svg, "text", x.title, x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 44, text_anchor="middle")
    turn = f"translate(18 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    _add(svg, "text", y.title, transform=turn, text_anchor="middle")
    for mark in map(across, marks):
        _add(svg, "line", x1=mark, x2=mark, y1=_TOP, y2=_BOTTOM, stroke="#999")
    for index, (name, line) in enumerate(lines.items()):
        colour, dashes = _COLOURS[index % len(_COLOURS)], _DASHES[index % len(_DASHES)]
        pen = _add(svg, "g", fill="none", stroke=colour, stroke_width=2, stroke_dasharray=dashes)
        _add(pen, "polyline", points=" ".join(f"{across(a)},{up(b)}" for a, b in line))
        row = _TOP + _LEGEND_ROW * index
        _add(pen, "line", x1=_RIGHT + 16, x2=_RIGHT + 44, y1=row, y2=row)
        _add(svg, "text", name, x=_RIGHT + 52, y=row + 4)
    return tostring(svg, encoding="unicode") + "\n"


def _ticks(largest: float) -> list[float]:
    """Round values from zero to at least `largest`."""
    rough = largest / 6 or 1
    power = 10.0 ** floor(log10(rough))
    step = next(n * power for n in (1, 2, 5, 10) if n * power >= rough)
    return [n * step for n in range(max(1, ceil(largest / step - 1e-9)) + 1)]


def _add(parent: Element, tag: str, text: str = "", **attributes: object) -> Element:
    spelt = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, spelt)
    element.text = printable(text)
    return element
