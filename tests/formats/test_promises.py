"""What was released still works: format 1 opens whole, and the protos have only grown."""

import asyncio
import contextlib
import json
import shutil
import sqlite3

from nvl.agent.config import AgentConfig, GpusConfig, JobsConfig
from nvl.agent.gpus.power import Boost
from nvl.agent.gpus.watch import GpuWatch
from nvl.agent.health.journal import Journal
from nvl.agent.runs.run import Run
from nvl.agent.runs.runner import GpuUsers, Runner
from nvl.common.nvl72 import places
from nvl.controller.store import codec
from nvl.controller.store.cabling import CablingStore
from nvl.controller.store.outbox import Notification
from nvl.controller.store.sqlite import SqliteStore
from nvl.controller.store.writer import Writer
from nvl.core.state.events import Event
from nvl.core.state.policy import Policy
from nvl.proto.v1.control_pb2 import LogRequest
from nvl.sim.gpus import SimulatedPower
from nvl.sim.hardware import Hardware
from tests.formats import samples


def holds(new, old):
    """Whether it has all that the old one had. It may have gained fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


async def test_the_controllers_store_opens_whole(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "store")) as db:
        db.executescript((samples.FORMAT_1 / "store.sql").read_text())
    with contextlib.closing(SqliteStore(tmp_path / "store")) as store:
        stored = store.load()
        others = codec.decode_all(Event, stored) + codec.decode_all(Notification, stored)
        read = [json.loads(codec.encode(r)) for r in (*codec.decode_core(stored), *others)]
        for key, value in stored.items():
            assert key.startswith("cabling") or any(holds(r, json.loads(value)) for r in read), key
        assert len({key.partition("/")[0] for key in stored}) == 16
        assert sum(len(leaf.cables) for leaf in CablingStore(store).cabling.leaves) == 72
        async with Writer(store, Policy(), notify=True).reading() as cluster:
            assert cluster.job("run").ranks == ["r1-n03", "r1-n02"]
            assert cluster.job("run").spec.environment == {"KEY": "value"}
            assert [job.name for job in cluster.pending] == ["waiting"]
            assert (cluster.nodes["r1-n01"].health, cluster.brakes.is_halted) == ("failed", False)


async def test_the_agents_state_opens_whole(tmp_path):
    home = shutil.copytree(samples.FORMAT_1 / "agent", tmp_path / "agent")
    before = {n: json.loads((home / n).read_text()) for n in ("gpus.json", "kernel-log.json")}
    journal = Journal(home / "kernel-log.json", samples.BOOT)
    assert [entry.finding.code for entry in journal.waiting] == ["xid_79"]
    journal.take(0, "")
    journal.acknowledge({samples.BOOT: 99})
    journal.acknowledge({})
    watch = GpuWatch(GpusConfig(), home / "gpus.json", samples.BOOT)
    for name in before:
        (home / name).unlink()
    journal.save()
    watch.save()
    assert all(holds(json.loads((home / name).read_text()), old) for name, old in before.items())

    config = AgentConfig.model_construct(state_dir=home, jobs=JobsConfig(), gpus=GpusConfig())
    runner = Runner(config, samples.BOOT, GpuUsers(frozenset, asyncio.Future), lambda: None)
    (run,) = runner.report()
    assert (run.job_id, run.launch, run.end.status) == (samples.JOB_ID, 1, 3)
    assert runner.read_log(LogRequest(job_id=run.job_id, generation=1)).data == b"hello\n"
    repair = Run.adopt(home / "repair", samples.BOOT, lambda: None)
    assert (repair.record.number, repair.end.status, repair.end.last_lines) == (5, 3, "hello\n")


async def test_a_power_limit_that_was_left_raised_is_put_back(tmp_path):
    home = shutil.copytree(samples.FORMAT_1 / "agent", tmp_path / "agent")
    power = SimulatedPower(places(1)[0], Hardware.running(), lambda: None)
    usual = await power.apply({})
    assert await power.apply({usual[0].uuid: usual[0].most_watts}) != usual
    done = asyncio.Event()
    boosting = asyncio.create_task(Boost(home, samples.BOOT, power, done.set).run())
    await done.wait()
    assert await power.apply({}) == usual
    boosting.cancel()
    await asyncio.wait([boosting])


def test_the_protos_have_only_grown():
    recorded, now = set(samples.PROTOS.read_text().splitlines()), set(samples.proto_lines())
    assert sorted(recorded - now) == [], "these were promised; put them back"
    assert sorted(now - recorded) == [], "`make proto` adds these to the record"
