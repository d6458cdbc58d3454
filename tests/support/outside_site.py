"""The real core beside Slurm, for which the test speaks."""

from dataclasses import replace

from nvl.common.hostlist import expand
from nvl.controller.agents import assignments
from nvl.core.outside.verdicts import verdict_of
from nvl.core.state import inputs
from nvl.core.state.outside import OutsideScheduler
from nvl.core.state.outside_job import JobFacts, OutsideState
from nvl.options.spec import JobSpec
from nvl.proto.v1.control_pb2 import Assignment
from tests.support.fleet import Fleet

JOB, UID = "slurm/1", 1000


class Site(Fleet):
    def __init__(self, racks=(6, 6), evicts=True, ours=(), **settings):
        slurm = OutsideScheduler("slurm", "Slurm", frozenset(ours), evicts)
        super().__init__(racks, 2, outside=slurm, probation_seconds=0, **settings)
        self._tokens = 0

    @property
    def job(self):
        return self.cluster.outside_jobs[JOB]

    @property
    def run(self):
        return self.cluster.run_of(self.job)

    @property
    def blame(self):
        return verdict_of(self.cluster, self.job).blame

    def facts(self, nodes, name=JOB, **more):
        times = {"submitted_at": self.unix, "started_at": self.unix}
        usual = JobFacts(name, name, "ana", UID, OutsideState.RUNNING, (*expand(nodes),), **times)
        return replace(usual, **more)

    def tell(self, *facts):
        self.put(inputs.OutsideJobs({each.id: each for each in facts}))
        self.check()

    def becomes(self, state, ago=0, **more):
        has_ended = state not in (OutsideState.PENDING, OutsideState.RUNNING, OutsideState.ENDING)
        more["ended_at"] = self.unix - ago if has_ended else None
        self.tell(replace(self.job.facts, state=state, **more))

    def start_run(self, nodes, uid=UID, **options):
        self._tokens += 1
        spec = JobSpec("run", "", nodes, ("train",), **options)
        self.put(inputs.StartRun(JOB, f"{self._tokens:032x}", spec))
        self.host(self.job.facts.nodes, {(self.job.run_id, uid)})

    def host(self, names, hosts):
        for name in names:
            self.nodes[name].hosts = frozenset(hosts)
        self.report(names)
        self.check()

    def hurt_by(self, node):
        return [job.name for job in self.cluster.incidents.find(node).alert.jobs]

    def orders_for(self, node):
        assignments.describe(told := Assignment(), self.cluster, node, {})
        return told.outside
