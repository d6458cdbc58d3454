"""The programs as they run on a real node, with recorded GPUs in place of the driver."""

import json
import os
import shutil
import subprocess

import pytest

from nvl.sim.processes import kill_runs
from tests.support.free_ports import free_port
from tests.support.lab import BIN, ROOT, XID_79, is_running, run
from tests.support.recordings import play, recording
from tests.support.services import service, write_config
from tests.support.waiting import until


def test_the_services_notify_run_a_job_and_leave_it_running_when_they_stop(certified, request):
    request.addfinalizer(lambda: kill_runs([certified / "node"]))
    address = f"localhost:{free_port()}"
    os.mkfifo(certified / "kmsg")
    controller_config = write_config(certified, "controller", listen=address, state_dir="store")
    agent_config = write_config(
        certified,
        "agent",
        controller=address,
        node="n1",
        state_dir="node",
        gpus={"kernel_log": "kmsg"},
        ports={"sysfs": "."},
        jobs={"allow_root": True, "interface": "lo"},
    )
    client = {"NVLCTL_CONFIG": str(write_config(certified, "operator", controller=address))}
    env = {"WATCHDOG_USEC": "3000000", **play(recording("h100-sxm"), certified)}

    def nvlctl(*arguments):
        return run("nvlctl", *arguments, env=client, cwd=certified).stdout

    with service("nvl-controller", controller_config, env) as (controller, controller_notices):
        with service("nvl-agent", agent_config, env) as (agent, agent_notices):
            assert controller_notices.recv(100) == agent_notices.recv(100) == b"WATCHDOG=1"
            script = "echo $$ $MASTER_ADDR; exec sleep 600"
            nvlctl("job", "submit", "--name", "run", "--nodes", "1", "sh", "-c", script)
            pid, master = until(lambda: nvlctl("job", "logs", "run")).split()
            assert master == "127.0.0.1"
            assert "another process" in run("nvl-agent", "-c", agent_config, expect=1).stderr
            agent.terminate()
            assert agent.wait() == 0

        with service("nvl-agent", agent_config, env):
            (certified / "kmsg").write_text(f"3,77,1000,-;{XID_79}\n")
            until(lambda: "NodeFailed" in nvlctl("alert", "list"))
            (node,) = json.loads(nvlctl("node", "list", "-o", "json"))
            assert (node["rack"], node["health"], node["job"]) == ("n1", "failed", "run")
        controller.terminate()
        assert controller.wait() == 0

    assert is_running(int(pid))
    for config, event in ((controller_config, "node_failed"), (agent_config, "run_adopted")):
        lines = config.with_suffix(".log").read_text().splitlines()
        assert event in [json.loads(line)["event"] for line in lines if line.startswith("{")]


@pytest.mark.parametrize("program", ["nvl-agent", "nvl-controller"])
def test_a_bad_config_stops_start_up_with_status_2(tmp_path, program):
    (tmp_path / "bad.toml").write_text('state_dri = "x"\n')
    message = run(program, "-c", tmp_path / "bad.toml", expect=2).stderr
    assert "bad.toml: state_dri: unknown key; did you mean state_dir?" in message


def test_the_agent_starts_after_its_jobs_mounts_and_users():
    text = (ROOT / "systemd/nvl-agent.service").read_text().partition("[Service]")[0]
    lines = (line.removeprefix("After=") for line in text.splitlines() if line.startswith("After="))
    assert {"remote-fs.target", "nss-user-lookup.target"} <= {*" ".join(lines).split()}


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
@pytest.mark.parametrize("unit", sorted(path.name for path in ROOT.glob("systemd/*.service")))
def test_systemd_accepts_the_unit(tmp_path, unit):
    text = (ROOT / "systemd" / unit).read_text()
    (tmp_path / unit).write_text(text.replace("/opt/nvlctl/bin", str(BIN)))
    command = ["systemd-analyze", "verify", "--recursive-errors=no", tmp_path / unit]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
