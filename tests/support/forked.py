"""Running `nvlctl` in a fork of a process that has done its imports, which are most of its cost."""

import functools
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

#: Benchmarks turn this off, since they count what a command really costs.
is_wanted = True


@functools.cache
def _parent():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=theirs, cwd=Path(__file__).parents[2]
        )
    return ours, child


def run(arguments, env, cwd=None, input="", timeout=180):
    """As `subprocess.run` would, with text captured."""
    ours, theirs = socket.socketpair()
    files = stdin, stdout, stderr = [tempfile.TemporaryFile("w+") for _ in range(3)]  # noqa: SIM115
    with ours, stdin, stdout, stderr:
        stdin.write(input)
        stdin.seek(0)
        with theirs:
            socket.send_fds(_parent()[0], [b"."], [each.fileno() for each in (*files, theirs)])
        ours.settimeout(timeout)
        ours.sendall(pickle.dumps(([*map(os.fsdecode, arguments)], env, cwd or os.getcwd())))
        ours.shutdown(socket.SHUT_WR)
        (status,) = ours.recv(1)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


def _become(program, descriptors):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, descriptor in enumerate(descriptors[:3]):
        os.dup2(descriptor, number)
    with open(descriptors[3], "rb", closefd=False) as caller:
        sys.argv[1:], env, cwd = pickle.load(caller)
    os.environ.clear()
    os.environ.update({key: os.fspath(value) for key, value in env.items()})
    os.chdir(cwd)
    status = 0
    try:
        program()
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        status = 1
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os.write(descriptors[3], bytes([status]))


def _serve():
    import nvl.controller.config.controller
    import nvl.sim.cluster  # noqa: F401
    from nvl.cli import main
    from tests.support.commands import commands

    list(commands())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=os.dup(0))
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            try:
                _become(main.main, descriptors)
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    _serve()
