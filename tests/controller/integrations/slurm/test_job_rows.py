import pytest

from nvl.controller.integrations.slurm.job_rows import JobRow
from nvl.controller.integrations.slurm.orders import SlurmNode


def row(state, reason="None"):
    text = f"7|{state}|1|7|ana|1000|n[1-2]|10|20|30|0:0|1|1|{reason}|(null)|train|all|||"
    return JobRow.parse(text.replace("|", "\0"))


@pytest.mark.parametrize(
    ("state", "nodes", "usable"),
    [
        ("RUNNING", "ALLOCATED+DRAIN ALLOCATED IDLE MIXED", {"n2", "n3"}),
        ("PENDING", "DOWN IDLE IDLE MIXED", {"n2", "n3"}),
        # It shared its node with other jobs.
        ("FAILED", "IDLE+DRAIN MIXED IDLE IDLE", {"n2", "n3", "n4"}),
        # A rival has taken its node.
        ("FAILED", "IDLE+DRAIN ALLOCATED IDLE IDLE", {"n3", "n4"}),
        # It was preempted, and only an agent was silent.
        ("PENDING", "IDLE IDLE IDLE IDLE", set()),
    ],
)
def test_no_node_is_reserved_that_another_job_has_or_is_due(state, nodes, usable):
    seen = {
        f"n{number}": SlurmNode(frozenset(states.split("+")), partitions=frozenset(["all"]))
        for number, states in enumerate(nodes.split(), 1)
    }
    assert row(state).could_use(seen, ["n1", "n2"]) == usable


@pytest.mark.parametrize(
    "reason",
    ["JobHeldUser", "job requeued in held state", "user env retrieval failed requeued held"],
)
def test_a_held_job_is_known_by_its_reason(reason):
    assert row("PENDING", reason).facts.is_held
    assert not row("PENDING", "BeginTime").facts.is_held
