"""`job logs` when a node has lost the output, or cannot answer."""

import json
import os
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from nvl.client import Client
from nvl.core.state.policy import MAX_FINISHED_JOBS
from nvl.proto.v1 import operator_pb2 as pb
from tests.support.lab import BIN, members
from tests.support.waiting import until


@pytest.fixture(scope="module", autouse=True)
def forgetful(lab):
    lab.configure_agents(jobs={"allow_root": True, "keep_runs": 1, "output_limit_mib": 1})
    until(lambda: all(node["schedulable"] for node in lab.nodes()))


def logs(lab, *arguments, **options):
    return lab.nvlctl("job", "logs", *arguments, **options)


def test_output_that_nodes_have_forgotten_comes_from_its_files_until_they_are_gone(lab):
    script = "seq -f g$NVL_GENERATION-r$NODE_RANK-%g 2; [ $NVL_GENERATION$NODE_RANK != 11 ]"
    lab.submit("early", 2, "--wait", "--retries=1", script=script)
    lab.submit("named", 2, "--wait", "--output=named.log", script="echo $NODE_RANK")
    lab.submit("unfiled", 1, "--wait", "--output=/dev/null", script="echo lost")
    lab.submit("later", 18, "--wait", "--spares=0", "--chdir=/", script="true")

    assert logs(lab, "early", "--tail=1").stdout == "[0] g2-r0-2\n[1] g2-r1-2\n"
    assert logs(lab, "early", "--rank=1", "--generation=1").stdout == "g1-r1-1\ng1-r1-2\n"
    assert lab.json("job", "logs", "early")[0]["generation"] == 2
    assert logs(lab, "named", "--follow").stdout == "[0] 0\n[1] 1\n"
    assert (lab.folder / "named.1.log").read_text() == "1\n"
    assert "gone" in logs(lab, "unfiled", expect=1).stderr

    (folder,) = lab.folder.glob("nvl-early-*")
    (folder / "0.2.log").unlink()
    os.mkfifo(folder / "0.2.log")
    assert lab.json("job", "logs", "early", expect=1)[0]["line"] == "g2-r1-1"
    shutil.rmtree(folder)
    assert "gone" in logs(lab, "early", expect=1).stderr


def test_the_start_of_long_output_comes_from_its_file(lab):
    (lab.folder / "long.log").write_text("another job's\n")
    lab.submit("long", 1, "--wait", "--output=long.log", script="seq 400000")
    numbers = [str(number) for number in range(1, 400001)]
    assert logs(lab, "long", "--raw").stdout.split() == numbers
    assert logs(lab, "long", "--raw", "--tail=300000").stdout.split() == numbers[100000:]
    (lab.folder / "long.log").unlink()
    done = logs(lab, "long", "--raw", expect=1)
    assert ("bytes are gone" in done.stderr, done.stdout[-7:]) == (True, "400000\n")


def test_json_is_printed_before_the_last_of_it_is_read(lab):
    lab.submit("wide", 2, "--wait", script="seq 20000")
    command = [BIN / "nvlctl", "job", "logs", "wide", "-o", "json"]
    env = os.environ | {"NVLCTL_CONFIG": str(lab.config)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, bufsize=0) as reader:
        # It cannot get to rank 1 until rank 0's lines have left the pipe.
        text = reader.stdout.read(1)
        node = members(lab.job("wide"))[1]
        (kept,) = lab.folder.glob(f"nodes/{node}/state/runs/*/output.0")
        kept.write_text("changed\n")
        text += reader.stdout.read()
    assert json.loads(text)[-1] == {"rank": 1, "node": node, "generation": 1, "line": "changed"}


def test_a_forgotten_id_gives_another_user_nothing(lab):
    job_id = uuid.uuid4().hex
    with Client(lab.config) as owner, Client(lab.config_for("user", "nobody")) as other:
        whole_rack = {"id": job_id, "nodes": 18, "spares": 0}
        owner.submit("private", command=["sh", "-c", "echo secret"], **whole_rack)
        owner.wait(job_id)

        def fill(number):
            owner.cancel(owner.submit(f"filler{number}", nodes=32, command=["true"]).id)

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(fill, range(MAX_FINISHED_JOBS)))
        other.submit("mine", command=["sh", "-c", "echo own; exit 4"], **whole_rack)
        job = other.wait(job_id)
        request = pb.ReadLogRequest(name=job_id, rank=job.failure.rank)
        assert other.operator.ReadLog(request).data.decode() == job.failure.last_lines
        assert (job.state, "secret" in job.failure.last_lines) == (pb.JOB_STATE_FAILED, False)


def test_a_follower_goes_on_from_the_file_when_the_agents_are_away_and_repeats_nothing(lab):
    script = "for n in 1 2 3; do echo $n; until [ -e go$n ]; do sleep 0.05; done; done"
    (lab.folder / "away.log").write_text("another job's\n")
    lab.submit("away", 1, "--output=away.log", script=script)
    until(lambda: (lab.folder / "away.log").read_text().endswith("1\n"))
    with Client(lab.config) as client:
        lines = (line for batch in client.logs("away", follow=True) for line in batch.lines)
        assert next(lines) == b"1"
        lab.cluster.agents.kill()
        (lab.folder / "go1").touch()
        assert next(lines) == b"2"
        assert logs(lab, "away", "--tail=2").stdout == "1\n2\n"
        lab.nvlctl("sim", "restart", "agents")
        (lab.folder / "go2").touch()
        (lab.folder / "go3").touch()
        assert [*lines] == [b"3"]
