"""What /proc says of one process. Each function raises OSError if the process has ended."""

import contextlib
import os
import time
from typing import NamedTuple

_MOST_BYTES = 1 << 20
_MOST_THREADS = 1024
_MOST_DESCRIPTORS = 4096
_COLLECTIVE_THREADS = ("gloo", "pt_gloo", "pt_nccl", "NCCL")

# A kind of call, with its numbers on x86-64 and on Arm. Unlike wchan, they suit every kernel.
_CALLS = {
    "SLEEP": ((34, 35, 128, 130, 230), (101, 115, 133, 137)),
    "FUTEX": ((202,), (98,)),
    "select": ((23, 270), (72,)),
    "poll": ((7, 271), (73,)),
    "POLL": ((232, 281, 441), (22, 441)),
    "SOCKET": ((42, 43, 44, 45, 46, 47, 288), (202, 203, 206, 207, 211, 212, 242)),
    "FILE": ((2, 4, 5, 6, 16, 72, 73, 217, 257, 262, 332), (25, 29, 32, 56, 61, 79, 80, 291)),
    "read": ((0, 17, 19), (63, 65, 67)),
    "write": ((1, 18, 20, 74, 75), (64, 66, 68, 82, 83)),
    "CHILD": ((61, 247), (95, 260)),
}
_KINDS = {
    number: kind
    for kind, (x86, arm) in _CALLS.items()
    for number in {"x86_64": x86, "aarch64": arm}.get(os.uname().machine, ())
}


class Sample(NamedTuple):
    at: float
    program: str
    inner_pid: int
    #: As `ps` shows it.
    letter: str
    #: The name of a `ProcessStack.Wait`, or empty.
    wait: str
    kernel_function: str
    switches: int
    cpu_seconds: float
    has_collective_threads: bool
    is_gloo_busy: bool | None
    gloo_switches: int


def sample(pid: int) -> Sample:
    status, times = _status(pid), _read(pid, "stat").rpartition(")")[2].split()[11:13]
    threads = _thread_names(pid)
    gloo = [thread for thread, name in threads.items() if name == "pt_gloo_runloop"]
    idle = [_is_idle(pid, thread) for thread in gloo]
    return Sample(
        at=time.monotonic(),
        program=status["Name"],
        inner_pid=int(status.get("NSpid", str(pid)).split()[-1]),
        letter=status["State"][:1],
        wait=_wait(pid),
        kernel_function=_read_if_allowed(pid, "wchan").removeprefix("0")[:64],
        switches=_switches(pid, "status"),
        cpu_seconds=sum(map(int, times)) / os.sysconf("SC_CLK_TCK"),
        has_collective_threads=any(n.startswith(_COLLECTIVE_THREADS) for n in threads.values()),
        is_gloo_busy=None if not idle or None in idle else not all(idle),
        gloo_switches=sum(_switches(pid, f"task/{thread}/status") for thread in gloo),
    )


def user(pid: int) -> int:
    return int(_status(pid)["Uid"].split()[0])


def environment(pid: int) -> dict[str, str]:
    """It reads the process's memory, and so may never return."""
    entries = (entry.partition("=") for entry in _read(pid, "environ").split("\0"))
    return {name: value for name, _, value in entries}


def is_in_pod(pid: int, uid: str) -> bool:
    # The kubelet's systemd driver writes the UID with underscores.
    return f"pod{uid}" in _read(pid, "cgroup").replace("_", "-")


def is_python(pid: int) -> bool:
    return os.path.basename(_link(pid, "exe")).startswith("python")


def has_gpu(pid: int) -> bool:
    descriptors = sorted(map(int, os.listdir(f"/proc/{pid}/fd")))[:_MOST_DESCRIPTORS]
    return any(_link(pid, f"fd/{each}").startswith("/dev/nvidia") for each in descriptors)


def _wait(pid: int) -> str:
    kind, arguments = _call(pid, "syscall")
    if kind in ("select", "poll"):
        # With no descriptors it is a sleep, as `time.sleep` is before Python 3.11.
        return "POLL" if arguments[kind == "poll"] else "SLEEP"
    if kind in ("read", "write"):
        target = _link(pid, f"fd/{arguments[0]}")
        if target.startswith("socket:"):
            return "SOCKET"
        is_output = arguments[0] <= 2 or target.startswith(("pipe:", "/dev/"))
        return "WRITE" if kind == "write" and not is_output else "FILE"
    return kind


def _is_idle(pid: int, thread: str) -> bool | None:
    """Gloo's threads wait for work with no timeout, and for their peers with one."""
    kind, arguments = _call(pid, f"task/{thread}/syscall")
    if kind == "FUTEX":
        return not arguments[3]
    return None if not arguments else False


def _call(pid: int, name: str) -> tuple[str, list[int]]:
    """The kind of system call that a thread is blocked in, and its arguments."""
    number, *arguments = _read_if_allowed(pid, name).split() or [""]
    if not number.isdecimal() or not _KINDS:
        return "", []
    return _KINDS.get(int(number), ""), [int(argument, 16) for argument in arguments]


def _switches(pid: int, name: str) -> int:
    rest = _read_if_allowed(pid, name).partition("\nvoluntary_ctxt_switches:")[2]
    return int(rest.split()[0]) if rest else 0


def _thread_names(pid: int) -> dict[str, str]:
    threads = os.listdir(f"/proc/{pid}/task")[1:_MOST_THREADS]
    return {thread: _read_if_allowed(pid, f"task/{thread}/comm").strip() for thread in threads}


def _status(pid: int) -> dict[str, str]:
    lines = (line.partition(":\t") for line in _read(pid, "status").split("\n"))
    return {key: value for key, _, value in lines}


def _link(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/{name}")
    return ""


def _read_if_allowed(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return _read(pid, name)
    return ""


def _read(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read(_MOST_BYTES).decode(errors="replace")
