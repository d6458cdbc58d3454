"""Each job option gets from its flag or job file to the store, to `job show` and to the agent.

A new field of `JobSpec` fails these tests until it has a value below, and goes everywhere that it
is not listed as staying out of.
"""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import tomli_w
import typer.main

from nvl.agent.config import JobsConfig
from nvl.agent.runs import launch
from nvl.cli.commands import job_submit
from nvl.cli.commands.job_file import JobFile
from nvl.cli.render.output import plain
from nvl.common.identity import Identity, Role
from nvl.common.tls import TlsConfig
from nvl.controller.agents import assignments
from nvl.controller.api import views
from nvl.controller.store import codec
from nvl.options import messages
from nvl.options.spec import BadOption, JobSpec, Recovery
from nvl.proto.v1 import control_pb2
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1.operator_pb2_grpc import OperatorServicer, add_OperatorServicer_to_server
from tests.support.fleet import Fleet
from tests.support.lab import run
from tests.support.services import write_config

SPEC = JobSpec(
    name="every",
    user="ana",
    nodes=4,
    command=("true", "two words"),
    slice_size=2,
    spares=1,
    priority=-7,
    restartable=True,
    recovery=Recovery.IN_PLACE,
    retries=3,
    directory="/usr",
    environment={"KEY": "value"},
    preemptible=True,
    time_limit_seconds=5400,
    warning_signal="SIGUSR2",
    degradable=True,
    tensor_parallel=8,
    warm_spares=True,
    image="registry/image:1",
    output_pattern="logs/%t.log",
    umask=0o027,
    racks=("r1",),
    nodelist=tuple(f"r1-n0{tray}" for tray in range(1, 8)),
    exclude=("r1-n07",),
    after=("earlier",),
    memory_bytes=3 << 29,
    interactive=True,
)
#: The same job as a job file. The user and the umask come from whoever submits it.
JOB_FILE = {
    "name": "every",
    "nodes": 4,
    "command": ["true", "two words"],
    "slice": 2,
    "spares": 1,
    "priority": -7,
    "restartable": True,
    "recovery": "in-place",
    "retries": 3,
    "chdir": "/usr",
    "env": {"KEY": "value"},
    "preemptible": True,
    "time": "90m",
    "signal": "SIGUSR2",
    "degradable": True,
    "tensor-parallel": 8,
    "warm-spares": True,
    "image": "registry/image:1",
    "output": "logs/%t.log",
    "rack": "r1",
    "nodelist": "r1-n[01-07]",
    "exclude": "r1-n07",
    "after": "earlier",
    "memory": "1.5G",
}
#: `--interactive` replaces the command and waits for a prompt, so tests/e2e/ tries that flag.
SUBMITTED = dataclasses.replace(SPEC, interactive=False)
#: `Job` shows `spares` as `spares_wanted`, and `tensor_parallel` in its shard map.
NOT_SHOWN = {"environment", "spares", "tensor_parallel", "umask", "warning_signal"}
SHOWN_ONLY_TO_OWNER = {"command", "directory", "image", "output_pattern"}
#: The controller acts on these itself.
NOT_SENT_TO_AGENT = {
    *("nodes", "slice_size", "spares", "priority", "restartable", "recovery", "retries"),
    *("preemptible", "time_limit_seconds", "warning_signal", "degradable", "tensor_parallel"),
    *("warm_spares", "racks", "nodelist", "exclude", "after", "interactive"),
}

OPTIONS = {field.name for field in dataclasses.fields(JobSpec)}
DEFAULTS = JobSpec(name="", user="", nodes=0, command=())
JOB_ID = "a" * 32


def as_json(names):
    values = {name: getattr(SPEC, name) for name in names}
    return {name: [*value] if isinstance(value, tuple) else value for name, value in values.items()}


def only(names, message):
    return {name: value for name, value in plain(message).items() if name in names}


def test_the_sample_has_every_option_off_its_default():
    assert [name for name in OPTIONS if getattr(SPEC, name) == getattr(DEFAULTS, name)] == []


def test_the_request_has_a_field_for_each_option_and_no_other():
    assert {*pb.SubmitJobRequest.DESCRIPTOR.fields_by_name} - {"id"} == OPTIONS - {"user"}


@pytest.mark.parametrize(
    "spec",
    [
        SPEC,
        DEFAULTS,
        dataclasses.replace(DEFAULTS, spares=0, umask=0),
        # Alone, so that two options with the same value cannot stand in for each other.
        *(dataclasses.replace(DEFAULTS, **{name: getattr(SPEC, name)}) for name in sorted(OPTIONS)),
    ],
)
def test_options_survive_the_request(spec):
    sent = messages.to_request(spec, JOB_ID).SerializeToString()
    assert messages.from_request(pb.SubmitJobRequest.FromString(sent), spec.user) == spec


def test_an_empty_request_means_the_defaults():
    assert messages.from_request(pb.SubmitJobRequest(), "") == DEFAULTS


def test_a_newer_clients_kind_of_recovery_is_refused():
    with pytest.raises(BadOption):
        messages.from_request(pb.SubmitJobRequest(recovery=99), "ana")


@pytest.fixture
def submit(certified):
    """Runs `nvlctl job submit`, and returns the options that reached a stand-in controller."""
    received = []

    class Controller(OperatorServicer):
        def SubmitJob(self, request, context):
            received.append(messages.from_request(request, SPEC.user))
            return pb.Job()

    own = certified / "controller"
    tls = TlsConfig(ca=own / "ca.crt", cert=own / "tls.crt", key=own / "tls.key").read()
    server = grpc.server(ThreadPoolExecutor(1))
    add_OperatorServicer_to_server(Controller(), server)
    credentials = grpc.ssl_server_credentials([(tls.key, tls.cert)])
    port = server.add_secure_port("localhost:0", credentials)
    server.start()
    config = write_config(certified, "operator", controller=f"localhost:{port}")

    def submit(*arguments):
        env = {"NVLCTL_CONFIG": str(config)}
        run("nvlctl", "job", "submit", *arguments, env=env, umask=SPEC.umask)
        (spec,) = received
        # The job also inherits the environment of the test.
        return dataclasses.replace(spec, environment={"KEY": spec.environment["KEY"]})

    yield submit
    server.stop(None).wait()


def test_flags_set_every_option(submit):
    flags = []
    for key, value in JOB_FILE.items():
        if key == "env":
            flags += [f"--env={name}={text}" for name, text in value.items()]
        elif key != "command":
            flags.append(f"--{key}" if value is True else f"--{key}={value}")
    assert submit(*flags, "--", *JOB_FILE["command"]) == SUBMITTED


def test_a_job_file_sets_every_option(submit, tmp_path):
    (path := tmp_path / "every.toml").write_text(tomli_w.dumps(JOB_FILE))
    assert submit("--file", path) == SUBMITTED
    run("nvlctl", "config", "check", path, "--kind", "job")


def test_each_flag_that_describes_the_job_is_a_key_of_the_job_file():
    parameters = typer.main.get_command(job_submit.app).commands["submit"].params
    flags = {each.opts[0].lstrip("-").replace("-", "_") for each in parameters}
    assert flags - {"file", "wait", "dry_run", "o"} == JobFile.model_fields.keys()


@pytest.fixture
def fleet():
    fleet = Fleet([8, 4])
    fleet.submit(JobSpec("earlier", "ana", 1, ("true",)))
    fleet.exit(fleet.cluster.job("earlier").ranks, 0)
    fleet.submit(SPEC)
    return fleet


def test_options_survive_the_store(fleet):
    records = codec.decode_core(fleet.stored)
    assert [record.spec for record in records if hasattr(record, "spec")].count(SPEC) == 1


def test_the_owner_sees_every_option_and_others_see_no_private_one(fleet):
    def seen_by(name):
        return views.job_summary(
            fleet.cluster, fleet.cluster.job("every"), Identity(Role.USER, name)
        )

    shown = OPTIONS - NOT_SHOWN
    assert only(shown, seen_by("ana")) == as_json(shown)
    blank = only(SHOWN_ONLY_TO_OWNER, pb.Job())
    assert only(shown, seen_by("bob")) == as_json(shown) | blank


@pytest.fixture
def member(fleet):
    assignment, node = control_pb2.Assignment(), fleet.cluster.job("every").ranks[0]
    assignments.describe(assignment, fleet.cluster, node, {})
    return assignment.member


def test_the_assignment_has_the_options_that_an_agent_needs(member):
    sent = OPTIONS - NOT_SENT_TO_AGENT
    assert only(sent, member.job) == as_json(sent)


# The limit on memory goes to the run's control group, which the tests of containment check.
@pytest.mark.parametrize("option", sorted(OPTIONS - NOT_SENT_TO_AGENT - {"memory_bytes"}))
def test_each_option_in_the_assignment_changes_what_is_launched(member, option):
    def launched():
        config = JobsConfig(launch_wrapper=["env", "IMAGE={image}"])
        return launch.spec(member.job, member, "n1", Path("/runs/1"), config, grace_seconds=1)

    with_it = launched()
    member.job.ClearField(option)
    assert launched() != with_it
