"""Torch's flight recorder, with this process standing in for a rank of an NCCL job."""

import contextlib
import json
import os
import pickle
import select
import socket
import subprocess
import sys
import threading

import pytest

from nvl.agent.stacks import flight_recorder

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
PROGRESS = [{"group": "nccl:0", "enqueued": 8}, {"group": "nccl:3", "enqueued": 2}]


def entry(group, count, name="nccl:all_reduce"):
    return {
        "process_group": (group, "undefined"),
        "collective_seq_id": count,
        "profiling_name": name,
        "is_p2p": "send" in name,
        "input_sizes": [[4, 4], [4, 4]],
        "duration_ms": 0.5,
        "time_discovered_completed_ns": None,
    }


def dump(*entries):
    return {"version": "2.10", "entries": list(entries)}


DUMP = dump(entry("0", 7), entry("3", 2), entry("0", 8), entry("4", 0, "nccl:send 0->1"))


def pickled(value):
    return pickle.dumps(value, protocol=2)


def read(environment, seconds=30, pid=None):
    return flight_recorder.read(pid or os.getpid(), environment, seconds)


@contextlib.contextmanager
def answering(source, answer):
    """Calls `answer` whenever `source` can be read."""
    is_over = threading.Event()

    def run():
        while not is_over.is_set():
            if select.select([source], [], [], 0.01)[0]:
                answer()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


@contextlib.contextmanager
def child(source="", **options):
    command = [sys.executable, "-c", f"import os, sys\n{source}\nos.write(1, b'.'); os.read(0, 1)"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as it:
        assert it.stdout.read(1)
        yield it.pid


@pytest.fixture
def listener(tmp_path, monkeypatch):
    # A socket's path holds only 107 bytes.
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("worker")
        listener.listen()
        yield listener


SERVER = {"TORCH_WORKER_SERVER_SOCKET": "worker"}


def server(listener, status=200, **bodies):
    def answer():
        with listener.accept()[0] as connection, contextlib.suppress(OSError):
            if request := connection.recv(4096):
                body = bodies.get(request.split()[1].decode().removeprefix("/handler/"))
                head = f"HTTP/1.1 {status if body else 404} Status\r\n\r\n"
                connection.sendall((head + (body or "no such handler")).encode())

    return answering(listener, answer)


def was_contacted(listener):
    return bool(select.select([listener], [], [], 0)[0])


@pytest.fixture
def pipe(tmp_path):
    os.mkfifo(tmp_path / "ask7_12.pipe")
    # Open for writing too, so that it is readable only when it holds a request.
    descriptor = os.open(tmp_path / "ask7_12.pipe", os.O_RDWR)
    yield descriptor
    os.close(descriptor)


@pytest.fixture
def piped(tmp_path):
    return {
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": f"{tmp_path}/ask7_",
        "TORCH_FR_DUMP_TEMP_FILE": f"{tmp_path}/dump_",
    }


def monitor(pipe, path, data):
    return answering(pipe, lambda: (os.read(pipe, 128), path.write_bytes(data)))


def test_nothing_where_no_way_is_offered(tmp_path, piped):
    assert read({}) == []
    assert read(piped | {"TORCH_WORKER_SERVER_SOCKET": f"{tmp_path}/absent"}) == []


def test_the_server_gives_both_backends(listener):
    gloo = json.dumps(dump(entry("0", 1, "gloo:barrier")))
    with server(listener, dump_nccl_trace_json=json.dumps(DUMP), fr_trace_json=gloo):
        assert read(SERVER) == [{"group": "gloo:0", "enqueued": 1}, *PROGRESS]


def test_what_a_survivor_counted_before_a_swap_is_left_out(listener):
    """Its replacement would seem far behind. The library's own groups have no names."""
    before = [entry("0", 900), entry("3", 70), entry("5", 4)]
    entries = [*before, entry("0", 1), entry("3", 2), entry("", 50), entry("0", 8)]
    with server(listener, fr_trace_json=json.dumps(dump(*entries))):
        assert read(SERVER) == PROGRESS


def test_only_the_groups_last_used_are_kept(listener):
    entries = [entry(str(number), 1) for number in [*range(100), 0]]
    with server(listener, fr_trace_json=json.dumps(dump(*entries))):
        groups = {found["group"] for found in read(SERVER)}
    assert groups == {f"nccl:{number}" for number in [0, *range(37, 100)]}


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (500, "failed", "HTTP status 500"),
        (200, "[1]", "makes no sense"),
        (200, "[" * 100_000, "makes no sense"),
        (200, json.dumps(dump(entry("0", -1))), "makes no sense"),
        (200, json.dumps(dump(entry("\x1b", 1))), "makes no sense"),
        (200, " " * flight_recorder.MAX_DUMP_BYTES, "more than 16 MiB"),
    ],
    ids=["failure", "shape", "depth", "count", "name", "size"],
)
def test_a_bad_answer(listener, status, body, words):
    with server(listener, status, fr_trace_json=body), pytest.raises(OSError, match=words):
        read(SERVER)


def test_a_server_that_never_answers(listener):
    with pytest.raises(OSError, match="in time"):
        read(SERVER, 0.1)


def test_nothing_is_sent_to_the_server_of_another_process(listener):
    with child() as pid:
        assert read(SERVER, pid=pid) == []
    with listener.accept()[0] as connection:
        assert connection.recv(1) == b""


@as_root
def test_the_socket_of_another_user_is_left_alone(listener):
    os.chown("worker", 4321, 4321)
    with pytest.raises(OSError, match="wrong owner or type"):
        read(SERVER)
    assert not was_contacted(listener)


@as_root
@pytest.mark.parametrize("path", ["/absolute", "/relative", "/../worker"])
def test_no_path_leads_out_of_a_container(listener, tmp_path, path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root/absolute").symlink_to(tmp_path / "worker")
    (tmp_path / "root/relative").symlink_to("../worker")
    with child("os.chroot('root')") as pid:
        assert read({"TORCH_WORKER_SERVER_SOCKET": path}, pid=pid) == []
    assert not was_contacted(listener)


def test_the_pipe_gives_a_new_dump_and_never_an_old_one(tmp_path, pipe, piped):
    (tmp_path / "dump_12").write_bytes(pickled(dump(entry("0", 1), entry("0", 2))))
    with monitor(pipe, tmp_path / "dump_12", pickled(DUMP)):
        assert read(piped) == PROGRESS
    with pytest.raises(OSError, match=r"wrote no dump to .*dump_12' in time"):
        read(piped, 0.2)


def test_the_default_dump_in_a_home_behind_a_symlink(tmp_path, pipe, piped):
    folder = tmp_path / "disk/.cache/torch"
    folder.mkdir(parents=True)
    (tmp_path / "home").symlink_to(tmp_path / "disk")
    del piped["TORCH_FR_DUMP_TEMP_FILE"]
    with monitor(pipe, folder / "comm_lib_trace_rank_12", pickled(DUMP)):
        assert read(piped | {"HOME": f"{tmp_path}/home"}) == PROGRESS


def test_a_child_that_inherited_the_pipe_has_no_recorder(pipe, piped):
    with child(pass_fds=[pipe]) as pid:
        assert read(piped, pid=pid) == []
    assert not was_contacted(pipe)


def test_a_file_named_like_the_pipe_is_not_written(tmp_path, piped):
    path = tmp_path / "ask7_0.pipe"
    with path.open("w"), pytest.raises(OSError, match="wrong owner or type"):
        read(piped)
    assert path.read_text() == ""


def test_a_dump_that_is_no_plain_file_is_not_opened(tmp_path, pipe, piped):
    os.mkfifo(tmp_path / "dump_12")
    with pytest.raises(OSError, match="wrong owner or type"):
        read(piped)


@pytest.mark.parametrize("kind", ["call", "cut"])
def test_a_bad_pickle_runs_nothing(tmp_path, pipe, piped, kind):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = pickled(Call()) if kind == "call" else pickled(DUMP)[:-9]
    with monitor(pipe, tmp_path / "dump_12", data), pytest.raises(OSError, match="flight recorder"):
        read(piped, 0.3)
    assert not (tmp_path / "ran").exists()
