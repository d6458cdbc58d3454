"""Three controllers on three etcd members, each host in a network namespace of its own.

NVL_ROUNDS sets how many blows are struck. Each kind comes once in the default six.
"""

import contextlib
import itertools
import os
import random
import threading
import uuid

import pytest

from nvl.client import Client
from nvl.common.errors import Unreachable
from nvl.proto.v1 import operator_pb2 as pb
from tests.support.etcd import Quorum, etcd_cluster
from tests.support.hosts import hosts
from tests.support.lab import XID_79, is_running
from tests.support.namespaces import ran_isolated
from tests.support.waiting import until

ROUNDS = int(os.environ.get("NVL_ROUNDS", "6"))
BRIEF = (
    'echo "$NVL_JOB $NVL_GENERATION 0 $NVL_NODE $$ -" >> starts; mkdir on.$NVL_NODE || touch shared'
)
BRIEF += "; sleep 0.2; rmdir on.$NVL_NODE"


class Load(threading.Thread):
    """Submits short jobs without a pause, and notes which were acknowledged."""

    def __init__(self, lab):
        super().__init__(daemon=True)
        self.lab, self.acknowledged, self.stop = lab, [], threading.Event()

    def run(self):
        with Client(self.lab.cluster.client_config) as client:
            for number in itertools.count():
                if self.stop.wait(0.3 + ROUNDS / 100):
                    return
                request = pb.SubmitJobRequest(
                    id=uuid.uuid4().hex,
                    name=f"load{number}",
                    nodes=1,
                    command=["sh", "-c", BRIEF],
                    directory=str(self.lab.folder),
                )
                with contextlib.suppress(Unreachable):
                    self.acknowledged.append(client.operator.SubmitJob(request).name)

    def gets_through(self):
        count = len(self.acknowledged)
        until(lambda: len(self.acknowledged) > count + 1)


def blows(lab, members, rng):
    """Each is what strikes, and what mends."""
    leader, member = until(lab.leaders)[0], rng.choice(members)
    pair = rng.sample(members, 2)

    def lose_quorum():
        for each in pair:
            each.kill()
        # One that was merely slow to answer would take the drain, and etcd might commit it later.
        until(lambda: not lab.leaders(seconds=30))
        refusal = lab.nvlctl("node", "drain", "r001-n18", "--reason", "x", expect=3)
        assert "no quorum" in refusal.stderr
        for each in pair:
            each.start()

    return [
        (leader.kill, leader.start),
        (leader.freeze, leader.thaw),
        (member.kill, member.start),
        (leader.host.cut, leader.host.mend),
        (member.host.cut, member.host.mend),
        (lose_quorum, lambda: None),
    ]


@pytest.mark.timeout(300 + 30 * ROUNDS)
def test_no_blow_loses_a_change_shares_a_node_or_restarts_a_job(request, tmp_path):
    if ran_isolated(request):
        return
    rng = random.Random(ROUNDS)
    with (
        hosts(6) as machines,
        etcd_cluster(tmp_path, machines[:3]) as (members, etcd),
        Quorum(tmp_path / "lab", machines[3:], etcd | {"lease_seconds": 3}) as lab,
    ):
        lab.config.write_text("timeout_seconds = 6\n" + lab.config.read_text())
        lab.run_job("run", 8, "--spares", "2")
        (load := Load(lab)).start()
        for number in range(ROUNDS):
            strike, mend = blows(lab, members, rng)[number % 6]
            strike()
            load.gets_through()
            lab.await_calm()
            mend()
            load.gets_through()
        load.stop.set()
        load.join()

        until(lambda: lab.status()["jobs"].get("pending", 0) + lab.status()["jobs"]["running"] == 1)
        jobs = {job["name"]: job for job in lab.json("job", "list")}
        assert len(jobs) == len(lab.json("job", "list"))
        for name in load.acknowledged:
            assert (jobs[name]["state"], len(lab.starts(name))) == ("succeeded", 1)
        assert not (lab.folder / "shared").exists()
        assert [is_running(start.pid) for start in lab.starts("run")] == [True] * 8
        assert lab.node("r001-n18")["holds"] == []
        assert lab.json("incident", "list") == []

        until(lab.leaders)[0].kill()
        lab.inject("r001-n02", "--kmsg", XID_79)
        assert lab.await_starts("run", 2, 8)[1].node == "r001-n09"
