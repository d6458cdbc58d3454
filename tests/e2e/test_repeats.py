"""With several controllers: calls that are made again, and what a standby keeps."""

import contextlib
import secrets
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from aetcd import rpc

from nvl.client import Client
from nvl.common.config import check_config
from nvl.common.tls import CHANNEL_OPTIONS, TlsConfig
from nvl.controller.config.etcd import EtcdConfig
from nvl.pki.authority import tls_table
from nvl.proto.v1 import access_pb2, alerting_pb2
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1.access_pb2_grpc import AccessStub
from nvl.proto.v1.alerting_pb2_grpc import AlertingStub
from nvl.proto.v1.operator_pb2_grpc import OperatorStub
from tests.controller.store.test_store_contract import raw
from tests.support.etcd import Loopback, Quorum, etcd_cluster, rewrite
from tests.support.free_ports import free_port
from tests.support.waiting import until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with etcd_cluster(folder, [Loopback]) as (_, etcd):
        lab = Quorum(folder / "lab", [Loopback] * 2, etcd | {"lease_seconds": 30})
        for number in range(2):
            own = lab.folder / f"own{number}"
            own.mkdir()
            for path in lab.folder.glob("pki/controller/*"):
                (own / path.name).write_bytes(path.read_bytes())
            enrolment = {"authority_dir": "pki", "listen": f"127.0.0.1:{free_port()}"}
            rewrite(
                lab.folder / f"controller{number}.toml", enrolment=enrolment, tls=tls_table(own)
            )
        with lab:
            yield lab, check_config(etcd, EtcdConfig, source="test", folder=folder)


class LosingFirstAnswers(grpc.GenericRpcHandler):
    """Passes each call on to the leader. Every other answer is lost, as if the leader had died."""

    def __init__(self, channel):
        self._channel, self.lost = channel, 0
        self._is_due = True

    def service(self, details):
        def relay(request, context):
            ours = [pair for pair in details.invocation_metadata if pair.key.startswith("nvl")]
            try:
                answer = self._channel.unary_unary(details.method)(request, 30, ours)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())
            if details.method.startswith("/nvl."):
                self._is_due = not self._is_due
                if not self._is_due:
                    self.lost += 1
                    context.abort(grpc.StatusCode.UNAVAILABLE, "Socket closed")
            return answer

        return grpc.unary_unary_rpc_method_handler(relay)


def to_leader(lab):
    (leader,) = until(lab.leaders)
    address = next(address for address, each in lab.controllers.items() if each is leader)
    credentials = lab.cluster.client_config.tls.channel_credentials()
    return grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)


@contextlib.contextmanager
def unlucky_client(lab):
    own, address = TlsConfig(**tls_table(lab.folder / "own0")).read(), f"127.0.0.1:{free_port()}"
    with to_leader(lab) as channel, ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool, [relay := LosingFirstAnswers(channel)])
        server.add_secure_port(address, grpc.ssl_server_credentials([(own.key, own.cert)]))
        server.start()
        addresses = address, f"127.0.0.1:{free_port()}"
        try:
            with Client(
                lab.cluster.client_config.model_copy(update={"controller": addresses})
            ) as c:
                yield c, relay
        finally:
            server.stop(None)


def test_a_call_whose_answer_is_lost_changes_things_once(site):
    lab, _ = site
    before = lab.json("events")[-1]["sequence"]
    with unlucky_client(lab) as (client, relay):
        access, alerting = AccessStub(client.channel), AlertingStub(client.channel)
        access.CreateToken(access_pb2.CreateTokenRequest(nodes=["new"], seconds=60))
        request = alerting_pb2.AddSilenceRequest(seconds=600, reason="service")
        request.matchers.add(label="job", values=["x"])
        number = alerting.AddSilence(request).number
        alerting.EndSilence(alerting_pb2.EndSilenceRequest(number=number))
        client.operator.SubmitJob(pb.SubmitJobRequest(name="big", nodes=32, command=["true"]))
        client.operator.RenameRack(pb.RenameRackRequest(name="r001", new_name="hall"))
        client.drain(["r001-n01"], "fan")
        client.operator.ClearNodes(pb.ClearNodesRequest(nodes=["r001-n02"]))
        assert relay.lost == 7
    kinds = [
        e["kind"]
        for e in lab.json("events", "--actor", lab.job("big")["user"])
        if e["sequence"] > before
    ]
    assert kinds == [
        *("token_made", "silence_added", "silence_ended", "job_submitted"),
        *("rack_renamed", "node_drained", "node_cleared"),
    ]


def test_the_next_leader_knows_the_call_and_gives_the_same_token(site):
    lab, _ = site
    same, tokens = [("nvl-call-id", secrets.token_hex(16))], []
    before = lab.json("events")[-1]["sequence"]
    for is_first in (True, False):
        with to_leader(lab) as channel:
            request = access_pb2.CreateTokenRequest(nodes=["new"], seconds=600)
            tokens.append(AccessStub(channel).CreateToken(request, 30, same))
            with pytest.raises(grpc.RpcError, match="32 random"):
                OperatorStub(channel).Resume(pb.ResumeRequest(), 30, [("nvl-call-id", "1")])
        if is_first:
            (leader,) = lab.leaders()
            leader.process.terminate()
            leader.process.wait()
            leader.start()
    assert tokens[0] == tokens[1]
    assert [e["kind"] for e in lab.json("events") if e["sequence"] > before].count(
        "token_made"
    ) == 1


def test_a_standby_is_told_from_a_controller_that_is_down(site):
    lab, _ = site
    (leader,) = until(lab.leaders)
    (standby,) = (address for address, each in lab.controllers.items() if each is not leader)
    config = lab.config_for("user", "bea")
    rewrite(config, controller=[standby])
    until(lambda: "standing by" in lab.nvlctl("status", config=config, expect=3).stderr)


async def test_a_standby_still_refuses_a_revoked_name_once_etcd_is_emptied(site):
    lab, etcd = site
    lab.await_calm()
    ana = lab.config_for("user", "ana")
    rewrite(ana, controller=[*lab.controllers])
    lab.nvlctl("status", config=ana)
    lab.nvlctl("pki", "revoke", "user", "ana")
    notes = [lab.folder / f"own{number}/revocations.json" for number in range(2)]
    until(lambda: all(path.exists() and "user/ana" in path.read_text() for path in notes))
    (leader,) = lab.leaders()
    leader.kill()
    await raw(etcd, "DeleteRange", rpc.DeleteRangeRequest(key=b"\0", range_end=b"\0"))
    until(lab.leaders)
    assert "revoked" in lab.nvlctl("status", config=ana, expect=1).stderr
