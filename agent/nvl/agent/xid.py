"""Naming the fault in a line of the kernel log, by the rules in xid_catalog.toml."""

import functools
import re
import tomllib
from importlib import resources
from typing import Any, NamedTuple

from nvl.agent.findings import Finding, Verdict
from nvl.common.text import shorten

_MAX_LINE = 2048
_NVLINK5_XIDS = range(144, 151)
_UNIT_MASKS = (0x3FF, 0x7F)

# Only these may stand before the driver's words. Other kernel messages quote text that users
# choose, such as a program's path, and that must never fail a node.
_PREFIX = re.compile(
    r"""(?:\s+
        | \d+,\d+,\d+,[^;]*;                # /dev/kmsg
        | <\d+> | \[[^\]]{0,40}\]           # dmesg
        | kern\s*:\s*\w+\s*:                # dmesg --decode
        | \d{4}-\d\d-\d\d[T ]\d[\d:.,+Z-]*  # ISO time
        | [A-Z][a-z]{2}\ +\d+\ \d[\d:.]+    # syslog time
        | (?:[\w.-]+\ )?kernel:             # journal
    )*+""",
    re.VERBOSE | re.ASCII,
)
_PCI = r"(?P<pci>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.[0-7])?"
_CODE = r"(?P<code>[0-9]{1,6})\s*(?:,\s*(?P<text>.*)|$)"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_PCI}(?: [^)]*)?\): {_CODE}", re.DOTALL)
_SXID = re.compile(rf"(?:nvidia-nvswitch\d+: )?SXid \(PCI:{_PCI}\): {_CODE}", re.DOTALL)
_LOST = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{_PCI}.*fallen off the bus", re.DOTALL)
_NVLINK = re.compile(
    r"\s(?P<severity>Fatal|Nonfatal)\s+XC\d\s+i\d(?:\s+Link\s+(?P<link>-?\d{1,3}))?"
    r"(?:\s*\((?P<info>0x[0-9a-fA-F]{8})(?: (?P<status>0x[0-9a-fA-F]{8}))?)?"
)
_NEW_ACTION = re.compile(r"recovery action changed from .* to 0x([0-9a-fA-F]{1,8}) ?\(")


class Ruling(NamedTuple):
    verdict: Verdict
    action: str
    meaning: str = ""


@functools.cache
def _catalog() -> dict[str, Any]:
    return tomllib.loads(resources.files("nvl.agent").joinpath("xid_catalog.toml").read_text())


def _remedy(name: str, meaning: str = "") -> Ruling:
    remedy = _catalog()["remedy"][name]
    return Ruling(Verdict[remedy["verdict"].upper()], remedy["action"], meaning)


def _listed(table: str, code: int) -> str | None:
    return next((remedy for remedy, codes in _catalog()[table].items() if code in codes), None)


def recovery_action(number: int) -> Ruling:
    unknown = {"remedy": "inspect", "meaning": f"recovery action {number}"}
    rule = _catalog()["recovery_action"].get(str(number), unknown)
    return _remedy(rule["remedy"], rule["meaning"])


def without_prefix(line: str) -> str:
    """The kernel's own text, without what dmesg, the journal or /dev/kmsg put before it."""
    prefix = _PREFIX.match(line)
    return line[prefix.end() if prefix else 0 :].rstrip()


def parse(line: str) -> Finding | None:
    """None for a line that reports no GPU or NVSwitch error."""
    text = without_prefix(line[:_MAX_LINE])
    if found := _XID.match(text):
        code, name = f"xid_{int(found['code'])}", f"Xid {int(found['code'])}"
        ruling = _judge_xid(int(found["code"]), found["text"] or "")
    elif found := _SXID.match(text):
        code, name = f"sxid_{int(found['code'])}", f"SXid {int(found['code'])}"
        ruling = _judge_sxid(int(found["code"]), found["text"] or "")
    elif found := _LOST.match(text):
        code, name, ruling = "fallen_off_bus", "a GPU has fallen off the bus", _remedy("reboot")
    else:
        return None
    domain, _, rest = found["pci"].lower().partition(":")
    summary = f"{name}: {ruling.meaning}" if ruling.meaning else name
    pci = f"{int(domain, 16):04x}:{rest}"
    return Finding(code, ruling.verdict, summary, pci, shorten(text, 512), ruling.action)


def _judge_xid(code: int, text: str) -> Ruling:
    if code in _NVLINK5_XIDS:
        return _judge_nvlink(code, text)
    if code == 154 and (found := _NEW_ACTION.search(text)):
        ruling = recovery_action(int(found[1], 16))
        return ruling._replace(meaning=f"the GPU asks for {ruling.meaning}")
    if code == 45 and "caused by previous Xid" in text:
        return _remedy("none", "cleaning up after an earlier error")
    return _remedy(_listed("xid", code) or "inspect", _catalog()["meaning"].get(str(code), ""))


def _judge_nvlink(code: int, text: str) -> Ruling:
    """The worse of what the line says and what its words decode to."""
    found = _NVLINK.search(text)
    if found is None:
        return _remedy("inspect", "an NVLink error whose line is cut off")
    remedies = ["reset_gpu" if found["severity"] == "Fatal" else "none"]
    info, status = (int(word, 16) if word else None for word in found.group("info", "status"))
    for rule in _catalog()["nvlink"] if info is not None else ():
        layouts = zip(rule.get("masks", _UNIT_MASKS), rule["unit"], strict=True)
        if rule["xid"] == code and any(info & mask == unit for mask, unit in layouts):
            remedies += [
                remedy
                for remedy in rule.keys() & _catalog()["remedy"].keys()
                if rule[remedy] == "any" or status in rule[remedy]
            ]
    link = int(found["link"] or -1)
    meaning = f"error on NVLink {link}" if link >= 0 else "NVLink error"
    return max(_remedy(remedy, meaning) for remedy in remedies)


def _judge_sxid(code: int, text: str) -> Ruling:
    # One fault prints several lines, and only its first carries a verdict.
    if text.startswith(("Data {", "Severity")):
        return _remedy("none", "details of an NVSwitch error")
    printed = _remedy("reset_all" if text.startswith("Fatal") else "none", "NVSwitch error")
    return max(
        _remedy(_listed("sxid", code) or "none", "NVSwitch error"), printed, key=lambda r: r[0]
    )
