"""The nodes and the jobs' processes of a `Fleet`, as their agents would tell of them."""

from dataclasses import dataclass, field, replace

from nvl.core.state import inputs
from nvl.core.state.hardware import Hardware
from nvl.core.state.node import Exit, Power, RunHistory
from nvl.core.state.progress import Load, Progress, Training, TrainingPhase
from nvl.core.state.replica import Serving
from nvl.core.state.suspects import Diagnosis
from nvl.proto.v1.control_pb2 import JobPlan

USUAL_LOAD = Load(1900, 900, 0.95, 400e9)


@dataclass
class Node:
    name: str
    hardware: Hardware
    boots: int = 0
    is_reachable: bool = True
    not_ready: str = ""
    logged: list = field(default_factory=list)
    #: The job id and launch of its latest run.
    run: tuple | None = None
    end: Exit | None = None
    inquiry: int = 0
    #: A run that is slow to stop.
    lingers: bool = False
    is_over_limit: bool = False
    conditions: tuple = ()
    cleared: int = 0
    tasks: frozenset = frozenset()
    task_end: inputs.TaskEnd | None = None
    #: Its GPUs' power limit and their maximum.
    watts: tuple = (1200, 1600)
    imex_running: bool | None = None
    port_taken: tuple | None = None
    #: Its latest run, as it reports it; and by job id, the runs that it has on record.
    latest: inputs.Run | None = None
    records: dict = field(default_factory=dict)
    complete_since: float = 0
    #: The findings that it would tell a new controller of again.
    told: tuple = ()
    is_asked_for_census: bool = False
    #: The job id and user id of each host of `nvlctl run`.
    hosts: frozenset = frozenset()
    gpus_in_use: bool = False
    #: The plan of the check that it runs, and how its latest ended.
    check: JobPlan | None = None
    check_exit: Exit | None = None
    #: What a check finds on it: its speed, or else a status, or a last line.
    speed: float = 100
    check_status: int = 0
    check_prints: str | None = None
    host_faults: dict = field(default_factory=dict)
    #: What its BMC says, and whether that obeys. With None it has no BMC.
    power: Power | None = None
    bmc_obeys: bool = True
    #: Its maintenance actions, and what it sees of a replica's server.
    actions: dict = field(default_factory=lambda: {"reboot": True, "tune": False})
    serving: Serving | None = None

    @property
    def is_live(self):
        return bool(self.run and not self.end)

    def note(self, **changes):
        """Of its latest run."""
        job_id = self.latest.job_id
        self.records = self.records | {job_id: replace(self.records[job_id], **changes)}

    def finish(self, end):
        if self.is_live:
            self.end = end
            self.note(exit=end)

    def report(self):
        return inputs.Report(
            self.name,
            f"boot-{self.boots}",
            self.hardware,
            address=self.name,
            not_ready=self.not_ready,
            logged=tuple(self.logged),
            live_jobs=frozenset([self.run[0]] if self.run and not self.end else []),
            exits=(self.end,) if self.end else (),
            answered_inquiry=self.inquiry,
            is_over_limit=self.is_over_limit and self.is_live,
            conditions=self.conditions,
            cleared=self.cleared,
            tasks=self.tasks,
            task_end=self.task_end,
            imex_running=self.imex_running,
            port_taken=self.port_taken,
            hosts=self.hosts,
            gpus_in_use=self.gpus_in_use,
            can_check=True,
            actions=self.actions,
            serving=self.serving,
            host_faults=self.host_faults,
            is_checking=self.check is not None,
            check_exit=self.check_exit,
            runs=(self.latest,) if self.latest else (),
            run_history=RunHistory(self.records, self.complete_since)
            if self.is_asked_for_census
            else None,
        )


@dataclass
class Work:
    """What a job's processes are doing, which its members' agents tell of at each tick."""

    #: Whether it uses nvl.trainer, or shows only in its traffic.
    has_steps: bool = True
    is_per_gpu: bool = False
    tensor_parallel: int = 4
    #: None while it works.
    idle_since: float | None = None
    #: The generation that it has joined, when, and whether from a replica.
    generation: int = 0
    began_at: float = 0
    is_continued: bool = False
    step: int = 0
    saved_at: float | None = None
    saves: int = 0
    answered: int = 0
    lost: tuple = ()
    #: By node, how long it computes in a step of one second.
    busy: dict = field(default_factory=dict)
    loads: dict = field(default_factory=dict)
    #: It has never shown any work, and has been quiet since `idle_since`.
    is_quiet: bool = False
    #: What its stacks show. With None they never come.
    diagnosis: Diagnosis | None = field(default_factory=Diagnosis)

    def advance(self, job, unix):
        if self.idle_since is not None:
            return
        if self.generation != job.generation:
            self.generation, self.began_at = job.generation, unix - 1
            self.is_continued = min(job.launches) < job.generation
            self.saved_at, self.saves, self.answered, self.lost = None, 0, 0, ()
        self.step += 1

    def save(self, job, unix):
        self.saved_at, self.saves, self.answered = unix, self.saves + 1, job.checkpoint_request

    def progress(self, node, unix):
        busy = self.busy.get(node.name, 0.6)
        training = Training(
            TrainingPhase.TRAINING,
            self.generation,
            self.step,
            unix - self.began_at,
            self.is_continued,
            self.tensor_parallel,
            self.is_per_gpu,
            self.lost,
            self.saved_at and unix - self.saved_at,
            self.answered,
            self.saves * 0.5,
            (1, 1.1, 1.5),
            busy,
            1 - busy,
        )
        idle = unix - (self.idle_since or unix)
        if self.is_quiet:
            return Progress(node.name, *node.run, quiet_seconds=idle)
        training, load = training if self.has_steps else None, self.loads.get(node.name, USUAL_LOAD)
        return Progress(node.name, *node.run, training, idle, 0, *node.watts, load=load)
