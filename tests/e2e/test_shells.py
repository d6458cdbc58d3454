"""`job exec`, `job forward` and an interactive job's prompt, through a real cluster."""

import contextlib
import hashlib
import os
import pwd
import queue
import random
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest

from nvl.client import Client
from nvl.common.identity import Identity, Role
from nvl.common.shell_stream import CHUNK_BYTES, MAX_CONNECTIONS
from nvl.common.tls import CHANNEL_OPTIONS
from nvl.pki.authority import Authority
from nvl.proto.v1 import control_pb2
from nvl.proto.v1 import shells_pb2 as pb
from nvl.proto.v1.control_pb2_grpc import ControlStub
from nvl.proto.v1.shells_pb2_grpc import ShellsStub
from tests.support.free_ports import free_port
from tests.support.lab import BIN, USER, XID_79, is_asleep, is_running, members
from tests.support.services import write_config
from tests.support.terminal import Terminal
from tests.support.waiting import PATIENCE_SECONDS, until

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a job as someone else")

#: Prints the ids of a process that hides and resists, and of an ordinary one.
STUBBORN = (
    f"({sys.executable} -ISc 'import os, signal, time; os.setsid();"
    "signal.signal(1, signal.SIG_IGN); signal.signal(15, signal.SIG_IGN);"
    "print(os.getpid(), flush=True); time.sleep(600)' &);"
    "echo $$; exec sleep 600"
)
PROMPT = BIN / "nvlctl", "job", "submit", "--interactive"


@pytest.fixture(scope="module")
def job(lab):
    variables = {"TOKEN": "hunter2", "PS1": "ready> ", "HOME": "/none", "LC_ALL": "C.UTF-8"}
    lab.submit("work", 2, env=variables)
    lab.await_starts("work", 1, 2)
    return lab.job("work")


@pytest.fixture
def start(lab):
    """Starts `nvlctl job`, with pipes."""

    def start(*words, config=lab.config, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        env = os.environ | {"NVLCTL_CONFIG": str(config)}
        process = subprocess.Popen([BIN / "nvlctl", "job", *words], env=env, **pipes)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def in_terminal(lab):
    env = os.environ | {"NVLCTL_CONFIG": str(lab.config), "TERM": "vt220"}
    with contextlib.ExitStack() as stack:
        yield lambda *command: stack.enter_context(contextlib.closing(Terminal(command, env)))


def stubborn(start, name, **options):
    process = start("exec", name, "--", "sh", "-c", STUBBORN, **options)
    return process, [int(process.stdout.readline()) for _ in range(2)]


def await_end(pids):
    until(lambda: not any(map(is_running, pids)))


def last_words(process):
    process.wait(PATIENCE_SECONDS)
    return process.stderr.read().decode()


@contextlib.contextmanager
def raw_call(config, begin):
    """The queue of what is to be sent, and the call."""
    with Client(config) as client:
        address, credentials = client.config.controller[0], client.config.tls.channel_credentials()
    outbox = queue.SimpleQueue()
    with grpc.secure_channel(address, credentials, CHANNEL_OPTIONS) as channel:
        yield outbox, begin(channel)(iter(outbox.get, None), timeout=PATIENCE_SECONDS)
        outbox.put(None)


@contextlib.contextmanager
def raw_shell(lab, **more):
    """With its process's id, after which nothing more is sent for the test."""
    plan = pb.ShellPlan(command=["sh", "-c", "echo $$; exec sleep 600"])
    with raw_call(lab.config, lambda channel: ShellsStub(channel).OpenShell) as (outbox, call):
        outbox.put(pb.ShellMessage(request=pb.ShellRequest(job="work", plan=plan, **more)))
        with ThreadPoolExecutor(1) as thread:
            pid = thread.submit(next, (int(each.piece.data) for each in call if each.piece.data))
            until(lambda: outbox.put(pb.ShellMessage()) or pid.done())
        yield outbox, call, pid.result()


def test_in_a_terminal_a_shell_edits_resizes_and_takes_ctrl_c(job, in_terminal):
    terminal = in_terminal(BIN / "nvlctl", "job", "exec", "work", "--tty", "--", "sh", "-i")
    terminal.expect("ready> ")
    assert terminal.modes() != terminal.usual_modes
    terminal.type("rubbish\x15echo $TERM-é\x7fwrong\x7f\x7f\x7f\x7f\x7fright\r")
    terminal.expect("vt220-right\r\n")

    terminal.type("stty size; while [ \"$(stty size)\" = '24 80' ]; do :; done; stty size\r")
    terminal.expect("24 80\r\n")
    terminal.resize(50, 132)
    terminal.expect("50 132\r\n")

    terminal.type("sh -c 'echo pid $$.; exec sleep 600'\r")
    sleeper = int(terminal.expect(r"pid (\d+)\.")[1])
    until(lambda: is_asleep(sleeper))
    terminal.type("\x1a")
    terminal.expect("(?s)Stopped.*ready> ")
    terminal.type("fg\r")
    until(lambda: psutil.Process(sleeper).status() != psutil.STATUS_STOPPED)
    terminal.type("\x03")
    terminal.expect("ready> ")
    assert not is_running(sleeper)
    terminal.type("exit\r")
    assert terminal.status() == 128 + signal.SIGINT
    assert terminal.modes() == terminal.usual_modes


def test_a_signal_restores_the_terminal_and_ends_the_shell(job, in_terminal):
    words = ["exec", "work", "--tty", "--", "sh", "-c", "echo pid $$.; exec sleep 600"]
    terminal = in_terminal(BIN / "nvlctl", "job", *words)
    sleeper = int(terminal.expect(r"pid (\d+)\.")[1])
    terminal.process.terminate()
    assert terminal.status() == -signal.SIGTERM
    assert terminal.modes() == terminal.usual_modes
    await_end([sleeper])


@pytest.mark.parametrize("role", ["user", "admin"])
def test_anyone_but_the_jobs_user_is_refused(lab, job, role):
    config = lab.config_for(role, "mallory")
    for words in (["exec", "work", "--tty", "--", "touch", "proof"], ["forward", "work", "0:80"]):
        assert f"belongs to {USER}" in lab.nvlctl("job", *words, config=config, expect=1).stderr
    assert not (lab.folder / "proof").exists()


def test_a_command_has_its_ranks_surroundings_and_gives_its_status(lab, job):
    script = 'echo "$NODE_RANK $NVL_NODE $TOKEN $PWD $(umask)"; cat >/dev/stderr; exit 7'
    node, umask = members(job)[1], subprocess.check_output(["sh", "-c", "umask"], text=True)
    for place in (["--rank", "1"], ["--node", node]):
        done = lab.nvlctl(
            "job", "exec", "work", *place, "--", "sh", "-c", script, input="given", expect=7
        )
        assert (done.stdout, done.stderr) == (f"1 {node} hunter2 {lab.folder} {umask}", "given")
    lab.nvlctl("job", "exec", "work", "--", "sh", "-c", "kill -9 $$", expect=137)
    assert "absent" in lab.nvlctl("job", "exec", "work", "--", "absent", expect=127).stderr
    with Client(lab.config) as client:
        events = [each for each in client.events() if each.kind == "shell_opened"]
    assert node in events[-3].message
    assert not any("TOKEN" in str(each) for each in events)


def test_a_terminal_without_a_command_has_the_login_shell_and_ends_with_its_input(lab, job):
    if (shell := Path(pwd.getpwnam(USER).pw_shell)).name not in ("sh", "dash", "bash"):
        pytest.skip(f"this user's login shell is {shell}")
    done = lab.nvlctl("job", "exec", "work", "--tty", input='echo "[$0]"\n')
    assert f"[{shell}]" in done.stdout


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("exec work", 2, "--tty"),
        ("exec work --rank 2 -- true", 2, "its last is 1"),
        ("exec work --node r001-n99 -- true", 2, "r001-n99"),
        ("exec work --rank 0 --node r001-n01 -- true", 2, "not both"),
        ("exec nothing -- true", 1, "nothing"),
        ("forward work 70000", 2, "65535"),
        ("forward work 0.0.0.0:80:80", 2, "LOCAL:PORT"),
    ],
)
def test_bad_input_is_explained(lab, job, words, status, cause):
    assert cause in lab.nvlctl("job", *words.split(), expect=status).stderr


def test_binary_streams_pass_whole_both_ways_at_once(job, start):
    data = random.Random(0).randbytes(5 << 20)
    process = start("exec", "work", "--", "tee", "/dev/stderr")
    assert process.communicate(data, PATIENCE_SECONDS) == (data, data)
    assert process.returncode == 0


def test_a_reader_that_leaves_ends_an_endless_command(job, start):
    process = start("exec", "work", "--", "sh", "-c", "echo $$; exec yes")
    pid = int(process.stdout.readline())
    process.stdout.close()
    assert (last_words(process), process.returncode) == ("", 128 + signal.SIGPIPE)
    await_end([pid])


def test_a_killed_client_leaves_no_process_even_behind_unread_input(job, start):
    with open("/dev/zero", "rb") as endless:
        process, pids = stubborn(start, "work", stdin=endless)
    process.kill()
    await_end(pids)


def test_a_killed_supervisor_leaves_no_process(job, start):
    process, pids = stubborn(start, "work")
    psutil.Process(pids[0]).parent().kill()
    assert "was killed" in last_words(process)
    await_end(pids)


def test_a_user_who_falls_silent_loses_the_shell(lab, job):
    with raw_shell(lab, silence_seconds=2) as (_, call, pid):
        await_end([pid])
        with pytest.raises(grpc.RpcError, match="not heard for 2 s"):
            list(call)


def test_a_sender_that_ignores_the_window_loses_the_shell(lab, job):
    with raw_shell(lab) as (outbox, call, pid):
        for _ in range(32):
            outbox.put(pb.ShellMessage(piece=pb.Piece(data=bytes(CHUNK_BYTES))))
        assert next(call).end.problem
        await_end([pid])


def test_shells_end_before_the_node_runs_another_job(lab, start):
    (node,) = members(lab.run_job("first", 1))
    process, pids = stubborn(start, "first")
    script = f"if kill -0 {pids[0]} || kill -0 {pids[1]}; then exit 1; fi"
    lab.submit("second", 1, "--nodelist", node, script=script)
    assert "is waiting" in lab.nvlctl("job", "exec", "second", "--", "true", expect=1).stderr
    lab.nvlctl("job", "cancel", "first")
    until(lambda: lab.job("second")["finished_at"])
    assert lab.job("second")["state"] == "succeeded"
    assert last_words(process)
    assert process.returncode == 1
    assert "has ended" in lab.nvlctl("job", "exec", "first", "--", "true", expect=1).stderr


class Digests(socketserver.ThreadingTCPServer):
    """Answers only once its caller has sent everything."""

    request_queue_size = 256

    def finish_request(self, request, _):
        with request.makefile("rb") as file:
            request.sendall(hashlib.sha256(file.read()).digest() * 10_000)


@contextlib.contextmanager
def serving(port):
    with Digests(("127.0.0.1", port), None) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield
        finally:
            server.shutdown()


def forwarded(start, name, port, **options):
    process = start("forward", name, f"0:{port}", **options)
    host, local = process.stdout.readline().decode().split()[1].split(":")
    assert host == "127.0.0.1"
    return process, (host, int(local))


def test_a_port_carries_more_connections_than_it_takes_at_once(job, start):
    def ask(connection, size):
        data = random.Random(size).randbytes(size)
        with connection, connection.makefile("rb") as answer:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return answer.read() == hashlib.sha256(data).digest() * 10_000

    process, address = forwarded(start, "work", port := free_port())
    with socket.create_connection(address) as early, pytest.raises(ConnectionResetError):
        early.recv(1)
    assert b"refused" in process.stderr.readline()
    sizes = [1 << 20, *range(MAX_CONNECTIONS + 5)]
    with serving(port), ThreadPoolExecutor(len(sizes)) as threads:
        connections = [socket.create_connection(address, PATIENCE_SECONDS) for _ in sizes]
        assert all(threads.map(ask, connections, sizes))


@as_root
def test_everything_is_done_as_the_jobs_user_and_ends_when_they_are_revoked(lab, start):
    config, nobody = lab.config_for("user", "nobody"), pwd.getpwnam("nobody").pw_uid
    lab.submit("theirs", 1, "--chdir", "/", script="exec sleep 600", config=config)
    script = 'echo "$(id -u) $(stat -c %u "$(tty)")" >/dev/stdout'
    done = lab.nvlctl("job", "exec", "theirs", "-t", "--", "sh", "-c", script, config=config)
    assert f"{nobody} {nobody}" in done.stdout

    with socket.create_server(("127.0.0.1", 0)) as server:
        process, address = forwarded(start, "theirs", server.getsockname()[1], config=config)
        with socket.create_connection(address):
            accepted, (_, port) = server.accept()
            rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
            ends = [f"0100007F:{number:04X}" for number in (port, server.getsockname()[1])]
            assert {int(row[7]) for row in rows if row[1:3] == ends} == {nobody}
            accepted.close()
        intruder = f"import os, socket; s = socket.socket; os.setuid({nobody}); s = s();"
        intruder += f"s.connect({address}); s.recv(1)"
        subprocess.run([sys.executable, "-c", intruder], timeout=PATIENCE_SECONDS, check=True)
        assert b"another user's" in process.stderr.readline()

    shell = start("exec", "theirs", "--", "sh", "-c", "echo $$; exec sleep 600", config=config)
    pid = int(shell.stdout.readline())
    lab.nvlctl("pki", "revoke", "user", "nobody")
    assert "revoked" in last_words(shell)
    await_end([pid])
    lab.nvlctl("job", "cancel", "theirs")


def test_a_prompt_ends_its_job_and_ctrl_c_cancels_one_that_waits(lab, job, in_terminal):
    waiting = in_terminal(*PROMPT, "--name=large", "--nodes=17")
    terminal = in_terminal(*PROMPT, "--name=small", "--", "sh", "-i")
    waiting.expect("large is waiting: It needs 17 nodes")
    waiting.type("\x03")
    waiting.expect("Cancelled large")
    assert lab.job("large")["state"] == "cancelled"
    terminal.expect("[#$] $")
    terminal.type("test -t 0 && exit 3\r")
    assert terminal.status() == 3
    assert lab.job("small")["reason_codes"] == ["completed"]


def test_a_prompt_whose_node_fails_says_how_to_get_back_in(lab, in_terminal):
    terminal = in_terminal(*PROMPT, "--name=moved", "--", "sh", "-i")
    terminal.expect("[#$] $")
    (node,) = members(lab.job("moved"))
    lab.inject(node, "--kmsg", XID_79)
    terminal.expect("nvlctl job exec moved --tty")
    assert (terminal.status(), terminal.modes()) == (1, terminal.usual_modes)
    done = lab.nvlctl("job", "exec", "moved", "--", "sh", "-c", "echo $NVL_NODE")
    assert done.stdout.strip() not in ("", node)
    lab.nvlctl("job", "cancel", "moved")
    lab.inject(node, "--clear")


def test_a_restart_of_the_controller_or_an_agent_ends_shells_and_no_job(lab, job, start):
    process, pids = stubborn(start, "work")
    lab.cluster.restart_controller()
    assert "connection to the controller" in last_words(process)
    assert process.returncode == 3
    await_end(pids)

    process, pids = stubborn(start, "work")
    lab.cluster.agents.kill()
    assert members(job)[0] in last_words(process)
    await_end(pids)
    lab.cluster.restart_agents()
    assert lab.nvlctl("job", "exec", "work", "--", "printenv", "TOKEN").stdout == "hunter2\n"
    assert all(is_running(each.pid) for each in lab.starts("work"))


def test_an_agent_of_an_older_release_is_named(lab, job):
    """A stand-in takes the place of rank 0's agent, and reports its run."""
    node = members(job)[0]
    lab.cluster.agents.kill()
    home = lab.folder / "older"
    Authority.load(lab.folder / "pki").issue(Identity(Role.AGENT, node), home / "tls", days=1)
    config = write_config(home, "tls", controller=lab.cluster.client_config.controller)
    report = control_pb2.Report(
        hello=control_pb2.Hello(node=node, address="127.0.0.1"),
        boot_id="boot",
        runs=[control_pb2.Run(job_id=job["id"], launch=1, generation=1)],
    )
    with raw_call(config, lambda channel: ControlStub(channel).Attach) as (outbox, call):
        outbox.put(control_pb2.AgentMessage(report=report))
        next(call)
        assert "older release" in lab.nvlctl("job", "exec", "work", "--", "true", expect=1).stderr
