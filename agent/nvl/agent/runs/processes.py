"""Finding and signalling a run's processes. The supervisor may import only built-in modules."""

import contextlib
import os
import resource
import signal

# Linux has not enforced RLIMIT_LOCKS since 2.4, but passes it through every fork and exec.
_RLIMIT_LOCKS = 10
_MOST_SCANS = 10


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def parent_ids() -> dict[int, int]:
    """Of every process that has not ended."""
    parents = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        fields = _read(pid, "stat").rpartition(b")")[2].split()
        # A zombie whose other threads run on has not ended.
        if fields and (fields[0] != b"Z" or int(fields[17]) > 1):
            parents[pid] = int(fields[1])
    return parents


def below(roots: list[int], parents: dict[int, int]) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, parent in parents.items():
        children.setdefault(parent, []).append(pid)
    found = [pid for root in roots for pid in children.pop(root, [])]
    for pid in found:
        found += children.pop(pid, [])
    return found


def descendants() -> list[int]:
    return below([os.getpid()], parent_ids())


def send(pids: list[int], *numbers: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            for number in numbers:
                os.kill(pid, number)


def to_warn(number: int) -> list[int]:
    """The descendants that expect the signal. If none handles or ignores it, all of them."""
    everyone, expecting, waiting, is_ignored = descendants(), [], [], False
    for pid in everyone:
        lines = (line.partition(b":\t") for line in _read(pid, "status").split(b"\n"))
        status = {key: value for key, _, value in lines}
        # A forked worker of a PyTorch DataLoader has a copy of the handler that is meant to save.
        if status.get(b"Name") == b"pt_data_worker":
            continue
        caught, blocked, ignored = (
            int(status.get(key, b"0"), 16) << 1 for key in (b"SigCgt", b"SigBlk", b"SigIgn")
        )
        # One that blocks even SIGSEGV has blocked them all for a moment, as a shell does to fork.
        if (caught | (0 if blocked >> signal.SIGSEGV & 1 else blocked)) >> number & 1:
            expecting.append(pid)
        elif ignored >> number & 1:
            is_ignored = True
        elif b"sigtimedwait" in _read(pid, "wchan"):
            # The signals for which sigwait() waits are in no mask meanwhile.
            waiting.append(pid)
    return expecting or waiting or ([] if is_ignored else everyone)


def mark_of(folder: str) -> int:
    """A number that no other live run has."""
    status = os.stat(folder)
    identity = os.fsencode(f"{os.path.basename(folder)} {status.st_dev} {status.st_ino}")
    return 1 << 62 | int.from_bytes(identity) % (2**61 - 1)


def set_mark(mark: int) -> None:
    """The mark is a resource limit, since programs change their environment and session."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def has_mark(pid: int, mark: int) -> bool:
    return _read(pid, "limits").partition(b"Max file locks")[2].split()[:1] == [b"%d" % mark]


def kill_strays(folder: str, variable: str) -> None:
    """Kill a dead supervisor's processes: those with its mark or its variable, and all below."""
    entry, mark = os.fsencode(f"\0{variable}={folder}/"), None
    with contextlib.suppress(OSError):
        mark = mark_of(folder)

    def is_ours(pid: int) -> bool:
        is_marked = mark is not None and has_mark(pid, mark)
        return is_marked or entry in b"\0" + _read(pid, "environ")

    found: set[int] = set()
    # All are stopped before any is killed, so that none forks unseen or is orphaned unmarked.
    for scan in range(_MOST_SCANS):
        parents = parent_ids()
        marked = [*filter(is_ours, parents)]
        new = {*marked, *below(marked, parents)} - found
        send([*new], signal.SIGSTOP)
        found |= new
        if scan and not new:
            break
    send([*found], signal.SIGKILL)
