"""What the core does with a revoked person's jobs, and with two records of one name."""

from hypothesis import given
from hypothesis import strategies as st

from nvl.core.handlers import access
from nvl.core.scheduling.explain import reason_of
from nvl.core.state import inputs
from nvl.core.state.job import JobState
from nvl.core.state.reasons import JobReason
from nvl.core.state.records import Holder
from nvl.options.spec import JobSpec
from tests.support.fleet import Fleet


def with_anas_jobs(*roles):
    fleet = Fleet([1])
    fleet.put(inputs.CallersSeen({f"{r}/ana": (fleet.unix - 1, fleet.unix + 999) for r in roles}))
    for name in ("runs", "waits"):
        fleet.submit(JobSpec(name, "ana", 1, ("x",)))
    return fleet


def test_a_waiting_job_is_held_until_it_is_released_and_a_running_one_is_left():
    fleet = with_anas_jobs("user")
    fleet.put(inputs.Revoke("user", ("ana",), "root"))
    assert fleet.cluster.job("runs").state is JobState.RUNNING
    fleet.put(inputs.Cancel(fleet.cluster.job("runs").id, "root"))
    assert reason_of(fleet.cluster, fleet.cluster.job("waits"))[0] == [JobReason.USER_REVOKED]
    assert fleet.cluster.job("waits").state is JobState.PENDING

    fleet.put(inputs.Drain(("r1-n01",), "fan", "root"))
    fleet.put(inputs.Release(fleet.cluster.job("waits").id, "root"))
    fleet.restart()
    fleet.put(inputs.RecallRevocations({}))
    assert not fleet.cluster.job("waits").is_held


def test_jobs_go_on_while_their_owner_may_submit_in_another_role():
    fleet = with_anas_jobs("operator", "viewer")
    for role in ("user", "viewer", "agent", "operator"):
        assert not fleet.cluster.job("waits").is_held
        fleet.put(inputs.Revoke(role, ("ana",), "root"))
    assert fleet.cluster.job("waits").is_held


TIMES = st.none() | st.integers(1, 5)
HOLDERS = st.builds(
    lambda revoked, issued: Holder("user/a", "", revoked, issued, issued and issued + 9),
    TIMES,
    TIMES,
)


@given(HOLDERS, HOLDERS)
def test_a_merge_keeps_the_later_revocation_in_either_order(one, other):
    both = access.merged(one, other)
    assert both == access.merged(other, one) == access.merged(both, one)
    assert (both.revoked_at or 0) == max(one.revoked_at or 0, other.revoked_at or 0)
