"""The operator's tools: top, events, doctor, the support bundle, config check and job files."""

import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import tarfile
import termios
from xml.etree import ElementTree

import pytest

from nvl.cli.commands.doctor_checks import is_next_to
from tests.support.free_ports import free_port
from tests.support.lab import BIN, run
from tests.support.recordings import play, recording
from tests.support.services import write_config
from tests.support.waiting import until


def test_top_is_live_takes_keys_and_gives_the_terminal_back(lab, tmp_path):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    before, shown = termios.tcgetattr(terminal), bytearray()
    env = {"NVLCTL_CONFIG": str(lab.config), "NO_COLOR": "1"}

    def shows(text):
        shown.extend(os.read(screen, 65536))
        return text.encode() in shown

    command = [BIN / "nvlctl", "top", "--interval", "0.2"]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, env=env) as top:
        try:
            until(lambda: shows("r001 .................."))
            lab.submit("watched", 2, "--spares", "1")
            until(lambda: shows("r001 AAa..............."))
            top.send_signal(signal.SIGTSTP)
            os.waitpid(top.pid, os.WUNTRACED)
            assert termios.tcgetattr(terminal) == before
            shown.clear()
            top.send_signal(signal.SIGCONT)
            until(lambda: shows("\x1b[?1049h"))
            shown.clear()
            os.write(screen, b"5m")
            until(lambda: shows("loss on rails 0, 1, 2, 3"))
            os.write(screen, b"q")
            until(lambda: shows("\x1b[?1049l"))
            assert top.wait() == 0
        finally:
            top.kill()
    assert termios.tcgetattr(terminal) == before
    assert "watched" in lab.nvlctl("top", "--svg", tmp_path / "top.svg").stdout
    assert "watched" in "".join(ElementTree.parse(tmp_path / "top.svg").getroot().itertext())
    lab.nvlctl("job", "cancel", "watched")


def test_events_are_followed_through_a_restart_with_none_repeated(lab):
    lab.nvlctl("node", "drain", "r001-n10", "--reason", "before")
    command = [BIN / "nvlctl", "events", "-f", "--rack=r001", "--kind=node_drained", "-o", "json"]
    env = {"NVLCTL_CONFIG": str(lab.config)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as events:
        try:
            assert json.loads(events.stdout.readline())["nodes"] == ["r001-n10"]
            lab.nvlctl("sim", "restart", "controller")
            lab.nvlctl("node", "undrain", "r001-n10")
            lab.nvlctl("node", "drain", "r001-n11", "--reason", "after")
            assert json.loads(events.stdout.readline())["nodes"] == ["r001-n11"]
        finally:
            events.kill()
    lab.nvlctl("node", "undrain", "r001-n11")
    assert lab.json("events", "--actor", "nobody") == []
    assert "no rack is named" in lab.nvlctl("events", "--rack", "r9", expect=1).stderr


def test_a_job_file_gives_defaults_that_flags_overrule(lab):
    text = (
        'Name = "filed"\nnodes = "4"\ntime = 90\nwarm-spares = false\nchdir = ".."\n'
        "command = \"sh -c 'echo $A $B $PWD'\"\n\n[env]\nA = 1\nB = 'file'\n"
    )
    (folder := lab.folder / "jobs").mkdir()
    (folder / "a.toml").write_text("\ufeff" + text, newline="\r\n")
    flags = ["--nodes=1", "--env=B=flag", "--wait", "--output=json"]
    job = json.loads(lab.nvlctl("job", "submit", "-f", "jobs/a.toml", *flags).stdout)
    assert (job["nodes"], job["time_limit_seconds"]) == (1, 5400)
    assert lab.nvlctl("job", "logs", "filed").stdout == f"1 flag {lab.folder}\n"
    assert lab.json("config", "check", "jobs/a.toml")["kind"] == "job"
    for old, new, cause in (("nodes", "node", "did you mean nodes?"), ("90", '"soon"', "time: ")):
        (folder / "a.toml").write_text(text.replace(old, new))
        assert cause in lab.nvlctl("job", "submit", "-f", "jobs/a.toml", expect=2).stderr
    for old, new, cause in (
        ("A = 1", "A = 3.10", "env.A: put it in quotes"),
        ('"4"', "true", "nodes: "),
        ("time = 90", "slice = 3", "does not divide"),
        ('".."', '"~no-such-user/x"', "chdir: no user here"),
    ):
        (folder / "a.toml").write_text(text.replace(old, new))
        assert cause in lab.nvlctl("config", "check", "jobs/a.toml", expect=2).stderr
    preview = json.loads(lab.submit("x", 1, "--output=~/%x", "--dry-run", "-o", "json").stdout)
    assert preview["output_pattern"].startswith("/")
    assert "leading dash" in lab.submit("x", 1, "--image=--privileged", expect=2).stderr
    assert "output pattern" in lab.submit("x", 1, "--output=%q", expect=2).stderr


def doctor(lab, *flags, expect, env=None):
    results = lab.json("doctor", *flags, expect=expect, env=env)
    assert all(result["fix"] for result in results if result["state"] in ("warning", "failed"))
    return {result["check"]: (result["state"], result["detail"]) for result in results}


def test_doctor_passes_what_is_sound_and_names_each_fault(lab, certified, receiver):
    address, kmsg = lab.cluster.client_config.controller[0], certified / "kmsg"
    os.mkfifo(kmsg)
    gpus = {"kernel_log": str(kmsg)}
    (lab.folder / "own").symlink_to(lab.folder / "nodes/r001-n01/tls")
    agent = write_config(lab.folder, "own", controller=address, node="r001-n01", gpus=gpus)
    dead = {"kind": "slack", "url": f"http://127.0.0.1:{free_port()}"}
    controller = write_config(
        certified, "controller", webhook={"url": receiver.url}, receivers={"chat": dead}
    )
    flags = ["--agent-config", agent, "--controller-config", controller]
    found = doctor(lab, *flags, expect=1, env=play(recording("h100-sxm"), certified))
    bad = {check: state for check, (state, _) in found.items() if state != "ok"}
    # Whether this one passes depends on the machine.
    bad.pop("job limits", None)
    assert bad == {"receiver chat": "failed", "receivers": "warning"}
    assert {"NVML", "kernel log", "clocks", "versions", "receiver webhook"} < found.keys()

    kmsg.unlink()
    stranger = write_config(certified, "agent", controller=address, node="n2", gpus=gpus)
    found = doctor(lab, "--agent-config", stranger, "--controller-config", kmsg, expect=1)
    assert "nvlctl://agent/n1" in found["agent certificate"][1]
    assert "another authority" in found["agent's controller"][1]
    assert {found[check][0] for check in ("kernel log", "controller config")} == {"failed"}


@pytest.mark.parametrize(
    ("other", "is_next"), [("1.2.7", True), ("1.3.0", True), ("1.4.0", False), ("x", False)]
)
def test_neighbouring_releases(other, is_next):
    assert is_next_to("1.2.0", other) == is_next_to(other, "1.2.0") == is_next


def test_a_bundle_has_the_evidence_and_no_secret(lab, certified):
    script = "echo hunter2-printed; exit 1"
    lab.submit("leaky", 1, "--wait", "--env=KEY=hunter2-env", script=script, expect=1)
    url = f"http://me:hunter2@127.0.0.1:{free_port()}/hunter2?a='hunter2'"
    unspeakable = {"chat": {"kind": "slack", "url": "http://a..b/hunter2"}}
    controller = write_config(certified, "controller", webhook={"url": url}, receivers=unspeakable)
    jobs = {"Prolog-Command": "KEY=hunter2 x"}
    agent = write_config(certified, "agent", controller="\nhunter2:", jobs=jobs, passwd="hunter2")
    flags = ["--agent-config", agent, "--controller-config", controller]
    lab.nvlctl("support-bundle", certified / "bundle.tgz", *flags)
    with tarfile.open(certified / "bundle.tgz") as archive:
        parts = {each.name.partition("/")[2]: archive.extractfile(each).read() for each in archive}
    everything = b"".join(parts.values())
    assert b"hunter2" not in everything
    assert b"PRIVATE KEY" not in everything
    cluster = json.loads(parts["cluster.json"])
    assert "JobFailed" in [alert["labels"]["alertname"] for alert in cluster["alerts"]]
    assert {"doctor.json", "agent-config.json", "probe.json", "about.json"} < parts.keys()


def test_config_check_tells_kinds_apart_and_names_mistakes(certified):
    for kind, role, table in (
        ("agent", "agent", {"controller": "c"}),
        ("client", "operator", {"controller": "c"}),
        ("controller", "controller", {"mode": "enforce"}),
    ):
        assert (
            kind in run("nvlctl", "config", "check", write_config(certified, role, **table)).stdout
        )
    path = write_config(certified, "controller", mdoe="enforce")
    assert "did you mean mode?" in run("nvlctl", "config", "check", path, expect=2).stderr
