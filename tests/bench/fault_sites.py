"""One training job under each of the three schedulers, started as its users would start it."""

import contextlib
import shlex
import sys
import tomllib

import psutil
import tomli_w

from tests.bench.own_loop import NODES
from tests.bench.recovery import ENVIRONMENT
from tests.support.control_plane import ControlPlane
from tests.support.kubernetes_site import from_manual, kubernetes_site
from tests.support.lab import ROOT, Lab
from tests.support.slurm import add_second_address
from tests.support.slurm_site import NVLCTL, slurm_site

#: The job fits in one, and needs the other when a switch chip dies.
RACKS = 2
_SCRIPT = [str(ROOT / "tests/bench/own_loop_trainee.py"), "usual"]
#: Each scheduler would put the library's messages somewhere else.
_LOGGED = ["sh", "-c", 'exec "$@" 2>> log', "-"]
_COMMAND = [*_LOGGED, sys.executable, "-m", "nvl.trainer", *_SCRIPT]
_FLAGS = [f"--nodes={NODES}", "--recovery=in-place", "--warm-spares"]
#: The simulator or the tests' sites set these. They are taken out, so as to have their defaults.
_HURRIED = (
    *("probation_seconds", "straggler_seconds", "failure_limit", "stop_grace_seconds"),
    *("slurm.poll_seconds", "bmc.poll_seconds", "bmc.power_cycle_after_seconds"),
)


def workers():
    """The script's processes, by node. A warm spare has one too."""
    found = {}
    for process in psutil.process_iter(["cmdline"]):
        if (process.info["cmdline"] or [])[1:] == ["-u", *_SCRIPT]:
            with contextlib.suppress(psutil.NoSuchProcess, KeyError):
                found[process.environ()["NVL_NODE"]] = process
    return found


class UsualLab(Lab):
    """It has BMCs, and after `configure` the controller's default settings."""

    def up(self, racks, webhook, settings):
        super().up(racks, webhook, settings, "--bmc")
        self._usual = tomllib.loads(self.cluster.folder.controller_config.read_text())
        for setting in _HURRIED:
            table, _, key = setting.rpartition(".")
            (self._usual.get(table, {}) if table else self._usual).pop(key, None)

    def configure(self, changes):
        """A setting or table that is changed to None is left out."""
        config = {key: value for key, value in (self._usual | changes).items() if value is not None}
        path = self.cluster.folder.controller_config
        if config != tomllib.loads(path.read_text()):
            path.write_text(tomli_w.dumps(config))
            self.cluster.restart_controller()


class Scheduler:
    """It has one job at a time, which has one spare and runs in the folder given to `start`."""

    has_warm_spares = True
    #: The reason code of a job that has left a broken rack.
    leaves_rack_as = "slice_moved"

    def __init__(self, folder):
        self.folder, self.lab = folder, UsualLab(folder / "lab")

    def daemons_on(self, node):
        """The scheduler's own processes there."""
        return []

    def cut_power(self, node):
        """Ends what the simulator does not: the scheduler's own part of the node."""


class Own(Scheduler):
    @contextlib.contextmanager
    def running(self):
        try:
            self.lab.up(RACKS, None, {})
            yield
        finally:
            self.lab.down()

    def start(self, folder):
        self._name = folder.name
        flags = f"--name={self._name}", f"--chdir={folder}", "--spares=1", *_FLAGS
        self.lab.nvlctl("job", "submit", *flags, "--", *_COMMAND, env=ENVIRONMENT)

    def job(self):
        return self.lab.job(self._name)

    def cancel(self):
        self.lab.nvlctl("job", "cancel", self._name)


class Slurm(Scheduler):
    #: An allocation cannot grow, so Slurm requeues the job, and its new run is placed afresh.
    leaves_rack_as = "placed"

    @contextlib.contextmanager
    def running(self):
        add_second_address()
        with slurm_site(self.lab, self.folder, RACKS) as self._site:
            yield

    def start(self, folder):
        script = f"{NVLCTL} run {shlex.join([*_FLAGS, '--', *_COMMAND])}"
        flags = f"--nodes={NODES + 1}", "--exclusive", "--no-kill", f"--chdir={folder}"
        self._number = self._site.slurm.sbatch(script, *flags, env=ENVIRONMENT)
        self._dead = None

    def job(self):
        return self._site.job(self._number)

    def cancel(self):
        if self._dead:
            self._site.slurm.set(self._dead, "DOWN", "as after SlurmdTimeout")
        self._site.slurm.run("scancel", self._number)

    def daemons_on(self, node):
        steps = [each for each in workers()[node].parents() if each.name() == "slurmstepd"]
        return [psutil.Process(self._site.slurm.daemons[node].pid), *steps]

    def cut_power(self, node):
        self._dead, daemons = node, self.daemons_on(node)
        for process in [*daemons, *daemons[-1].children(recursive=True)]:
            process.kill()


class Kubernetes(Scheduler):
    #: A pod is made only once it has a rank.
    has_warm_spares = False

    @contextlib.contextmanager
    def running(self):
        (self.folder / "plane").mkdir()
        with (
            ControlPlane(self.folder / "plane").running() as plane,
            kubernetes_site(plane, self.lab, RACKS) as self._site,
        ):
            yield

    def start(self, folder):
        self._name, pod = folder.name, from_manual("Job")["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        container["command"][2:], container["workingDir"] = _COMMAND, str(folder)
        container["env"] += [{"name": name, "value": value} for name, value in ENVIRONMENT.items()]
        pod["restartPolicy"] = "Always"
        self._site.stateful_set(self._name, NODES, pod, recovery="in-place", spares=1)

    def job(self):
        return self._site.job(self._name)

    def cancel(self):
        self._site.plane.delete("statefulsets", self._site.namespace, self._name)

    def cut_power(self, node):
        self._site.kubelet.cut_power(node)


SCHEDULERS = {"nvlctl's own": Own, "Slurm": Slurm, "Kubernetes": Kubernetes}
