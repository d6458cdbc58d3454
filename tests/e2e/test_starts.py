"""A node that cannot run a job costs it neither its retries nor its life."""

import socket
import sys

from tests.support.lab import members

BAD_ON_N02 = '[ "$NVL_NODE" = r001-n02 ] && exit 1; sleep 1'
LISTEN = """
import os, socket
if os.environ["NODE_RANK"] == "0":
    socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
"""


def test_a_retry_leaves_out_the_node_that_keeps_failing_first(lab):
    lab.submit("hole", 4, "--spares", "2", "--retries", "4", "--wait", script=BAD_ON_N02)
    job = lab.job("hole")
    assert (job["state"], job["retries_used"]) == ("succeeded", 2)
    assert "r001-n02" not in members(job)


def test_a_generation_gets_a_port_that_is_free(start_lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        lab = start_lab(master_port_first=taken.getsockname()[1] - 1, master_port_count=50)
        flags = "--name", "meet", "--nodes", "2", "--wait"
        lab.nvlctl("job", "submit", *flags, "--", sys.executable, "-c", LISTEN)
    job = lab.job("meet")
    assert (job["state"], job["retries_used"]) == ("succeeded", 0)
    assert job["history"][1]["reason_code"] == "port_in_use"
