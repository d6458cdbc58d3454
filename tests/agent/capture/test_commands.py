"""The real programs: `nvl-agent capture`, `nvl-agent probe` and `nvlctl sim capture`."""

import json
import subprocess
import sys

import pytest

from nvl.sim import site
from nvl.sim.hardware import save_hardware
from nvl.sim.layout import SimDir
from tests.support.captures import nameless, tray, verdicts
from tests.support.lab import run
from tests.support.recordings import gb200, play, recording, set_fields
from tests.support.sysfs import write_port


def probe(*flags, env=None):
    return json.loads(run("nvl-agent", "probe", "-o", "json", *flags, env=env).stdout)


@pytest.mark.parametrize(
    ("recorded", "health"),
    [
        (recording("h100-sxm"), ["healthy"]),
        (set_fields(recording("h100-sxm"), {145: 1}), ["failed"]),
        (gb200(), ["healthy"] * 4),
    ],
)
def test_a_recorded_card_replays_as_it_reads(tmp_path, recorded, health):
    write_port(tmp_path, port_xmit_data=5)
    env, path = play(recorded, tmp_path), tmp_path / "tray.json"
    flags = "--sysfs", tmp_path, "--mount", tmp_path / "absent"
    assert f"Wrote {path}" in run("nvl-agent", "capture", path, *flags, env=env).stdout
    before, after = probe(*flags, env=env), probe("--capture", path)
    assert verdicts(after) == verdicts(before)
    assert "mount_missing degraded" in verdicts(after)
    assert (nameless(after["gpus"]), after["ports"]) == (nameless(before["gpus"]), before["ports"])
    assert [gpu["health"] for gpu in after["gpus"]] == health
    assert before["gpus"][0]["uuid"] not in path.read_text()


def test_a_machine_without_a_driver_is_captured_and_says_so(tmp_path):
    recorded, path = recording("h100-sxm"), tmp_path / "tray.json"
    recorded["calls"]["nvmlInit"] = {"code": 12}
    done = run("nvl-agent", "capture", path, "--sysfs", tmp_path, env=play(recorded, tmp_path))
    assert "Problem: NVML was not found" in done.stdout
    assert "Problem: NVML was not found" in run("nvl-agent", "probe", "--capture", path).stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("probe --capture notes", "notes is not a capture"),
        ("probe --capture notes --mount /data", "leave out --sysfs and --mount"),
        ("capture notes", "notes exists and is not a capture"),
        ("capture new --mount data", "not a whole path"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(tmp_path, words, cause):
    (tmp_path / "notes").write_text("mine")
    (line,) = run("nvl-agent", *words.split(), expect=2, cwd=tmp_path).stderr.splitlines()
    assert cause in line


def test_a_simulated_tray_is_captured_from_its_files(tmp_path):
    site.write(folder := SimDir(tmp_path / "lab"), 1, None, (), switches=False)
    save_hardware(folder.nodes / "r001-n02", tray(gpu_lost=True))
    env, path = {"NVLCTL_CONFIG": str(folder.client_config)}, tmp_path / "tray.json"
    run("nvlctl", "sim", "capture", "r001-n01", path, env=env)
    shown = run("nvl-agent", "probe", "--capture", path).stdout
    assert shown.endswith("Found nothing wrong.\n")
    assert all(version in shown for version in ("6.14.0-1008", "97.00.B9.00.69", "28.43.2026"))
    run("nvlctl", "sim", "capture", "r001-n02", path, env=env)
    assert {"gpu_lost fatal", "xid_79 fatal"} <= {*verdicts(probe("--capture", path))}
    done = run("nvlctl", "sim", "capture", "r009-n01", path, env=env, expect=2)
    assert "r001-n01 to r001-n18" in done.stderr


def test_the_service_does_not_load_the_capture_code():
    code = "import sys, nvl.agent.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "nvl.agent.agent" in modules
    assert "nvl.agent.capture" not in modules
