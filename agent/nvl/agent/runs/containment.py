"""Choosing each run's limits and giving it a control group, or saying why the node cannot."""

import asyncio
import contextlib
import threading
from pathlib import Path

import structlog

from nvl.agent.config import JobsConfig
from nvl.agent.runs import group_home
from nvl.agent.runs.control_groups import GROUP_FILE, MEMORY, PIDS, Group, read
from nvl.agent.runs.group_home import Home, Limits
from nvl.agent.runs.supervisor_spec import SupervisorSpec
from nvl.common.files import replace_file

log = structlog.get_logger()

#: In the state folder, for `nvlctl doctor`: why runs get no limits. Empty if they get both.
UNCONTAINED_FILE = "uncontained"
_RESERVE_BYTES = 2 << 30
_USUAL_PROCESSES = 1 << 17
_MEND_SECONDS = 60

# The simulator has many agents in one process, and they share one home.
_home: Home | None = None
_finding = threading.Lock()


def _home_other_than(old: Home | None) -> Home:
    global _home
    with _finding:
        if _home is None or _home is old:
            _home = group_home.find()
        return _home


def usual_memory_bytes(meminfo: str) -> int:
    """Nearly all that a job could have had before the machine itself ran out.

    A coherent GPU's memory is part of the total, and stays so: a job may use it as any other.
    """
    kib = {name: int(count) for name, count, *_ in map(str.split, meminfo.splitlines())}
    total, available = kib["MemTotal:"] << 10, kib["MemAvailable:"] << 10
    # Past what the node's own services could need, memory that is in use now may yet be freed.
    in_use = min(total - available, total // 32)
    return total - in_use - min(_RESERVE_BYTES, total // 16)


def limits_for(asked_bytes: int, config: JobsConfig) -> Limits:
    """`asked_bytes` is the job's `--memory`, or 0. The driver can add memory, so none is cached."""
    usual_bytes = usual_memory_bytes(read("/proc/meminfo"))
    most_bytes = config.memory_limit_mib << 20 if config.memory_limit_mib else usual_bytes
    room = min(int(read(f"/proc/sys/kernel/{name}")) for name in ("pid_max", "threads-max"))
    return Limits(
        memory_bytes=min(asked_bytes or most_bytes, most_bytes),
        may_swap=not (asked_bytes or config.memory_limit_mib),
        processes=config.process_limit or min(_USUAL_PROCESSES, room // 2),
    )


class Containment:
    def __init__(self, config: JobsConfig, state_dir: Path) -> None:
        self._config, self._file = config, state_dir / UNCONTAINED_FILE
        self._home = _home_other_than(None)
        self._told: str | None = None
        self._tell(self._home.problem)

    @property
    def problem(self) -> str:
        """Why runs get no limits, or only one of the two."""
        return self._told or ""

    async def run(self) -> None:
        """systemd may have been too busy to answer, as at boot."""
        while True:
            await asyncio.sleep(_MEND_SECONDS)
            if self._home.may_mend or self._home.is_lost:
                self._home = await asyncio.to_thread(_home_other_than, self._home)
                self._tell(self._home.problem)

    def contain(self, spec: SupervisorSpec, asked_bytes: int) -> int | None:
        """Make the group of the run whose folder is ready, and complete its spec.

        Returns a descriptor that its supervisor must keep open. A run that can have no group still
        runs.
        """
        if self._home.is_lost:
            self._home = _home_other_than(self._home)
        home, folder = self._home, Path(spec["folder"])
        group, problem, cause = home.name_group(folder.name), home.problem, home.causes.get(MEMORY)
        try:
            if group.paths:
                limits = limits_for(asked_bytes, self._config)
                # It is recorded first, so that it is found whenever the agent is killed.
                replace_file(folder / GROUP_FILE, group.as_file())
                group_home.make(group, limits)
                spec["limits"] = _describe(limits, asked_bytes)
                if not cause and asked_bytes > limits.memory_bytes:
                    most = _spell(limits.memory_bytes)
                    spec["notice"] = (
                        f"--memory is lowered to {most}, the most that this node allows"
                    )
        except OSError as error:
            group.try_to_remove()
            (folder / GROUP_FILE).unlink(missing_ok=True)
            problem = cause = f"the agent could not make a control group: {error.strerror}"
        if cause and asked_bytes:
            spec["notice"] = f"--memory {_spell(asked_bytes)} is not enforced here: {cause}"
        self._tell(problem)
        return home.lease

    def _tell(self, problem: str) -> None:
        if problem != self._told:
            self._told = problem
            if problem:
                log.warning("runs_uncontained", cause=problem)
            with contextlib.suppress(OSError):
                replace_file(self._file, problem.encode(errors="replace"))


def remove_soon(group: Group, seconds: float = 0.01) -> None:
    """For a group that no supervisor will remove. Its processes are sent SIGKILL at once."""
    if not group.try_to_remove():
        asyncio.get_running_loop().call_later(seconds, remove_soon, group, min(2 * seconds, 5))


def _describe(limits: Limits, asked_bytes: int) -> dict[str, str]:
    source = (
        "--memory" if limits.memory_bytes == asked_bytes else "the node's jobs.memory_limit_mib"
    )
    return {
        MEMORY: f"{_spell(limits.memory_bytes)} of memory ({source})",
        PIDS: f"{limits.processes:,} processes and threads (the node's jobs.process_limit)",
    }


def _spell(count: int) -> str:
    """As `--memory` takes it."""
    shift, unit = (30, "G") if count >= 1 << 30 else (20, "M")
    return f"{round(count / (1 << shift), 2):g}{unit}"
