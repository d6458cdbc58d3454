"""Imports are most of a command's time. `make bench ARGS=start-up` measures the time itself."""

import re
import subprocess

import pytest

from tests.support.free_ports import free_port
from tests.support.lab import run
from tests.support.services import write_config

SLOW = {
    *("aiohttp", "cryptography", "importlib.metadata", "numpy", "psutil", "pydantic", "rich"),
    *("structlog", "nvl.controller", "nvl.core", "nvl.planning", "nvl.sim"),
}


def imports_of(line, expect, **env):
    env |= {"PYTHONVERBOSE": "1"}
    # With `stdin` it is a process of its own, and not a fork of one that has imported everything.
    told = run("nvlctl", *line.split(), expect=expect, env=env, stdin=subprocess.DEVNULL).stderr
    return set(re.findall(r"(?m)^import '(\S+)'", told))


def commands_among(modules):
    return {name.rpartition(".")[2] for name in modules if name.startswith("nvl.cli.commands.")}


def test_the_help_loads_no_command():
    modules = imports_of("--help", 0)
    assert "nvl.cli.main" in modules
    assert modules & (SLOW | {"asyncio", "google.protobuf", "grpc"}) == set()
    assert commands_among(modules) == set()


@pytest.mark.parametrize(
    ("line", "own"),
    [
        ("status", "overview"),
        ("node show r001-n01", "node"),
        ("job list", "job|job_filters"),
        ("job submit --name a --nodes 1 true", "job.*|inherited"),
    ],
)
def test_an_everyday_command_loads_nothing_slow_and_no_other_command(certified, line, own):
    config = write_config(certified, "operator", controller=f"127.0.0.1:{free_port()}")
    modules = imports_of(line, 3, NVLCTL_CONFIG=str(config))
    assert "nvl.client" in modules
    assert modules & SLOW == set()
    assert [name for name in commands_among(modules) if not re.fullmatch(own, name)] == []
