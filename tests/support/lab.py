"""A simulated cluster, driven through the installed `nvlctl` as a person would."""

import json
import os
import pwd
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import tomli_w

from nvl.cli.render.output import plain
from nvl.client import Client
from nvl.proto.v1 import operator_pb2 as pb
from nvl.sim.cluster import LocalCluster
from tests.support import depth, forked
from tests.support.free_ports import MASTER_PORTS, free_port
from tests.support.waiting import until

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
USER = pwd.getpwuid(os.geteuid()).pw_name
XID_79 = "NVRM: Xid (PCI:0008:01:00): 79, pid=4242, name=python, GPU has fallen off the bus."
#: Notes each start in `starts`, and then runs until it is stopped.
RECORD_AND_SLEEP = (
    'echo "$NVL_JOB $NVL_GENERATION $NODE_RANK $NVL_NODE $$ $NVL_MEMBERSHIP" >> starts;'
    "exec sleep 600"
)


def run(program, *arguments, expect=0, env=None, **options):
    env = os.environ | (env or {})
    if forked.is_wanted and program == "nvlctl" and options.keys() <= {"cwd", "input"}:
        done = forked.run(arguments, env, **options)
    else:
        command = [BIN / program, *arguments]
        done = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=180, **options
        )
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_asleep(pid):
    """It has become `sleep`. Half-way there, /proc shows no environment for it."""
    process = psutil.Process(pid)
    return process.cmdline()[:1] == ["sleep"] and bool(process.environ())


def members(job):
    return [node for part in job["slices"] for node in part["nodes"]]


class Start:
    def __init__(self, line):
        self.job, generation, rank, self.node, pid, membership = line.split()
        self.generation, self.rank, self.pid = int(generation), int(rank), int(pid)
        self.membership = Path(membership)


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.cluster = LocalCluster(folder)
        self.config = folder / "nvlctl.toml"

    def up(self, racks, webhook, settings, *more):
        depth.skip_if_fast()
        settings = {"listen": f"127.0.0.1:{free_port()}"} | MASTER_PORTS | settings
        flags = [*more] + [f"--set={key}={value}" for key, value in settings.items()]
        flags += ["--webhook", webhook] if webhook else []
        return run("nvlctl", "sim", "up", "--racks", str(racks), "--dir", self.folder, *flags)

    def down(self):
        if self.cluster.folder.manifest.exists():
            self.cluster.down()

    def nvlctl(self, *arguments, config=None, env=None, **options):
        env = {"NVLCTL_CONFIG": str(config or self.config), **(env or {})}
        return run("nvlctl", *arguments, env=env, cwd=self.folder, **options)

    def json(self, *arguments, **options):
        return json.loads(self.nvlctl(*arguments, "-o", "json", **options).stdout)

    def inject(self, nodes, *fault):
        return self.json("sim", "inject", nodes, *fault)

    def submit(self, name, nodes, *flags, script=RECORD_AND_SLEEP, **options):
        flags = ["--name", name, "--nodes", str(nodes), *flags]
        return self.nvlctl("job", "submit", *flags, "--", "sh", "-c", script, **options)

    def run_job(self, name, nodes, *flags):
        """Returns the job once each of its members has a process."""
        self.submit(name, nodes, *flags)
        self.await_starts(name, 1, nodes)
        return self.job(name)

    def config_for(self, role, name):
        address = self.cluster.client_config.controller[0]
        self.nvlctl("pki", "issue", role, name, "--dir", "pki", "--controller", address, "--force")
        return self.folder / "pki" / role / name / "nvlctl.toml"

    # Polling goes straight to the API, which is far cheaper than starting a program.

    def call(self, method, request):
        with Client(self.config) as client:
            return plain(getattr(client.operator, method)(request))

    def job(self, name):
        return self.call("GetJob", pb.GetJobRequest(name=name))

    def node(self, name):
        return self.call("GetNode", pb.GetNodeRequest(name=name))["node"]

    def nodes(self):
        return self.call("ListNodes", pb.ListNodesRequest())["nodes"]

    def firing(self):
        """The name of each alert, and the part that it names."""
        labels = [
            alert["labels"] for alert in self.call("ListAlerts", pb.ListAlertsRequest())["alerts"]
        ]
        for each in labels:
            del each["severity"]
            if "node" in each:
                each.pop("rack", None)
        return sorted((each.pop("alertname"), *each.values()) for each in labels)

    def configure_agents(self, **tables):
        for path in self.folder.glob("nodes/*/agent.toml"):
            path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | tables))
        self.nvlctl("sim", "restart", "agents")

    def replace_store(self, copy=None):
        """With a copy of its files, or with nothing, behind the controller's back."""
        self.cluster.controller.kill()
        for path in self.store_files():
            path.unlink()
        for path, content in (copy or {}).items():
            path.write_bytes(content)
        self.nvlctl("sim", "restart", "controller")

    def copy_store(self):
        self.cluster.controller.kill()
        copy = {path: path.read_bytes() for path in self.store_files()}
        self.nvlctl("sim", "restart", "controller")
        return copy

    def store_files(self):
        return [*self.folder.rglob("store.sqlite*")]

    def status(self):
        return self.call("GetStatus", pb.GetStatusRequest())

    def await_job(self, name, **wanted):
        until(lambda: self.job(name).items() >= wanted.items())
        return self.job(name)

    def starts(self, name, generation=None):
        """The job's processes so far, by generation and rank."""
        path = self.folder / "starts"
        starts = map(Start, path.read_text().splitlines() if path.exists() else [])
        chosen = [s for s in starts if s.job == name and generation in (None, s.generation)]
        return sorted(chosen, key=lambda start: (start.generation, start.rank))

    def await_starts(self, name, generation, count):
        until(lambda: len(self.starts(name, generation)) >= count)
        return self.starts(name, generation)

    def controller_log(self):
        lines = self.cluster.controller.log.read_text().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]
