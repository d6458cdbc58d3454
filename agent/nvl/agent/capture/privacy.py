"""Replacing the names and serial numbers in a capture. It goes by the names of calls and files."""

import re
from collections.abc import Iterable
from typing import Any

from nvl.agent.capture.aliases import Aliases
from nvl.agent.capture.c_values import HEX
from nvl.agent.capture.model import Capture, SysfsCalls
from nvl.agent.capture.private_mounts import clean_mounts
from nvl.agent.capture.private_text import clean_lines, without_addresses
from nvl.agent.nics.roles import MANAGEMENT_MARK

#: Of an NVML call, or of a member of its answer.
_PRIVATE_NAME = re.compile(r"serial|uuid|guid|hostname|processname|pdi|^pid$", re.IGNORECASE)
_PRIVATE_FILE = re.compile(
    r"(?:serial|uuid|guid|address|hwaddr|node_desc|asset_tag|switch_id)[^/]*$|/gids/"
)
_TEXT_IN_BYTES = re.compile(rb"[0-9A-Za-z]{8,}")


def anonymise(capture: Capture, host_names: Iterable[str]) -> None:
    aliases, hosts = Aliases(), set(host_names)
    for call, answer in capture.nvml.calls.items():
        answer.value = _nvml_value(answer.value, call.partition("(")[0], aliases)
        answer.filled = _nvml_value(answer.filled, call.partition("(")[0], aliases)
    capture.nvml.calls = {
        without_addresses(call, aliases): answer for call, answer in capture.nvml.calls.items()
    }
    capture.sysfs = _clean_sysfs(capture.sysfs, aliases)
    capture.mounts = clean_mounts(capture.system, capture.mounts, hosts, aliases)
    capture.kernel_log.lines = clean_lines(capture.kernel_log.lines, hosts, aliases)


def _nvml_value(value: Any, name: str, aliases: Aliases) -> Any:
    is_private = _PRIVATE_NAME.search(name)
    if isinstance(value, list):
        return [_nvml_value(item, name, aliases) for item in value]
    if isinstance(value, dict) and HEX not in value:
        return {
            member: _nvml_value(
                item, name if is_private and member != "version" else member, aliases
            )
            for member, item in value.items()
        }
    if isinstance(value, str):
        return aliases.identifier(value) if is_private else without_addresses(value, aliases)
    if is_private and isinstance(value, dict):
        return {HEX: _private_bytes(bytes.fromhex(value[HEX]), aliases).hex()}
    if is_private and isinstance(value, int):
        return int(aliases.of(str(value))) % (1 << (64 if value >> 32 else 32))
    return value


def _private_bytes(raw: bytes, aliases: Aliases) -> bytes:
    """A serial number may have junk after it, and an 8-byte GUID has zeros after it."""
    if text := _TEXT_IN_BYTES.match(raw):
        alias = aliases.identifier(text[0].decode()).encode()
    else:
        alias = bytes.fromhex(aliases.identifier((raw if any(raw[8:]) else raw[:8]).hex()))
    return alias.ljust(len(raw), b"\0")


def _clean_sysfs(calls: SysfsCalls, aliases: Aliases) -> SysfsCalls:
    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {clean(key): clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        return without_addresses(value, aliases) if isinstance(value, str) else value

    cleaned, mark = SysfsCalls.model_validate(clean(calls.model_dump())), MANAGEMENT_MARK.decode()
    for path, answer in calls.read.items():
        if answer.value and path.endswith("/vpd"):
            cleaned.read[clean(path)].value = mark if mark in answer.value else ""
        elif answer.value and _PRIVATE_FILE.search(path):
            cleaned.read[clean(path)].value = aliases.identifier(answer.value)
    return cleaned
