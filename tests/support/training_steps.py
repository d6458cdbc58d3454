"""The steps of a story that concern training."""

from nvl.cli.render import training_views
from nvl.cli.render.output import plain
from nvl.common.errors import NvlError
from nvl.common.hostlist import expand
from nvl.common.identity import Identity, Role
from nvl.controller.api import views
from nvl.core.jobs import progress
from nvl.core.state import inputs
from tests.support.fleet import PCIS
from tests.support.fleet_parts import Work


class TrainingSteps:
    def work(self, name):
        return self.fleet.work[self.fleet.cluster.job(name).id]

    def view(self, name):
        cluster = self.fleet.cluster
        return plain(views.job_in_full(cluster, cluster.job(name), Identity(Role.USER, "ana")))

    def do_works(self, name, shown_by="steps", size="4"):
        """From the next tick on, as "steps", "steps-per-gpu" or "traffic" shows."""
        work = Work(shown_by != "traffic", shown_by == "steps-per-gpu", int(size))
        self.fleet.work[self.fleet.cluster.job(name).id] = work

    def do_hangs(self, name):
        self.work(name).idle_since = self.fleet.unix

    def do_goes_on(self, name):
        self.work(name).idle_since = None

    def do_saves(self, name):
        self.work(name).save(self.fleet.cluster.job(name), self.fleet.unix)
        self.fleet.put(*self.fleet.progress_reports())

    def do_checkpointed(self, name):
        self.fleet.put(inputs.Checkpointed(name, self.fleet.unix))

    def do_misses(self, name, node):
        self.do_hangs(name)
        self.work(name).lost = (node,)
        self.fleet.put(*self.fleet.progress_reports())

    def do_computes(self, name, node, seconds):
        self.work(name).busy[node] = float(seconds)

    def do_lose_gpu(self, nodes, gpu):
        self.fleet.log(expand(nodes), pci=PCIS[int(gpu)])

    def do_watts(self, nodes, limit, most):
        for name in expand(nodes):
            self.fleet.nodes[name].watts = float(limit), float(most)

    def do_drain_at_checkpoint(self, nodes, deadline=None):
        seconds = deadline and float(deadline)
        self.fleet.put(inputs.Drain((*expand(nodes),), "fan", "sam", False, seconds, (), True))

    def do_training(self, name):
        job = self.view(name)
        print(f"{job['gpus']} GPUs")
        training_views.draw(job)

    def do_megatron(self, name):
        try:
            training_views.megatron(training_views.megatron_config(self.view(name)))
        except NvlError as error:
            print(f"refused: {error}")

    def do_standbys(self):
        cluster = self.fleet.cluster
        print(
            "standing by:", *[n for n in cluster.nodes if progress.standby_for(cluster, n)] or "-"
        )
