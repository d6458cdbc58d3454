"""A node: the agent's real reconcile logic, over processes and hardware that are only records."""

from pathlib import Path

from nvl.agent.runs import reconcile
from nvl.proto.v1 import control_pb2 as pb
from nvl.proto.v1 import hardware_pb2 as hw

_NOWHERE = Path("nowhere")
#: Few, so that a run history has gaps.
_KEPT_RUNS = 3


class Tray:
    def __init__(self, world, rack, number):
        self.world, self.name = world, f"r{rack}-n{number}"
        self.hardware = hw.Hardware(
            domain=f"domain-{rack}",
            chassis_serial=f"serial-{rack}",
            tray=number,
            gpus=[hw.Gpu(pci="0008:01:00", serial=f"board-{self.name}")],
        )
        self.is_on, self.is_cut_off, self.not_ready, self.boots = True, False, "", 0
        #: These are on disk, and so outlast the agent.
        self.runs, self.logged, self.told, self.cleared = [], [], [], 0
        #: By a run's number, its rank and its job's plan, as in its membership file.
        self._memberships = {}
        self._lines = self.cut_off_at = 0
        self.link = None
        self.restart_agent()

    @property
    def boot_id(self):
        return f"boot-{self.boots}"

    @property
    def live(self):
        return [run for run in self.runs if run.end is None]

    @property
    def has_heard(self):
        return self._assignment is not None

    def restart_agent(self):
        self._assignment, self._stamp, self._answered = None, (0, 0, 0), 0
        self._last_report = None
        for run in self.runs:
            run.started_for = None
        self.world.hang_up(self)

    def greeting(self):
        self._last_report = self._report()
        report = pb.Report(hardware=self.hardware, hello=pb.Hello(node=self.name, address="a"))
        report.logged.extend(self.told)
        report.MergeFrom(self._last_report)
        return report

    def _report(self):
        is_asked = self._assignment and self._assignment.wants_census
        return pb.Report(
            boot_id=self.boot_id,
            not_ready=self.not_ready,
            logged=self.logged,
            runs=reconcile.report(self.runs),
            answered_inquiry=self._answered,
            cleared=self.cleared,
            census=self.run_history() if is_asked else None,
        )

    def run_history(self):
        remembered, forgotten = self.runs[-_KEPT_RUNS:], self.runs[:-_KEPT_RUNS]
        history = pb.Census(complete_since=max((run.end.at for run in forgotten), default=0))
        for run in {run.record.job_id: run for run in remembered}.values():
            rank, job = self._memberships[run.record.number]
            history.runs.add(
                run=reconcile.report([run])[0],
                generation=job.generation,
                rank=rank,
                master_addr=job.master_addr,
                master_port=job.master_port,
            )
        return history

    def newer_stamp(self, assignment):
        return reconcile.newer_stamp(assignment, self._stamp)

    def decide(self, assignment):
        return reconcile.decide(assignment, self.runs, self.boot_id, awaits_gpus=False)

    def take(self, assignment):
        if not self.is_on or (stamp := self.newer_stamp(assignment)) is None:
            return
        self._assignment, self._stamp = assignment, stamp
        done = assignment.acknowledged
        taken = [each for each in self.logged if each.sequence <= done.get(each.boot_id, -1)]
        self.logged = [each for each in self.logged if each not in taken]
        self.told += [each for each in taken if each.boot_id == self.boot_id]
        self.told = [] if assignment.cleared > self.cleared else self.told
        self._answered = assignment.inquiry or self._answered
        self.cleared = max(self.cleared, assignment.cleared)
        self.converge()

    def converge(self):
        world = self.world
        if assignment := self._assignment:
            member = assignment.member
            orders = self.decide(assignment)
            for run in orders.stop:
                if not run.is_stopping:
                    world.rules.note_stop(self, run)
                    run.is_stopping = run.was_stopped = True
                    world.after(
                        world.rng.choice([0, 0.1, 2]), self.end, run, world.rng.choice([0, -15])
                    )
            if orders.start:
                self.runs.append(
                    reconcile.new_run(assignment, self.runs, self.boot_id, _NOWHERE, [])
                )
                world.rules.note_start(self, self.runs[-1].record)
            if run := orders.keep or (orders.start and self.runs[-1]):
                self._inform(run, member)
        if self.link and (report := self._report()) != self._last_report:
            self._last_report = report
            self.link.up(report)

    def _inform(self, run, member):
        rng = self.world.rng
        if member.job.generation >= run.generation:
            run.generation = member.job.generation
            self._memberships[run.record.number] = member.rank, member.job
        if member.warning and not run.was_warned:
            run.was_warned = True
            if rng.random() < 0.7:
                self.world.after(rng.random(), self.end, run, rng.choice([0, -10]))

    def end(self, run, status):
        if run.end is None:
            run.end = pb.RunEnd(status=status, at=self.world.unix)
            self.converge()

    def log(self, verdict, *, links=()):
        self._lines += 1
        scope = hw.SCOPE_FABRIC if links else hw.SCOPE_LOCAL
        finding = hw.Finding(code="xid", summary="Xid", verdict=verdict, scope=scope, links=links)
        self.logged.append(
            pb.LoggedFinding(boot_id=self.boot_id, sequence=self._lines, finding=finding)
        )
        self.converge()

    def power_off(self):
        self.is_on, self.told = False, []
        for run in self.live:
            run.end = pb.RunEnd(at=self.world.unix, last_lines="rebooted")
        self.restart_agent()

    def boot(self):
        self.power_off()
        self.is_on, self.not_ready, self.boots = True, "its links are training", self.boots + 1
        self.world.after(self.world.rng.uniform(0, 3), self._train, self.boots)

    def _train(self, boots):
        if self.is_on and boots == self.boots:
            self.not_ready = ""
            self.converge()
