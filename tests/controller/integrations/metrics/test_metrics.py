import json
import re
import shutil
import socket
import ssl
import string
from array import array

import aiohttp
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from nvl.common.errors import BadInput
from nvl.common.tables import BLIND, MISSING, Table
from tests.support.free_ports import free_port
from tests.support.in_process_controller import NASTY
from tests.support.lab import ROOT, XID_79
from tests.support.servers import get, is_listening, run_tool
from tests.support.waiting import eventually, until

RULES = ROOT / "monitoring/rules.yml"
DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())


def series(text, name, **labels):
    return [
        sample
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and sample.labels.items() >= labels.items()
    ]


def values(text, name, **labels):
    return [sample.value for sample in series(text, name, **labels)]


async def scrape(address, tls=None):
    host, port = address.split(":")
    await eventually(lambda: is_listening(host, int(port)))
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        url = f"{'https' if tls else 'http'}://{address}/metrics"
        async with session.get(url, ssl=tls or True) as answer:
            return await answer.text()


def test_prometheus_scrapes_all_that_the_dashboard_and_rules_name(start_lab, prometheus, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    prometheus.start(address, RULES)
    lab = start_lab(**{"metrics.listen": address, "metrics.per_link": "true"})
    lab.run_job("train", 2, "--spares", "1")
    lab.inject(lab.job("train")["slices"][0]["nodes"][0], "--kmsg", XID_79)
    until(lambda: prometheus.query('nvl_recovery_duration_seconds_count{rung="swap"} == 1'))

    chosen = {"rack": "r001", "node": "r001-n01", "job_name": "train"}
    assert [each["name"] for each in DASHBOARD["templating"]["list"]] == ["source", *chosen]
    for target in (target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())):
        query = string.Template(target["expr"]).substitute(chosen)
        until(lambda query=query: prometheus.query(query))
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("alerts", "gpus"))
    named = set(re.findall(r"\bnvl_\w+", json.dumps(DASHBOARD) + RULES.read_text()))
    assert [name for name in named if not prometheus.query(f"count_over_time({name}[5m])")] == []
    (tmp_path / "page").write_text(page := get(f"http://{address}/metrics"))
    assert run_tool(tmp_path, "promtool", "check", "metrics", stdin=tmp_path / "page") == ""
    assert [name for name in re.findall(r"# TYPE (nvl_\w+)", page) if name not in manual] == []
    assert values(page, "nvl_job_generation", job_name="train") == [2]
    assert sum(values(page, "nvl_node_health", health="failed")) == 1
    joined = {sample.labels["node"] for sample in series(page, "nvl_node_job_info")}
    assert joined == {*lab.job("train")["slices"][0]["nodes"]}
    until(lambda: prometheus.query('nvl_gpu_last_xid{node="r001-n01",gpu="0"} == 79'))
    until(lambda: prometheus.query("count(nvl_gpu_power_watts) == 72"))
    until(lambda: prometheus.query("sum(nvl_gpu_xids_total) == 1"))

    until(lambda: prometheus.query("count(nvl_nvlink_up) == 18 * 72"))
    lab.inject("r001-n18", "--power-off")
    until(lambda: prometheus.query("count(nvl_nvlink_up) == 17 * 72"))
    until(lambda: not prometheus.query('ALERTS{alertname="NvlControllerDown"}'))
    lab.cluster.controller.kill()
    until(lambda: prometheus.query('ALERTS{alertname="NvlControllerDown"}'))


def test_promtool_passes_the_rules_and_each_fires_only_when_it_should(tmp_path):
    shutil.copy(RULES, tmp_path)
    assert "SUCCESS" in run_tool(tmp_path, "promtool", "check", "rules", "rules.yml")
    # By rule: a series, its values when all is well, and when not.
    cases = {
        "NvlControllerDown": ('up{job="nvlctl"}', "1x300", "0x300"),
        "NvlStoreUnwritable": ("nvl_store_up", "1x300", "0x300"),
        "NvlIntegrationFailing": ("nvl_integration_up", "1x300", "0x300"),
        "NvlNotificationsDropped": ("nvl_dropped_notifications_total", "5x300", "0+1x300"),
        "NvlControllerSlow": ('nvl_step_duration_seconds_bucket{le="0.1"}', "0+9x300", "0x300"),
        "NvlAutomationLeftPaused": ("nvl_automation_paused", "0x300", "1x300"),
        "NvlManyNodesOut": ('nvl_node_health{health="failed"}', "1x300", "3x300"),
    }
    steady = {f'nvl_step_duration_seconds_bucket{{le="{le}"}}': "0+9x300" for le in ("1", "+Inf")}
    steady['nvl_node_health{health="healthy"}'] = "17x300"
    assert list(cases) == re.findall(r"alert: (\w+)", RULES.read_text())

    def story(broken):
        given = steady | {name: ill if r == broken else ok for r, (name, ok, ill) in cases.items()}
        expected = [{"labels": f'{{alertname="{broken}"}}', "value": 1}] if broken else []
        question = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "input_series": [{"series": name, "values": each} for name, each in given.items()],
            "promql_expr_test": [{"expr": question, "eval_time": "5h", "exp_samples": expected}],
        }

    tests = {
        "rule_files": ["rules.yml"],
        "evaluation_interval": "5m",
        "tests": [story(rule) for rule in (None, *cases)],
    }
    (tmp_path / "tests.yml").write_text(yaml.safe_dump(tests))
    assert "SUCCESS" in run_tool(tmp_path, "promtool", "test", "rules", "tests.yml")


@pytest.mark.parametrize("per_link", [True, False])
async def test_what_is_not_known_is_absent_and_labels_stay_text(rig, per_link):
    address = f"127.0.0.1:{free_port()}"
    await rig.start([2], metrics={"listen": address, "per_link": per_link})
    counters = array("Q", [4, 0, 1, BLIND, MISSING, MISSING])
    table = Table((NASTY, "stuck", "unread"), ("state", "link_downed"), counters, 0)
    rig.tables["r1-n01", "ports"] = table
    page = await scrape(address)
    counted = {
        (s.labels["node"], s.labels["state"], s.value) for s in series(page, "nvl_node_links")
    }
    assert counted == {("r1-n01", "up", 1), ("r1-n01", "down", 1)}
    downs = [(s.labels["nic"], s.value) for s in series(page, "nvl_port_link_downs_total")]
    assert downs == [(NASTY, 0)] * per_link


async def test_gpu_series_are_in_base_units_and_leave_out_what_is_unknown(rig):
    address = f"127.0.0.1:{free_port()}"
    await rig.start([2], metrics={"listen": address})
    columns = "utilization_percent", "power_milliwatts", "clock_events", "idle_seconds"
    readings = array("Q", [25, 130_500, 0x24, 0, MISSING, MISSING, MISSING, MISSING])
    rig.tables["r1-n01", "gpus"] = Table(("0", "1"), columns, readings, 0)
    await rig.submit("train", 1)
    page = await scrape(address)
    assert values(page, "nvl_gpu_utilization_ratio") == [0.25]
    assert values(page, "nvl_gpu_power_watts", node="r1-n01", rack="r1", gpu="0") == [130.5]
    slowed = {each.labels["reason"]: each.value for each in series(page, "nvl_gpu_throttled")}
    assert slowed == {"power_cap": 1, "heat": 1, "hardware": 0}
    assert values(page, "nvl_gpu_temperature_celsius") == []
    assert values(page, "nvl_job_idle_gpus", job_name="train") == [0]


async def test_after_a_restart_a_node_is_not_healthy_until_it_has_called(rig):
    metrics = {"listen": f"127.0.0.1:{free_port()}"}
    await rig.start([2])
    del rig.nodes["r1-n02"]
    await rig.start(metrics=metrics)
    assert values(await scrape(metrics["listen"]), "nvl_node_health", health="healthy") == [1, 0]


async def test_a_recovery_is_timed_until_the_job_runs_on_its_new_node(rig):
    address = f"127.0.0.1:{free_port()}"
    await rig.start([2], metrics={"listen": address})
    job_id = await rig.submit("train", 1)
    await rig.fail("r1-n01")
    counts = "nvl_recovery_duration_seconds_count"
    assert values(await scrape(address), counts) == [0, 0, 0]
    rig.nodes["r1-n02"].run = job_id, 2
    await rig.report("r1-n02")
    assert values(await scrape(address), counts) == [1, 0, 0]


async def test_tls_can_ask_for_a_certificate(rig):
    address, folder = f"localhost:{free_port()}", rig.folder
    files = {"cert_file": "controller/tls.crt", "key_file": "controller/tls.key"}
    with pytest.raises(BadInput, match="metrics: TLS needs both cert_file and key_file"):
        rig.config(metrics={"client_ca_file": "pki/ca.crt"})
    await rig.start([1], metrics={"listen": address, "client_ca_file": "pki/ca.crt", **files})
    tls = ssl.create_default_context(cafile=folder / "pki/ca.crt")
    with pytest.raises(aiohttp.ClientError):
        await scrape(address, tls)
    tls.load_cert_chain(folder / "operator/tls.crt", folder / "operator/tls.key")
    assert values(await scrape(address, tls), "nvl_store_up") == [1]


async def test_a_port_that_is_taken_is_a_problem_and_stops_nothing(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        await rig.start([1], metrics={"listen": f"127.0.0.1:{taken.getsockname()[1]}"})
        (problem,) = await eventually(lambda: rig.integrations.problems)
    assert problem.startswith("metrics.listen: cannot listen on")
    await rig.fail("r1-n01")
    assert rig.told("node_failed")
