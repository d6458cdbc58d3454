"""Whatever is wrong with a check itself blames no node."""

import sys

import pytest

from nvl.options.shipped_checks import SHIPPED
from tests.agent.checks.stand_ins import check, pair_variables, printing, write_program


@pytest.mark.parametrize("name", SHIPPED)
def test_each_shipped_command_says_when_its_tool_is_missing(tmp_path, name):
    variables = pair_variables() | {"PATH": tmp_path}
    assert "is missing" in check(*SHIPPED[name].command[1:], **variables).breakage


@pytest.mark.parametrize("name", ["dcgm", "nvbandwidth", "nccl", "torch"])
@pytest.mark.parametrize(
    ("output", "status"), [("", 0), (b"{\xff\0" * 3000 + b"\n42", 1)], ids="ab"
)
def test_silence_and_nonsense(tmp_path, name, output, status):
    ended = check(name, "--program", printing(tmp_path, output, status), PET_NPROC_PER_NODE=4)
    assert "no usable result" in ended.breakage
    assert len(ended.breakage) < 400


def test_a_tool_that_is_killed_or_cannot_start(tmp_path):
    killed = write_program(tmp_path / "killed", "#!/bin/sh\nkill -9 $$\n")
    assert "signal 9" in check("dcgm", "--program", killed).breakage
    foreign = write_program(tmp_path / "foreign", "built for another machine")
    assert "cannot be run" in check("dcgm", "--program", foreign).breakage


def test_a_wrong_flag_or_variable():
    assert "--levle" in check("dcgm", "--levle", "3").breakage
    assert "two" in check("ib-write-bw", NNODES="two").breakage


def test_a_python_without_torch(tmp_path):
    python = write_program(tmp_path / "python", f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    assert "has no torch" in check("torch", "--python", python).breakage


@pytest.mark.parametrize(
    ("error", "status"), [("uncorrectable ECC error encountered", 1), ("out of memory", 125)]
)
def test_only_a_hardware_error_from_cuda_fails_a_node(tmp_path, error, status):
    output = (
        f"Traceback (most recent call last):\ntorch.AcceleratorError: CUDA error: {error}\nHint"
    )
    ended = check("torch", "--python", printing(tmp_path, output, 1))
    assert (ended.status, error in ended.lines[-1]) == (status, True)
