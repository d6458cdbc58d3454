"""Naming the fault in a line of the kernel log, by the rules in xid_catalog.toml."""

import functools
import re
import tomllib
from importlib import resources
from typing import Any, NamedTuple

from nvl.agent.findings import Finding, Scope, Verdict
from nvl.common.codes import Code
from nvl.common.text import shorten

_MAX_LINE = 2048
_DUPLICATE_LINES = 8
#: By code, the code of a line that follows and says the same in other words.
_DUPLICATES: dict[str, str] = {
    "xid_79": Code.FALLEN_OFF_BUS,
    Code.LINK_DISCOVERY_FAILED: Code.LINK_DISCOVERY_FAILED,
}
_NVLINK5_XIDS = range(144, 151)
_UNIT_MASKS = (0x3FF, 0x7F)

#: Every line that can be a finding holds one of these. Looking for them is cheap.
CLUES = "NVRM|SXid|mlx5_core |PCIe Bus |AER: |DPC: |EDAC |Hardware Error|Memory failure|mce: |MCE: "

# Only these may stand before the driver's words. Other kernel messages quote text that users
# choose, such as a program's path, and that must never fail a node.
_PREFIX = re.compile(
    r"""(?:\s+
        | \d+,\d+,\d+,[^;]*;                # /dev/kmsg
        | <\d+> | \[[^\]]{0,40}\]           # dmesg
        | kern\s*:\s*\w+\s*:                # dmesg --decode
        | \d{4}-\d\d-\d\d[T ]\d[\d:.,+Z-]*  # ISO time
        | [A-Z][a-z]{2}\ +\d+\ \d[\d:.]+    # syslog time
        | [A-Z][a-z]{2}\ \d{4}-[\d-]+\ [\d:]+\ [\w+-]+  # journal's full time
        | (?:[\w.-]+\ )?kernel:             # journal
    )*+""",
    re.VERBOSE | re.ASCII,
)
_PCI = r"(?P<pci>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.[0-7])?"
_CODE = r"(?P<code>[0-9]{1,6})\s*(?:,\s*(?P<text>.*)|$)"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_PCI}(?: [^)]*)?\): {_CODE}", re.DOTALL)
_SXID = re.compile(
    rf"(?:nvidia-nvswitch(?P<switch>\d{{1,3}}): )?SXid \(PCI:{_PCI}\): {_CODE}", re.DOTALL
)
_LOST = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{_PCI}.*fallen off the bus", re.DOTALL)
_LOST_FIRST_LINE = re.compile(rf"NVRM: The NVIDIA GPU {_PCI}")
_LOST_LAST_LINE = "NVRM: fallen off the bus"
# This line begins with a process's name, which is its user's choice.
_OUT_OF_MEMORY = re.compile(r".{0,60} invoked oom-killer: ")
_OLDER_LINK = re.compile(r"\b[Ll]ink (\d{1,2})\b")
_LINK_MASK = re.compile(r"\blinks 0x([0-9a-fA-F]{1,16})\(")
_NVLINK = re.compile(
    r"(?:^|\s)(?:Link-)?(?P<severity>Fatal|Nonfatal)\s+XC\d\s+i\d(?:\s+Link\s+(?P<link>-?\d{1,3}))?"
    r"(?:\s*\((?P<info>0x[0-9a-fA-F]{8})(?: (?P<status>0x[0-9a-fA-F]{8}))?)?"
)
_NEW_ACTION = re.compile(r"recovery action changed from .* to 0x([0-9a-fA-F]{1,8}) ?\(")


class Diagnosis(NamedTuple):
    """What the catalog says of one kind of error."""

    verdict: Verdict
    action: str
    remedy: str
    meaning: str = ""
    scope: Scope = Scope.LOCAL
    links: tuple[int, ...] = ()
    drains: bool = False

    def finding(self, code: str, summary: str, pci: str, evidence: str) -> Finding:
        rest = self.action, self.scope, self.links, self.remedy, self.drains
        return Finding(code, self.verdict, summary, pci, evidence, *rest)


@functools.cache
def _catalog() -> dict[str, Any]:
    return tomllib.loads(
        resources.files("nvl.agent.kernel").joinpath("xid_catalog.toml").read_text()
    )


def _response(name: str, meaning: str = "") -> Diagnosis:
    response = _catalog()["response"][name]
    verdict, remedy = Verdict[response["verdict"].upper()], response.get("remedy", "")
    return Diagnosis(
        verdict, response["action"], remedy, meaning, drains=response.get("drains", False)
    )


@functools.cache
def _line_rules() -> list[tuple[re.Pattern[str], Code, Diagnosis]]:
    return [
        (
            re.compile(rule["pattern"].replace("DEVICE", rf"{_PCI}(?: \S+)?:"), re.ASCII),
            Code(rule["code"]),
            _response(rule["response"], rule["meaning"])._replace(
                scope=Scope.RECOVERY if rule.get("follows") else Scope.LOCAL
            ),
        )
        for rule in _catalog()["line"]
    ]


def is_without_xid(finding: Finding) -> bool:
    """It comes from one of the catalog's rules for other lines."""
    return any(finding.code == code for _, code, _ in _line_rules())


def _listed(table: str, code: int) -> str | None:
    return next((response for response, codes in _catalog()[table].items() if code in codes), None)


def recovery_action(number: int) -> Diagnosis:
    unknown = {"response": "inspect", "meaning": f"recovery action {number}"}
    rule = _catalog()["recovery_action"].get(str(number), unknown)
    return _response(rule["response"], rule["meaning"])._replace(scope=Scope.RECOVERY)


def without_prefix(line: str) -> str:
    """The kernel's own text, without what dmesg, the journal or /dev/kmsg put before it."""
    prefix = _PREFIX.match(line)
    return line[prefix.end() if prefix else 0 :].rstrip()


class Scanner:
    """Follows a log line by line, since some faults span several lines."""

    def __init__(self) -> None:
        # The address in the first line of three, and how many more lines may complete it.
        self._begun, self._lines_left = "", 0
        # The last finding that may be logged twice, and within how many more lines.
        self._original: Finding | None = None
        self._duplicate_lines_left = 0

    @property
    def is_midway(self) -> bool:
        """The lines so far may be the start of a finding."""
        return self._lines_left > 0

    def take(self, line: str) -> Finding | None:
        text = without_prefix(line[:_MAX_LINE])
        if not text.startswith("NVRM"):
            return _parse(text)
        if self._lines_left and text.startswith(_LOST_LAST_LINE):
            text = f"{self._begun} has {text.removeprefix('NVRM: ')}"
        self._lines_left = max(0, self._lines_left - 1)
        may_be_duplicate = self._duplicate_lines_left > 0
        self._duplicate_lines_left -= may_be_duplicate
        finding = _parse(text)
        if finding is None:
            if begun := _LOST_FIRST_LINE.match(text):
                self._begun, self._lines_left = begun[0], 2
            return None
        if may_be_duplicate and self._original and _is_duplicate(self._original, finding):
            self._duplicate_lines_left = 0
            return None
        if finding.code in _DUPLICATES:
            self._original, self._duplicate_lines_left = finding, _DUPLICATE_LINES
        return finding


def _is_duplicate(first: Finding, second: Finding) -> bool:
    is_alike = (second.code, second.pci) == (_DUPLICATES[first.code], first.pci)
    return is_alike and second.evidence != first.evidence


def parse(line: str) -> Finding | None:
    """None for a line that reports no hardware error."""
    return _parse(without_prefix(line[:_MAX_LINE]))


def _parse(text: str) -> Finding | None:
    if _OUT_OF_MEMORY.match(text):
        return None
    if found := _XID.match(text):
        code, name = f"xid_{int(found['code'])}", f"Xid {int(found['code'])}"
        diagnosis = _judge_xid(int(found["code"]), found["text"] or "")
    elif found := _SXID.match(text):
        code, name = f"sxid_{int(found['code'])}", f"SXid {int(found['code'])}"
        diagnosis = _judge_sxid(int(found["code"]), found["text"] or "", found["switch"])
    elif found := _LOST.match(text):
        code, name = Code.FALLEN_OFF_BUS.value, "a GPU has fallen off the bus"
        diagnosis = _response("reboot")
    else:
        return _parse_without_xid(text)
    summary = f"{name}: {diagnosis.meaning}" if diagnosis.meaning else name
    return diagnosis.finding(code, summary, _address(found), shorten(text, 512))


def _parse_without_xid(text: str) -> Finding | None:
    for pattern, code, diagnosis in _line_rules():
        if found := pattern.match(text):
            return diagnosis.finding(
                code.value, diagnosis.meaning, _address(found), shorten(text, 512)
            )
    return None


def _address(found: re.Match[str]) -> str:
    domain, _, rest = found.groupdict().get("pci", "").lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}" if domain else ""


def _judge_xid(code: int, text: str) -> Diagnosis:
    if code in _NVLINK5_XIDS:
        return _judge_nvlink(code, text)._replace(scope=Scope.FABRIC)
    if code == 154 and (found := _NEW_ACTION.search(text)):
        diagnosis = recovery_action(int(found[1], 16))
        return diagnosis._replace(meaning=f"the GPU asks for {diagnosis.meaning}")
    if code == 45 and "caused by previous Xid" in text:
        return _response("none", "cleaning up after an earlier error")
    response = _listed("xid", code)
    if response is None:
        return _response("inspect", "an unknown error; the GPU's recovery action decides")
    diagnosis = _response(response, _catalog()["meaning"].get(str(code), ""))
    if response == "reset_link":
        return diagnosis._replace(scope=Scope.FABRIC, links=_links(text.rpartition("NVLink:")[2]))
    return diagnosis


def _links(text: str) -> tuple[int, ...]:
    if mask := _LINK_MASK.search(text):
        return tuple(link for link in range(64) if int(mask[1], 16) >> link & 1)
    link = _OLDER_LINK.search(text)
    return (int(link[1]),) if link else ()


def _judge_nvlink(code: int, text: str) -> Diagnosis:
    """The worse of what the line says and what its words decode to."""
    # The last match, since a process's name comes earlier and could be anything.
    *_, found = None, *_NVLINK.finditer(text)
    if found is None:
        return _response("inspect", "an NVLink error whose line is cut off")
    link = int(found["link"] or -1)
    name = f"NVLink {link}" if link >= 0 else "an NVLink"
    responses, meaning = (
        ["reset_gpu" if found["severity"] == "Fatal" else "none"],
        f"error on {name}",
    )
    info, status = (int(word, 16) if word else None for word in found.group("info", "status"))
    for rule in _catalog()["nvlink"] if info is not None else ():
        layouts = zip(rule.get("masks", _UNIT_MASKS), rule["unit"], strict=True)
        if rule["xid"] != code or not any(info & mask == unit for mask, unit in layouts):
            continue
        responses += [
            response
            for response in rule.keys() & _catalog()["response"].keys()
            if rule[response] == "any" or status in rule[response]
        ]
        if rule.get("is_link_down"):
            reason = (info or 0) >> 20 & 0x3F
            known = [rule for rule in _catalog()["link_down"] if reason in rule["reasons"]]
            why = known[0] if known else {}
            responses.insert(0, why.get("response", "reset_link"))
            meaning = f"{name} went down ({why.get('meaning', f'reason {reason}')})"
    worst = max((_response(response, meaning) for response in responses), key=lambda r: r.verdict)
    return worst._replace(links=(link,) if link >= 0 else ())


def _judge_sxid(code: int, text: str, switch: str | None) -> Diagnosis:
    name = f"NVSwitch {switch}" if switch else "an NVSwitch"
    # One fault prints several lines, and only its first carries a verdict.
    if text.startswith(("Data {", "Severity")):
        return _response("none", f"details of an error in {name}")
    link = _OLDER_LINK.search(text)
    meaning = f"error in {name}" + (f", port {int(link[1])}" if link else "")
    listed = _listed("sxid", code)
    if listed is None and not text.startswith(("Fatal", "Non-fatal")):
        return _response("inspect", f"an unknown {meaning}, whose line gives no severity")
    responses = listed or "none", "reset_all" if text.startswith("Fatal") else "none"
    return max((_response(response, meaning) for response in responses), key=lambda r: r.verdict)
