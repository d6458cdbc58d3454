"""The rules, on made-up processes. tests/trainer/test_hangs.py has real jobs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.hangs.diagnosis import diagnose
from nvl.proto.v1.collectives_pb2 import GroupProgress, NcclRank
from nvl.proto.v1.stacks_pb2 import ProcessStack as P
from tests.bench.hangs import Case, measure
from tests.hangs import shapes
from tests.hangs.shapes import c10d, helper, job, launcher, own, running, waiter, worker
from tests.support import depth

WAITS, SLEEPS, EXITED, ABSENT = waiter(), worker(own("secret")), {"has_exited": True}, {}
BARRIER, RECEIVES = waiter("barrier"), worker(c10d("recv"), P.FUTEX)
SAVES, STUCK = worker(shapes.TORCH_SAVE), worker(own("secret"), P.FILE, state=P.STUCK)
STOPPED, ASKS = waiter(state=P.STOPPED), worker(own("secret"), P.SOCKET)
ON_GPU = running(has_gpu=True, is_gloo_busy=None)
ELSEWHERE, WRITES_TOO = waiter(under=own("secret")), waiter(inside=own("save_model"))
RECOMPUTES = worker((*own("secret"), "checkpoint (torch/utils/checkpoint.py:9)"))
SERVER = worker(own("secret"), P.POLL, has_collective_threads=False, is_gloo_busy=None)
SHELL, STOPPED_SHELL = P(program="sh", state=P.BLOCKED), P(program="sh", state=P.STOPPED)
UNDER_EVALUATE = {"under": own("evaluate")}


def counts(**groups):
    return waiter(groups=[GroupProgress(group=name, enqueued=n) for name, n in groups.items()])


CASES = {
    "a spinner among GPU waits": ([ON_GPU, ON_GPU, running(own("secret"), has_gpu=True)], "n2"),
    "a sleeper against a GPU wait": ([SLEEPS, ON_GPU], "n0"),
    "polling on one collective": ([waiter(wakeups=60, gloo_wakeups=0), SLEEPS], "n1"),
    "passing through collectives": ([waiter(wakeups=60, gloo_wakeups=9), SLEEPS], ""),
    "a stopped launcher": ([[launcher(), WAITS], [launcher(state=P.STOPPED), WAITS]], "n1"),
    "a stopped program": ([SHELL, SHELL, STOPPED_SHELL], "n2"),
    "all stopped": ([STOPPED] * 3, ""),
    "stuck in the kernel": ([WAITS, STUCK, WAITS], "n1"),
    "two stuck on a file system": ([WAITS] * 5 + [STUCK] * 2, ""),
    "two on a server": ([WAITS] * 5 + [ASKS] * 2, ""),
    "most are elsewhere": ([WAITS, SLEEPS, SLEEPS], ""),
    "most are unread": ([WAITS, SLEEPS, ABSENT, ABSENT], ""),
    "an unread stack": ([WAITS, WAITS, worker(under=())], ""),
    "one node": ([[WAITS, SLEEPS]], ""),
    "a server beside the job": ([WAITS, WAITS, SERVER], ""),
    "rank 0 before a barrier": ([SLEEPS, BARRIER, BARRIER], ""),
    "rank 1 before a barrier": ([BARRIER, SLEEPS, BARRIER], "n1"),
    "rank 1 saves alone": ([WAITS, SAVES, WAITS], ""),
    "rank 1 hangs while all save": ([WRITES_TOO, SAVES, WRITES_TOO], "n1"),
    "rank 0 lags while all save": ([SAVES, WRITES_TOO, WRITES_TOO], ""),
    "activation checkpointing": ([RECOMPUTES, WAITS], "n0"),
    "all evaluate": ([worker(own("secret"), **UNDER_EVALUATE), waiter(**UNDER_EVALUATE)], "n0"),
    "another call site": ([WAITS, ELSEWHERE, WAITS], "n1"),
    "rank 0 at another call site": ([ELSEWHERE, WAITS, WAITS], ""),
    "one collective against another": ([WAITS, BARRIER], ""),
    "one has finished": ([waiter("destroy_process_group"), WAITS], "n0"),
    "all differ": ([waiter(inside=own("a")), SLEEPS, waiter(inside=own("b"))], ""),
    "an early exit": ([WAITS, EXITED, WAITS], "n1"),
    "one is left": ([EXITED, SLEEPS, EXITED], "n1"),
    "one is left saving": ([SAVES, EXITED, EXITED], ""),
    "a last stage": ([RECEIVES, RECEIVES, SLEEPS], ""),
    "a busy stage": ([RECEIVES, running(), RECEIVES], ""),
    "a stopped stage": ([RECEIVES, RECEIVES, STOPPED], "n2"),
    "behind in the recorder": ([counts(a=9), counts(a=8), counts(a=9)], "n1"),
    "behind but held up": ([counts(a=9), counts(a=8, b=5), counts(b=4)], "n2"),
}


@pytest.mark.parametrize("is_stalled", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_who_is_named(case, is_stalled):
    nodes, named = CASES[case]
    diagnosis = diagnose(job(*nodes), is_stalled=is_stalled)
    assert " ".join(diagnosis.suspects) == named
    assert bool(diagnosis.remark) != bool(named)
    assert "secret" not in f"{diagnosis.suspects} {diagnosis.remark}"


@pytest.mark.parametrize(
    "nodes",
    [
        [RECEIVES, SLEEPS, RECEIVES],
        [worker(wakeups=300, is_gloo_busy=True), worker(own("secret"), wakeups=3)],
        [WAITS, running(("run (torch/_inductor/graph.py:9)",))],
    ],
    ids=["a middle stage", "polling", "compiling"],
)
def test_some_are_named_only_in_a_stall(nodes):
    assert not diagnose(job(*nodes), is_stalled=False).suspects
    assert [*diagnose(job(*nodes), is_stalled=True).suspects] == ["n1"]


@pytest.mark.parametrize(
    ("node", "is_working"),
    [
        (worker(wakeups=3), False),
        (ON_GPU, False),
        (running(), True),
        (SAVES, True),
        (waiter(wakeups=9), True),
        ([worker(wait=P.CHILD), helper((), program="gzip", cpu_percent=90)], True),
    ],
)
def test_what_counts_as_work(node, is_working):
    assert diagnose(job(node, node), is_stalled=True).is_working == is_working


def test_nccl_names_a_node_only_if_most_reports_agree():
    members = job(WAITS, WAITS, WAITS, ABSENT)
    for member, named in zip(members, ([], ["n3"], ["n3"]), strict=False):
        for each in members[:3]:
            each.answer.nccl.text = "Job summary\n\x1b[2J"
        member.answer.nccl.odd_ranks.append(NcclRank(address="10.0.0.3", is_unresponsive=True))
        diagnosis = diagnose(members, is_stalled=False)
        assert [*diagnosis.suspects] == named
    assert diagnosis.reports == {"NCCL": "Job summary\n\\x1b[2J"}


def test_a_large_diagnosis_is_cut_and_says_so():
    members = job(*(worker(own(f"f{n}" + "\x1b" * 999) * 99) for n in range(40)), *[ABSENT] * 9)
    for member in members[:40]:
        member.answer.problems.append(member.node * 999)
    diagnosis = diagnose(members, is_stalled=True)
    frames = diagnosis.groups[0].frames
    assert (len(diagnosis.groups), len(frames), len(diagnosis.problems)) == (12, 32, 16)
    assert all(len(text) <= 200 and text.isprintable() for text in frames + diagnosis.problems)
    assert diagnosis.problems[:2] == (
        "left out 28 smaller groups of processes",
        "n40 and 8 other nodes: it did not answer",
    )
    assert diagnosis.problems[-1] == "left out 27 more problems"


_KNOWN = [each for nodes, _ in CASES.values() for each in nodes if isinstance(each, P)]
_FRAMES = sorted({frame for process in _KNOWN for frame in process.frames} | {*shapes.TORCHRUN})
_NUMBERS = ("pid", "parent", "rank", "wakeups", "state", "wait")
_FLAGS = ("is_python", "has_moved", "has_collective_threads", "is_gloo_busy", "has_gpu")
_PROCESSES = st.sampled_from(_KNOWN) | st.builds(
    P,
    frames=st.lists(st.sampled_from(_FRAMES) | st.text(), max_size=4),
    program=st.text(),
    **dict.fromkeys(_NUMBERS, st.integers(0, 9)),
    **dict.fromkeys(_FLAGS, st.booleans()),
)
_NODES = st.lists(_PROCESSES, max_size=3) | st.sampled_from([WAITS, EXITED, ABSENT])


@given(st.lists(_NODES, max_size=7), st.booleans())
def test_any_answers_name_at_most_half_of_the_nodes_or_say_why_not(nodes, is_stalled):
    members = job(*nodes)
    diagnosis = diagnose(members, is_stalled=is_stalled)
    assert diagnosis.suspects.keys() <= {member.node for member in members}
    assert 2 * len(diagnosis.suspects) <= len(members)
    assert bool(diagnosis.remark) != bool(diagnosis.suspects)
    assert "secret" not in f"{diagnosis.suspects} {diagnosis.remark}"


@given(_NODES, st.integers(1, 5), st.booleans())
def test_nodes_that_are_all_alike_are_never_named(node, count, is_stalled):
    assert not diagnose(job(*[node] * count), is_stalled=is_stalled).suspects


def test_a_running_job_is_never_blamed_on_a_node():
    for case in map(Case, range(depth.scaled(500))):
        assert not (case.is_moving and diagnose(case.members(), is_stalled=False).suspects)


def test_the_benchmark_finds_most_hangs_and_few_others():
    tally = measure(range(300))[0]
    assert tally["named_right"] >= 19 * tally["named_wrong"]
    assert tally["named_right"] >= 6 * tally["missed"]
