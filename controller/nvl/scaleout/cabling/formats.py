"""Telling which kind of cabling file a text is, and reading it."""

import re

from nvl.scaleout.cabling import captures, inventory, lldp
from nvl.scaleout.cabling.wiring import BadCabling, Wiring

MAX_LINES = 1_000_000
# The tools' own lines are far shorter.
_MAX_LINE_LENGTH = 512
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]|\x1b\][^\x07\n]{0,256}\x07|\ufeff")


def parse(text: str, node: str) -> Wiring:
    """`node` is whose neighbours they are, if the text is LLDP. Raises `BadCabling`."""
    if "\0" in text[:4096]:
        raise BadCabling("this is not text; if it is a spreadsheet, save it as CSV", 1)
    if text.count("\n") > MAX_LINES:
        raise BadCabling(f"over the limit of {MAX_LINES:,} lines")
    text = _TERMINAL_CODES.sub("", text).replace("\N{NO-BREAK SPACE}", " ").replace("\r", "")
    raw = text.split("\n")
    lines = [
        (number, stripped[:_MAX_LINE_LENGTH])
        for number, line in enumerate(raw, 1)
        if (stripped := line.strip())
    ]
    if not lines:
        raise BadCabling("the file is empty", 1)
    for _, line in lines:
        if captures.RECORD_START.match(line):
            return captures.read_topology(lines)
        if captures.PORTS_START.match(line):
            return captures.read_ports(lines)
        if captures.LINK_ARROW in line:
            return captures.read_link_info(lines)
    # After the captures, because a banner can pass for a header.
    if header := inventory.find_header(raw):
        return inventory.read_inventory(text, header)
    if lldp.START.search(text):
        return lldp.read_lldp(text, node)
    raise BadCabling(
        f"{lines[0][1][:40]!r} begins no known format, or the file is cut off; give the output of "
        "ibnetdiscover, iblinkinfo or `lldpctl -f json`, or a CSV with the columns node, nic, leaf",
        lines[0][0],
    )
