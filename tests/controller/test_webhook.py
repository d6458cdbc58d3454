import asyncio
import json
from dataclasses import replace

import pytest
import standardwebhooks

from nvl.common.service import run_together
from nvl.controller.config import WebhookConfig
from nvl.controller.outbox import Outbox
from nvl.controller.payload import fingerprint, webhook_body
from nvl.controller.webhook import Webhook
from nvl.core.records import Alert, AlertName, Severity
from tests.support.recordings import DATA
from tests.support.waiting import eventually

SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"


def alert(node, ends_at=None):
    return Alert(AlertName.NODE_FAILED, {"node": node}, Severity.WARNING, {"a": "b"}, 1e9, ends_at)


def outbox_of(*alerts, limit=100):
    outbox = Outbox([], limit)
    for notice in alerts:
        outbox.apply(outbox.plan([notice]))
    return outbox


def deliver(outbox, config, *conditions):
    """Runs the sender until each condition has held in turn."""

    async def watch():
        for condition in (*conditions, lambda: not outbox):
            await eventually(condition)

    asyncio.run(run_together(Webhook(config, outbox).run(), watch()))


@pytest.mark.parametrize(("status", "ends_at"), [("firing", None), ("resolved", 2e9)])
def test_the_body_has_the_shape_of_alertmanagers(status, ends_at):
    real = json.loads((DATA / f"alertmanager-webhook-{status}.json").read_text())
    ours = json.loads(webhook_body(alert("n1", ends_at)))
    for theirs, mine in ((real, ours), (real["alerts"][0], ours["alerts"][0])):
        assert {k: type(v) for k, v in mine.items()} == {k: type(v) for k, v in theirs.items()}
        assert mine["status"] == status
    assert fingerprint(real["alerts"][0]["labels"]) == real["alerts"][0]["fingerprint"]


def test_retries_keep_their_id_and_order_and_are_signed(receiver, tmp_path):
    (tmp_path / "secret").write_text(SECRET + "\n")
    receiver.status = 503

    def recover():
        receiver.status = 200 if len(receiver.deliveries) >= 2 else 503
        return receiver.status == 200

    config = WebhookConfig(url=receiver.url, secret_file=tmp_path / "secret")
    deliver(outbox_of(alert("n1"), alert("n1", ends_at=2e9)), config, recover)
    *attempts, last = receiver.deliveries
    verify = standardwebhooks.Webhook(SECRET).verify
    assert {verify(sent.body, sent.headers)["status"] for sent in attempts} == {"firing"}
    assert verify(last.body, last.headers)["status"] == "resolved"
    assert len(attempts) >= 3
    assert len({sent.headers["webhook-id"] for sent in attempts}) == 1
    assert last.headers["webhook-id"] != attempts[0].headers["webhook-id"]


def test_a_body_that_is_always_rejected_does_not_block_the_rest(receiver):
    receiver.status = 400
    outbox = outbox_of(alert("n1"), alert("n2"))

    def first_is_abandoned():
        receiver.status = 200 if len(outbox) < 2 else 400
        return len(outbox) < 2

    deliver(outbox, WebhookConfig(url=receiver.url), first_is_abandoned)
    assert [sent["labels"]["node"] for sent in receiver.find("NodeFailed")] == ["n2"]


def test_a_full_outbox_drops_what_is_outdated_first(receiver):
    flap = alert("flapping")
    notices = [alert("old"), flap, replace(flap, ends_at=2e9), flap, alert("new")]
    deliver(outbox_of(*notices, limit=3), WebhookConfig(url=receiver.url))
    nodes = [sent["labels"]["node"] for sent in receiver.find("NodeFailed")]
    assert (nodes, len(receiver.deliveries)) == (["old", "flapping", "new"], 3)
