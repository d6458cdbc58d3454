"""`nvl-agent capture`: making a capture, by surveying a machine through recorders."""

import contextlib
import errno
import socket
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from nvl.agent.capture import file
from nvl.agent.capture.host_calls import Recorder
from nvl.agent.capture.model import FORMAT, KIND, Capture, KernelLog, Nvml
from nvl.agent.capture.nvml_calls import RecordedReading
from nvl.agent.capture.privacy import anonymise
from nvl.agent.capture.replay import replay_file
from nvl.agent.config import GpusConfig, HostConfig, short_host_name
from nvl.agent.gpus.source import read_once
from nvl.agent.kernel import xid
from nvl.agent.survey import KernelLines, Sources, local_sources, survey
from nvl.common.errors import BadInput
from nvl.common.service import release
from nvl.common.text import printable

_LATEST_LINES = 5000


async def capture_this_machine(path: Path, sysfs: Path, config: HostConfig) -> str:
    """Returns what to tell the person who asked."""
    file.check_writable(path)
    nvml = await read_once(GpusConfig().nvml_timeout_seconds, "nvl.agent.capture.nvml_child")
    hosts = [socket.gethostname(), short_host_name()]
    capture = await record(local_sources(nvml, sysfs), config, hosts)
    file.save(path, capture)
    try:
        notes = [f"Problem: {problem}" for problem in (await replay_file(path))["problems"]]
    except BadInput as error:
        notes = [f"The readers fail on this machine ({error.__cause__!r}). Please send the file."]
    reads = capture.sysfs.read.items()
    refused = {Path(name).name for name, a in reads if a.errno in (errno.EACCES, errno.EPERM)}
    if refused:
        notes.append(f"Could not read {', '.join(sorted(refused))} in /sys; run it as root.")
    notes.append(f"Wrote {path}, with names and serial numbers replaced. Read it before sending.")
    return "\n".join(map(printable, notes))


async def record(sources: Sources, config: HostConfig, host_names: Iterable[str]) -> Capture:
    """`sources.nvml` comes from `record_nvml`, or says why that did not return."""
    nvml, sysfs, system = sources.nvml, Recorder(sources.sysfs), Recorder(sources.system)
    recorders: dict[str, Any] = {"sysfs": sysfs, "system": system}
    # What makes a reader fail is worth sending, and its replay shows the failure.
    with contextlib.suppress(Exception):
        await survey(replace(sources, **recorders), config)
    capture = Capture.model_validate(
        {
            "kind": KIND,
            "format": FORMAT,
            "release": release(),
            "made_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "mounts": [*config.mounts],
            "timeout_seconds": config.timeout_seconds,
            "nvml": Nvml(calls=nvml.calls)
            if isinstance(nvml, RecordedReading)
            else Nvml(calls={}, problem=nvml.problem, problem_code=int(nvml.problem_code)),
            "sysfs": sysfs.calls,
            "system": system.calls,
            "kernel_log": _without_flood(sources.kernel_log),
        }
    )
    # A copy of /sys may lie in someone's home.
    root = sources.sysfs.real_path("")
    for answer in capture.sysfs.real_path.values():
        if answer.value and answer.value.startswith(f"{root}/"):
            answer.value = "/sys" + answer.value.removeprefix(root)
    anonymise(capture, host_names)
    return capture


def _without_flood(log: KernelLines) -> KernelLog:
    """Keeps the latest lines, and the last report of each fault, which takes up to three."""
    lines, scanner = log.lines, xid.Scanner()
    last = {found.key: at for at, line in enumerate(lines) if (found := scanner.take(line))}
    kept = {*range(len(lines))[-_LATEST_LINES:]}
    kept |= {max(0, at - before) for at in last.values() for before in range(3)}
    chosen = [lines[at] for at in sorted(kept)]
    return KernelLog(lines=chosen, left_out=len(lines) - len(kept), problem=log.problem)
