import json

import pytest

from tests.agent.checks.stand_ins import check, printing

TABLE = """\
#       size       count   type  redop  root   time  algbw  busbw #wrong   time  algbw  busbw #wrong
#        (B)  (elements)                       (us) (GB/s) (GB/s)          (us) (GB/s) (GB/s)
  1073741824   268435456  float    sum    -1 2684.4 400.00 600.00      0 2684.4 400.00 600.00      0
  8589934592  2147483648  float    sum    -1  19089 450.00 675.00      0  18921 454.00 681.00      0
"""
#: Old versions have no root, and an error in place of a count.
OLD_TABLE = """\
#  size  count  type  redop  time  algbw  busbw  error  time  algbw  busbw  error
  8589934592  2147483648  float  sum  19089  450.00  675.00  2e-07  18921  454.00  681.00  2e-07
"""
PER_ITERATION_TABLE = TABLE.replace("#wrong", "#wrong i_min i_max").replace(
    "      0", " 0 18102 19230"
)


def output(hosts=("n0",), table=TABLE, verdict="0 OK", gpus=4):
    ranks = [
        f"#  Rank {n * gpus + gpu:2} Group  0 Pid   4100 on {host:>10} device {gpu:2} [0x01] B200\n"
        for n, host in enumerate(hosts)
        for gpu in range(gpus)
    ]
    footer = f"# Out of bounds values : {verdict}\n# Avg bus bandwidth    : 639 \n#\n"
    return f"# Using devices\n{''.join(ranks)}#\n{table}{footer}"


@pytest.fixture
def on_node(tmp_path):
    return lambda text, status=0: check(
        "nccl", "--program", printing(tmp_path, text, status), PET_NPROC_PER_NODE=4
    )


@pytest.fixture
def on_pair(tmp_path):
    membership = tmp_path / "membership.json"
    members = [{"rank": 1, "node": "n1"}, {"rank": 0, "node": "n0"}]
    membership.write_text(json.dumps({"members": members}))
    variables = {"NNODES": 2, "PET_NPROC_PER_NODE": 4, "NVL_MEMBERSHIP": membership}

    def on_pair(text, status=0, **more):
        mpirun = f"{printing(tmp_path, text, status)} -n {{nodes}} -H {{hosts}}"
        flags = "--program", "/bin/true", "--mpirun", mpirun, "--", "-n", "5"
        return check("nccl", *flags, **variables, **more)

    return on_pair


@pytest.mark.parametrize("table", [TABLE, OLD_TABLE, PER_ITERATION_TABLE], ids=range(3))
def test_the_figure_is_from_the_largest_size(on_node, table):
    assert on_node(output(table=table)).figure == 678


def test_rank_0_starts_every_node(on_pair, tmp_path):
    assert on_pair("", NODE_RANK=1).status == 0
    assert not (tmp_path / "arguments").exists()
    assert on_pair(output(["n0", "n1"]), NCCL_MNNVL_ENABLE=0).figure == 678
    assert (tmp_path / "arguments").read_text() == (
        "-n 2 -H n0,n1 env NCCL_MNNVL_ENABLE=0 /bin/true -b 1G -e 8G -f 2 -g 4 -c 1 -n 5\n"
    )


def test_wrong_values_fail(on_node):
    assert "wrong values" in on_node(output(verdict="2 FAILED"), 1).failure


@pytest.mark.parametrize(
    ("text", "status", "cause"),
    [
        (output(["n0"]) + output(["n1"]), 0, "MPI=1"),
        (output(["n0", "n0"]), 0, "MPI=1"),
        ("Host key verification failed.\n----\n", 255, "Host key"),
        (f"{'-' * 74}\nmpirun will not run as root.\n\nAdvice.\n{'-' * 74}\n", 1, "as root"),
        ("n1: Test NCCL failure common.cu:1102 'unhandled system error / '\n", 3, "system error"),
    ],
    ids=range(5),
)
def test_a_pair_that_did_not_run_together(on_pair, text, status, cause):
    assert cause in on_pair(text, status).breakage


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (output().partition("681")[0], "no usable result"),
        (output().replace(" 19089", "n0:41:41 [0] NCCL INFO Connected\n 19089"), "largest size"),
        (output(gpus=1), "two GPUs"),
    ],
    ids=range(3),
)
def test_no_usable_table(on_node, text, cause):
    assert cause in on_node(text).breakage
