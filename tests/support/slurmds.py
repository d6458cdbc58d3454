"""A real slurmctld with a real slurmd for each node, all in the caller's own namespaces.

NVL_SLURM names another folder that `.ci/servers` has unpacked Slurm into. With NVL_SLURM_MUNGE set,
Slurm checks identities with munge.
"""

import contextlib
import os
import re
import secrets
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from nvl.common.hostlist import expand
from tests.support import depth, programs
from tests.support.namespaces import UNSHARE_AS_ROOT, ran_isolated
from tests.support.servers import UNPACKED, missing
from tests.support.slurm import Slurm, add_second_address
from tests.support.waiting import until

HOME = Path(os.environ.get("NVL_SLURM", UNPACKED)).absolute()
_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/pid
SlurmdSpoolDir={short}/%n
SlurmdPidFile={short}/%n.pid
SlurmdLogFile={folder}/logs/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
JobFileAppend=1
MessageTimeout=30
NodeName={nodes} NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-{last_port}] CPUs=4 {gres}
PartitionName=all Nodes=ALL Default=YES
"""
#: Any device will do as a GPU or a NIC.
_GRES = """
Name=gpu Flags=nvidia_gpu_env File=/dev/null,/dev/zero,/dev/full,/dev/random
Name=nic File=/dev/urandom
"""
_UNCHECKED = "AuthType=auth/none\nCredType=cred/none\n"
_MUNGE = "AuthType=auth/munge\nCredType=cred/munge\nAuthInfo=socket={short}/munge.socket\n"


def ran_with_slurmds(request):
    """As `ran_isolated`."""
    depth.skip_if_fast()
    if not (HOME / "bin/slurmd").exists():
        missing("Slurm is not unpacked")
    if os.geteuid():
        programs.missing("slurmd needs root")
    if ran_isolated(request, UNSHARE_AS_ROOT):
        return True
    add_second_address()
    return False


class Slurmds(Slurm):
    def __init__(self, folder, home=HOME):
        super().__init__(folder, home)
        self._environment["PATH"] = f"{home}/bin:{os.environ['PATH']}"
        self.daemons = {}

    @property
    def version(self):
        return self.run("slurmd", "-V").split()[1]

    @contextlib.contextmanager
    def running(self, nodes, topology, more="", topology_file="topology.conf", has_gpus=False):
        names, folder = expand(nodes), self.folder
        (plugins,) = self.home.glob("root/usr/lib/*/slurm-wlm")
        has_munge = "NVL_SLURM_MUNGE" in os.environ
        conf = _CONF + (_MUNGE if has_munge else _UNCHECKED)
        conf += "TopologyPlugin=topology/block\n" * bool(
            topology and topology_file == "topology.conf"
        )
        values = {"plugins": plugins, "nodes": nodes, "last_port": 17000 + len(names)}
        values |= {"folder": folder, "gres": "Gres=gpu:4,nic:1" * has_gpus}
        if has_gpus:
            conf += "GresTypes=gpu,nic\n"
            (folder / "gres.conf").write_text(_GRES)
        (folder / topology_file).write_text(topology)
        (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        (folder / "logs").mkdir()
        with contextlib.ExitStack() as self._running:
            # A socket's path must be short.
            short = Path(
                self._running.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
            )
            short.chmod(0o755)
            (folder / "slurm.conf").write_text(conf.format(short=short, **values) + more)
            if has_munge:
                self._start_munge(short)
            self._start("slurmctld", "slurmctld", "-D")
            until(lambda: "Running as primary" in self._log_while_alive("slurmctld"))
            for name in names:
                self._start(name, "slurmd", "-D", "-N", name, "-d", self.home / "bin/slurmstepd")
            until(lambda: self.run("scontrol", "show", "node").count("State=IDLE ") == len(names))
            yield

    def _start_munge(self, folder):
        (key := folder / "munge.key").write_bytes(secrets.token_bytes(128))
        key.chmod(0o600)
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        self._start("munged", "munged", "-Ff", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists)

    def _start(self, name, program, *arguments):
        command = [self.home / "bin" / program, *arguments]
        with (self.folder / f"logs/{name}.out").open("w") as log:
            daemon = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)
        self.daemons[name] = self._running.enter_context(daemon)
        self._running.callback(daemon.kill)

    def _log_while_alive(self, name):
        text = (self.folder / f"logs/{name}.out").read_text()
        assert self.daemons[name].poll() is None, text
        return text

    def sbatch(self, script, *flags, **options):
        """Returns the job's number. Its output goes to NUMBER.out."""
        flags = "--parsable", "--output=%j.out", *flags
        return self.run("sbatch", *flags, input=f"#!/bin/bash\n{script}\n", **options).strip()

    def output(self, job):
        path = self.folder / f"{job}.out"
        return path.read_text() if path.exists() else ""

    def field(self, job, name):
        flags = "-h", "--states=all", f"--jobs={job}", f"--Format={name}:"
        return self.run("squeue", *flags).strip()

    def await_state(self, job, state, restarts=0):
        until(lambda: self.field(job, "State: ,RestartCnt") == f"{state} {restarts}")

    def nodes_of(self, job):
        return expand(self.field(job, "NodeList"))

    def reservations(self):
        return re.findall(r"ReservationName=(\S+)", self.run("scontrol", "show", "reservation"))
