"""Reading torch's flight recorder from outside a live process.

Torch offers two ways: an HTTP server on a Unix socket, and for NCCL a pipe that asks for a dump
to a file. A user chooses the paths and we are root, so each is checked to be the process's own.
"""

import contextlib
import ctypes
import errno
import json
import os
import pickletools
import re
import socket
import stat
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

MAX_DUMP_BYTES = 16 << 20
MAX_GROUPS = 64
POLL_SECONDS = 0.05

# NCCL and gloo each have a recorder. A build that lacks one answers 404.
_HANDLERS = (b"dump_nccl_trace_json", b"fr_trace_json")
_SYS_OPENAT2 = 437
_RESOLVE_NO_MAGICLINKS = 0x02
_RESOLVE_IN_ROOT = 0x10
_NONSENSE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def read(pid: int, environment: Mapping[str, str], seconds: float) -> list[dict[str, Any]]:
    """The fields of GroupProgress for each group that has a collective in the recorder.

    A hung file system can hold this past `seconds`, so the caller needs its own deadline.
    """
    deadline = time.monotonic() + seconds
    try:
        dumps = _from_server(pid, environment, deadline) or _from_pipe(pid, environment, deadline)
        return _progress(dumps)
    except TimeoutError:
        raise OSError("torch's flight recorder did not answer in time") from None
    except _NONSENSE:
        raise OSError("torch's flight recorder gave a dump that makes no sense") from None


def _progress(dumps: list[Any]) -> list[dict[str, Any]]:
    # Not from `pg_status`: its keys differ between members, and its counts include sends.
    counts: dict[str, int] = {}
    for dump in dumps:
        counts |= _counts(dump.get("entries", []))
    latest = list(counts.items())[-MAX_GROUPS:]
    return [{"group": group, "enqueued": count} for group, count in sorted(latest)]


def _counts(entries: list[Any]) -> dict[str, int]:
    """By group, the one that was used last at the end."""
    counts: dict[str, int] = {}
    for entry in entries:
        # Groups without a name cannot be told from each other.
        if entry["is_p2p"] or not (name := entry["process_group"][0]):
            continue
        # One group can have two backends, which count apart.
        group = entry["profiling_name"].partition(":")[0] + ":" + name
        count = entry["collective_seq_id"]
        if not re.fullmatch(r"[ -~]{1,128}", group):
            raise ValueError
        if type(count) is not int or not 0 <= count < 1 << 64:
            raise ValueError
        # A process that has outlived a swap makes its groups again, under their old names.
        if count < counts.pop(group, 0):
            counts.clear()
        counts[group] = count
    return counts


def _from_server(pid: int, environment: Mapping[str, str], deadline: float) -> list[Any]:
    if not (path := environment.get("TORCH_WORKER_SERVER_SOCKET")):
        return []
    try:
        with _own_file(pid, path, stat.S_ISSOCK) as address:
            answers = [_post(pid, address, handler, deadline) for handler in _HANDLERS]
    except (FileNotFoundError, ConnectionRefusedError):
        return []
    return [json.loads(answer) for answer in answers if answer is not None]


def _post(pid: int, address: str, handler: bytes, deadline: float) -> bytes | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_seconds_left(deadline))
        connection.connect(address)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("3i", credentials)[0] != pid:
            # A launcher or a data loader has the variable too.
            return None
        connection.sendall(b"POST /handler/%s HTTP/1.0\r\nContent-Length: 0\r\n\r\n" % handler)
        answer = bytearray()
        while chunk := connection.recv(1 << 16):
            answer += chunk
            _check_size(len(answer))
            connection.settimeout(_seconds_left(deadline))
    head, _, body = bytes(answer).partition(b"\r\n\r\n")
    status = int(head[9:12])
    if status not in (200, 404):
        raise OSError(f"torch's worker server answered with HTTP status {status}")
    return body if status == 200 else None


def _from_pipe(pid: int, environment: Mapping[str, str], deadline: float) -> list[Any]:
    if not (stem := environment.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE")):
        return []
    # A child inherits the open pipe, but not the thread that answers it.
    inherited = _open_pipes(_status(pid, "PPid"), stem)
    for rank, link in _open_pipes(pid, stem).items():
        if rank not in inherited:
            path = _dump_prefix(environment) + rank
            stale, _ = _read_dump(pid, path, None)
            with _checked(pid, os.open(link, os.O_PATH), stat.S_ISFIFO, stem) as pipe:
                writer = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
                with open(writer, "wb", buffering=0) as file:
                    file.write(b"\n")
            return [_await_dump(pid, path, stale, deadline)]
    return []


def _open_pipes(pid: int, stem: str) -> dict[str, Path]:
    """By rank, the links in /proc to the dump pipes that the process holds."""
    name = re.compile(re.escape(os.path.basename(stem)) + r"([0-9]+)\.pipe")
    pipes = {}
    with contextlib.suppress(FileNotFoundError, PermissionError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if found := name.fullmatch(link.readlink().name):
                    pipes[found[1]] = link
    return pipes


def _dump_prefix(environment: Mapping[str, str]) -> str:
    cache = environment.get("XDG_CACHE_HOME") or environment.get("HOME", "/tmp") + "/.cache"
    return (
        environment.get("TORCH_FR_DUMP_TEMP_FILE")
        or environment.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
        or f"{cache}/torch/comm_lib_trace_rank_"
    )


def _await_dump(pid: int, path: str, stale: object, deadline: float) -> Any:
    problem = f"wrote no dump to {path[:200]!r} in time"
    while time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        version, data = _read_dump(pid, path, stale)
        _check_size(len(data))
        if data:
            # Torch writes in place, so what makes no sense may only be unfinished.
            with contextlib.suppress(*_NONSENSE):
                return _unpickle(data, deadline)
            problem, stale = "gave a dump that makes no sense", version
    raise OSError(f"torch's flight recorder {problem}")


def _read_dump(pid: int, path: str, known: object) -> tuple[object, bytes]:
    """The file's version, and its contents if that version is not the known one."""
    try:
        with _own_file(pid, path, stat.S_ISREG) as own, open(own, "rb") as file:
            status = os.fstat(file.fileno())
            version = (status.st_ino, status.st_mtime_ns, status.st_size)
            return version, b"" if version == known else file.read(MAX_DUMP_BYTES + 1)
    except FileNotFoundError:
        return None, b""


def _unpickle(data: bytes, deadline: float) -> Any:
    """Builds plain data from the few opcodes that torch writes.

    Even with imports refused, `pickle` lets a few bytes take gigabytes or overflow the C stack.
    Tuples become lists here, so that nothing nested is ever hashed.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(data):
        _seconds_left(deadline)
        match opcode.name:
            case "BINUNICODE" | "BININT" | "BININT1" | "BININT2" | "LONG1" | "BINFLOAT" | "NONE":
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode.name == "EMPTY_LIST" else {})
            case "TUPLE2":
                stack[-2:] = [stack[-2:]]
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                marks.append(len(stack))
            case "APPENDS" | "SETITEMS":
                start = marks.pop()
                items, stack[start:] = stack[start:], []
                _fill(stack[-1], items)
            case other if other not in ("PROTO", "STOP"):
                raise ValueError(other)
    return stack.pop()


def _fill(container: Any, items: list[Any]) -> None:
    if isinstance(container, list):
        container.extend(items)
    elif all(isinstance(key, str) for key in items[::2]):
        container.update(zip(items[::2], items[1::2], strict=True))
    else:
        raise ValueError


def _own_file(
    pid: int, path: str, is_kind: Callable[[int], bool]
) -> contextlib.AbstractContextManager[str]:
    """Finds a path as the process would. No symlink or `..` leads out of its root."""
    name = os.fsencode(path)
    how = struct.pack("3Q", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS)
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    start = os.open(f"/proc/{pid}/{'root' if path.startswith('/') else 'cwd'}", os.O_PATH)
    # The kernel refuses a `..` if anything on the node is renamed during the lookup.
    for _ in range(10):
        descriptor = syscall(_SYS_OPENAT2, start, name, how, ctypes.c_size_t(len(how)))
        if descriptor >= 0 or ctypes.get_errno() != errno.EAGAIN:
            break
    os.close(start)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path[:200])
    return _checked(pid, descriptor, is_kind, path)


@contextlib.contextmanager
def _checked(pid: int, descriptor: int, is_kind: Callable[[int], bool], path: str) -> Iterator[str]:
    """Yields a name for the very file that was checked, whatever is moved meanwhile."""
    try:
        status = os.fstat(descriptor)
        if not is_kind(status.st_mode) or status.st_uid != _status(pid, "Uid"):
            raise OSError(f"{path[:200]!r} has the wrong owner or type for torch's flight recorder")
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _status(pid: int, field: str) -> int:
    text = Path(f"/proc/{pid}/status").read_bytes()
    return int(text.partition(f"\n{field}:".encode())[2].split()[0])


def _check_size(size: int) -> None:
    if size > MAX_DUMP_BYTES:
        raise OSError(f"torch's flight recorder holds more than {MAX_DUMP_BYTES >> 20} MiB")


def _seconds_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds
