"""A simulated cluster whose racks belong to a real Slurm."""

import contextlib
import os
import sys

from nvl.common.errors import NvlError
from tests.support.lab import BIN, XID_79
from tests.support.slurmds import HOME, Slurmds
from tests.support.waiting import until

#: Runs the real scontrol. After a change that matches the file `fatal`, it kills the controller.
_SCONTROL = """#!/bin/bash
{real} "$@"
status=$?
if [[ -e {folder}/fatal && "$*" =~ $(< {folder}/fatal) ]]; then
  kill -9 $PPID
  rm {folder}/fatal
fi
exit $status
"""
NVLCTL = f"{sys.executable} {BIN / 'nvlctl'}"


class Site:
    def __init__(self, lab, slurm):
        self.lab, self.slurm = lab, slurm

    def job(self, number):
        """Empty until nvlctl knows it."""
        try:
            return self.lab.job(f"slurm/{number}")
        except NvlError:
            return {}

    def await_job(self, number, **wanted):
        try:
            return until(lambda: (job := self.job(number)).items() >= wanted.items() and job)
        except AssertionError:
            queue, problems = (
                self.slurm.run("squeue", "--states=all"),
                self.lab.status()["problems"],
            )
            raise AssertionError(f"{number} is not {wanted}:\n{queue}{problems}") from None

    def start(self, script, *flags, **options):
        """Returns the job's number once nvlctl has seen it run."""
        number = self.slurm.sbatch(script, *flags, **options)
        until(lambda: self.job(number))
        return number

    def fail(self, node):
        return self.lab.inject(node, "--kmsg", XID_79)

    def repair(self, node):
        self.lab.inject(node, "--clear")
        until(lambda: self.lab.node(node)["health"] == "healthy" and not self.slurm.drain_of(node))

    def kill_controller_after(self, pattern):
        """At the next scontrol command that matches."""
        (self.slurm.folder / "fatal").write_text(pattern)

    def revive_controller(self):
        until(lambda: not (self.slurm.folder / "fatal").exists())
        self.lab.nvlctl("sim", "restart", "controller")


@contextlib.contextmanager
def slurm_site(
    lab, folder, racks=1, more="", *, has_blocks=True, home=HOME, webhook=None, **settings
):
    """`more` goes into slurm.conf, and `settings` into the controller's config."""
    slurm, wrappers = Slurmds(folder, home), folder / "bin"
    wrappers.mkdir()
    (wrappers / "squeue").symlink_to(home / "bin/squeue")
    (wrappers / "scontrol").write_text(_SCONTROL.format(real=home / "bin/scontrol", folder=folder))
    os.chmod(wrappers / "scontrol", 0o755)
    table = slurm.settings | {"bin_dir": wrappers, "poll_seconds": 0.5, "requeue": "true"}
    usual = {f"slurm.{key}": value for key, value in table.items()}
    usual |= {"probation_seconds": 0, "failure_limit": 100, "stop_grace_seconds": 2}
    try:
        lab.up(racks, webhook, usual | settings)
        topology = lab.nvlctl("topology", "export").stdout if has_blocks else ""
        with slurm.running(f"r[001-{racks:03}]-n[01-18]", topology, more):
            until(lambda: (now := lab.status())["scheduler_settings"] and not now["problems"])
            yield Site(lab, slurm)
    finally:
        lab.down()
