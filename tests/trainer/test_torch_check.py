"""`nvl-check torch`, for real on the CPU."""

import hashlib
import sys

import pytest
import torch

from tests.agent.checks.stand_ins import check, check_pair, write_program

SIZE = 128
FLAGS = "--", "--cpu", "--size", SIZE, "--seconds", 0.05
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
HEALTHY = "torch", "--python", sys.executable, *FLAGS


@pytest.fixture(scope="module")
def digest():
    """From integer arithmetic, which no library can round its own way."""
    a, b = (
        torch.frombuffer(bytearray(hashlib.shake_128(seed).digest(SIZE**2)), dtype=torch.int8)
        for seed in (b"a", b"b")
    )
    exact = (a.view(SIZE, SIZE).long() @ b.view(SIZE, SIZE).long()).double() / 128**2
    rounded = (exact.to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32))
    data = b"".join(product.view(torch.uint8).numpy().tobytes() for product in rounded)
    return f"digest: {hashlib.sha256(data).hexdigest()[:32]}"


def faulty(folder, function, fault):
    """A Python in which `fault` follows each call of one of torch's functions."""
    text = f"""#!{sys.executable}
import sys, torch
real, calls = {function}, []
def broken(*arguments, **options):
    calls.append(result := real(*arguments, **options))
    {fault}
    return result
{function} = broken
del sys.argv[1:3]
exec(sys.stdin.read(), {{"__name__": "__main__"}})
"""
    return "torch", "--python", write_program(folder / "python", text), *FLAGS


def test_a_node_gives_the_exact_products(digest):
    ended = check(*HEALTHY)
    assert ended.figure > 0
    assert ended.lines[-2] == digest


def test_a_pair_gives_the_same(digest):
    for ended in check_pair(HEALTHY, HEALTHY, **LOOPBACK):
        assert ended.figure > 0
        assert ended.lines[-2] == digest


def test_one_flipped_bit_fails_the_node(tmp_path):
    flip = "if len(calls) == 9: result.view(torch.uint8)[5, 6] ^= 1"
    assert "different results" in check(*faulty(tmp_path, "torch.mm", flip)).failure


def test_a_node_that_is_always_wrong_alike_fails_its_pair(tmp_path):
    wrong = faulty(tmp_path, "torch.mm", "result[0, 0] = 0")
    for ended in check_pair(HEALTHY, wrong, **LOOPBACK):
        assert "n0 differ from those of n1" in ended.failure


def test_a_wrong_sum_fails_and_breaks_no_other_node(tmp_path):
    wrong = faulty(tmp_path, "torch.distributed.all_reduce", "arguments[0][0, 0] += 1")
    first, second = check_pair(HEALTHY, wrong, **LOOPBACK)
    assert first.status == 0
    assert "wrong sum on the CPU of n1" in second.failure
