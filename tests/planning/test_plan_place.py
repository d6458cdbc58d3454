import json
import random
from collections import Counter

import pytest

from nvl.cli.commands.overview import as_sketch
from nvl.controller.api.snapshot import snapshot as take_snapshot
from nvl.core.scheduling.explain import reason_of
from nvl.core.state.findings import Verdict
from nvl.core.state.outside import OutsideScheduler
from nvl.options.spec import JobSpec
from nvl.proto.v1.operator_pb2 import Snapshot
from tests.support.fleet import Fleet


def job(name, *slices, **more):
    keys = ("rack", "nodes", "spares")
    return {"name": name, "slices": [dict(zip(keys, s, strict=False)) for s in slices], **more}


SKETCH = {
    "racks": {"a": 18, "b": 17},
    "jobs": [job("sft", ("a", 4), restartable=True), job("notebook", ("b", 3))],
}


def test_the_cases_of_other_schedulers(planner, corpus):
    cases = [*map(json.loads, (corpus / "placement/cases.jsonl").read_text().splitlines())]
    assert cases
    for case in cases:
        expected = case["expected"]
        flags = "--nodes {nodes} --slice {slice} --spares {spares}".format(**case["request"])
        line = planner.place(case["cluster"], flags + " --defrag" * case["request"]["defrag"])
        if "refused" in expected:
            assert "does not divide" in planner.refusal(line)
            continue
        answer, by_rack = planner.json(line), Counter()
        for part in answer["slices"]:
            by_rack[part["rack"]] += part["nodes"]
        found = {
            "feasible": answer["feasible"],
            "nodes_per_rack": by_rack,
            "nodes_moved": sum(move["nodes"] for move in answer["moves"]),
        }
        assert {key: found[key] for key in expected} == expected, case["id"]


def test_a_scattered_cluster_makes_room_only_when_asked(planner):
    waiting = planner.json(planner.place(SKETCH, "--nodes 16"))
    assert (waiting["feasible"], waiting["slices"], waiting["moves"]) == (False, [], [])
    assert all(fact in waiting["reason"] for fact in ("scattered", "28 free", "16 needed"))

    answer = planner.json(planner.place(SKETCH, "--nodes 16 --defrag"))
    assert answer.pop("planning_seconds") > 0
    assert answer == {
        "feasible": True,
        "reason": "fits in a after moving 1 job (4 nodes); no plan is cheaper",
        "slices": [{"rack": "a", "nodes": 16, "spares": 2}],
        "moves": [{"job": "sft", "nodes": 4, "from": ["a"], "to": ["b"]}],
        "cost": 4,
        "proven_best": True,
    }


@pytest.mark.parametrize("seed", range(30))
def test_a_snapshot_gets_the_answer_of_the_live_core(planner, seed):
    rng = random.Random(seed)
    fleet = Fleet([rng.choice([9, 18, 18]) for _ in range(4)])
    fleet.log(rng.sample(sorted(fleet.nodes), 3))
    fleet.log(rng.sample(sorted(fleet.nodes), 2), Verdict.DEGRADED, "Xid 54")
    cluster = fleet.cluster
    for number in range(rng.randint(1, 6)):
        fleet.submit(JobSpec(f"j{number}", "ana", rng.randint(1, 6), ("x",), spares=number % 2))

    snapshot = as_sketch(take_snapshot(cluster))
    nodes, size = rng.choice([(4, 4), (12, 4), (24, 8), (18, None), (32, None), (80, None)])
    flags = f"--nodes {nodes}" + (f" --slice {size}" if size else "")
    answer = planner.json(planner.place(snapshot, flags))

    fleet.submit(JobSpec("new", "ana", nodes, ("x",), slice_size=size))
    new = cluster.job("new")
    assert answer["slices"] == [
        {"rack": cluster.rack_name(s.rack_id), "nodes": len(s.members), "spares": len(s.spares)}
        for s in new.slices.values()
    ]
    assert answer["feasible"] or reason_of(cluster, new)[1].startswith(answer["reason"])


def test_a_snapshot_lists_causes_in_name_order():
    """A protobuf map's order changes from one process to the next."""
    causes = ["drained", "failed", "slurm", "unknown"]
    taken = Snapshot(racks=[{"name": "a", "out_of_service": dict.fromkeys(causes, 1)}])
    assert [*as_sketch(taken)["out_of_service"]["a"]] == causes


def test_a_snapshot_with_slurms_racks_gets_the_reason_of_the_live_core(planner):
    fleet = Fleet([18, 18], outside=OutsideScheduler("slurm", "Slurm", frozenset({"r1"})))
    line = planner.place(as_sketch(take_snapshot(fleet.cluster)), "--nodes 32")
    assert planner.run(line).stderr == ""

    fleet.submit(JobSpec("new", "ana", 32, ("x",)))
    live = reason_of(fleet.cluster, fleet.cluster.job("new"))[1]
    assert live.startswith(planner.json(line)["reason"])


def test_a_snapshots_costs_and_spares_count(planner):
    jobs = [
        job("old", ("a", 1), restartable=True, cost_per_node=3000),
        job("fresh", ("b", 3, 2), preemptible=True, cost_per_node=2.5),
    ]
    line = planner.place({"racks": {"a": 8, "b": 8}, "jobs": jobs}, "--nodes 8 --thorough")
    answer = planner.json(line)
    assert ([move["job"] for move in answer["moves"]], answer["cost"]) == (["fresh"], 7.5)


def test_racks_may_be_any_size(planner):
    jobs = [job(rack, (rack, nodes), restartable=True) for rack, nodes in (("a", 70), ("b", 300))]
    sketch = {"racks": {"a": 576, "b": 400, "empty": 0}, "jobs": jobs}
    answer = planner.json(planner.place(sketch, "--nodes 575 --defrag"))
    assert answer["slices"] == [{"rack": "a", "nodes": 575, "spares": 1}]


def with_job(*jobs, **top):
    return {"racks": {"a": 4}, "jobs": [*jobs], **top}


@pytest.mark.parametrize(
    ("sketch", "cause"),
    [
        (with_job(job("x", ("a", 3)), job("y", ("a", 1, 1))), 'rack "a" exceed its nodes'),
        (with_job(job("x", ("a", 1), ("z", 1))), 'jobs[0].slices[1].rack: unknown rack "z"'),
        (with_job(job("x", ("a", -1))), "jobs[0].slices[0].nodes: a count cannot be negative"),
        (with_job(job("x", ("a", 0))), "nodes: must be from 1"),
        (with_job(job("x")), "jobs[0].slices: the job"),
        (
            with_job(job("x", ("a", 1)), job("x", ("a", 1))),
            'jobs[1].name: jobs[0] is named "x" too',
        ),
        (with_job(job("x", ("a", 1), restartable="no")), "restartable: must be true or false"),
        (with_job(job("x", ("a", 1), restartible=True)), 'did you mean "restartable"?'),
        (with_job(job("x", ("a", 1), cost_per_node=float("nan"))), "cost_per_node: must be"),
        (with_job({"name": "x"}), 'jobs[0]: lacks "slices"'),
        (with_job(version=2), "reads version 1, not 2"),
        (with_job(degraded={"a": 5}), "degraded.a: 5 is more than its 4 free"),
        ({"racks": {"a": -2}}, "racks.a: a count cannot be negative"),
        ({"racks": {"a": True}}, "racks.a: must be a whole number"),
        ({"racks": {"a": 1.5}}, "racks.a: must be a whole number"),
        ({"racks": {"a": 10**30}}, "to 1,048,576"),
        ({"racks": {"a": 2**20, "b": 1}}, "over the limit of 1,048,576"),
        ({"racks": [18]}, "racks: must be an object, not a list"),
        ('{"racks": {"a": 1, "a": 2}}', "the key 'a' twice"),
        ('{"racks":\n {"a": 1,}}', "line 2, column 10: not valid JSON"),
        ('{"racks": ' + "[" * 100_000, "line 1, column 42: nested too deeply"),
        ('{"racks": {"a": ' + "9" * 5000 + "}}", "too many digits"),
        (" \n", "it is empty"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_bad_sketch_is_refused_with_the_place_and_the_cause(planner, sketch, cause):
    message = planner.refusal(planner.place(sketch, "--nodes 1"))
    assert "sketch.json: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--nodes 0", "--nodes"), ("--nodes 20", "such as --slice 10"), ("--nodes 9 --slice 2", "9")],
)
def test_a_bad_request_is_refused(planner, flags, cause):
    assert cause in planner.refusal(planner.place(SKETCH, flags))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_sketch_from_windows_reads_like_a_clean_one(planner, encoding):
    text = json.dumps({"comment": "[" * 99, **SKETCH}, indent=1).replace("racks", "Racks")
    text = text.replace("18", '"18"')
    line = planner.place(text.replace("\n", "\r\n").encode(encoding), "--nodes 16 --defrag")
    done = planner.run(line)
    assert "sft  4      a     b" in done.stdout
    assert "ignored the key 'comment'" in done.stderr


def test_names_stay_text(planner):
    shown = planner.run(planner.place({"racks": {"\x1b[2J[b]": 2}}, "--nodes 2")).stdout
    assert "\x1b" not in shown
    assert r"fits in \x1b[2J[b]" in shown
