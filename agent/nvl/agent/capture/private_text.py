"""Finding private values in free text, such as a line of the kernel log, and replacing them."""

import re
from collections.abc import Iterable

from nvl.agent.capture.aliases import Aliases
from nvl.agent.kernel import xid

# In each pattern, the one group is what is replaced.
_ADDRESSES = (
    r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})",
    # MACs, and GUIDs and GIDs in either of their spellings.
    r"\b((?:[0-9a-f]{2}[:-]){5,}[0-9a-f]{2})\b",
    r"\b((?:[0-9a-f]{4}:){3,}[0-9a-f]{4})\b",
    # udev can name an interface after its MAC, and an RDMA device after its GUID.
    r"(?:en|wl|ib|roce|iw|opa)x([0-9a-f]{12,16})",
)
_IN_LINES = (
    r"\bname=(?!<unknown>)(.+?)(?=, |$)",
    r"\b(?:[pt]id|tgid)[ =:']+(\d+)",
    r"\b(?:client|process|comm)[ =:]+['\"]([^'\"]+)",
    r"\bcomm[=:] ?([^\s,]+)",
    r"\b(?:killing|SIG[A-Z]+ to|signal to) (.+?:\d+)",
    r"(?:\bserial(?:[ _]?n(?:umber|um|o))?|\bs/?n|[gu]u?id) ?[:=] ?([^\s,]+(?:, 0x\w+)?)",
    r"\bfru_text: (.+)",
    r"(?:\bserial(?: number)?|guid) ((?=[\w:-]*\d)[\w:-]+)",
    r"(?<![\d.])(\d{1,3}(?:\.\d{1,3}){3})(?!\.?\d)",
    r"(?<![\w:])((?:[0-9a-f]{1,4}:){7}[0-9a-f]{1,4})\b",
    r"(?<![\w:])((?:[0-9a-f]{1,4}:){1,6}(?::[0-9a-f]{1,4}){1,6})(?![\w.]\w)",
)
_ADDRESS = re.compile("|".join(_ADDRESSES), re.IGNORECASE)
# Other programs' lines can quote a driver's words, beside paths and names of their own.
_FROM_DRIVER = re.compile(
    rf"(?:[\w-]+ [0-9a-f:.]+: |nvidia-nvswitch\d+: |(?:\{{\d+\}})?\[)?(?:{xid.CLUES})"
)


def without_addresses(text: str, aliases: Aliases) -> str:
    return _replace(_ADDRESS, text, aliases)


def without_hosts(text: str, hosts: Iterable[str], aliases: Aliases) -> str:
    names = "|".join(map(re.escape, sorted(filter(None, hosts), key=len, reverse=True)))
    pattern = re.compile(rf"(?<![A-Za-z0-9])({names})(?![A-Za-z0-9])")
    return _replace(pattern, text, aliases) if names else text


def clean_lines(lines: Iterable[str], hosts: Iterable[str], aliases: Aliases) -> list[str]:
    """Call it last, so that it also finds the identifiers that `aliases` has met elsewhere."""
    known = sorted(aliases.identifiers, key=len, reverse=True)
    met = [rf"(?:(?<=0x)|(?<![a-z0-9]))({re.escape(value)})(?![a-z0-9])" for value in known]
    pattern = re.compile("|".join((*_ADDRESSES, *met, *_IN_LINES)), re.IGNORECASE)
    cleaned = []
    for line in lines:
        if _FROM_DRIVER.match(xid.without_prefix(line)) or xid.parse(line):
            line = _replace(pattern, line, aliases)
            # A host may be named after one of the driver's own words, such as "nvidia".
            nameless = without_hosts(line, hosts, aliases)
            cleaned.append(nameless if _meaning(nameless) == _meaning(line) else line)
    return cleaned


def _meaning(line: str) -> object:
    finding = xid.parse(line)
    return finding and finding.key


def _replace(pattern: re.Pattern[str], text: str, aliases: Aliases) -> str:
    def alias(found: re.Match[str]) -> str:
        start, end = found.span(found.lastindex or 0)
        return text[found.start() : start] + aliases.of(text[start:end]) + text[end : found.end()]

    return pattern.sub(alias, text)
