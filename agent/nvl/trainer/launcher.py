"""Running one worker process for each GPU that the membership file gives this node.

Torchrun stops all of a node's workers when one dies. This lets the others carry on.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from nvl.trainer.errors import RESTART_STATUS, STOPPED_STATUS, TrainerError, say
from nvl.trainer.membership import WORKERS_VARIABLE, Membership, MembershipFile
from nvl.trainer.worker_memory import VARIABLE, WorkerMemory

_POLL_SECONDS = 0.05
_KILL_SECONDS = 10
#: For a worker to notice a new generation. One that does not is stopped, or holds Python's lock.
_NOTICE_SECONDS = 20


@dataclass
class Launcher:
    arguments: Sequence[str]
    file: MembershipFile
    node: str
    #: How long a worker may be dead before nvlctl takes its GPU away. After that, it crashed.
    grace_seconds: float
    _workers: dict[int, subprocess.Popen[bytes]] = field(default_factory=dict)
    _memories: dict[int, WorkerMemory] = field(default_factory=dict)
    _behind_since: dict[int, float] = field(default_factory=dict)
    #: By index. CUDA's own indices can shift when a GPU is lost.
    _uuids: dict[str, str] = field(default_factory=dict)
    _dead_since: dict[int, float] = field(default_factory=dict)
    #: Killed, but one that is stuck in the driver may never end, so nothing waits for them.
    _dismissed: list[subprocess.Popen[bytes]] = field(default_factory=list)
    _is_warned: bool = False
    _warned: set[int] = field(default_factory=set)

    def run(self) -> int:
        """Returns the node's exit status."""
        signal.signal(signal.SIGUSR1, self._take_warning)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        is_standby = os.environ.get("NVL_STANDBY") == "1"
        try:
            most = _workers_wanted(self.file.read(), self.node)
            self._uuids = _uuids() if self.file.read().replicas else {}
            while True:
                membership = self.file.read()
                if most:
                    membership = membership.with_first_gpus(most)
                gpus = membership.gpus_of(self.node)
                is_standby &= gpus is None
                if is_standby:
                    gpus = tuple(range(membership.gpus_per_node))
                if not gpus:
                    lack = "is not a member of" if gpus is None else "has no GPU in"
                    raise TrainerError(f"{self.node} {lack} generation {membership.generation}")
                self._restart_stuck(membership.generation)
                self._follow(membership, gpus, most)
                self._pass_on_warning()
                if (status := self._outcome()) is not None:
                    return status
                time.sleep(_POLL_SECONDS)
        finally:
            self._stop()

    def _take_warning(self, *_: object) -> None:
        self._is_warned = True

    def _pass_on_warning(self) -> None:
        """nvlctl warns no worker that has yet to set its handler."""
        for worker in self._workers.values():
            if self._is_warned and worker.pid not in self._warned:
                self._warned.add(worker.pid)
                worker.send_signal(signal.SIGUSR1)

    def _restart_stuck(self, generation: int) -> None:
        for gpu, worker in [*self._workers.items()]:
            memory, now = self._memories[gpu], time.monotonic()
            if worker.poll() == RESTART_STATUS and memory.generation:
                self._dismiss(gpu)
            elif worker.returncode is not None or not 0 < memory.generation < generation:
                self._behind_since.pop(gpu, None)
            elif now - self._behind_since.setdefault(gpu, now) > _NOTICE_SECONDS:
                say(f"the worker on GPU {gpu} does not answer, and is restarted alone")
                self._dismiss(gpu)
                self._memories.pop(gpu).close()

    def _dismiss(self, gpu: int) -> None:
        self._dismissed.append(self._workers.pop(gpu))
        self._dismissed[-1].kill()
        self._memories[gpu].generation = 0
        self._dead_since.pop(gpu, None)
        self._behind_since.pop(gpu, None)

    def _follow(self, membership: Membership, gpus: Sequence[int], most: int) -> None:
        for gpu in self._workers.keys() - gpus:
            self._dismiss(gpu)
            self._memories.pop(gpu).close()
        self._dismissed = [worker for worker in self._dismissed if worker.poll() is None]
        for gpu in sorted(set(gpus) - self._workers.keys()):
            memory = self._memories[gpu] = self._memories.get(gpu) or WorkerMemory()
            own = {
                "NVL_GPU": str(gpu),
                "LOCAL_RANK": str(gpu),
                WORKERS_VARIABLE: str(most),
                VARIABLE: str(memory.descriptor),
                # The file's indices are NVML's.
                "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            }
            if membership.replicas:
                # Its neighbours may fail, and must not take it with them.
                own["CUDA_VISIBLE_DEVICES"] = self._uuids.get(str(gpu), str(gpu))
                own["LOCAL_RANK"] = "0"
            elif membership.gpus_of(self.node):
                own |= membership.variables_of(self.node, gpu)
            environment = {"OMP_NUM_THREADS": "1", **os.environ, **own}
            # It inherits the mask, so a warning that comes during its imports waits for it.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            self._workers[gpu] = subprocess.Popen(
                [sys.executable, "-u", *self.arguments],
                env=environment,
                pass_fds=[memory.descriptor],
            )
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])

    def _outcome(self) -> int | None:
        statuses = {gpu: worker.poll() for gpu, worker in self._workers.items()}
        now = time.monotonic()
        for gpu, status in statuses.items():
            if status == RESTART_STATUS and self._memories[gpu].generation:
                return None
            if status not in (None, 0, STOPPED_STATUS):
                self._dead_since.setdefault(gpu, now)
        is_over = None not in statuses.values()
        for gpu, since in self._dead_since.items():
            if is_over or now - since >= self.grace_seconds:
                status = self._workers[gpu].returncode
                how = f"exited with status {status}" if status > 0 else f"died of signal {-status}"
                say(f"the worker on GPU {gpu} {how}")
                return status if status > 0 else 128 - status
        return max(status or 0 for status in statuses.values()) if is_over else None

    def _stop(self) -> None:
        # They are saving, and a container ends with its first process.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for worker in self._workers.values():
            worker.terminate()
        deadline = time.monotonic() + _KILL_SECONDS
        for worker in self._workers.values():
            try:
                worker.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                worker.kill()


def _uuids() -> dict[str, str]:
    """Empty on a node with no driver."""
    command = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=_KILL_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return dict(re.findall(r"(?m)^(\d+), (GPU-\S+)$", listing.stdout))


def _workers_wanted(membership: Membership, node: str) -> int:
    """0 stands for one on each GPU."""
    text = os.environ.get("PET_NPROC_PER_NODE", "").strip() or "gpu"
    gpus = len(membership.gpus_of(node) or ()) or membership.gpus_per_node
    if text in ("gpu", "auto", str(gpus)):
        return 0
    if not (text.isdecimal() and 0 < int(text) <= membership.gpus_per_node):
        raise TrainerError(
            f"PET_NPROC_PER_NODE is {text!r:.80}, but it must be gpu, auto or a number from 1 to "
            f"{membership.gpus_per_node}, since each worker needs a GPU"
        )
    if not membership.replicas:
        return int(text)
    # The number may be the site's default, so it is no reason to refuse the job.
    if int(text) < gpus:
        say(
            f"starting {gpus} workers, though PET_NPROC_PER_NODE is {text}, since a "
            "degradable job's shard map needs one on each GPU"
        )
    return 0
