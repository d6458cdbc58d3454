"""Workers that have left their training loop join no replacement, so all restart at once."""

from dataclasses import dataclass, replace

import pytest

from nvl.core.state.progress import TrainingPhase
from nvl.core.state.reasons import JobReason
from nvl.options.spec import JobSpec, Recovery
from tests.support.fleet import Fleet
from tests.support.fleet_parts import Work


@dataclass
class Ending(Work):
    is_done: bool = False

    def progress(self, node, unix):
        progress = super().progress(node, unix)
        if not self.is_done:
            return progress
        return replace(
            progress,
            training=replace(progress.training, phase=TrainingPhase.DONE),
            idle_seconds=None,
        )


@pytest.fixture
def training():
    fleet = Fleet([4], gpus=4)
    fleet.submit(JobSpec("run", "ana", 2, ("x",), recovery=Recovery.IN_PLACE))
    job = fleet.cluster.job("run")
    work = fleet.work[job.id] = Ending()
    fleet.tick(10)
    return fleet, job, work


@pytest.mark.parametrize("has_exited", [False, True])
def test_a_node_is_lost_during_an_export(training, has_exited):
    fleet, job, work = training
    if has_exited:
        fleet.exit(job.ranks[1:], 0)
    else:
        work.is_done = True
        fleet.tick(1)
    fleet.log(job.ranks[:1])
    assert (job.generation, job.launches, job.retries_used) == (2, [2, 2], 0)
    assert job.reason_code is JobReason.SWAPPED


def test_the_end_of_the_loop_is_heard_only_after_the_swap(training):
    fleet, job, work = training
    work.idle_since = fleet.unix
    fleet.log(job.ranks[:1])
    assert job.launches == [2, 1]
    work.is_done = True
    fleet.put(work.progress(fleet.nodes[job.ranks[1]], fleet.unix))
    assert (job.generation, job.launches, job.retries_used) == (3, [3, 3], 0)


def test_a_loop_that_ends_with_its_replacement_is_left_alone(training):
    fleet, job, work = training
    fleet.log(job.ranks[:1])
    work.is_done = True
    fleet.tick(400)
    assert job.launches == [2, 1]
