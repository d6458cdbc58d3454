"""A real slurmctld with no slurmd. Its nodes take a job's launch and never answer, so it runs on.

It checks nobody's identity, so it runs only in a test's own network namespace.
"""

import contextlib
import fcntl
import os
import re
import socket
import struct
import subprocess

from nvl.common.hostlist import expand
from tests.support import depth
from tests.support.namespaces import ran_isolated
from tests.support.servers import UNPACKED, missing
from tests.support.waiting import until

_SLURMD_PORT = 6818
_SIOCSIFADDR = 0x8916
_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=nobody
AuthType=auth/none
CredType=cred/none
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmctldLogFile={folder}/timed.log
SlurmctldPidFile={folder}/pid
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
TopologyPlugin=topology/block
MailProg=/bin/true
MessageTimeout=100
BatchStartTimeout=600
SlurmdTimeout=0
PartitionName=all Nodes=ALL Default=YES
"""
_MUTE = """
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName={nodes} NodeAddr={addresses} NodeHostname={nodes} State=IDLE
"""
#: Such nodes are allocated, and then wait to be powered up.
_CLOUD = """
SchedulerParameters={tuning}
ResumeProgram=/bin/true
SuspendProgram=/bin/true
SuspendTime=3600
ResumeTimeout=3600
NodeName={nodes} State=CLOUD
"""


def ran_with_slurm(request):
    """As `ran_isolated`."""
    depth.skip_if_fast()
    if not (UNPACKED / "bin/slurmctld").exists():
        missing("Slurm 24.11 is not unpacked")
    if ran_isolated(request):
        return True
    add_second_address()
    return False


def add_second_address():
    """Slurm looks addresses up in a way that fails on a host with only 127.0.0.1."""
    with socket.socket() as sock:
        second = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
        fcntl.ioctl(sock, _SIOCSIFADDR, second)


class Slurm:
    def __init__(self, folder, home=UNPACKED):
        self.folder, self.home = folder, home
        #: For the controller's `[slurm]`.
        self.settings = {"bin_dir": str(home / "bin"), "conf": str(folder / "slurm.conf")}
        self._environment = os.environ | {"SLURM_CONF": self.settings["conf"]}

    @contextlib.contextmanager
    def running(self, nodes, topology, tuning=None, more=""):
        """With `tuning`, its SchedulerParameters, the nodes are never called."""
        (plugins,) = UNPACKED.glob("root/usr/lib/*/slurm-wlm")
        numbers = () if tuning else range(1, len(expand(nodes)) + 1)
        addresses = f"127.0.1.[1-{len(numbers)}]"
        conf = (_CLOUD if tuning else _MUTE).format(nodes=nodes, addresses=addresses, tuning=tuning)
        conf += _CONF.format(plugins=plugins, folder=self.folder) + more
        (self.folder / "slurm.conf").write_text(conf)
        (self.folder / "topology.conf").write_text(topology)
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        # As root it would insist on dropping its groups, which a user namespace does not allow.
        command = [
            "unshare",
            "--map-user=nobody",
            "--map-group=65534",
            UNPACKED / "bin/slurmctld",
            "-D",
        ]
        log = self.folder / "slurmctld.log"
        with (
            contextlib.ExitStack() as mutes,
            log.open("w") as file,
            subprocess.Popen(command, env=self._environment, stdout=file, stderr=file) as daemon,
        ):
            try:
                for number in numbers:
                    mutes.enter_context(socket.create_server((f"127.0.1.{number}", _SLURMD_PORT)))
                until(lambda: daemon.poll() is not None or "Running as primary" in log.read_text())
                assert daemon.poll() is None, log.read_text()
                yield
            finally:
                daemon.kill()

    def run(self, program, *arguments, env=None, **options):
        command = [self.home / "bin" / program, *arguments]
        options |= {"capture_output": True, "text": True, "timeout": 60, "cwd": self.folder}
        done = subprocess.run(command, env=self._environment | (env or {}), **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    @contextlib.contextmanager
    def waiting(self, program, *arguments):
        """For one that would not return. It is killed, and so takes nothing back."""
        command, quiet = [UNPACKED / "bin" / program, *arguments], subprocess.DEVNULL
        with subprocess.Popen(command, env=self._environment, stderr=quiet) as process:
            try:
                yield
            finally:
                process.kill()

    def set(self, nodes, state, reason=None):
        why = [f"Reason={reason}"] if reason else []
        self.run("scontrol", "update", f"NodeName={nodes}", f"State={state}", *why)

    def drain_of(self, node):
        """Its reason, or None while it takes work."""
        shown = self.run("scontrol", "--oneliner", "show", "node", node)
        is_out = re.search(r" State=\S*\b(DRAIN|DOWN|FAIL)\b", shown)
        return re.search(r" Reason=(.*) \[root@", shown)[1] if is_out else None

    def submit(self, nodes, *flags):
        flags = "--parsable", "--output=/dev/null", f"--nodelist={nodes}", *flags
        return self.run("sbatch", *flags, "--wrap=true").strip()

    def jobs(self):
        """By id, its nodes and how often it has been requeued."""
        rows = self.run("squeue", "-h", "--array", "--Format=JobArrayID:|,NodeList:|,RestartCnt:")
        return {job: (nodes, int(n)) for job, nodes, n in (r.split("|") for r in rows.split())}
