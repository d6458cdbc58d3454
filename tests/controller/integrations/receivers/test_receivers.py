import contextlib
import json
import socket
import time
from dataclasses import replace
from datetime import datetime

import pytest
import standardwebhooks
from aiohttp import web

from nvl.common.errors import BadInput
from nvl.controller.integrations.receivers.payload import fingerprint, webhook_body
from nvl.controller.integrations.tasks import Integrations
from nvl.controller.store import codec
from nvl.controller.store.outbox import Notification, Outbox
from nvl.core.state import inputs
from nvl.core.state.alert import Alert, AlertName, Severity
from nvl.sim.receiver import Receiver
from tests.support.free_ports import free_port
from tests.support.in_process_controller import NASTY
from tests.support.lab import XID_79
from tests.support.recordings import DATA
from tests.support.waiting import eventually, until

SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"


def alert(node, ends_at=None):
    return Alert(AlertName.NODE_FAILED, {"node": node}, Severity.WARNING, {"a": "b"}, 1e9, ends_at)


def raised(severity, name=AlertName.PACKET_LOSS):
    return inputs.RaiseAlert(name, {"rail": "2"}, severity, {"summary": "rail 2"})


def accepted(receiver):
    bodies = [json.loads(sent.body) for sent in receiver.deliveries if sent.status == 200]
    labels = [(body["status"], body["commonLabels"]) for body in bodies]
    return [(status, *(v for k, v in each.items() if k != "rack")) for status, each in labels]


@pytest.mark.parametrize(("status", "ends_at"), [("firing", None), ("resolved", 2e9)])
def test_the_body_has_the_shape_of_alertmanagers(status, ends_at):
    real = json.loads((DATA / f"alertmanager-webhook-{status}.json").read_text())
    ours = json.loads(webhook_body(alert("n1", ends_at)))
    for theirs, mine in ((real, ours), (real["alerts"][0], ours["alerts"][0])):
        assert {k: type(v) for k, v in mine.items()} == {k: type(v) for k, v in theirs.items()}
        assert mine["status"] == status
    assert fingerprint(real["alerts"][0]["labels"]) == real["alerts"][0]["fingerprint"]


async def test_what_a_dead_receiver_missed_arrives_in_order_and_signed_after_a_restart(
    rig, receiver
):
    (rig.folder / "secret").write_text(SECRET + "\n")
    webhook, receiver.status = {"url": receiver.url, "secret_file": "secret"}, 503
    await rig.start([1], webhook=webhook)
    for _ in range(2):
        await rig.fail("r1-n01")
        await rig.repair("r1-n01")
    await eventually(lambda: len(receiver.deliveries) >= 2)
    assert rig.integrations.problems == ["the webhook is failing: it answered HTTP 503"]
    await rig.stop()
    receiver.status = 200
    await rig.start(webhook=webhook)
    await eventually(lambda: not rig.writer.outbox)

    assert [status for status, *_ in accepted(receiver)] == ["firing", "resolved"] * 2
    for sent in receiver.deliveries:
        standardwebhooks.Webhook(SECRET).verify(sent.body, sent.headers)
    ids = [sent.headers["webhook-id"] for sent in receiver.deliveries]
    assert (len(set(ids[:-3])), len(set(ids))) == (1, 4)


async def test_a_body_that_is_always_rejected_does_not_block_the_rest(rig, receiver):
    receiver.status = 400
    await rig.start([2], webhook={"url": receiver.url})
    await rig.fail("r1-n01", "r1-n02")
    await eventually(lambda: len(rig.writer.outbox) < 2)
    receiver.status = 200
    await eventually(lambda: not rig.writer.outbox)
    assert [sent["labels"]["node"] for sent in receiver.find("NodeFailed")] == ["r1-n02"]


async def test_a_429_is_retried_no_sooner_than_it_asks(rig):
    arrivals, port = [], free_port()

    async def busy_once(_):
        arrivals.append(time.monotonic())
        return web.Response(status=200 if arrivals[1:] else 429, headers={"Retry-After": "1"})

    async with contextlib.AsyncExitStack() as stack:
        await (runner := web.ServerRunner(web.Server(busy_once))).setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port).start()
        await rig.start([1], webhook={"url": f"http://127.0.0.1:{port}"})
        await rig.fail("r1-n01")
        await eventually(lambda: not rig.writer.outbox)
    first, second = arrivals
    assert second - first >= 1


def test_a_full_queue_drops_what_is_outdated_first_and_costs_no_other_receiver():
    outbox, flap = Outbox([], limit=3), alert("flapping")
    outbox.routes = {"all": lambda _: True, "ends": lambda notice: notice.ends_at is not None}
    for notice in [alert("old"), flap, replace(flap, ends_at=2e9), flap, alert("new")]:
        outbox.apply(outbox.plan([notice]))
    full, other = outbox.queues["all"], outbox.queues["ends"]
    assert [n.alert for n in full.oldest(9)] == [alert("old"), flap, alert("new")]
    assert (full.lost, other.lost, len(other)) == (2, 0, 1)


def test_after_days_only_the_latest_news_of_each_alert_is_left():
    ended, long_ago = alert("flapping", ends_at=2e9), time.time() - 2 * 86400
    notices = [alert("flapping"), alert("steady"), ended, alert("flapping"), ended]
    outbox = Outbox(Notification(n, "id", each, "a", long_ago) for n, each in enumerate(notices, 1))
    outbox.routes = {"a": lambda _: True}
    assert [n.alert for n in outbox.queues["a"].oldest(9)] == [alert("steady"), ended]
    assert sorted(outbox.plan([]).removed) == [1, 3, 4]


def test_a_stored_notification_that_names_no_receiver_is_the_webhooks():
    record = json.dumps({"sequence": 1, "id": "x", "alert": json.loads(codec.encode(alert("n1")))})
    outbox = Outbox(codec.decode_all(Notification, {codec.key(Notification, 1): record.encode()}))
    assert [n.alert for n in outbox.queues["webhook"].oldest(9)] == [alert("n1")]


async def test_each_receiver_gets_what_it_chose_while_another_hangs(rig, receiver):
    with Receiver() as by_name, socket.create_server(("127.0.0.1", 0)) as mute:
        (rig.folder / "token").write_text("t0ken\r\n")
        hung = f"http://127.0.0.1:{mute.getsockname()[1]}"
        receivers = {
            "hung": {"kind": "webhook", "url": hung, "timeout_seconds": 3600},
            "pager": {"kind": "Webhook", "url": receiver.url, "severities": "Critical"},
            "named": {"kind": "webhook", "url": by_name.url, "alerts": ["nodefailed"]},
        }
        receivers["pager"]["token_file"] = "token"
        await rig.start([1], receivers=receivers)
        await rig.fail("r1-n01")
        await rig.put(raised(Severity.WARNING), raised(Severity.CRITICAL))
        await rig.put(inputs.ResolveAlert(AlertName.PACKET_LOSS, {"rail": "2"}))
        queues = rig.writer.outbox.queues
        await eventually(lambda: not (queues["pager"] or queues["named"]))
        assert len(queues["hung"]) == 5
    assert accepted(by_name) == [("firing", "NodeFailed", "warning", "r1-n01")]
    assert accepted(receiver) == [
        (status, "ScaleOutPacketLoss", "critical", "2") for status in ("firing", "resolved")
    ]
    assert receiver.deliveries[0].headers["Authorization"] == "Bearer t0ken"
    await rig.start()
    assert not rig.writer.outbox


async def test_slack_gets_text_that_cannot_mention_or_format(rig, receiver):
    (rig.folder / "slack.url").write_text(receiver.url + "\n")
    await rig.start([12], receivers={"chat": {"kind": "slack", "url_file": "slack.url"}})
    await rig.fail(*rig.nodes, summary=NASTY)
    await eventually(lambda: not rig.writer.outbox)
    first, second = (json.loads(sent.body) for sent in receiver.deliveries)
    assert [body["text"].count("[WARNING] NodeFailed") for body in (first, second)] == [10, 2]
    assert first["mrkdwn"] is False
    assert "&lt;!channel&gt; &amp; *b*\\nNodeName=ALL State=DOWN \\x1b[2J" in first["text"]


async def test_alertmanager_shows_an_alert_fire_stay_and_resolve(rig, alertmanager, receiver):
    alertmanager.start(receiver.url)
    table = {"kind": "alertmanager", "url": alertmanager.url, "resend_seconds": 1}
    await rig.start([1], receivers={"am": table})
    await rig.fail("r1-n01", summary=NASTY)
    await rig.put(raised(Severity.WARNING), raised(Severity.CRITICAL))
    (shown,) = await eventually(lambda: alertmanager.firing("NodeFailed"))
    assert shown["annotations"]["evidence"] == NASTY

    # Without resends, it would lapse at the end that it was first given.
    await eventually(lambda: time.time() > datetime.fromisoformat(shown["endsAt"]).timestamp() + 1)
    (still,) = await eventually(lambda: alertmanager.firing("NodeFailed"))
    assert still["startsAt"] == shown["startsAt"]
    await eventually(lambda: len(alertmanager.firing("ScaleOutPacketLoss")) == 2)

    alertmanager.kill()
    await eventually(lambda: rig.integrations.problems)
    receiver.deliveries.clear()
    alertmanager.start(receiver.url)
    # Valid for hours from here on, so that nothing but our word can resolve it.
    await rig.start(receivers={"am": table | {"resend_seconds": 3600}})
    await eventually(lambda: receiver.find("NodeFailed", node="r1-n01"))
    await rig.repair("r1-n01")
    await eventually(lambda: receiver.find("NodeFailed", "resolved"))
    assert not alertmanager.firing("NodeFailed")


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("a", {"kind": "slack"}, "receivers.a: give either url or url_file"),
        ("a", {"kind": "mail", "url": "http://x"}, "'alertmanager' or 'slack'"),
        ("a", {"kind": "slack", "url": "http://x", "alerts": ["NodeFaild"]}, "'NodeFailed'"),
        ("a", {"kind": "slack", "url": "http://x", "severity": "x"}, "did you mean severities?"),
        ("a", {"kind": "slack", "url": "http://x", "alerts": []}, "matches nothing"),
        ("a", {"kind": "slack", "url_file": "pki/ca.crt"}, "must hold one line"),
        ("webhook", {"kind": "slack", "url": "http://x"}, "kept for [webhook]"),
    ],
)
def test_a_bad_receiver_is_explained(rig, name, table, message):
    with pytest.raises(BadInput) as refusal:
        rig.config(receivers={name: table})
    assert message in str(refusal.value)


def test_an_operator_tests_receivers_and_silences_a_rack(start_lab, receiver):
    dead = f"http://127.0.0.1:{free_port()}/s3cret"
    lab = start_lab(**{"receivers.chat.kind": "slack", "receivers.chat.url": dead})
    done = lab.nvlctl("alert", "test", "-o", "json", expect=1)
    results = {each["receiver"]: each["problem"][:14] for each in json.loads(done.stdout)}
    assert results == {"webhook": "", "chat": "cannot connect"}
    assert "s3cret" not in done.stdout
    assert [status for status, *_ in accepted(receiver)] == ["firing", "resolved"]

    flags = "--for", "1h", "--reason", NASTY
    made = lab.json("alert", "silence", "--rack", "r001", *flags)
    lab.inject("r001-n03", "--kmsg", XID_79)
    until(lab.firing)
    assert "(silenced)" in lab.nvlctl("alert", "list").stdout
    (_, row) = lab.nvlctl("alert", "silences").stdout.splitlines()
    assert row.isprintable()
    assert (lab.status()["undelivered"], receiver.find("NodeFailed")) == (0, [])
    lab.nvlctl("alert", "unsilence", str(made["number"]))
    until(lambda: receiver.find("NodeFailed", node="r001-n03"))


async def test_a_secret_that_goes_after_the_config_was_checked_stops_nothing(rig, receiver):
    (secret := rig.folder / "token").write_text("abc")
    table = {"chat": {"kind": "webhook", "url": receiver.url, "token_file": "token"}}
    await rig.start([1], receivers=table)
    config, earlier = rig.config(receivers=table), dict(rig.integrations.receivers)
    secret.unlink()
    rig.integrations.configure(config)
    assert rig.integrations.receivers == earlier
    (problem,) = Integrations(config, rig.writer, lambda *_: None, int).problems
    assert problem.startswith("receiver/chat is off until a reload: token_file: cannot read")
