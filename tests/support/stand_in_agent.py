"""What a job sees of nvlctl, with a test making the decisions: files, processes and reports."""

import contextlib
import functools
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import threading
from pathlib import Path

from nvl.common.files import replace_file
from tests.support.lab import ROOT
from tests.support.trainee_folder import Journal
from tests.support.waiting import until

_PRELOADED = (
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"),
    *("nvl.trainer.managed.trainer", "nvl.trainer.own_loop.recoverable"),
)
# A fork costs milliseconds, where importing torch costs seconds.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["pytest", *_PRELOADED])


def _be_trainee(folder, log, environment, words, script):
    from tests.support import trainee

    os.chdir(folder)
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    script() if script else trainee.main(words)


def _be_launcher(command):
    os.execv(sys.executable, [sys.executable, "-m", "nvl.trainer", *command])


def undisturbed(agent, nodes, script, **options):
    """The digests that a script ends with when nothing fails."""
    other = StandInAgent(Path(tempfile.mkdtemp(dir=agent.folder)))
    with contextlib.closing(other):
        other.play(nodes, script, **options)
        assert {*other.statuses()} == {0}
        return {event["digest"] for event in other.journal.events("end")}


class StandInAgent:
    def __init__(self, folder):
        self.folder, self.journal = folder, Journal(folder)
        self.words, self.variables = [], {}
        #: A function to run in place of the trainee.
        self.script = None
        self.generation = 0
        self.processes = {}
        self._content = {}
        self._closing = contextlib.ExitStack()
        # A socket's path must be short.
        self._report_path = self._closing.enter_context(tempfile.TemporaryDirectory()) + "/reports"
        self._socket = self._closing.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._socket.bind(self._report_path)
        self._reports = []
        self._receiver = threading.Thread(target=self._receive)
        self._receiver.start()

    def assign(self, members, unheard=(), **keys):
        """Begin a generation. `members` gives each node's GPUs; the `unheard` are not told."""
        # Bound but not listening: the job can take the port, and nobody else is given it.
        holder = self._closing.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self.generation += 1
        if not isinstance(members, dict):
            members = dict.fromkeys(members, (0, 1, 2, 3))
        self._content = {
            "version": 1,
            "generation": self.generation,
            "master_addr": "127.0.0.1",
            "master_port": holder.getsockname()[1],
            "members": [
                {"rank": rank, "node": node, "gpus": list(gpus)}
                for rank, (node, gpus) in enumerate(members.items())
            ],
        }
        self.amend([node for node in members if node not in unheard], **keys)

    def amend(self, nodes, **keys):
        for node in nodes:
            replace_file(self.membership_path(node), json.dumps(self._content | keys).encode())

    def membership_path(self, node):
        return self.folder / f"{node}.json"

    def environment(self, node):
        return {
            "NVL_JOB": "lm",
            "NVL_NODE": node,
            "NVL_GENERATION": str(self.generation),
            "NVL_MEMBERSHIP": str(self.membership_path(node)),
            "NVL_REPORT": self._report_path,
            "NVL_SECRET": "known to the job alone",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def start(self, node, gpu=None, **variables):
        """The process is known by its node, or as `NODE.GPU`."""
        name = node if gpu is None else f"{node}.{gpu}"
        environment = self.environment(node) | self.variables | variables
        environment |= {} if gpu is None else {"NVL_GPU": str(gpu)}
        arguments = self.folder, f"{name}.log", environment, self.words, self.script
        process = self.processes[name] = _forks.Process(target=_be_trainee, args=arguments)
        process.start()
        self._closing.callback(self._end, process)
        return process

    def launch(self, nodes, words, but=()):
        self.words = words.split()
        self.assign(nodes)
        for node in (node for node in nodes if node not in but):
            for gpu in nodes[node] if isinstance(nodes, dict) else [None]:
                self.start(node, gpu)

    def play(self, nodes, script, but=(), **options):
        self.script = functools.partial(script, **options)
        self.launch(nodes, "", but)

    def play_outside(self, count, script, **options):
        """As torchrun starts its workers, with its store in this process."""
        from torch.distributed import TCPStore

        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self.script, self.processes = functools.partial(script, **options), {}
        shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": host, "MASTER_PORT": str(port)}
        shared |= {"NVL_MEMBERSHIP": "", "NVL_JOB": "", "TORCHELASTIC_USE_AGENT_STORE": "True"}
        for rank in map(str, range(count)):
            self.start(rank, RANK=rank, **shared)

    def start_launcher(self, node, *command):
        """With one worker. The others' processes are forked, and have no launcher."""
        variables = {"PET_NPROC_PER_NODE": "1", "PYTHONPATH": str(ROOT)}
        script, self.script = self.script, functools.partial(_be_launcher, command)
        launcher = self.start(node, **variables)
        self._closing.callback(launcher.join)
        self._closing.callback(launcher.terminate)
        self.script = script

    def swap(self, old, new):
        self.kill(old)
        nodes = [member["node"] for member in self._content["members"]]
        self.assign([new if node == old else node for node in nodes])
        self.start(new)

    def kill(self, name):
        self._end(self.processes.pop(name))

    def statuses(self, *names):
        chosen = [self.processes[name] for name in names or self.processes]
        until(lambda: all(each.exitcode is not None for each in chosen), seconds=120)
        return [each.exitcode for each in chosen]

    def errors(self, name):
        return (self.folder / f"{name}.log").read_text()

    def reports(self, **wanted):
        return [report for report in self._reports if report.items() >= wanted.items()]

    def await_report(self, **wanted):
        return until(lambda: self.reports(**wanted), seconds=120)[0]

    def close(self):
        self._socket.sendto(b"", self._report_path)
        self._receiver.join()
        self._closing.close()
        for log in sorted(self.folder.glob("*.log")):
            print(f"{log.name}:\n{log.read_text()}")

    def _receive(self):
        while datagram := self._socket.recv(16384):
            self._reports.append(json.loads(datagram))

    @staticmethod
    def _end(process):
        process.kill()
        process.join()
