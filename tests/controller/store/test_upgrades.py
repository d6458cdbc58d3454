"""Alerts as release 0.1.0 stored them."""

import json

from nvl.controller.store import codec
from nvl.core.state.alert import Detection, HurtJob
from nvl.core.state.findings import Verdict


def opened(name, **annotations):
    """As a firing alert, and as an incident's."""
    alert = {
        "name": name,
        "subject": {"node": "r1-n01"},
        "severity": "critical",
        "annotations": annotations,
        "starts_at": 1,
    }
    records = {"alert/a": alert, "incident/1": {"number": 1, "alert": alert, "parts": []}}
    firing, incident = codec.decode_core({k: json.dumps(r).encode() for k, r in records.items()})
    assert incident.alert == firing
    assert firing.annotations == annotations
    return firing


def test_a_scale_out_alert_gains_its_detection_and_its_jobs():
    symptoms = "down, sporadic_physical_loss"
    alert = opened("ScaleOutPacketLoss", symptoms=symptoms, verdict="fatal", jobs="train, sft")
    assert alert.detection == Detection(
        ("down", "physical_loss"), ("physical_loss",), Verdict.FATAL
    )
    assert alert.jobs == (HurtJob("train"), HurtJob("sft"))


def test_a_nodes_alert_gains_its_job():
    alert = opened("NodeFailed", job="train")
    assert (alert.jobs, alert.detection) == ((HurtJob("train"),), None)
