from nvl.core.state import inputs
from nvl.core.step import step
from nvl.options.spec import JobSpec
from tests.support.fleet import Fleet
from tests.support.fleet_parts import Work


def test_steps_cost_no_commit_and_a_checkpoint_costs_one_record():
    fleet = Fleet([18, 18], gpus=4)
    fleet.submit(JobSpec("run", "ana", 32, ("x",)))
    job = fleet.cluster.job("run")
    work = fleet.work[job.id] = Work()
    fleet.tick(10)

    def records():
        now = inputs.Instant(fleet.unix, fleet.serving)
        return [
            len(step(fleet.cluster, [p], now).changes.records) for p in fleet.progress_reports()
        ]

    work.advance(job, fleet.unix)
    assert records() == [0] * 32
    work.save(job, fleet.unix)
    assert records() == [1] + [0] * 31
    assert job.saved_at == fleet.unix
