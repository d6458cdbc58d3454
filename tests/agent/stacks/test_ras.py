"""NCCL's RAS report, from a stand-in that speaks the formats of NCCL 2.24 to 2.30."""

import contextlib
import socket
import threading

import pytest

from nvl.agent.stacks import ras
from nvl.proto.v1 import collectives_pb2 as pb

EVEN = """\
  Nodes  Processes         GPUs  Processes     GPUs
(total)   per node  per process    (total)  (total)
      2          4            1          8        8
"""
UNEVEN = """\
  Nodes  Processes         GPUs
          per node  per process
      2          3            2
      1          2            2

  Nodes  Processes         GPUs
(total)    (total)      (total)
      3          8           16
"""


def report(errors="", warnings="", summary=EVEN):
    return (
        "OK\nNCCL version 2.27.7 compiled with CUDA 12.9\n"
        "CUDA runtime version 12090, driver version 13000\n\n"
        f"Job summary\n===========\n\n{summary}\n"
        "Communicators... (0.01s)\n=============\n\n"
        "Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors\n"
        "    #  in group  per comm  per node  per comm  in group\n"
        "    0         1         2         4         8         8   RUNNING      OK\n"
        f"\nErrors\n======\n\n{errors}Warnings\n========\n\n{warnings}"
    ).encode()


def lost(*pids, heading="INCOMPLETE\n  Missing communicator data from {} job processes\n"):
    lines = [f"  Process {pid} on node 10.0.0.2 managing GPU {pid % 4}\n" for pid in pids]
    return heading.format(len(pids)) + "".join(lines) + "\n"


def mismatch(*lines, kind="AllReduce"):
    heading = f"Communicator ranks have different {kind} operation counts"
    return "#0-0 (00c0ffee00c0ffee) MISMATCH\n  " + "\n  ".join([heading, *lines]) + "\n\n"


def rank(number, words=""):
    return f"Rank {number}{words} -- GPU 1 managed by process {100 + number} on node 10.0.0.2"


@contextlib.contextmanager
def server(chunks):
    """Yields a job's environment, and the commands that came."""
    commands = []

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            with connection.makefile() as lines:
                commands.extend([lines.readline(), lines.readline()])
            for chunk in chunks:
                connection.sendall(chunk)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve)
        thread.start()
        yield {"NCCL_RAS_ADDR": f"127.0.0.1:{listener.getsockname()[1]}"}, commands
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()


def read(answer):
    with server([answer]) as (environment, _):
        return pb.NcclReport(**ras.read(environment, 30))


def odd(answer):
    return [(found.pid, found.is_unresponsive) for found in read(answer).odd_ranks]


def test_a_healthy_job():
    with server([report()]) as (environment, commands):
        found = ras.read(environment, 21)
    assert commands[0].startswith("TIMEOUT ")
    assert 1 <= int(commands[0].split()[1]) <= 10
    assert commands[1] == "VERBOSE STATUS\n"
    assert found == {"text": report()[3:].decode().rstrip(), "odd_ranks": []}


@pytest.mark.parametrize("summary", [EVEN, UNEVEN])
def test_lost_processes_are_named_unless_they_are_most_of_the_job(summary):
    dead = "DEAD\n  {} job process is considered dead (unreachable via the RAS network)\n"
    errors = lost(4, 5, 6) + lost(7, heading=dead)
    assert odd(report(errors, summary=summary)) == [(pid, True) for pid in (4, 5, 6, 7)]
    assert odd(report(lost(3, 4, 5, 6, 7), summary=summary)) == []


@pytest.mark.parametrize("kind", ["collective", "AllGather"])
@pytest.mark.parametrize(
    ("lines", "pids"),
    [
        (
            [
                "7 ranks have launched up to operation 90",
                rank(5, " has launched up to operation 89"),
            ],
            [105],
        ),
        (
            [
                "5 ranks have launched up to operation 90",
                "2 ranks have launched up to operation 9",
                rank(4),
                rank(6),
                rank(7, " has launched up to operation 89"),
            ],
            [104, 106],
        ),
        (
            [
                "7 ranks have launched up to operation 1",
                rank(5, " has not launched any operations"),
            ],
            [105],
        ),
        (
            [
                "7 ranks have launched up to operation 90",
                rank(5, " has launched up to operation 91"),
            ],
            [],
        ),
        (
            [
                rank(0, " has launched up to operation 3"),
                rank(1, " has launched up to operation 4"),
            ],
            [],
        ),
        (
            [
                "7 ranks have launched up to operation 90",
                "Rank 5 has launched up to operation 89 -- [process information not found]",
            ],
            [],
        ),
    ],
)
def test_only_a_minority_that_is_furthest_behind_is_named(kind, lines, pids):
    assert odd(report(warnings=mismatch(*lines, kind=kind))) == [(pid, False) for pid in pids]


def test_a_process_is_named_once_and_not_for_its_status():
    behind = mismatch(
        "7 ranks have launched up to operation 9", rank(5, " has launched up to operation 8")
    )
    status = (
        "#1-0 (00c0ffee00c0ff00) MISMATCH\n  Communicator ranks have different status\n"
        f"  7 ranks have status RUNNING\n  {rank(2, ' has status INIT')}\n\n"
    )
    assert list(read(report(warnings=behind + status + behind)).odd_ranks) == [
        pb.NcclRank(address="10.0.0.2", pid=105)
    ]


def test_a_long_report_is_cut_but_read_to_its_end():
    summary = EVEN.replace("   8        8", "4000     4000")
    found = read(report(lost(*range(1000)), summary=summary))
    assert len(found.text) <= ras.MAX_TEXT_BYTES
    assert found.text.endswith("\n[...]")
    assert len(found.odd_ranks) == ras.MAX_ODD_RANKS


def test_the_text_cannot_control_a_terminal():
    assert read(report(warnings="\x1b[2J\u009b")).text.endswith("?[2J??")


@pytest.mark.parametrize("answer", [b"", b"-ERR secret\r\n", report()[:300]])
def test_an_answer_that_is_no_report_is_not_passed_on(answer):
    with pytest.raises(OSError, match=r"is not a whole report$"):
        read(answer)


def test_size_and_time_are_bounded():
    with pytest.raises(OSError, match="larger than 4 MiB"):
        read(b"x" * (ras.MAX_ANSWER_BYTES + 1))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        environment = {"NCCL_RAS_ADDR": f"127.0.0.1:{silent.getsockname()[1]}"}
        with pytest.raises(OSError, match="in time"):
            ras.read(environment, 0.1)


def test_nothing_where_ras_is_off_or_nothing_listens():
    with server([report()]) as (environment, commands):
        assert ras.read(environment | {"NCCL_RAS_ENABLE": "0"}, 30) is None
    assert not commands
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert ras.read({"NCCL_RAS_ADDR": f"127.0.0.1:{closed.getsockname()[1]}"}, 30) is None


@pytest.mark.parametrize(
    ("environment", "addresses"),
    [
        ({}, [("127.0.0.1", 28028), ("::1", 28028)]),
        ({"NCCL_RAS_ADDR": "0.0.0.0:7"}, [("127.0.0.1", 7)]),
        ({"NCCL_RAS_ADDR": "[::]:7"}, [("::1", 7)]),
        ({"NCCL_RAS_ADDR": "[::1]:7"}, [("::1", 7)]),
    ],
)
def test_addresses(environment, addresses):
    assert ras.loopback_addresses(environment) == addresses


@pytest.mark.parametrize(
    "setting", ["192.0.2.1:7", "[2001:db8::1]:7", "node.invalid:7", "localhost", "localhost:65536"]
)
def test_other_addresses_are_refused(setting):
    with pytest.raises(OSError, match="NCCL_RAS_ADDR"):
        ras.loopback_addresses({"NCCL_RAS_ADDR": setting})
