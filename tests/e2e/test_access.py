"""Who may do what, and what becomes of a peer that misbehaves."""

import contextlib
import importlib
import queue
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from nvl.common.identity import Identity, Role
from nvl.common.tls import CHANNEL_OPTIONS, TlsConfig
from nvl.pki.authority import Authority, tls_table
from nvl.proto import v1
from nvl.proto.v1 import control_pb2, telemetry_pb2
from tests.support.services import write_config
from tests.support.waiting import until

Code = grpc.StatusCode

READS = {"GetJob", "ListJobs", "ListNodes", "GetNode", "GetStatus", "GetTopology"}
READS |= {"ListAlerts", "ListEvents", "GetRack", "ListIncidents", "GetIncident", "GetSnapshot"}
READS |= {"GetFabricStatus", "GetHeatmap", "GetPorts", "GetJobTraffic"}
CHANGES = {"DrainNodes", "UndrainNodes", "ClearNodes", "RemoveNodes", "RenameRack", "RemoveRack"}
CHANGES |= {"MarkNodesDown", "Pause", "Resume", "PreviewDrain", "ImportCabling"}
READS |= {"ListSilences", "Renew", "ListAgents", "ListChecks", "ListInventory"}
READS |= {"ListPastJobs", "ListPastEvents", "ListPastIncidents", "GetPastIncident"}
READS |= {"GetUsage", "GetFailureReport"}
CHANGES |= {"ReportFinding", "NoteIncident"}
CHANGES |= {"AddSilence", "EndSilence", "TestReceivers", "CreateToken", "Revoke", "ListHolders"}
OWN_JOBS = {"SubmitJob", "PreviewSubmit", "UpdateJob", "CancelJob", "ReleaseJob", "ReadLog"}
READS |= {"GetService", "ListServices", "GetRollout"}
CHANGES |= {"StartRollout", "StopRollout", "ResumeRollout"}
OWN_JOBS |= {"SubmitService", "ScaleService", "UpdateService", "StopService"}
RUNS = {"StartRun", "FollowRun", "StopRun"}
OWN_JOBS |= RUNS | {"GetStacks", "StartCheck", "GetCheckRun", "StopCheck", "OpenShell"}
MAY_CALL = {
    Role.AGENT: {"Attach", "Publish", "Renew", "ReportFinding", "ServeShell"} | RUNS,
    Role.CONTROLLER: {"Forward", "Renew"},
    Role.VIEWER: READS,
    Role.USER: READS | OWN_JOBS,
    Role.OPERATOR: READS | OWN_JOBS | CHANGES,
    Role.ADMIN: READS | OWN_JOBS | CHANGES | {"Backup", "Restore"},
}
METHODS = {
    method.name: f"/{service.full_name}/{method.name}"
    for path in Path(v1.__file__).parent.glob("*.proto")
    for module in [importlib.import_module(f"{v1.__name__}.{path.stem}_pb2")]
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def channel(lab, credentials):
    return grpc.secure_channel(
        lab.cluster.client_config.controller[0], credentials, CHANNEL_OPTIONS
    )


def channel_as(lab, role, name, authority=None):
    folder = lab.folder / "guests" / role / name
    (authority or Authority.load(lab.folder / "pki")).issue(Identity(role, name), folder, days=1)
    tls = TlsConfig(**tls_table(str(folder)) | {"ca": lab.folder / "pki/ca.crt"})
    return channel(lab, tls.channel_credentials())


def outcome(open_channel, method, *messages):
    call = open_channel.stream_stream(METHODS[method])(iter(messages), timeout=30)
    with contextlib.suppress(grpc.RpcError):
        list(call)
    return call.code()


def hello(node, **fields):
    greeting = control_pb2.Hello(node=node, address="127.0.0.1")
    report = control_pb2.Report(**{"hello": greeting, "boot_id": "boot", **fields})
    return control_pb2.AgentMessage(report=report).SerializeToString()


@pytest.mark.parametrize("role", MAY_CALL)
def test_each_role_is_refused_what_it_may_not_do(lab, role):
    with channel_as(lab, role, "guest") as guest:
        codes = {method: outcome(guest, method, b"") for method in METHODS}
    assert Code.UNAVAILABLE not in codes.values()
    assert {m for m, code in codes.items() if code != Code.PERMISSION_DENIED} == MAY_CALL[role]


def test_without_a_clients_certificate_from_our_authority_nothing_is_served(lab, tmp_path):
    anonymous = grpc.ssl_channel_credentials((lab.folder / "pki/ca.crt").read_bytes())
    for stranger in (
        channel(lab, anonymous),
        channel_as(lab, Role.OPERATOR, "mallory", Authority.create(tmp_path)),
        grpc.insecure_channel(lab.cluster.client_config.controller[0], CHANNEL_OPTIONS),
    ):
        with stranger:
            assert outcome(stranger, "ListNodes", b"") == Code.UNAVAILABLE


def test_a_controller_from_another_authority_is_explained_in_one_line(lab, certified):
    config = write_config(certified, "operator", controller=lab.cluster.client_config.controller[0])
    (message,) = lab.nvlctl("status", config=config, expect=3).stderr.splitlines()
    assert "is from another authority" in message


def test_a_user_manages_only_their_own_jobs(lab):
    ana, ben = lab.config_for("user", "ana"), lab.config_for("user", "ben")
    lab.submit("hers", 32, "--env", "TOKEN=hunter2", script="secret-plan", config=ana)
    assert "belongs to ana" in lab.nvlctl("job", "cancel", "hers", config=ben, expect=1).stderr
    lab.nvlctl("job", "logs", "hers", "--follow", config=ben, expect=1)
    assert lab.json("job", "show", "hers", config=ben)["command"] == []
    assert "hunter2" not in lab.nvlctl("job", "show", "hers", "-o", "json").stdout
    refusal = lab.nvlctl("node", "drain", "r001-n01", "--reason", "x", config=ana, expect=1)
    assert "ana has the role user" in refusal.stderr
    job = lab.json("job", "cancel", "hers", config=ana)
    assert (job["user"], job["state"], job["command"][-1]) == ("ana", "cancelled", "secret-plan")


BAD_SAMPLE = telemetry_pb2.Sample(ports=telemetry_pb2.Table(values=b"123")).SerializeToString()


@pytest.mark.parametrize(
    ("method", "message", "code", "cause"),
    [
        ("Attach", hello("r001-n01"), Code.PERMISSION_DENIED, "its certificate is for intruder"),
        ("Attach", b"\xff\xff\xff", Code.INVALID_ARGUMENT, "malformed message"),
        ("Attach", hello("intruder", boot_id=""), Code.INVALID_ARGUMENT, "no boot id"),
        ("Attach", hello("intruder", not_ready="x" * 2**21), Code.RESOURCE_EXHAUSTED, "is over"),
        ("Attach", bytes(2**24), Code.RESOURCE_EXHAUSTED, "far too large"),
        ("Publish", BAD_SAMPLE, Code.INVALID_ARGUMENT, "malformed sample"),
    ],
    ids=["other node", "junk", "incomplete", "oversized", "enormous", "bad table"],
)
def test_a_bad_message_is_refused_logged_and_harms_no_other_stream(
    lab, method, message, code, cause
):
    with channel_as(lab, Role.AGENT, "intruder") as intruder:
        assert outcome(intruder, method, message) == code
    until(lambda: [entry for entry in lab.controller_log() if cause in entry.get("cause", "")])
    assert "agent_disconnected" not in {entry["event"] for entry in lab.controller_log()}
    assert (lab.status()["nodes"]["total"], lab.status()["nodes"]["schedulable"]) == (18, 18)


def test_a_second_stream_for_a_node_ends_the_first(start_lab):
    with channel_as(start_lab(), Role.AGENT, "twin") as twin:
        attach, outboxes, calls = twin.stream_stream(METHODS["Attach"]), [], []
        for _ in range(2):
            outboxes.append(outbox := queue.SimpleQueue())
            outbox.put(hello("twin"))
            calls.append(attach(iter(outbox.get, None), timeout=30))
            next(calls[-1])
        # A call's status comes only after its messages have been read.
        with pytest.raises(grpc.RpcError):
            list(calls[0])
        assert calls[0].code() == Code.ABORTED
        for outbox in outboxes:
            outbox.put(None)
        list(calls[1])
        assert calls[1].code() == Code.OK


def test_health_and_reflection_are_served(lab):
    with channel_as(lab, Role.VIEWER, "probe") as viewer:
        answer = health_pb2_grpc.HealthStub(viewer).Check(health_pb2.HealthCheckRequest())
        assert answer.status == answer.SERVING
        database = ProtoReflectionDescriptorDatabase(viewer)
        assert "nvl.proto.v1.Operator" in database.get_services()
        assert (
            database.FindFileContainingSymbol("nvl.proto.v1.Control").service[0].name == "Control"
        )
