"""The parent of one shell's processes. It ends them all when the command exits or the agent goes.

It starts as `python -I -S supervisor.py SHELLS_FOLDER`, and imports only modules that are built
in. Its input is a socket, which brings four descriptors: a marshalled `ShellSpec`, and the
command's input, output and errors. The end of that input is the order to stop, so an agent that is
killed gives it too. Once no process is left, it writes the command's status to the socket.

It has the agent's rights, so it uses nothing that the user chose. Only its child does that, once it
has become the user.
"""

import _socket
import array
import contextlib
import marshal
import os
import pwd
import select
import signal
import sys
import time

if __name__ == "__main__":
    sys.path.append(__file__.rsplit("/", 4)[0])

from nvl.agent.runs import processes, spawn
from nvl.agent.runs.control_groups import Group
from nvl.agent.runs.supervisor import become_subreaper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from nvl.agent.shells.spec import ShellSpec

_CANNOT_RUN = 126
_CONNECT_SECONDS = 10
_LOOK_AGAIN_SECONDS = 0.05
#: An image may lack the shell that the node's list of users names.
_SHELL_OR_SH = ["sh", "-c", 'test -x "$0" && exec "$0"; exec sh']


def _become_user(spec: "ShellSpec", group: Group, streams: list[int]) -> "NoReturn":
    """In the child, which still has the agent's rights."""
    main, mark = spec["main"], processes.mark_of(spec["folder"])
    try:
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        group.join_as_shell()
        if spec["port"]:
            processes.set_mark(mark)
            spawn.switch_user(main["user"], allow_root=main["allow_root"])
            _make_connections(spec["port"])
        if spec["has_terminal"]:
            os.login_tty(0)
        if spec["is_login"]:
            shell = pwd.getpwnam(main["user"]).pw_shell or "/bin/sh"
            main["command"] += [*_SHELL_OR_SH, shell] if main["command"] else [shell]
        # Otherwise the user could not open /dev/stdout, or their terminal by its name.
        main["chown_paths"] = [f"/proc/self/fd/{number}" for number in range(3)]
        spawn.exec_command(main, mark, os.open(os.devnull, os.O_WRONLY))
    except (OSError, KeyError) as error:
        os.write(2, f"nvl-agent: cannot open a shell as {main['user']}: {error}\n".encode())
    finally:
        os._exit(_CANNOT_RUN)


def _make_connections(port: int) -> "NoReturn":
    """Answer each byte of input with a socket, or with why there is none.

    A firewall, or a server that asks who calls, then sees the user and not root.
    """
    agent = _socket.socket(fileno=0)
    while agent.recv(1):
        try:
            connection = _connect(port)
        except OSError as error:
            agent.send((error.strerror or "it did not answer").encode())
        else:
            descriptors = array.array("i", [connection.fileno()])
            agent.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
            connection.close()
    os._exit(0)


def _connect(port: int) -> _socket.socket:
    """A server that listens on `localhost` may have either address."""
    errors = []
    for family, address in ((_socket.AF_INET, "127.0.0.1"), (_socket.AF_INET6, "::1")):
        try:
            connection = _socket.socket(family)
            connection.settimeout(_CONNECT_SECONDS)
            connection.connect((address, port))
        except OSError as error:
            errors.append(error)
        else:
            return connection
    raise errors[0]


def _supervise(leader: int, agent: int, grace_seconds: float) -> int:
    """The leader's status as a shell would give it, once no process is left."""
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    status, kill_at, is_ending = _CANNOT_RUN, None, False
    while True:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == leader:
                    status, is_ending, leader = os.waitstatus_to_exitcode(ended[1]), True, 0
        except ChildProcessError:
            return status if status >= 0 else 128 - status
        if is_ending and kill_at is None:
            kill_at = time.monotonic() + grace_seconds
            # An interactive shell ignores SIGTERM, and what `nohup` started ignores SIGHUP.
            processes.send(processes.descendants(), signal.SIGHUP, signal.SIGTERM, signal.SIGCONT)
        elif kill_at is not None and time.monotonic() >= kill_at:
            processes.send(processes.descendants(), signal.SIGKILL)
        watched = [signals] if is_ending else [signals, agent]
        for ready in select.select(watched, [], [], _LOOK_AGAIN_SECONDS if is_ending else None)[0]:
            is_ending |= ready == agent or signal.SIGTERM in os.read(signals, 4096)


def main() -> None:
    become_subreaper()
    agent = _socket.socket(fileno=0)
    _, rights, *_ = agent.recvmsg(1, _socket.CMSG_SPACE(16), _socket.MSG_CMSG_CLOEXEC)
    if not rights:
        return
    spec_file, *streams = memoryview(rights[0][2]).cast("i")
    with open(spec_file, "rb") as file:
        spec: ShellSpec = marshal.loads(file.read())
    group = Group.of_run(spec["run_folder"])
    if (leader := os.fork()) == 0:
        _become_user(spec, group, streams)
    status = _supervise(leader, agent.fileno(), spec["main"]["grace_seconds"])
    if group.was_killed():
        # A shell that opened just as the run ended has made their group again.
        group.shells().try_to_remove()
    with contextlib.suppress(OSError):
        agent.send(bytes([status]))


if __name__ == "__main__":
    main()
