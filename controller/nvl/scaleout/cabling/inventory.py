"""Reading a CSV inventory of host cables, as a person or a spreadsheet saves it."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nvl.common import csv_rows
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
_BLANKS = {"", "-", "n/a", "na", "#n/a", "null", "none", "nan"}


class Header(NamedTuple):
    written: csv_rows.Header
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
    headers = (Header(each, _columns(each.headings)) for each in csv_rows.possible_headers(lines))
    found = [header for header in headers if len(set(header.columns) - {""}) >= 2]
    return max(found, key=lambda header: header.is_complete, default=None)


def read_inventory(text: str, header: Header) -> Wiring:
    named = [column for column in header.columns if column]
    if not header.is_complete:
        raise BadCabling(
            "an inventory needs the columns leaf and guid, or else leaf, node and nic",
            header.written.line,
        )
    if twice := next((column for column in named if named.count(column) > 1), None):
        raise BadCabling(f"two columns give the {twice}; remove one", header.written.line)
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
        raise BadCabling("the inventory has no rows below its header", header.written.line)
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
    def are_cables(lines: Sequence[str]) -> bool:
        return sum(_looks_like_a_cable(line, header) for line in lines) > 1

    # A note such as `"spare" one` is no reason to refuse the file.
    rows = csv_rows.rows_below(text.split("\n"), header.written, are_cables, strict=False)
    for line, row, problem in rows:
        if problem:
            raise BadCabling(problem, line)
        is_comment = bool(row) and row[0].startswith(("#", "```"))
        if is_comment or not "".join(row).strip() or _columns(row) == header.columns:
            continue
        if len(row) < header.width:
            cause = f"{len(row)} of {header.width} cells; the row is cut off, or is not a cable"
            raise BadCabling(cause, line)
        if "".join(row[len(header.columns) :]).strip():
            cause = (
                f"more cells than headings; quote a value that holds {header.written.delimiter!r}"
            )
            raise BadCabling(cause, line)
        cells = zip(header.columns, row, strict=False)
        yield line, {column: _cell(cell, line) for column, cell in cells if column}


def _looks_like_a_cable(line: str, header: Header) -> bool:
    """Prose has commas too, but seldom a digit just where a NIC's name or GUID would be."""
    cells = line.split(header.written.delimiter)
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
        raise BadCabling("a row needs a leaf and a guid, or else a leaf, a node and a nic", line)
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
