"""An upgrade from 0.1.0, whose real programs come from the repository's history."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

from tests.support import depth, programs
from tests.support.free_ports import MASTER_PORTS, free_port
from tests.support.lab import RECORD_AND_SLEEP, ROOT, XID_79, Lab, is_running, members
from tests.support.waiting import until

RELEASE = "af66668"
ROOTS = "agent", "cli", "controller", "proto"


@pytest.fixture
def lab(tmp_path_factory):
    depth.skip_if_fast()
    lab = Lab(tmp_path_factory.mktemp("up"))
    yield lab
    lab.down()


@pytest.fixture
def old(lab, tmp_path):
    """Runs that release's `nvlctl`, and so its controller and agents."""
    command = [programs.need("git"), "-C", ROOT, "archive", f"--output={tmp_path}/tar", RELEASE]
    if subprocess.run([*command, *ROOTS], capture_output=True).returncode:
        pytest.skip(f"this checkout has no commit {RELEASE}")
    with tarfile.open(tmp_path / "tar") as files:
        files.extractall(tmp_path, filter="data")
    roots = ":".join(str(tmp_path / root) for root in ROOTS)
    env = os.environ | {"PYTHONPATH": roots, "NVLCTL_CONFIG": str(lab.config)}

    def nvlctl(*arguments):
        command = [sys.executable, "-Pc", "from nvl.cli.main import main; main()", *arguments]
        done = subprocess.run(command, env=env, cwd=lab.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return nvlctl


def test_its_store_backup_agents_and_client_go_on_working(lab, old):
    def submit(name, nodes):
        flags = f"--name={name}", f"--nodes={nodes}", "--spares=3", "--recovery=in-place"
        old("job", "submit", *flags, "--", "sh", "-c", RECORD_AND_SLEEP)
        return lab.await_starts(name, 1, nodes)

    def swap(generation, rank, *fault):
        old("sim", "inject", members(lab.job("before"))[rank], *fault)
        (start,) = lab.await_starts("before", generation, 1)
        assert start.rank == rank

    settings = {"listen": f"127.0.0.1:{free_port()}"} | MASTER_PORTS
    old(
        "sim",
        "up",
        "--racks=1",
        "--dir",
        lab.folder,
        *(f"--set={k}={v}" for k, v in settings.items()),
    )
    survivor, *_ = submit("before", 4)
    old("node", "drain", "r001-n18", "--reason=a fan")
    old("backup", "old.backup")

    lab.nvlctl("sim", "restart", "controller")
    assert all(node["connected"] for node in lab.nodes())
    assert "older release" in lab.json("node", "show", "r001-n01")["uncontained"]
    submit("after", 2)
    swap(2, 1, "--kmsg", XID_79)
    swap(3, 2, "--link-down=4")
    assert "a fan" in old("node", "list")
    assert "took rank 2" in old("events")
    assert json.loads(old("status", "-o", "json"))["jobs"]["running"] == 2

    lab.replace_store()
    lab.nvlctl("restore", "old.backup")
    until(lambda: lab.job("before").items() >= {"state": "running", "generation": 3}.items())
    assert lab.node("r001-n18")["holds"]

    lab.nvlctl("sim", "restart", "agents")
    assert "older release" not in lab.json("node", "show", "r001-n18").get("uncontained", "")
    assert is_running(survivor.pid)
    assert len(lab.starts("before")) == 6
    old("job", "cancel", "before")
    until(lambda: not is_running(survivor.pid))
