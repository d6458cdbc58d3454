"""The files that a pod reads, and the script that goes before its command."""

import json
import os
import socket
import subprocess

import pytest

from nvl.agent.config import AgentConfig, JobsConfig
from nvl.agent.outside.pod_files import PodFiles
from nvl.proto.v1 import control_pb2 as pb

JOB, NAME = "a" * 32, "kubernetes/team/it's $(touch pwned)"


def assignment(generation, launch, port=0):
    job = pb.JobPlan(id=JOB, name=NAME, generation=generation, master_port=port)
    job.members.add(node="n1", gpus=[0, 1])
    orders = pb.OutsideOrders(has_groups=True, pod=pb.Member(job=job, launch=launch))
    return pb.Assignment(outside=orders, master_port_first=port, master_port_count=100 * bool(port))


@pytest.fixture
async def start_agent(tmp_path):
    started = []

    def start():
        config = AgentConfig.model_construct(state_dir=tmp_path, jobs=JobsConfig())
        started.append(PodFiles(config, lambda: None))
        return started[-1]

    yield start
    for files in started:
        files.close()


def generation_in(tmp_path, launch):
    path = tmp_path / f"pods/shared/{JOB}.{launch}/membership.json"
    return json.loads(path.read_text())["generation"]


async def test_a_command_waits_for_its_environment_and_keeps_its_own_count(start_agent, tmp_path):
    (files := start_agent()).assign(assignment(1, 1))
    command = ["sh", tmp_path / "pods/shared/start", "printenv", "NVL_JOB", "PET_NPROC_PER_NODE"]
    variables = os.environ | {"NVL_RUN": f"{JOB}.2", "PET_NPROC_PER_NODE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "NVL_GENERATION"], env=variables, **pipes) as pod:
        assert f"{JOB}.2" in pod.stderr.readline()
        files.assign(assignment(2, 2))
        assert pod.stdout.read().splitlines() == [NAME, "1", "2"]
    assert (tmp_path / "pods").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("is_evicted", "status"), [(True, 143), (False, 7)])
async def test_a_command_that_was_stopped_never_seems_to_have_succeeded(
    start_agent, tmp_path, is_evicted, status
):
    start_agent().assign(assignment(1, 1))
    script = "trap 'echo saved; exit 0' TERM; echo ready; read status; exit $status"
    command = ["sh", tmp_path / "pods/shared/start", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"NVL_RUN": f"{JOB}.1"}, **pipes) as pod:
        assert pod.stdout.readline() == "ready\n"
        if is_evicted:
            pod.terminate()
        else:
            print(status, file=pod.stdin, flush=True)
        assert (pod.stdout.read(), pod.wait()) == ("saved\n" * is_evicted, status)


async def test_a_replaced_pod_keeps_its_generation_and_loses_its_environment(start_agent, tmp_path):
    files = start_agent()
    for generation, launch in ((1, 1), (2, 1), (3, 3)):
        files.assign(assignment(generation, launch))
    assert (generation_in(tmp_path, 1), generation_in(tmp_path, 3)) == (2, 3)
    assert [path.parent.name for path in tmp_path.rglob("environment")] == [f"{JOB}.3"]


async def test_a_new_agent_tells_of_its_generation_and_never_goes_back(start_agent, tmp_path):
    start_agent().assign(assignment(5, 1))
    (files := start_agent()).assign(assignment(2, 1))
    assert (files.latest.generation, generation_in(tmp_path, 1)) == (5, 5)


async def test_rank_0_is_not_given_a_port_that_is_in_use(start_agent, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        (files := start_agent()).assign(assignment(1, 1, holder.getsockname()[1]))
    assert files.port_taken.generation == 1
    assert not [*tmp_path.rglob("environment")]
