"""Reading a CSV inventory of host cables, as a person or a spreadsheet saves it."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from nvl.scaleout.cabling.wiring import BadCabling, HostLink, Wiring, checked_name, identity

_HEADINGS = {
    "node": ("node", "nodename", "host", "hostname", "server"),
    "nic": ("nic", "nicname", "device", "hca", "interface"),
    "guid": ("guid", "nodeguid", "portguid", "nicguid"),
    "leaf": ("leaf", "leafname", "leafswitch", "switch", "switchname"),
    "leaf_port": ("leafport", "switchport"),
    "rail": ("rail",),
    "plane": ("plane",),
}
_COLUMNS = {heading: column for column, headings in _HEADINGS.items() for heading in headings}
_MOST_TITLE_LINES = 50
_BLANKS = {"", "-", "n/a", "na", "#n/a", "null", "none", "nan"}


class Header(NamedTuple):
    line: int
    delimiter: str
    #: Empty for a column that means nothing here.
    columns: list[str]

    @property
    def is_complete(self) -> bool:
        named = set(self.columns)
        return "leaf" in named and ("guid" in named or {"node", "nic"} <= named)

    @property
    def width(self) -> int:
        """The fewest cells that a row can have."""
        return max(place for place, column in enumerate(self.columns) if column) + 1


def find_header(lines: list[str]) -> Header | None:
    """A title can hold some of the headings' words, so a complete header is preferred."""
    found = []
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            columns = _columns(next(csv.reader([line[:4096]], delimiter=delimiter), []))
            if len(set(columns) - {""}) >= 2:
                found.append(Header(number, delimiter, columns))
    return max(found, key=lambda header: header.is_complete, default=None)


def read_inventory(text: str, header: Header) -> Wiring:
    named = [column for column in header.columns if column]
    if not header.is_complete:
        raise BadCabling(
            "an inventory needs the columns leaf, and guid or node and nic", header.line
        )
    if twice := next((column for column in named if named.count(column) > 1), None):
        raise BadCabling(f"two columns give the {twice}; remove one", header.line)
    wiring = Wiring()
    seen: dict[tuple[str, str, int], tuple[int, HostLink]] = {}
    for line, cells in _rows(text, header):
        link = _link(cells, line)
        first_line, first = seen.setdefault(identity(link), (line, link))
        if first != link:
            raise BadCabling(f"this port is also on line {first_line}, with other values", line)
        wiring.switches.setdefault(link.switch, cells["leaf"])
    wiring.hosts = [link for _, link in seen.values()]
    if not wiring.hosts:
        raise BadCabling("the inventory has no rows below its header", header.line)
    if header.columns[-1] == "leaf" and not text.endswith("\n"):
        _refuse_half_a_name(wiring, line)
    wiring.set_loops_apart()
    return wiring


def _refuse_half_a_name(wiring: Wiring, line: int) -> None:
    """A file that is cut off in its last cell still has whole rows, and a leaf that is not real."""
    *others, last = (link.switch for link in wiring.hosts)
    if last not in others and any(other.startswith(last) for other in others):
        cause = f"the leaf {last!r} looks cut off; if it is whole, end the file with a newline"
        raise BadCabling(cause, line)


def _rows(text: str, header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    for line, row in _records(text, header):
        is_comment = bool(row) and row[0].startswith(("#", "```"))
        if is_comment or not "".join(row).strip() or _columns(row) == header.columns:
            continue
        if len(row) < header.width:
            cause = f"{len(row)} of {header.width} cells; the row is cut off, or is no cable"
            raise BadCabling(cause, line)
        if "".join(row[len(header.columns) :]).strip():
            cause = f"more cells than headings; quote a value that holds {header.delimiter!r}"
            raise BadCabling(cause, line)
        cells = zip(header.columns, row, strict=False)
        yield line, {column: _cell(cell, line) for column, cell in cells if column}


def _records(text: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each with its first line. A quoted note may run over lines, but not over other cables."""
    lines = text.split("\n")[header.line :]
    # Only a quote that never closes takes the extra line into its record.
    ended = (f"{line}\n" for line in (*lines, ""))
    reader = csv.reader(ended, delimiter=header.delimiter, skipinitialspace=True)
    while (start := reader.line_num) < len(lines):
        line = header.line + start + 1
        try:
            row = next(reader)
        except csv.Error as error:
            raise BadCabling(f"not valid CSV ({error}); look for a stray quote", line) from None
        if reader.line_num > len(lines):
            raise BadCabling("a quote opens and never closes; remove it, or close it", line)
        taken = lines[start : reader.line_num]
        if len(taken) > 1 and sum(_looks_like_a_cable(one, header) for one in taken) > 1:
            last = header.line + reader.line_num
            cause = f"a quote opens here and closes on line {last}, which hides the rows between"
            raise BadCabling(f"{cause}; remove it, or close it", line)
        yield line, row


def _looks_like_a_cable(line: str, header: Header) -> bool:
    """Prose has commas too, but seldom a digit just where a NIC's name or GUID would be."""
    cells = line.split(header.delimiter)
    pairs = zip(header.columns, cells, strict=False)
    port = "".join(cell for column, cell in pairs if column in ("nic", "guid"))
    return len(cells) >= header.width and any(map(str.isdigit, port))


def _columns(headings: list[str]) -> list[str]:
    return [_COLUMNS.get(re.sub(r"[\W_]", "", heading.lower()), "") for heading in headings]


def _cell(cell: str, line: int) -> str:
    # Text pasted from a web page brings invisible characters with it.
    shown = cell if cell.isascii() else (c for c in cell if unicodedata.category(c) != "Cf")
    text = checked_name("".join(shown), line)
    if '"' in text:
        raise BadCabling(f"{text!r} has a stray quote; remove it", line)
    return "" if text.lower() in _BLANKS else text


def _link(cells: dict[str, str], line: int) -> HostLink:
    node, nic, guid = (cells.get(column, "") for column in ("node", "nic", "guid"))
    if not cells["leaf"] or not (guid or (node and nic)):
        raise BadCabling("a row needs a leaf, and a guid or a node and a nic", line)
    digits = re.sub(r"^'?(0x)?|[:-]", "", guid.lower())
    # Tools drop leading zeros, but a vendor's prefix has at most three.
    if guid and not re.fullmatch(r"[0-9a-f]{13,16}", digits):
        cause = f"{guid!r} is not a GUID of 16 hexadecimal digits; store that column as text"
        raise BadCabling(cause, line)
    number = re.search(r"/([0-9]{1,3})$", nic)
    return HostLink(
        cells["leaf"].lower(),
        # A spreadsheet may save the port 12 as 12.0.
        re.sub(r"^([0-9]+)[.,]0+$", r"\1", cells.get("leaf_port", "")),
        digits.zfill(16) if guid else "",
        int(number[1]) if number else 1,
        node,
        nic,
        rail=_number(cells, "rail", line),
        plane=_number(cells, "plane", line),
    )


def _number(cells: dict[str, str], column: str, line: int) -> int | None:
    if not (text := cells.get(column)):
        return None
    prefix = f"(?:(?:{column}|{column[0]})[ _-]?)?"
    if found := re.fullmatch(prefix + r"([0-9]{1,3})(?:[.,]0+)?", text.lower()):
        return int(found[1])
    raise BadCabling(f"the {column} {text!r} is not a whole number from 0 to 999", line)
