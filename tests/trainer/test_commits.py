"""The parts of a commit, in one process."""

import io
import json
import math
import os
from collections import Counter, OrderedDict, deque
from unittest import mock

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nvl.trainer import Trainer, TrainerError, recoverable
from nvl.trainer.commits import holders, memory, packing
from nvl.trainer.commits.pace import Measures, Pace
from tests.trainer.own_loops import digest, network

_KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.tuples(st.integers(), st.text())
_VALUES = st.recursive(
    _KEYS | st.floats() | st.binary() | st.sampled_from([torch.bfloat16, torch.Size([2]), "list"]),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.lists(inner).map(lambda items: deque(items, 50))
        | st.dictionaries(_KEYS, inner)
        | st.dictionaries(_KEYS, inner).map(OrderedDict)
        | st.lists(_KEYS).map(Counter)
    ),
    max_leaves=12,
)


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        yield


def round_trip(value):
    tensors = {}
    return packing.unpack(json.loads(json.dumps(packing.pack(value, "", tensors))), tensors.get)


@given(_VALUES)
def test_a_state_comes_back_with_its_types(value):
    assert repr(round_trip(value)) == repr(value)


def test_arrays_and_tensors_whose_paths_collide_come_back():
    one, other, array = torch.ones(1), torch.zeros(1), numpy.arange(6, dtype=">u2").reshape(2, 3).T
    back = round_trip(
        {"a.b": one, "a": {"b": other}, 0: (array, numpy.float32(2), io.BytesIO(b"x"))}
    )
    assert (back["a.b"], back["a"]["b"]) == (one, other)
    assert (back[0][0].tolist(), back[0][0].dtype) == (array.tolist(), array.dtype)
    assert (repr(back[0][1]), back[0][2].read()) == (repr(numpy.float32(2)), b"x")


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=5),
    st.integers(1, 3),
    st.integers(1, 4),
    st.integers(1, 60),
)
def test_a_copy_is_as_far_away_as_the_job_allows(racks, nodes, gpus, shards):
    places = [
        holders.Place(f"r{rack}", index, f"{index}-{node}")
        for index, rack in enumerate(racks)
        for node in range(nodes)
        for _ in range(gpus)
    ]
    signatures = [worker % shards for worker in range(len(places))]
    depth = 0 if len({*racks}) > 1 else 1 if len(racks) > 1 else 2
    chosen = holders.choose(places, signatures)
    for worker, listed in enumerate(chosen):
        far = [n for n, place in enumerate(places) if place[depth] != places[worker][depth]]
        twins = [n for n in far if signatures[n] == signatures[worker]]
        assert listed[0] in (twins or far) if far else not listed
        assert all(places[n].node != places[worker].node for n in listed)
    if shards >= len(places) and 2 * max(Counter(p[depth] for p in places).values()) <= len(places):
        assert sorted(listed[0] for listed in chosen) == [*range(len(places))]


@given(st.floats(1e-3, 30), st.floats(1e-4, 3), st.floats(0, 20), st.floats(0.01, 100))
def test_by_default_commits_cost_under_two_percent_and_a_warning_is_soon_heard(
    seconds, cost, copying, writing
):
    pace = Pace(None, None, True, True, measures=Measures(seconds, cost, copying, writing))
    step, commits, saves = 0, [], []
    while len(commits) < 4:
        later = max(step + 1, pace._next_vote)
        assert pace.is_vote_due(later)
        assert (later - step) * seconds <= max(1, copying, seconds) * 1.001
        pace.note(step := later, plan := pace.plan(step, is_writing=False))
        commits += [step] * plan.commits
        saves += [step] * plan.saves
    assert 0 < len(commits) * cost / (step * seconds) < 0.02
    assert commits[0] <= math.ceil(max(cost / 0.01, copying) / seconds)
    assert len(saves) * writing <= 0.051 * step * seconds


def train(steps, body=lambda model, run, step: run.commit(step), state=dict, **options):
    @recoverable(device="cpu", **options)
    def main(run):
        model = network()
        optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        done = run.restore(model=model, optimiser=optimiser, **state())
        for step in range(done + 1, steps + 1):
            model(torch.randn(3, 4)).sum().backward()
            optimiser.step()
            optimiser.zero_grad()
            body(model, run, step)
        return done, digest(model)

    return main()


def test_it_resumes_from_its_own_folder_or_anothers_and_writes_nothing_unasked(tmp_path):
    _, wanted = train(6)
    assert not [*tmp_path.iterdir()]
    assert train(3, every=1, checkpoints="one")[0] == 0
    assert train(6, every=1, checkpoints="two", resume_from="one") == (3, wanted)
    assert train(6, checkpoints="one") == (3, wanted)


def test_the_last_step_is_saved_though_no_commit_was_due():
    _, wanted = train(7)
    train(5, every=3, checkpoints="saved")
    assert train(7, resume_from="saved") == (5, wanted)


def test_weights_that_are_changed_after_the_last_step_are_not_saved_as_its_own(capsys):
    def commit_and_export(model, run, step):
        run.commit(step)
        if step == 5:
            model.load_state_dict(network().state_dict())

    _, wanted = train(7)
    train(5, commit_and_export, every=3, checkpoints="saved")
    assert "checkpoint is of step 3" in capsys.readouterr().err
    assert train(7, resume_from="saved") == (3, wanted)


def _own_loop(model, optimiser, loss, steps, **options):
    @recoverable(device="cpu", **options)
    def main(run):
        for step in range(run.restore(model=model, optimiser=optimiser) + 1, steps + 1):
            loss(None).backward()
            optimiser.step()
            optimiser.zero_grad()
            run.commit(step)

    main()


def _trainers_loop(model, optimiser, loss, steps, **options):
    [*Trainer(model, optimiser, batch_size=1, device="cpu", **options).run(loss, steps)]


@pytest.mark.parametrize("loop", [_own_loop, _trainers_loop])
def test_an_optimisers_state_is_not_rounded_to_the_type_of_the_weights(loop):
    def product_after(steps, **options):
        model = nn.Linear(1, 1, dtype=torch.bfloat16)
        optimiser = torch.optim.NAdam(model.parameters())
        loop(model, optimiser, lambda _: model.weight.sum(), steps, **options)
        return optimiser.state[model.weight]["mu_product"].item()

    product_after(2, checkpoints="saved")
    assert product_after(4, checkpoints="saved") == product_after(4)


def test_a_state_with_a_nan_never_pushes_out_the_last_without(tmp_path):
    def spoil(model, run, step):
        model[0].weight.data *= math.nan if step == 3 else 1
        run.commit(step)

    train(7, spoil, checkpoints="saved", checkpoint_every=1)
    assert sorted(int(path.name[5:14]) for path in tmp_path.glob("saved/step-*")) == [2, 6, 7]


@pytest.mark.parametrize("name", ["__0_0.distcp", "rank-0.json"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "gone"])
def test_a_damaged_checkpoint_is_named(tmp_path, name, damage):
    weight = []
    train(
        1, lambda model, run, step: (weight.append(model[0].weight), run.commit(1)), checkpoints="x"
    )
    (path,) = tmp_path.glob(f"x/*/{name}")
    data = bytearray(path.read_bytes())
    data[max(0, data.find(weight[0].detach().numpy().tobytes()))] ^= 1
    path.write_bytes(data if damage == "flipped" else data[:-300])
    if damage == "gone":
        path.unlink()
    with pytest.raises(TrainerError, match=name):
        train(2, checkpoints="x")


class Holding:
    def __init__(self, value):
        self.state_dict = lambda: {"held": value}
        self.load_state_dict = lambda _: None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"every": 0}, "every must be a whole number above 0"),
        ({"every": 1.5}, "every must be a whole number above 0"),
        ({"checkpoint_every": 5}, "needs a folder"),
        ({"resume_from": "nowhere"}, "cannot resume from nowhere"),
        ({"checkpoints": "/proc/nowhere"}, "cannot write checkpoints"),
        ({"state": lambda: {"count": 3}}, "count is a int, which has no state_dict"),
        ({"state": lambda: {"x": Holding(print)}}, "x.held is a builtin_function"),
        ({"state": lambda: {"x": Holding(torch.eye(2).to_sparse())}}, "x.held cannot be committed"),
        ({"state": lambda: {"x": nn.Linear(1, 1, device="meta")}}, "x.weight cannot be committed"),
        ({"body": lambda _, run, step: run.commit(step - 1)}, "needs a whole number above 0"),
        ({"body": lambda _, run, step: run.commit(1)}, "needs a whole number above 1"),
        ({"body": lambda _, run, step: run.commit("1")}, "was given '1'"),
        ({"body": lambda _, run, step: run.commit(step, save=True)}, "needs a folder"),
        ({"body": lambda model, run, step: run.restore(model=model)}, "called twice"),
        ({"body": lambda *_: None, "steps": 10**9}, "1,000 steps and never committed"),
    ],
)
def test_bad_input_is_named(arguments, words):
    with pytest.raises(TrainerError, match=words):
        train(**{"steps": 2} | arguments)
    assert not torch.distributed.is_initialized()


def test_the_memory_of_a_gpu_is_not_counted_as_the_hosts(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemFree:  700 kB\nMemAvailable:    1000 kB\n")
    for number, cpus, free in ((0, "0-71", 400), (2, "", 300), (10, "", 0)):
        (node := tmp_path / f"sys/devices/system/node/node{number}").mkdir(parents=True)
        (node / "cpulist").write_text(f"{cpus}\n")
        sizes = {"MemFree": free, "Active(file)": free // 10, "Inactive(file)": free // 100}
        lines = (f"Node {number} {name}:   {size} kB\n" for name, size in sizes.items())
        (node / "meminfo").write_text("".join(lines))
    assert memory.available_to_cpus(tmp_path) == (1000 - 333) * 1024


def test_too_little_memory_is_refused_at_the_first_step(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("9000\n")
    (tmp_path / "memory.current").write_text("8900\n")
    (tmp_path / "memory.stat").write_text("anon 8000\nactive_file 300\ninactive_file 600\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.available() == 1000
    with pytest.raises(TrainerError, match="of host memory, and only"):
        train(1, every=100, checkpoints="saved")
