"""Runaway jobs under the shipped nvl-agent.service, on a kernel and a systemd of the test's own."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.test_install_guide import GUIDE
from tests.support import runaways
from tests.support.lab import ROOT
from tests.support.virtual_machine import booted
from tests.support.waiting import until

NODE = "r001-n01"
#: An emulated processor is slow.
PATIENT = "sed -i '1i silence_seconds = 300' /etc/nvlctl/controller.toml\n"
#: The agent reads the real kernel log, and so sees what the kernel says of each runaway.
SETTINGS = """
printf '[gpus]\\nexpected = 0\\n[jobs]\\nprocess_limit = 50\\n' >> /etc/nvlctl/agent.toml
"""
SWAP = """
dd if=/dev/zero of=/swap bs=1M count=400 status=none; chmod 600 /swap; mkswap /swap; swapon /swap
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A copy of the image, with nvlctl installed as the guide says."""
    image = os.environ.get("NVL_SYSTEMD_IMAGE")
    if not (image and Path(image, "vmlinuz").exists()):
        pytest.skip("set NVL_SYSTEMD_IMAGE to an image with a kernel; see docs/development.md")
    folder = tmp_path_factory.mktemp("machine")
    root, checkout = folder / "root", folder / "checkout"
    subprocess.run(["cp", "-a", image, root], check=True)
    subprocess.run(["git", "-C", ROOT, "checkout-index", "-a", f"--prefix={checkout}/"], check=True)
    version = subprocess.check_output(["chroot", root, "python3", "-V"], text=True).split()[1]
    gather = GUIDE[0].replace("3.11", version).replace("python3", sys.executable)
    subprocess.run(["bash", "-ec", gather.replace(" aarch64;", ";")], cwd=checkout, check=True)
    (checkout / "wheels").rename(root / "wheels")
    install = ["chroot", root, "bash", "-ec", f"{GUIDE[1]}useradd -m alice"]
    subprocess.run(install, env={"PATH": "/usr/sbin:/usr/bin"}, check=True)
    (root / "etc/hostname").write_text(NODE)
    (root / "etc/hosts").write_text(f"127.0.0.1 localhost ctl1.example {NODE}\n")
    return root


@pytest.fixture(params=["v2", "v1"])
def machine(root, request):
    is_v2 = request.param == "v2"
    with booted(root, f"systemd.unified_cgroup_hierarchy={int(is_v2)}") as machine:
        assert (machine.run("stat -fc %T /sys/fs/cgroup") == "cgroup2fs") == is_v2
        machine.run(SWAP)
        told = machine.run(GUIDE[2].replace("cd /etc/nvlctl\n", f"cd /etc/nvlctl\n{PATIENT}"))
        secrets = re.findall(r"(Token|Fingerprint) +(\S+)", told)
        variables = "".join(f"{key.upper()}={value}\n" for key, value in secrets)
        machine.run(variables + GUIDE[3].replace("\ncp ", f"{SETTINGS}cp "))
        until(lambda: "healthy" in machine.run("nvlctl node list"), seconds=300)
        yield machine


@pytest.mark.timeout(1800)
def test_runaways_are_contained_and_jobs_outlive_the_agent(machine):
    def submit(name, script, flags=""):
        command = f"--chdir /home/alice {flags} -- sh -c {shlex.quote(script)}"
        machine.run(f"nvlctl job submit --name {name} --nodes 1 {command}")

    def show(what):
        return json.loads(machine.run(f"nvlctl {what} -o json"))

    def cause_of_failure(name):
        job = until(lambda: (job := show(f"job show {name}"))["state"] == "failed" and job, 300)
        return job["reason_codes"]

    def scopes():
        return machine.run("systemctl list-units --plain --no-legend 'nvl-runs-*'").splitlines()

    def groups():
        return machine.run("find /sys/fs/cgroup -path '*.scope/nvl-*' -prune")

    agent = machine.show("nvl-agent", "MainPID")
    # A maintenance action, which is the agent's child, may install a driver.
    machine.run(f"nsenter --mount --target {agent} touch /usr/new /etc/new /boot/new")
    submit("leak", runaways.LEAKY_WORKER, "--memory 64M")
    assert cause_of_failure("leak") == ["out_of_memory"]
    assert "64M" in machine.run("nvlctl job logs leak")
    submit("bomb", runaways.FORKER)
    assert cause_of_failure("bomb") == ["too_many_processes"]
    assert (machine.run("pgrep -u alice || true"), groups()) == ("", "")
    assert machine.show("nvl-agent", "MainPID") == agent

    wait = "echo $$ > leader; until [ -e go ]; do sleep 1; done"
    submit("late", f"{wait}; {runaways.LEAKY_WORKER}", "--memory 64M")
    leader = until(lambda: machine.run("cat /home/alice/leader 2> /dev/null || true"), seconds=300)
    place = machine.run(f"cat /proc/{leader}/cgroup")
    # An older systemd's reload would move a process that it took for the agent's out of its limits.
    lines = re.findall(r"(?m)^\d+:(?:|memory|pids|name=systemd):(.*)", place)
    assert {"/nvl-runs-" in line for line in lines} == {True}
    # A command in a shell is held to the limit by itself, and the job goes on.
    in_shell = f"nvlctl job exec late -- sh -c {shlex.quote(runaways.HOG)}"
    assert machine.run(f"{in_shell} 2> /dev/null || echo $?") == "137"
    machine.run("systemctl daemon-reload; systemctl restart nvl-agent")
    machine.run(f"kill -9 {machine.show('nvl-agent', 'MainPID')}")
    until(lambda: machine.show("nvl-agent", "NRestarts") == "1")
    machine.run("systemctl start nvl-agent; systemctl stop nvl-agent")
    assert machine.run(f"cat /proc/{leader}/cgroup") == place
    machine.run("touch /home/alice/go")
    until(lambda: not scopes())
    machine.run("systemctl start nvl-agent")
    assert cause_of_failure("late") == ["out_of_memory"]

    # The agent asks for another scope if a person stops the one that it has.
    machine.run("systemctl stop 'nvl-runs-*.scope'")
    submit("again", runaways.FORKER)
    assert cause_of_failure("again") == ["too_many_processes"]
    node = show(f"node show {NODE}")
    assert (node["health"], node["findings"], node["uncontained"]) == ("healthy", [], "")
    assert (len(scopes()), groups()) == (1, "")
    checks = json.loads(machine.run("nvlctl doctor -o json || true"))
    assert [each["state"] for each in checks if "limits" in each["check"]] == ["ok", "ok"]
