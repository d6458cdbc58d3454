"""The agent's own NVML code, in its child process, through the real pynvml."""

import asyncio
import json
from types import SimpleNamespace

import pynvml
import pytest

from nvl.agent.config import GpusConfig
from nvl.agent.findings import Verdict
from nvl.agent.gpus.health import GpuJudge, SeenHardware, judge
from nvl.agent.gpus.nvml import Pynvml
from nvl.agent.gpus.readings import MISSING, NvmlCode
from nvl.agent.gpus.source import NvmlProcess
from tests.support.lab import run
from tests.support.recordings import CLUSTER_UUID, gb200, play, recording, set_fields
from tests.support.waiting import PATIENCE_SECONDS


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads each recording in turn with one reader."""

    async def read_all(recordings):
        source, readings = NvmlProcess(PATIENCE_SECONDS), []
        for recorded in recordings:
            for name, value in play(recorded, tmp_path).items():
                monkeypatch.setenv(name, value)
            readings.append(await source.read())
        await source.close()
        return readings

    return lambda *recordings: asyncio.run(read_all(recordings))


@pytest.mark.parametrize(
    ("name", "model"), [("h100-sxm", "NVIDIA H100 80GB HBM3"), ("h200", "NVIDIA H200")]
)
def test_probe_finds_a_real_card_healthy_with_nvlink_unsupported(tmp_path, name, model):
    done = run("nvl-agent", "probe", "-o", "json", env=play(recording(name), tmp_path))
    seen = json.loads(done.stdout)
    (gpu,) = seen["gpus"]
    assert (gpu["name"], gpu["health"], gpu["nvlink"]) == (model, "healthy", "unsupported")
    assert (gpu["pci"], gpu["temperature_celsius"], gpu["recovery_action"]) == ("0000:00:06", 40, 0)
    assert (gpu["serial"], gpu["tray"], gpu["links"]) == (None, None, [])
    assert not [problem for problem in seen["problems"] if "GPU" in problem]


@pytest.mark.parametrize("name", ["h100-sxm", "h200"])
def test_a_real_card_under_full_load_is_a_healthy_rack_of_one(read, name):
    loaded = []
    for sample in recording(name)["healthy_under_full_load"]:
        loaded.append(recorded := recording(name))
        calls = recorded["calls"]
        calls["nvmlDeviceGetCurrentClocksEventReasons"]["value"] = sample["clock_event_reasons"]
        calls["nvmlDeviceGetPowerUsage"]["value"] = sample["power_mw"]
    for reading in read(*loaded):
        health = judge(reading, None)
        assert reading.gpus[0].values["power_milliwatts"] > 500_000
        assert (health.conditions, health.not_ready, health.standalone) == ((), "", True)


def test_nvlink_5_and_the_trays_place(read):
    (reading,) = read(gb200())
    gpu = reading.gpus[3]
    place = gpu.identity.chassis_serial, gpu.identity.slot, gpu.identity.tray
    assert place == ("1820000000001", 14, 4)
    assert (list(gpu.links["state"]), gpu.links["tx_bytes"][17]) == ([1] * 18, 5000)
    assert judge(reading, 4).domain == f"{CLUSTER_UUID}.2"
    assert "5 are expected" in judge(reading, 5).not_ready


def test_nvlink_4_counts_kib_and_has_no_state_field(read):
    recorded = set_fields(recording("h100-sxm"), {138: 3, 139: 4, 161: 7, 162: 0, 163: 0})
    recorded["links"] = {str(link): {"State": {"value": int(link != 2)}} for link in range(12)}
    links = read(recorded)[0].gpus[0].links
    assert list(links["state"]) == [1, 1, 0, *[1] * 9]
    assert (links["tx_bytes"][0], links["replay_errors"][0]) == (3072, 7)
    assert "symbol_errors" not in links


@pytest.mark.parametrize(
    ("fabric", "cause"), [({"state": 2}, "has not joined"), ({"status": 999}, "could not join")]
)
def test_a_node_outside_its_fabric_is_held_back_but_not_failed(read, fabric, cause):
    recorded = gb200()
    recorded["calls"]["nvmlDeviceGetGpuFabricInfoV(v3)"]["value"].update(fabric)
    health = judge(read(recorded)[0], 4)
    assert cause in health.not_ready
    assert (health.conditions, health.domain, health.standalone) == ((), "", False)


@pytest.mark.parametrize(("field", "code"), [(230, "recovery_action"), (145, "remap_failed")])
def test_a_fatal_reading(read, field, code):
    (finding,) = judge(read(set_fields(recording("h200"), {field: 1}))[0], 1).conditions
    assert (finding.code, finding.verdict) == (code, Verdict.FATAL)


def test_a_lost_gpu_is_fatal_and_still_has_its_address(read):
    lost = recording("h200")
    for call in [*lost["calls"], "nvmlDeviceGetFieldValues"]:
        if call != "nvmlDeviceGetCount":
            lost["calls"][call] = {"code": 15}
    _, reading = read(recording("h200"), lost)
    (finding,) = judge(reading, 1).conditions
    assert (finding.code, finding.verdict, finding.pci) == ("gpu_lost", Verdict.FATAL, "0000:00:06")


async def test_a_hung_call_is_reported_and_a_later_reading_works(tmp_path, monkeypatch):
    hung = recording("h200")
    hung["calls"]["nvmlDeviceGetPowerUsage"]["hang_seconds"] = 600
    source = NvmlProcess(5)

    async def read(recorded):
        for name, value in play(recorded, tmp_path).items():
            monkeypatch.setenv(name, value)
        return await source.read()

    try:
        stuck = await read(hung)
        # The old child may be slow to die, and a new one's start counts towards its deadline.
        async with asyncio.timeout(PATIENCE_SECONDS):
            while (after := await read(recording("h200"))).problem_code == NvmlCode.TIMEOUT:
                await asyncio.sleep(0.05)
    finally:
        await source.close()
    assert "did not return within 5 s" in judge(stuck, 1).not_ready
    assert stuck.problem_code == NvmlCode.TIMEOUT
    assert judge(after, 1).not_ready == ""


def test_probe_without_a_driver_says_so_and_succeeds(tmp_path):
    recorded = recording("h200")
    recorded["calls"]["nvmlInit"] = {"code": 9}
    done = run("nvl-agent", "probe", "--sysfs", tmp_path, env=play(recorded, tmp_path))
    assert "No GPUs.\n\nNo RDMA ports.\n\nProblem: the NVIDIA driver is not loaded" in done.stdout


def test_the_processes_on_a_gpu_and_mig_mode_are_read(read):
    recorded = set_fields(gb200(), {165: 0}, kind=1)
    recorded["calls"]["nvmlDeviceGetComputeRunningProcesses"]["value"] = [41, 42]
    recorded["calls"]["nvmlDeviceGetMigMode"]["value"] = [1, 1]
    (reading,) = read(recorded)
    assert reading.gpus[0].users == (41, 42)
    assert (judge(reading, 4).conditions, judge(reading, 4).not_ready) == ((), "")


def test_a_driver_that_does_not_match_its_library_is_named(read):
    recorded = recording("h200")
    recorded["calls"]["nvmlInit"] = {"code": 18}
    (reading,) = read(recorded)
    (finding,) = GpuJudge(GpusConfig(training_seconds=0), SeenHardware()).take(reading).conditions
    assert (finding.code, finding.remedy) == ("driver_mismatch", "reboot")


def test_a_library_that_was_updated_is_loaded_afresh(tmp_path, monkeypatch):
    old, new = recording("h200"), recording("h200")
    old["calls"]["nvmlInit"] = {"code": 18}

    async def read_both():
        source, problems = NvmlProcess(PATIENCE_SECONDS), []
        for name, recorded in (("old", old), ("new", new)):
            (tmp_path / name).mkdir()
            for variable, value in play(recorded, tmp_path / name).items():
                monkeypatch.setenv(variable, value)
            problems.append((await source.read()).problem_code)
        await source.close()
        return problems

    assert asyncio.run(read_both()) == [NvmlCode.DRIVER_MISMATCH, 0]


def said(health):
    return sorted({f"{f.code} {f.verdict.name.lower()}" for f in health.conditions})


def failing(recorded, *failures):
    return recorded | {"failing_fields": [{"code": 999} | failure for failure in failures]}


@pytest.mark.parametrize(
    "failure",
    [
        {"ids": [3], "beside": list(range(202, 223))},
        {"ids": [3], "beside": list(range(202, 223)), "each": True, "code": 3},
        {"ids": [3]},
        {"ids": [208], "each": True},
        {"ids": [91]},
    ],
    ids=["ECC with NVLink", "the same in silence", "ECC", "one counter", "the link count"],
)
def test_fields_that_fail_hide_no_others(read, failure):
    broken = set_fields(gb200(), {165: 0, 230: 1, 145: 1}, kind=1)
    broken["links"] = {str(link): {"State": {"value": 0}} for link in range(18)}
    # The first reading probes while the fields fail, and the last has probed before they did.
    readings = [*read(failing(broken, failure)), read(gb200(), failing(broken, failure))[1]]
    for reading in readings:
        assert said(judge(reading, 4)) == [
            "link_down fatal",
            "recovery_action fatal",
            "remap_failed fatal",
        ]
        assert reading.gpus[0].links["tx_bytes"][17] == 5000
        assert reading.gpus[0].values["ecc_uncorrected"] == 0


def test_without_the_field_call_links_are_asked_one_by_one(read):
    blind = gb200()
    blind["calls"]["nvmlDeviceGetFieldValues"] = {"code": 999}
    blind["links"] = {str(link): {"State": {"value": int(link != 4)}} for link in range(18)}
    node = GpuJudge(GpusConfig(), SeenHardware())
    healthy, broken = map(node.take, read(gb200(), blind))
    assert (said(healthy), said(broken)) == (
        [],
        ["link_down fatal", "recovery_unreadable degraded"],
    )
    assert {f.links for f in broken.conditions if f.code == "link_down"} == {(4,)}


@pytest.mark.parametrize("code", [999, 3])
def test_links_that_cannot_be_read_degrade_and_never_fail(read, tmp_path, code):
    blind = failing(gb200(), {"ids": [91, 165], "code": code})
    blind["calls"]["nvmlDeviceGetNvLinkState"] = {"code": code}
    seen = SeenHardware()
    before, after, mended = read(gb200(), blind, gb200())
    assert set(after.gpus[0].links["state"]) == {MISSING}
    running = GpuJudge(GpusConfig(training_seconds=0), seen)
    assert [said(running.take(reading)) for reading in (before, after, mended)] == [
        [],
        ["links_unreadable degraded"],
        [],
    ]
    (first,) = read(blind)
    for links in (None, 18):
        health = GpuJudge(GpusConfig(training_seconds=0, links=links), seen).take(first)
        assert (said(health), health.not_ready) == (["links_unreadable degraded"], "")
    assert said(GpuJudge(GpusConfig(links=0), seen).take(first)) == []
    probed = json.loads(run("nvl-agent", "probe", "-o", "json", env=play(blind, tmp_path)).stdout)
    assert {(gpu["health"], gpu["nvlink"]) for gpu in probed["gpus"]} == {
        ("degraded", "unreadable")
    }


def test_a_field_that_says_that_a_reset_is_required_is_believed(read):
    recorded = failing(gb200(), {"ids": [3], "code": 16, "each": True}, {"ids": [145]})
    assert said(judge(read(recorded)[0], 4)) == ["reset_required fatal"]


def test_a_pending_repair_and_worn_sram_are_read(read):
    recorded = recording("h200")
    recorded["calls"]["nvmlDeviceGetRepairStatus"]["value"] = [0, 1]
    recorded["calls"]["nvmlDeviceGetSramEccErrorStatus"]["value"]["bThresholdExceeded"] = 1
    health = judge(read(recorded)[0], 1)
    assert said(health) == ["repair_pending degraded", "sram_threshold fatal"]
    assert [finding.drains for finding in health.conditions] == [False, True]


def test_the_driver_is_asked_for_fields_exactly_as_pynvml_would_ask(monkeypatch):
    asked = []

    def nvmlDeviceGetFieldValues(handle, count, values):
        asked.append((handle, count.value, bytes(values._obj)))
        return 0

    library = SimpleNamespace(nvmlDeviceGetFieldValues=nvmlDeviceGetFieldValues)
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    for binding in (pynvml, Pynvml()):
        binding.nvmlDeviceGetFieldValues("gpu", [(91, 0), (202, 17), (165, 35)])
    theirs, ours = asked
    assert ours == theirs
