"""Starting a command as its user. The supervisor may import only built-in modules."""

import contextlib
import ctypes
import errno
import os
import pwd
import resource
import signal
import warnings  # noqa: F401 (os.execvpe imports it, perhaps as a user who may not read it)

from nvl.agent.runs import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import NoReturn

    from nvl.agent.runs.supervisor_spec import CommandSpec

libc = ctypes.CDLL(None)

_CANNOT_RUN, _NOT_FOUND = 126, 127
_SYS_KEYCTL = {"x86_64": 250, "aarch64": 219}
_JOIN_SESSION_KEYRING, _LINK = 1, 8
_SESSION_KEYRING, _USER_KEYRING = -3, -4
_BYTE_ORDER_MARKS = (b"\xef\xbb\xbf#!", b"\xff\xfe#\0", b"\xfe\xff\0#")


def exec_command(spec: "CommandSpec", mark: int, failure: int) -> "NoReturn":
    """Become the spec's user and run its command, or else write a byte to `failure`."""
    status, step = _CANNOT_RUN, "start"
    try:
        # A shell that has a terminal leads its session already.
        if os.getsid(0) != os.getpid():
            os.setsid()
        processes.set_mark(mark)
        _reset_signals()
        step, basics = f"run as {spec['user']}", {"PATH": "/usr/local/bin:/usr/bin:/bin"}
        if spec["user"]:
            _reset_limits(spec.get("oom_score_adj", 0))
            chown_paths = spec.get("chown_paths", ())
            user = switch_user(spec["user"], chown_paths, allow_root=spec["allow_root"])
            basics |= {"HOME": user.pw_dir, "USER": user.pw_name}
        if "umask" in spec:
            os.umask(spec["umask"])
        step = f"enter {spec['directory']}"
        os.chdir(spec["directory"])
        if "image_problem" in spec:
            step = "run an image"
            raise OSError(0, spec["image_problem"])
        step = f"run {spec['command'][0]}"
        variables = basics | spec["environment"]
        if flaw := script_flaw(spec["command"][0], ".", variables["PATH"]):
            raise OSError(0, flaw)
        environment = {_as_bytes(k): _as_bytes(v) for k, v in variables.items()}
        command = [*map(_as_bytes, spec["command"])]
        try:
            os.execvpe(command[0], command, environment)
        except FileNotFoundError:
            status = _NOT_FOUND
            line = _first_line(spec["command"][0], ".", variables["PATH"])
            if line.startswith(b"#!"):
                cause = f"this node lacks its interpreter, {line[2:].strip().decode('latin-1')}"
                raise OSError(errno.ENOENT, cause) from None
            raise
    except OSError as error:
        os.write(2, f"nvl-agent: cannot {step}: {error.strerror}\n".encode())
    finally:
        try:
            os.write(failure, b".")
        finally:
            os._exit(status)


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _reset_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in (
        signal.SIGPIPE,
        signal.SIGXFSZ,
        signal.SIGINT,
        signal.SIGHUP,
        signal.SIGQUIT,
        signal.SIGTERM,
    ):
        signal.signal(number, signal.SIG_DFL)


def _reset_limits(oom_score_adj: int) -> None:
    # RDMA pins memory. Without the right to lift the limit, the hard limit is the most.
    for limit in (resource.getrlimit(resource.RLIMIT_MEMLOCK)[1], resource.RLIM_INFINITY):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    # The agent is spared by the kernel when memory runs out. Its jobs are not.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb") as adjustment:
        adjustment.write(b"%d" % oom_score_adj)


def script_flaw(program: str, directory: str, search_path: str) -> str:
    """Why Linux cannot run it, if it is a script that was saved as on Windows."""
    line = _first_line(program, directory, search_path)
    if line.startswith(_BYTE_ORDER_MARKS):
        return "it was saved with a byte order mark; convert it with dos2unix"
    # Perl, and the -S of env, take the carriage return for a space.
    is_tolerant = b" -S" in line or b"perl -" in line
    if line.startswith(b"#!") and line.endswith(b"\r") and not is_tolerant:
        return "it was saved with Windows line endings (CRLF); convert it with dos2unix"
    return ""


def _first_line(program: str, directory: str, search_path: str) -> bytes:
    for folder in [""] if "/" in program else search_path.split(":"):
        path = os.path.join(directory, folder, program)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                return file.read(256).partition(b"\n")[0]
            break
    return b""


def switch_user(
    name: str, chown_paths: "Iterable[str]" = (), *, allow_root: bool
) -> pwd.struct_passwd:
    try:
        user = pwd.getpwnam(name)
    except KeyError:
        raise OSError(0, "this node has no such user") from None
    if user.pw_uid == 0 and not allow_root:
        raise OSError(0, "the agent's config does not set jobs.allow_root")
    if user.pw_uid != os.geteuid():
        for path in chown_paths:
            with contextlib.suppress(OSError):
                os.chown(path, user.pw_uid, -1)
        # Leave the agent's keyring now, in case the user's quota of keys has no room for theirs.
        _keyctl(_JOIN_SESSION_KEYRING, 0, 0)
        os.initgroups(name, user.pw_gid)
        os.setgid(user.pw_gid)
        os.setuid(user.pw_uid)
    # As at a login: a session keyring of its own, through which it reaches the user's keys.
    if _keyctl(_JOIN_SESSION_KEYRING, 0, 0):
        _keyctl(_LINK, _USER_KEYRING, _SESSION_KEYRING)
    return user


def _keyctl(*arguments: int) -> bool:
    """The C library has no wrapper. Where the call is forbidden, it is for the job too."""
    number = _SYS_KEYCTL.get(os.uname().machine)
    return number is not None and libc.syscall(*map(ctypes.c_long, (number, *arguments))) >= 0
