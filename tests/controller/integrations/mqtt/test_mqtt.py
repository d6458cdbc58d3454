import contextlib
import json
import socket
import threading

import pytest
import structlog
from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt import client as paho

from nvl.common.errors import BadInput
from nvl.controller.config.mqtt import SignalConfig
from nvl.controller.integrations.mqtt.bridge import Bridge
from nvl.controller.integrations.mqtt.signals import is_on
from nvl.core.state import inputs
from nvl.core.state.hardware import Hardware
from nvl.core.state.policy import MAX_EVENTS
from tests.support.free_ports import free_port
from tests.support.in_process_controller import NASTY
from tests.support.lab import is_running
from tests.support.servers import get, run_tool
from tests.support.waiting import PATIENCE_SECONDS, eventually, until

LEAK = {"topic": "bms/{rack}/leak", "action": "evacuate"}


class Peer:
    """Another of the broker's clients."""

    def __init__(self, client):
        self.client, self.heard = client, []

    def send(self, topic, payload, retain=False):
        self.client.publish(topic, payload, 1, retain).wait_for_publish(PATIENCE_SECONDS)

    def bodies(self, kind):
        return [json.loads(m.payload) for m in self.heard if m.topic.startswith(f"nvlctl/{kind}")]

    def latest(self, topic):
        return next((m.payload for m in self.heard[::-1] if m.topic == f"nvlctl/{topic}"), None)


@contextlib.contextmanager
def joined(broker):
    client, subscribed = paho.Client(paho.CallbackAPIVersion.VERSION2), threading.Event()
    peer = Peer(client)
    client.on_message = lambda _client, _data, message: peer.heard.append(message)
    client.on_subscribe = lambda *_: subscribed.set()
    client.connect("127.0.0.1", broker.port)
    client.subscribe("nvlctl/#", qos=1)
    client.loop_start()
    try:
        assert subscribed.wait(PATIENCE_SECONDS)
        yield peer
    finally:
        client.disconnect()
        client.loop_stop()


def retained(broker):
    """What a newcomer is told."""
    with joined(broker) as peer:
        peer.send("nvlctl/end-of-retained", "")
        until(lambda: peer.latest("end-of-retained") is not None)
    return {m.topic.removeprefix("nvlctl/"): m.payload for m in peer.heard if m.retain}


def url(broker):
    return f"mqtt://127.0.0.1:{broker.port}"


def test_a_leak_empties_a_rack_and_a_restarted_broker_is_put_right(start_lab, mosquitto, receiver):
    mosquitto.start()
    metrics = f"127.0.0.1:{free_port()}"
    settings = {f"mqtt.signals.leak.{key}": value for key, value in LEAK.items()}
    lab = start_lab(**settings, **{"mqtt.url": url(mosquitto), "metrics.listen": metrics})
    lab.run_job("train", 2)
    until(lambda: b'"busy": 2' in retained(mosquitto).get("racks/r001", b""))

    mosquitto.kill()
    until(lambda: lab.status()["problems"])
    lab.nvlctl("node", "drain", "r001-n18", "--reason", NASTY)
    mosquitto.start()
    until(lambda: retained(mosquitto).get("status") == b"online")
    state = retained(mosquitto)
    for listed in lab.json("node", "list"):
        published = json.loads(state.pop(f"nodes/{listed['name']}"))
        assert [hold["reason"] for hold in published.pop("holds")] == [
            hold["reason"] for hold in listed["holds"]
        ]
        assert published.items() <= listed.items()
    assert state.keys() == {"status", "racks/r001"}

    with joined(mosquitto) as peer:
        for junk in (b"", b"\xff\xfe", b"maybe", b'{"leak": true}', b"[" * 9999, b"1" * 99999):
            peer.send("bms/r001/leak", junk)
        peer.send("bms/r999/leak", "true")
        peer.send("nvlctl/nodes/r001-n01", '{"health": "failed"}')
        until(lambda: "\nnvl_mqtt_ignored_messages_total 7\n" in get(f"http://{metrics}/metrics"))
        assert (lab.job("train")["generation"], lab.status()["nodes"]["held"]) == (1, 1)

        peer.send("bms/r001/leak", '{"active": true}')
        until(lambda: not any(is_running(start.pid) for start in lab.starts("train")))
        assert (lab.job("train")["state"], lab.status()["nodes"]["held"]) == ("pending", 18)
        until(lambda: receiver.find("FacilityAlarm", rack="r001", signal="leak"))
        peer.send("bms/r001/leak", "OFF")
        lab.await_job("train", state="running")

        lab.cluster.controller.kill()
        until(lambda: peer.latest("status") == b"offline")


async def test_what_happens_while_the_broker_is_away_survives_a_restart(rig, mosquitto):
    mqtt = {"url": url(mosquitto)}
    await rig.start([2], mqtt=mqtt)
    await rig.fail("r1-n01", summary=NASTY)
    await rig.repair("r1-n01")
    await eventually(lambda: rig.integrations.problems)
    await rig.stop()
    mosquitto.start()
    with joined(mosquitto) as peer:
        for last in ("first", "second"):
            await rig.start(mqtt=mqtt)
            await rig.put(inputs.Pause(last, "sam"))
            sequence, cursor = rig.writer.events[-1].sequence, rig.folder / "mqtt-cursor"
            await eventually(lambda s=sequence, c=cursor: c.read_text().endswith(f" {s}\n"))
        await eventually(lambda: len(peer.bodies("events")) >= len(rig.writer.events))
        await rig.stop()
        await eventually(lambda: peer.latest("status") == b"offline")
    assert [e["message"] for e in peer.bodies("events")] == [e.message for e in rig.writer.events]
    fired, resolved = {body["id"]: body for body in peer.bodies("alerts/NodeFailed")}.values()
    assert (fired["annotations"]["evidence"], resolved["status"]) == (NASTY, "resolved")
    assert {message.qos for message in peer.heard} == {1}


async def test_a_new_leader_skips_no_event_that_the_last_one_left_unpublished(rig, mosquitto):
    await rig.start([2])
    await rig.fail("r1-n01")
    mosquitto.start()
    config = rig.config(mqtt={"url": url(mosquitto)}).mqtt
    with joined(mosquitto) as peer:
        rig.run_beside(Bridge(config, rig.writer, rig.folder, has_peers=True).run())
        await eventually(lambda: len(peer.bodies("events")) >= len(rig.writer.events))
        await rig.stop()
    assert [e["message"] for e in peer.bodies("events")] == [e.message for e in rig.writer.events]


async def test_the_buffer_of_events_is_bounded_and_keeps_the_latest(rig, mosquitto):
    await rig.start([18], mqtt={"url": url(mosquitto)})
    await eventually(lambda: rig.integrations.problems)
    drain = inputs.Drain((), "x", "sam", racks=("r1",))
    await rig.put(*[drain] * (MAX_EVENTS // 18 + 1))
    with structlog.testing.capture_logs() as logged:
        mosquitto.start()
        (entry,) = await eventually(lambda: [e for e in logged if "dropped" in e["event"]])
    assert entry["count"] == rig.writer.events[-1].sequence - MAX_EVENTS


async def test_what_has_gone_is_no_longer_retained(rig, mosquitto):
    mosquitto.start()
    with joined(mosquitto) as peer:
        peer.send("nvlctl/nodes/long-gone", "{}", retain=True)
        await rig.start([2, 1], mqtt={"url": url(mosquitto)}, rack_names={"serial-1": "r1"})
        await eventually(lambda: peer.latest("nodes/r1-n02"))
        await rig.put(inputs.Disconnected("r1-n02"), inputs.RemoveNodes(("r1-n02",), "sam"))
        await rig.put(inputs.Report("odd", "boot", Hardware("u9.1", chassis_serial="a/#+\x1b")))
        odd = "racks/rack-a%2F%23%2B_"
        await eventually(lambda: peer.latest(odd) and peer.latest("nodes/r1-n02") == b"")
        await eventually(lambda: peer.latest("nodes/long-gone") == b"" and peer.latest("nodes/odd"))
    nodes = {f"nodes/{name}" for name in ("r1-n01", "r2-n01", "odd")}
    assert retained(mosquitto).keys() == {"status", "racks/r1", "racks/rack-serial-2", odd, *nodes}


async def test_tls_and_a_password(rig, mosquitto):
    folder = rig.folder
    run_tool(folder, "mosquitto_passwd", "-c", "-b", "logins", "nvl", "hunter2")
    tls = ["cafile pki/ca.crt", "certfile controller/tls.crt", "keyfile controller/tls.key"]
    mosquitto.start(*tls, "require_certificate true", "password_file logins")
    (folder / "right").write_text("hunter2\r\n")
    (folder / "wrong").write_text("hunter3\n")
    mqtt = {"url": f"mqtts://localhost:{mosquitto.port}", "username": "nvl"}
    mqtt |= {"cert_file": "operator/tls.crt", "key_file": "operator/tls.key"}
    for more, cause in (
        ({"password_file": "right"}, "certificate verify failed"),
        ({"password_file": "wrong", "ca_file": "pki/ca.crt"}, "Not authorized"),
    ):
        await rig.start([1], mqtt=mqtt | more)
        (problem,) = await eventually(lambda: rig.integrations.problems)
        assert cause in problem
    await rig.fail("r1-n01")
    assert len(rig.writer.outbox) == 1
    await rig.start(mqtt=mqtt | {"password_file": "right", "ca_file": "pki/ca.crt"})
    await eventually(lambda: not rig.writer.outbox)


async def test_a_broker_that_never_answers_delays_no_swap_and_no_alert(rig, receiver):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mqtt = {"url": f"mqtt://127.0.0.1:{mute.getsockname()[1]}"}
        await rig.start([2], mqtt=mqtt, webhook={"url": receiver.url})
        await rig.submit("train", 1)
        await rig.fail("r1-n01")
        assert rig.told("member_swapped")
        await eventually(lambda: receiver.find("NodeFailed"))
        await rig.stop()


@pytest.mark.parametrize(
    ("payload", "settings", "expected"),
    [
        (b"TRUE\r\n", {}, True),
        (b'\xef\xbb\xbf"on"', {}, True),
        (b"0.0", {}, False),
        (b'{"active": 1, "at": 5}', {}, True),
        (b'{"state": "Dry"}', {"field": "state", "on": "wet", "off": ["dry", 0]}, False),
    ],
)
def test_payloads_as_sensors_spell_them(payload, settings, expected):
    assert is_on(SignalConfig(**LEAK, **settings), payload) is expected


JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.just("active") | st.text(), inner),
    max_leaves=3,
)


@given(st.binary() | JSON.map(lambda value: json.dumps(value).encode()))
def test_only_the_configured_word_is_an_alarm(payload):
    with contextlib.suppress(ValueError):
        is_alarm = is_on(SignalConfig(**LEAK, on="wet", off="dry"), payload)
        assert (b"wet" if is_alarm else b"dry") in payload.lower()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"url": "broker:1883"}, "mqtt.url: write it as mqtt://HOST"),
        ({"url": "mqtt://ana:hunter2@broker"}, "a login goes in username"),
        ({"prefix": "a/#"}, "without the wildcards"),
        ({"ca_file": "pki/ca.crt"}, "start url with mqtts://"),
        ({"signals": {"x": LEAK | {"topic": "bms/leak"}}}, "or list racks"),
        ({"signals": {"x": LEAK | {"topic": "bms/rack-{rack}"}}}, "one whole level"),
        ({"signals": {"x": LEAK | {"topic": "nvlctl/racks/{rack}"}}}, "the controller publishes"),
        ({"signals": {"x": LEAK | {"on": 0}}}, "'0' is in both"),
        ({"signals": {"x": LEAK | {"action": "reboot"}}}, "'hold' or 'evacuate'"),
    ],
)
def test_a_bad_config_is_explained(rig, table, message):
    with pytest.raises(BadInput) as refusal:
        rig.config(mqtt={"url": "mqtt://broker"} | table)
    assert message in str(refusal.value)
    assert "hunter2" not in str(refusal.value)
