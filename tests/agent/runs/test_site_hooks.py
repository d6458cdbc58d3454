"""Launch wrappers, prologs and epilogs, with real processes."""

import pytest
from pydantic import ValidationError

from nvl.agent.config import JobsConfig
from tests.agent.runs.test_runner import JOB_ID, node  # noqa: F401
from tests.support.waiting import eventually

# ruff: noqa: F811


def hook(script):
    return ["sh", "-c", script]


async def test_a_wrapper_gets_each_value_as_one_word(node):
    wrapper = ["printf", "[%s]\\n", "--image={image}", "{run_dir}", "${HOME}"]
    await node.start_agent(launch_wrapper=wrapper)
    node.assign("a b", image="$(id){job}#x")
    run_dir = node.folder / "runs" / f"{JOB_ID}.1"
    expected = ["--image=$(id){job}#x", run_dir, "${HOME}", "sh", "-c", "a b"]
    assert await node.lines(6) == [f"[{word}]" for word in expected]
    node.assign("echo bare", launch=2)
    await eventually(lambda: node.output(2).launch == 2)
    assert await node.lines(generation=2) == ["bare"]


async def test_an_image_never_runs_without_a_wrapper(node):
    node.assign("echo bare", image="ubuntu")
    end = await node.end()
    assert (end.status, "jobs.launch_wrapper" in end.last_lines) == (126, True)
    assert not node.runner.problem


@pytest.mark.parametrize(("wrapper", "cause"), [("env", "{image}"), ("env {image} {dir}", "{dir}")])
def test_a_wrapper_with_wrong_fields_is_refused(wrapper, cause):
    with pytest.raises(ValidationError, match=cause):
        JobsConfig(launch_wrapper=wrapper)


async def test_hooks_surround_a_run_that_is_stopped_and_get_none_of_its_environment(node):
    await node.start_agent(
        prolog_command=hook("echo before $NVL_JOB $MINE"),
        epilog_command=hook("sleep 0.7; echo after $NVL_EXIT_STATUS; exit 1"),
    )
    node.assign("echo $MINE; exec sleep 600", environment={"MINE": "mine"})
    await node.lines(2)
    node.assign(None)
    assert (await node.end()).status == -15
    told = "nvl-agent: the site's epilog failed with status 1"
    assert await node.lines() == ["before job", "mine", "after -15", told]
    assert not node.runner.problem


@pytest.mark.parametrize("script", ["exit 3", "sleep 600"])
async def test_a_prolog_that_fails_or_hangs_fails_the_run_and_blames_no_node(node, script):
    await node.start_agent(prolog_command=hook(script), hook_seconds=1)
    node.assign("echo started")
    end = await node.end()
    assert (end.status, end.not_started, node.runner.problem) == (125, True, "")
    assert "prolog failed" in end.last_lines
    assert "started" not in end.last_lines


@pytest.mark.parametrize("status", [0, 99])
async def test_a_run_that_is_stopped_in_its_prolog_never_starts_and_blames_no_node(node, status):
    script = f"trap 'exit {status}' TERM; sleep 600 & echo ready; wait"
    await node.start_agent(prolog_command=hook(script))
    node.assign("echo started")
    await node.lines()
    node.assign(None)
    assert not (await node.end()).not_started
    assert (await node.lines(), node.runner.problem) == (["ready"], "")


@pytest.mark.parametrize("name", ["prolog", "epilog"])
async def test_status_99_keeps_work_off_the_node_until_it_is_cleared(node, name):
    await node.start_agent(**{f"{name}_command": hook("exit 99")})
    node.assign("true")
    assert (await node.end()).HasField("status") == (name == "epilog")
    await node.start_agent()
    node.assign("true", launch=2)
    assert name in node.runner.problem
    assert not (await node.end()).HasField("status")
    node.runner.clear()
    await node.start_agent()
    assert not node.runner.problem


def test_a_hook_is_never_a_path_from_the_present_folder(monkeypatch):
    monkeypatch.chdir("/bin")
    with pytest.raises(ValidationError, match="whole path"):
        JobsConfig(prolog_command="./sh")
