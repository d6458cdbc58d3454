"""Adds to the record of the protos. With a folder, writes a sample of today's stored format there.

A sample that has been released is never written again.
"""

import asyncio
import contextlib
import importlib
import os
import pwd
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

from nvl.agent.config import AgentConfig, GpusConfig, JobsConfig
from nvl.agent.findings import Finding, Scope, Verdict
from nvl.agent.gpus.power import Boost
from nvl.agent.gpus.watch import GpuWatch
from nvl.agent.health.journal import Journal
from nvl.agent.runs import launch
from nvl.agent.runs.run import Run, RunRecord
from nvl.agent.runs.runner import GpuUsers, Runner
from nvl.common.nvl72 import places
from nvl.controller.store import codec
from nvl.controller.store.cabling import CablingStore
from nvl.controller.store.outbox import Notification
from nvl.controller.store.sqlite import SqliteStore
from nvl.core.state import inputs
from nvl.core.state.records import Changes
from nvl.options.spec import JobSpec
from nvl.proto import v1
from nvl.proto.v1 import control_pb2 as pb
from nvl.sim.gpus import SimulatedGpus, SimulatedPower
from nvl.sim.hardware import Hardware
from nvl.sim.site import cabling
from tests.support.fleet import Fleet
from tests.support.lab import XID_79
from tests.support.waiting import eventually

FORMAT_1, PROTOS = Path(__file__).with_name("1"), Path(__file__).with_name("protos.txt")
BOOT, JOB_ID = "boot-1", "a" * 32
#: It has shards, and replicas that write once. Its test needs torch, so it is in tests/trainer.
TRAINING = {"steps": 3, "layout": "hybrid", "checkpoints": "saved", "keep_checkpoints": 1}


def proto_lines():
    """One for each thing that a program on either side may rely on."""
    for path in sorted(Path(v1.__file__).parent.glob("*.proto")):
        file = importlib.import_module(f"{v1.__name__}.{path.stem}_pb2").DESCRIPTOR
        for service in file.services_by_name.values():
            for call in service.methods:
                takes = "stream " * call.client_streaming + call.input_type.name
                gives = "stream " * call.server_streaming + call.output_type.name
                yield f"{file.name} {service.name}.{call.name}({takes}) {gives}"
        for enum in file.enum_types_by_name.values():
            yield from (f"{file.name} {enum.name}.{v.name} {v.number}" for v in enum.values)
        for message in file.message_types_by_name.values():
            yield from (f"{file.name} {message.name}.{_field(each)}" for each in message.fields)


def _field(field):
    kind = field.message_type or field.enum_type
    if field.message_type and kind.GetOptions().map_entry:
        return f"{field.name} {field.number} map({', '.join(map(_field, kind.fields))})"
    label = "repeated " if field.is_repeated else "optional " if field.has_presence else ""
    return f"{field.name} {field.number} {label}{kind.name if kind else f'type{field.type}'}"


async def _write_store(target, scratch):
    fleet = Fleet([4, 2])
    fleet.submit(
        JobSpec("run", "ana", 2, ("x",), spares=1, environment={"KEY": "value"}, slice_size=2)
    )
    fleet.submit(JobSpec("crashed", "ana", 1, ("x",)))
    fleet.exit(fleet.cluster.job("crashed").ranks, 1)
    fleet.tick(3)
    fleet.log(["r1-n01"])
    fleet.submit(JobSpec("waiting", "ana", 3, ("x",), time_limit_seconds=60))
    fleet.put(
        inputs.Drain(("r2-n02",), "fan", "sam", deadline_seconds=600),
        inputs.RenameRack("r2", "east", "sam"),
        inputs.CreateToken("0" * 64, ("new",), 60, "sam"),
        inputs.Revoke("user", ("gone",), "sam"),
        inputs.AddSilence({"rack": ("east",)}, 60, "work", "sam"),
        inputs.Pause("firmware", "sam"),
    )
    fleet.stored |= codec.encode_changes(Changes(events=fleet.events[-3:]))
    letter = Notification(1, "id", fleet.notices[0])
    with contextlib.closing(SqliteStore(scratch / "store")) as store:
        await store.commit(fleet.stored | {codec.key(Notification, 1): codec.encode(letter)})
        await CablingStore(store).replace(cabling(1), "cables.csv", "sam", fleet.unix)
    with contextlib.closing(sqlite3.connect(scratch / "store")) as db:
        names = "application_id", "user_version"
        lines = [f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};" for name in names]
        lines += [line for line in db.iterdump() if not line.startswith('INSERT INTO "records"')]
        rows = "SELECT quote(key), format, quote(CAST(value AS TEXT)) FROM records ORDER BY key"
        insert = "INSERT INTO records VALUES ({}, {}, CAST({} AS BLOB));"
        lines += [insert.format(*each) for each in db.execute(rows)]
    (target / "store.sql").write_text("\n".join([*lines, ""]))


async def _write_agent(home):
    home.mkdir()
    watch = GpuWatch(GpusConfig(), home / "gpus.json", BOOT)
    gpus = SimulatedGpus(places(1)[0], Hardware.running())
    for _ in range(2):
        watch.take(await gpus.read(), is_busy=False)
    watch.take_line(
        Finding("xid_145", Verdict.DEGRADED, "", "0008:01:00", "", "", Scope.FABRIC, (3,))
    )
    watch.take(await gpus.read(), is_busy=False)
    watch.save()
    journal = Journal(home / "kernel-log.json", BOOT)
    journal.take(7, XID_79)
    journal.save()
    jobs = JobsConfig(allow_root=True)
    config = AgentConfig.model_construct(state_dir=home, jobs=jobs, gpus=GpusConfig())
    runner = Runner(config, BOOT, GpuUsers(frozenset, asyncio.Future), lambda: None)
    job = pb.JobPlan(id=JOB_ID, name="run", user=pwd.getpwuid(os.geteuid()).pw_name, directory="/")
    job.command.extend(["sh", "-c", "echo hello; exit 3"])
    job.members.add(node="n1", gpus=[0])
    runner.assign(pb.Assignment(member=pb.Member(job=job, launch=1)))
    await eventually(lambda: runner.report()[0].HasField("end"))
    repair = Run(home / "repair", RunRecord(5, "TASK_KIND_BURN_IN", 0, 1, BOOT))
    spec = launch.spec(job, pb.Member(), "n1", repair.folder, jobs, grace_seconds=1)
    repair.start(b"{}", spec, lambda: None)
    await eventually(lambda: repair.end is not None)
    for path in (*home.glob("runs/*/*"), *home.glob("repair/*")):
        if not path.is_file():
            path.unlink()

    hardware = Hardware.running()
    boost = Boost(home, BOOT, SimulatedPower(places(1)[0], hardware, lambda: None), lambda: None)
    boost.want({0: 10_000}, may_boost=True)
    boosting = asyncio.create_task(boost.run())
    await eventually(lambda: boost.limits[0])
    raised = (home / "power.json").read_bytes()
    boosting.cancel()
    await asyncio.wait([boosting])
    (home / "power.json").write_bytes(raised)


def _write_checkpoint(target, scratch):
    from tests.support.stand_in_agent import StandInAgent
    from tests.trainer import own_loops

    with contextlib.closing(StandInAgent(scratch)) as agent:
        agent.play("abcd", own_loops.train, **TRAINING)
        assert agent.statuses() == [0] * 4
        shutil.copytree(scratch / "saved", target)
        (target / "weights.sha256").write_text(agent.journal.events("end")[0]["digest"] + "\n")


if __name__ == "__main__":
    known = PROTOS.read_text().splitlines() if PROTOS.exists() else []
    PROTOS.write_text("".join(f"{line}\n" for line in sorted({*known, *proto_lines()})))
    for name in sys.argv[1:]:
        (folder := Path(name).absolute()).mkdir()
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(_write_store(folder, Path(scratch)))
            _write_checkpoint(folder / "recoverable", Path(scratch))
        asyncio.run(_write_agent(folder / "agent"))
