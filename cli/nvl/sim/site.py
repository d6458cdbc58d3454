"""Writing a simulated site's certificates and config files."""

import base64
import os
import pwd
import random
import secrets
import shutil
import socket
import sys
import tomllib
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import tomli_w

from nvl.common.config import check_config
from nvl.common.errors import BadInput, NvlError
from nvl.common.files import replace_file
from nvl.common.hostlist import compress
from nvl.common.identity import Identity, Role
from nvl.common.nvl72 import GPU_ADDRESSES, Place, places
from nvl.common.sections import canonical_key
from nvl.controller.config.controller import ControllerConfig
from nvl.pki.authority import Authority, tls_table
from nvl.scaleout.cabling.leaves import Cable, Cabling, Leaf
from nvl.sim.hardware import Hardware, save_hardware
from nvl.sim.layout import AGENT_CONFIG, NIC_NAMES, SHARED_MOUNT, SimDir

#: Up to this many racks, agents sample as often as real ones.
FULL_RATE_RACKS = 8

_CERTIFICATE_DAYS = 365
# Both lie below the ports that the kernel hands out, so that no connection takes one of ours.
_CONTROLLER_PORTS = range(10_000, 20_000)
_MASTER_PORTS = range(20_000, 31_000)
_SPEED_CHECK = rb"""#!/bin/sh
# A check for simulated nodes: prints the speed of the trial's slowest node, in percent.
grep -o '"node": "[^"]*"' "$NVL_MEMBERSHIP" | cut -d '"' -f 4 | while read -r node; do
  cat "${0%/*}/nodes/$node/speed"
done | sort -n | head -n 1
"""


def sample_seconds(racks: int) -> float:
    return 1 if racks <= FULL_RATE_RACKS else min(30, racks / 4)


def cabling(racks: int) -> Cabling:
    """A leaf for each rack and rail."""
    leaves = []
    for rack, group in groupby(places(racks), lambda place: place.rack_name):
        trays = list(group)
        for rail in range(len(NIC_NAMES)):
            cables = tuple(Cable(str(place.tray + 1), place.nic_guid(rail)) for place in trays)
            leaves.append(Leaf(f"{rack}-leaf{rail}", rail, None, cables))
    return Cabling(tuple(leaves))


def write(
    folder: SimDir,
    racks: int,
    webhook: str | None,
    settings: Sequence[str],
    *,
    switches: bool = False,
    bmc: bool = False,
) -> ControllerConfig:
    """The controller's store, and its authority, are kept if the folder already has them."""
    overrides = [_parse_setting(setting) for setting in settings]
    _claim_folder(folder, racks)
    has_authority = (folder.pki / "ca.key").exists()
    authority = Authority.load(folder.pki) if has_authority else Authority.create(folder.pki)
    operator = Identity(Role.ADMIN, _user())
    authority.issue(operator, folder.pki / "operator", days=_CERTIFICATE_DAYS)
    authority.issue(
        Identity(Role.CONTROLLER, "sim"),
        folder.pki / "controller",
        days=_CERTIFICATE_DAYS,
        hosts=["127.0.0.1", "localhost"],
    )

    table = _controller_table(folder, racks, webhook)
    for home in (folder.switches, folder.bmcs):
        shutil.rmtree(home, ignore_errors=True)
    if switches:
        table["switches"] = _write_switches(folder, racks)
    if bmc:
        table["bmc"] = _write_bmcs(folder, racks)
    for path, value in overrides:
        _override(table, path, value)
    config = check_config(table, ControllerConfig, source="--set", folder=folder.root)
    for check in table.get("checks", {}).values():
        if "user" not in map(canonical_key, check):
            check["user"] = _user()
    replace_file(folder.root / "speed-check", _SPEED_CHECK, mode=0o755)
    _write_toml(folder.controller_config, table)
    client = {"controller": config.listen, "tls": tls_table(f"{folder.pki}/operator")}
    _write_toml(folder.client_config, client | {"sim": {"dir": str(folder.root)}})
    for place in places(racks):
        _write_node(folder, place, authority, config.listen, sample_seconds(racks))
    folder.store_racks(racks)
    return config


def _claim_folder(folder: SimDir, racks: int) -> None:
    before = folder.stored_racks()
    if before is None:
        ours = (
            folder.client_config,
            folder.controller_config,
            folder.pki,
            folder.nodes,
            folder.switches,
            folder.bmcs,
        )
        if taken := next((path for path in ours if path.exists()), None):
            raise BadInput(f"{taken} exists and is not the simulator's; choose another --dir")
        try:
            folder.root.mkdir(parents=True, exist_ok=True)
            folder.store_racks(0)
        except OSError as error:
            raise BadInput(f"--dir: cannot use {folder.root}: {error.strerror}") from None
    elif racks < before:
        raise BadInput(
            f"{folder.root} holds a cluster of {before} racks, which cannot shrink; "
            "choose another --dir"
        )


def _controller_table(folder: SimDir, racks: int, webhook: str | None) -> dict[str, Any]:
    table: dict[str, Any] = {
        "listen": f"127.0.0.1:{free_port()}",
        "state_dir": "controller",
        "mode": "enforce",
        "probation_seconds": 5,
        "straggler_seconds": 20,
        "master_port_first": random.choice(_MASTER_PORTS),
        "rack_names": {place.chassis_serial: place.rack_name for place in places(racks)},
        "tls": tls_table("pki/controller"),
    }
    if webhook:
        secret = folder.root / "webhook.secret"
        if not secret.exists():
            replace_file(secret, b"whsec_" + base64.b64encode(secrets.token_bytes(32)) + b"\n")
        table["webhook"] = {"url": webhook, "secret_file": secret.name}
    return table


def _write_devices(home: Path) -> tuple[str, dict[str, str]]:
    """Returns their URL, and the controller's keys for their login and their own authority."""
    port, identity = free_port(), Identity(Role.CONTROLLER, home.name)
    Authority.create(home).issue(identity, home, days=_CERTIFICATE_DAYS, hosts=["127.0.0.1"])
    replace_file(home / "login", f"monitor:{secrets.token_urlsafe()}\n".encode())
    replace_file(home / "port", f"{port}\n".encode())
    keys = {"credentials_file": f"{home.name}/login", "ca_file": f"{home.name}/ca.crt"}
    return f"https://127.0.0.1:{port}", keys


def _write_bmcs(folder: SimDir, racks: int) -> dict[str, Any]:
    """Returns the controller's table for them."""
    url, keys = _write_devices(folder.bmcs)
    times = {"poll_seconds": max(3, racks), "power_cycle_after_seconds": 20}
    return {"url": f"{url}/{{node}}", **keys, **times}


def _write_switches(folder: SimDir, racks: int) -> dict[str, Any]:
    """Returns the controller's table for them."""
    url, keys = _write_devices(folder.switches)
    return {
        "racks": {place.rack_name: compress(place.switch_names) for place in places(racks)},
        **keys,
        **dict.fromkeys(("nvue_url", "nmxt_url"), f"{url}/{{host}}"),
        "poll_seconds": max(5, racks),
    }


def _write_node(
    folder: SimDir, place: Place, authority: Authority, controller: str, seconds: float
) -> None:
    home = folder.nodes / place.name
    (home / "state").mkdir(0o711, parents=True, exist_ok=True)
    authority.issue(Identity(Role.AGENT, place.name), home / "tls", days=_CERTIFICATE_DAYS)
    if not (home / "kmsg").exists():
        os.mkfifo(home / "kmsg", 0o600)
    table = {
        "controller": controller,
        "node": place.name,
        "state_dir": "state",
        "sample_seconds": seconds,
        "send_seconds": max(5, seconds),
        "tls": tls_table("tls"),
        "gpus": {"expected": len(GPU_ADDRESSES), "kernel_log": "kmsg"},
        "host": {"mounts": [SHARED_MOUNT], "poll_seconds": 2 * seconds},
        # All the nodes share one machine, which could not run a process for each GPU.
        "jobs": {"allow_root": True, "address": "127.0.0.1", "processes_per_node": 1},
        "maintenance": {
            "reboot": {
                "command": [sys.executable, "-m", "nvl.sim.reboot", str(folder.root), place.name]
            }
        },
    }
    _write_toml(home / AGENT_CONFIG, table)
    save_hardware(home, Hardware.running())


def _parse_setting(setting: str) -> tuple[list[str], Any]:
    key, equals, text = setting.partition("=")
    if not equals or not key.strip():
        raise BadInput(f"--set {setting[:80]!r}: write it as KEY=VALUE, such as mode=observe")
    first, *rest = key.split(".")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        value = text.strip()
    return [canonical_key(first), *(part.strip() for part in rest)], value


def _override(table: dict[str, Any], path: list[str], value: Any) -> None:
    for name in path[:-1]:
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            raise BadInput(f"--set: {name} is a single value, so it has no key {path[-1]}")
    table[path[-1]] = value


def _user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        raise NvlError(f"user id {os.geteuid()} has no name, so no job could run as it") from None


def free_port() -> int:
    return first_free_port(random.sample(_CONTROLLER_PORTS, 100))


def first_free_port(ports: Iterable[int]) -> int:
    for port in ports:
        with socket.socket() as trial:
            try:
                trial.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise NvlError("found no free port on 127.0.0.1; is the loopback interface up?")


def _write_toml(path: Path, table: dict[str, Any]) -> None:
    replace_file(path, tomli_w.dumps(table).encode(errors="replace"), mode=0o644)
