"""A heat map of racks or nodes by rails, as rows for a terminal and as an SVG file."""

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from nvl.cli.render.output import Styled, line, table
from nvl.common.text import printable, shorten

#: By rack or node, a share from 0 to 1 for each rail, or None where nothing was measured.
Rows = Mapping[str, Sequence[float | None]]


class _Scale(NamedTuple):
    title: str
    #: Where each shade but the first begins. The last two are near the default thresholds.
    steps: tuple[float, float, float, float]
    decimals: int


class _Shade(NamedTuple):
    #: So that the map can be read without colour.
    mark: str
    colour: str | None
    fill: str
    ink: str


_SCALES = {
    "use": _Scale("Mean use of the link rate", (0.2, 0.6, 0.85, 0.95), 0),
    "loss": _Scale("Worst packet loss", (1e-5, 5e-5, 1e-4, 1e-3), 3),
    "stall": _Scale("Worst share of time stalled", (0.02, 0.1, 0.2, 0.5), 0),
}
_SHADES = (
    _Shade(" ", None, "#fdf6e8", "#222"),
    _Shade(".", None, "#fbdba7", "#222"),
    _Shade(":", "yellow", "#f5a35c", "#222"),
    _Shade("*", "red", "#cf4527", "#fff"),
    _Shade("#", "bright_red", "#7d1016", "#fff"),
)
_NO_DATA = _Shade(" ", None, "#dcdfe3", "#555")
_CELL_WIDTH, _CELL_HEIGHT, _LETTER_WIDTH, _MARGIN = 96, 22, 8, 16


def draw(metric: str, rails: Sequence[int], rows: Rows) -> None:
    if not rows:
        line("No port is being watched.")
        return
    table([], terminal_rows(metric, rails, rows))
    line()
    line(legend(metric))


def terminal_rows(metric: str, rails: Sequence[int], rows: Rows) -> list[list[Styled]]:
    """For `output.table`, with the headings as the first row."""
    scale = _SCALES[metric]
    lines = [[Styled(""), *(Styled(f"RAIL {rail}", bold=True) for rail in rails)]]
    for name, values in rows.items():
        cells = ((_shade(scale, value), _text(scale, value)) for value in values)
        lines.append(
            [Styled(name), *(Styled(f"{s.mark} {text:>4}", s.colour) for s, text in cells)]
        )
    return lines


def legend(metric: str) -> str:
    scale = _SCALES[metric]
    marks = [f"{shade.mark} {text}" for shade, text in _keys(scale)[1:-1]]
    return "   ".join([f"{scale.title}:", *marks, "- no data"])


def svg(metric: str, rails: Sequence[int], rows: Rows) -> str:
    scale = _SCALES[metric]
    # XML has no way to write these two, which `printable` lets through.
    names = [shorten(printable(name), 64).translate({0xFFFE: "?", 0xFFFF: "?"}) for name in rows]
    left, top = 2 * _MARGIN + _LETTER_WIDTH * max(map(len, names), default=0), 3 * _CELL_HEIGHT
    keys, bottom = _keys(scale), top + _CELL_HEIGHT * (len(rows) + 1)
    width = left + _CELL_WIDTH * max(len(rails), len(keys)) + _MARGIN
    height = bottom + _CELL_HEIGHT + _MARGIN
    root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    root.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    root.attrib |= {"font-family": "monospace", "font-size": "12"}

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        spelt = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        ElementTree.SubElement(root, tag, spelt).text = text

    def cell(column: int, y: int, text: str, shade: _Shade | None) -> None:
        x, ink = left + column * _CELL_WIDTH, shade.ink if shade else "#222"
        if shade:
            add("rect", x=x, y=y, width=_CELL_WIDTH - 2, height=_CELL_HEIGHT - 2, fill=shade.fill)
        add("text", text, x=x + _CELL_WIDTH // 2, y=y + 14, fill=ink, text_anchor="middle")

    add("title", scale.title)
    add("rect", width=width, height=height, fill="#fff")
    add("text", scale.title, x=_MARGIN, y=_MARGIN + 12, font_size=15, font_weight="bold")
    for column, rail in enumerate(rails):
        cell(column, top - _CELL_HEIGHT, f"rail {rail}", None)
    for row, (name, values) in enumerate(zip(names, rows.values(), strict=True)):
        y = top + row * _CELL_HEIGHT
        add("text", name, x=_MARGIN, y=y + 14)
        for column, value in enumerate(values):
            cell(column, y, _text(scale, value), _shade(scale, value))
    for column, (shade, text) in enumerate(keys):
        cell(column, bottom, text, shade)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def _keys(scale: _Scale) -> list[tuple[_Shade, str]]:
    texts = [f"< {_text(scale, scale.steps[0])}", *(f">= {_text(scale, s)}" for s in scale.steps)]
    return [*zip(_SHADES, texts, strict=True), (_NO_DATA, "no data")]


def _shade(scale: _Scale, value: float | None) -> _Shade:
    """By the figure as it is shown, so that the two never disagree."""
    if value is None:
        return _NO_DATA
    return _SHADES[bisect.bisect_right(scale.steps, round(value, scale.decimals + 2))]


def _text(scale: _Scale, value: float | None) -> str:
    return "-" if value is None else f"{value:.{scale.decimals}%}"
