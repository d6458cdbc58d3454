"""Rows of styled text: fitting them to a screen, and drawing them there or as an image."""

import re
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

from rich.cells import cell_len, set_cell_size

from nvl.cli.render.output import Styled, render, styled

Row = list[Styled]

#: To the second screen and back, with the cursor hidden and long lines cut meanwhile.
ENTER, LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"

_INKS = {
    None: "#d0d4da",
    "red": "#ff6b68",
    "bright_red": "#ff3b38",
    "green": "#7bd88f",
    "yellow": "#f2cf66",
    "blue": "#7aa7ff",
    "magenta": "#d99bff",
    "cyan": "#62d6e8",
}
_LETTER_WIDTH, _LINE_HEIGHT, _MARGIN = 8.4, 18, 12
#: Where a row may be broken, best first. A number stays with the word before it, as in "Xid 79".
_BREAKS = re.compile(r"(?<=\S)(?=  | \D)"), re.compile(r"(?<=\S)(?= )")
_CUT, _INDENT = Styled("\u2026"), Styled("    ")


def row(*parts: object) -> Row:
    return [styled(part)._replace(text=styled(part).text.replace("\t", " ")) for part in parts]


def width_of(parts: Row) -> int:
    return sum(cell_len(part.text) for part in parts)


def clip(parts: Row, width: int) -> Row:
    """A row that is too long loses whole words, and ends in an ellipsis."""
    parts = _trimmed(parts)
    if width_of(parts) <= width:
        return parts
    at = _break(parts, width - 2)
    # The space shows that the last word is whole.
    return [*_span(parts, 0, at + (_text(parts)[at] == " " and width > 1)), _CUT]


def fold(rows: Iterable[Row], width: int) -> list[Row]:
    """A row that is too long goes on below, indented."""
    folded = []
    for parts in map(_trimmed, rows):
        while width_of(parts) > width > 2 * len(_INDENT.text):
            at, text = _break(parts, width), _text(parts)
            folded.append(_span(parts, 0, at))
            parts = [_INDENT, *_span(parts, len(text) - len(text[at:].lstrip(" ")), len(text))]
        folded.append(parts)
    return folded


def _break(parts: Row, width: int) -> int:
    """How many characters to keep. Only a word that fills the row is broken."""
    text = _text(parts)
    most = max(0, min(len(text), width))
    while most and cell_len(text[:most]) > width:
        most -= 1
    for pattern in _BREAKS:
        if places := [at for found in pattern.finditer(text) if (at := found.start()) <= most]:
            return places[-1]
    return most


def _text(parts: Row) -> str:
    return "".join(part.text for part in parts)


def _trimmed(parts: Row) -> Row:
    return _span(parts, 0, len(_text(parts).rstrip(" ")))


def _span(parts: Row, start: int, end: int) -> Row:
    kept, at = [], 0
    for part in parts:
        if text := part.text[max(0, start - at) : max(0, end - at)]:
            kept.append(part._replace(text=text))
        at += len(part.text)
    return kept


def aligned(rows: Iterable[Sequence[object]], gap: int = 2) -> list[Row]:
    cells = [row(*each) for each in rows]
    widths = [max(cell_len(cell.text) for cell in column) for column in zip(*cells, strict=True)]
    return [
        [c._replace(text=set_cell_size(c.text, w + gap)) for c, w in zip(each, widths, strict=True)]
        for each in cells
    ]


def in_columns(rows: Sequence[Row], width: int, gap: int = 2) -> list[Row]:
    """As many side by side as fit, read from left to right."""
    each = max(map(width_of, rows), default=0) + gap
    across = max(1, (width + gap) // each)
    padded = [[*parts, Styled(" " * (each - width_of(parts)))] for parts in rows]
    starts = range(0, len(rows), across)
    return [[part for parts in padded[at : at + across] for part in parts] for at in starts]


def redraw(rows: Sequence[Row]) -> str:
    """Over the last screen, so that nothing flickers."""
    return "\x1b[H" + "\n".join("\x1b[2K" + "".join(map(render, each)) for each in rows) + "\x1b[J"


def svg(rows: Sequence[Row], columns: int) -> str:
    width = round(columns * _LETTER_WIDTH) + 2 * _MARGIN
    height = len(rows) * _LINE_HEIGHT + 2 * _MARGIN
    root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    root.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    root.attrib |= {"font-family": "monospace", "font-size": "14", "xml:space": "preserve"}
    ElementTree.SubElement(root, "rect", width="100%", height="100%", rx="6", fill="#16191f")
    for number, parts in enumerate(rows):
        line = ElementTree.SubElement(root, "text", y=str(_MARGIN + 14 + number * _LINE_HEIGHT))
        line.tail, column = "\n", 0
        for part in parts:
            if part.text.strip():
                x, ink = f"{_MARGIN + column * _LETTER_WIDTH:.1f}", _INKS.get(part.colour)
                span = ElementTree.SubElement(line, "tspan", x=x, fill=ink or _INKS[None])
                span.attrib |= {"font-weight": "bold"} if part.bold else {}
                span.text = part.text.rstrip().translate({0xFFFE: "?", 0xFFFF: "?"})
            column += cell_len(part.text)
    return ElementTree.tostring(root, encoding="unicode") + "\n"
