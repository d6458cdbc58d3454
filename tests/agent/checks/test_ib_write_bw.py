"""Both ranks run for real on the loopback, and so do the connections of the stand-in tool."""

import socket
import sys

import pytest

from tests.agent.checks.stand_ins import check, check_pair, pair_variables, write_program
from tests.support.sysfs import plug_in, write_files, write_port

#: As the real one does, it serves one connection, and as a client tries only once.
PROGRAM = """\
import socket, sys, time
given = sys.argv[1:]
port, device = int(given[given.index("-p") + 1]), given[given.index("-d") + 1]
is_client = given[-1] == "127.0.0.1"
is_sender = is_client != ("--reversed" in given)
if is_client:
    try:
        link = socket.create_connection((given[-1], port))
    except OSError:
        sys.exit(f"Couldn't connect to {given[-1]}:{port}\\nUnable to init the socket connection")
else:
    if "start" in TROUBLE:
        sys.exit(TROUBLE["start"])
    time.sleep(TROUBLE.get("delay", 0))
    with socket.create_server(("127.0.0.1", port)) as server:
        link, _ = server.accept()
print(" #bytes     #iterations    BW peak[Gb/sec]    BW average[Gb/sec]   MsgRate[Mpps]")
if is_sender:
    rate = TROUBLE.get(device, "391.25")
    if "Failed" in rate:
        sys.exit(f" Completion with error at client\\n {rate}: wr_id 0 syndrom 0x81")
    link.sendall(rate.encode())
elif not (rate := link.recv(99).decode()):
    sys.exit(" Failed to exchange data between server and clients")
print(f" 1048576    93280            0.00               {rate}\\t\\t     0.046640")
"""


@pytest.fixture
def node(tmp_path):
    def node(name, devices=("mlx5_0", "mlx5_1"), down=(), **trouble):
        sysfs = tmp_path / name
        for index, device in enumerate(devices):
            write_port(sysfs, device)
            plug_in(sysfs, device, f"0000:0{index}:00.0")
        for device in down:
            write_files(sysfs, device, {"ports/1/state": "1: DOWN"})
        text = f"#!{sys.executable} -S\nTROUBLE = {trouble}\n{PROGRAM}"
        program = write_program(tmp_path / f"{name}-tool", text)
        return "ib-write-bw", "--program", program, "--sysfs", sysfs

    return node


def judge(first, second):
    verdict, other = check_pair(first, second)
    assert other.status == 0, other.lines
    return verdict


def test_the_figure_is_the_slowest_port_in_its_slower_direction(node):
    first = node("a", ["mlx5_0", "mlx5_1", "smi0"], mlx5_1="97.50")
    ended = judge(first, node("b", ["ibp9", "ibp3"]))
    assert ended.figure == 97.5
    assert "from mlx5_1 of rank 0 to ibp3 of rank 1" in ended.lines[-2]


def test_a_late_server_is_awaited_and_a_rail_that_is_down_is_left_out(node):
    ended = judge(node("a", delay=0.3), node("b", down=["mlx5_0"]))
    assert ended.figure == 391.25
    assert ended.lines[-3] == "Not tested: mlx5_0 of rank 1 is down."


def test_lost_writes_fail_whichever_node_sent_them(node):
    old, new = "Failed status 12", "Failed status-transport retry counter exceeded (12)"
    assert "from mlx5_0 of rank 0" in judge(node("a", mlx5_0=old), node("b")).failure
    assert "from mlx5_0 of rank 1" in judge(node("c"), node("d", mlx5_0=new)).failure


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ({"start": "Couldn't allocate MR"}, "Couldn't allocate MR"),
        ({"mlx5_0": "-nan"}, "no usable result"),
        ({"devices": ["mlx5_0"]}, "cannot be matched"),
    ],
)
def test_trouble_that_blames_nobody(node, trouble, cause):
    assert cause in judge(node("a", **trouble), node("b")).breakage


@pytest.mark.parametrize("rank", [0, 1])
def test_a_peer_that_never_comes(node, rank):
    ended = check(*node("a"), "--wait", "0.2", NODE_RANK=rank, **pair_variables())
    assert "did not meet" in ended.breakage


def test_a_port_that_is_taken(node):
    variables = pair_variables()
    with socket.create_server(("127.0.0.1", variables["MASTER_PORT"])):
        assert "in use" in check(*node("a"), **variables).breakage


def test_no_pair_or_no_port(node):
    assert "needs a pair" in check(*node("a")).breakage
    assert "no scale-out" in check(*node("b"), "--device", "efa*", **pair_variables()).breakage
