"""What a revocation cuts off, what it says, and what it outlasts."""

import json
import shutil
import subprocess

import pytest

from nvl.common.identity import Identity, Role
from nvl.pki.authority import Authority
from tests.support.free_ports import free_port
from tests.support.lab import BIN, USER
from tests.support.services import service, write_config
from tests.support.waiting import until


def listed(lab):
    return {f"{each['role']}/{each['name']}": each for each in lab.json("pki", "list")}


def test_a_name_never_seen_in_that_role_is_recorded_with_status_1_and_near_names(lab):
    olga, unused = lab.config_for("operator", "olga"), lab.config_for("user", "unused")
    lab.nvlctl("status", config=olga)
    before = listed(lab)
    assert [before[key]["has_called"] for key in ("operator/olga", "user/unused")] == [True, False]
    assert {each["state"] for each in before.values()} == {"valid"}
    assert {f"admin/{USER}", "agent/r001-n18"} < before.keys()
    assert "r001-n[01-18]" in lab.nvlctl("pki", "list").stdout

    for role, name in [("user", "olga"), ("user", "olga"), ("operator", "Ogla")]:
        done = lab.nvlctl("pki", "revoke", role, name, expect=1)
        assert "it knows the operator olga" in done.stderr
        assert "Revoked" not in done.stdout
    lab.nvlctl("status", config=olga)
    lab.nvlctl("pki", "revoke", "user", "unused", expect=1)
    assert "revoked" in lab.nvlctl("status", config=unused, expect=1).stderr
    assert [listed(lab)[key]["state"] for key in ("user/unused", "user/olga")] == ["revoked"] * 2
    lab.config_for("user", "unused")
    assert listed(lab)["user/unused"]["state"] == "valid"


def test_a_worker_is_revoked_and_gives_its_racks_back(lab):
    home, address = lab.folder / "worker", f"127.0.0.1:{free_port()}"
    who = Identity(Role.CONTROLLER, "worker1")
    Authority.load(lab.folder / "pki").issue(who, home / "tls", days=1, hosts=["127.0.0.1"])
    leader = lab.cluster.client_config.controller
    config = write_config(home, "tls", controller=leader, listen=address, address=address)
    with service("nvl-telemetry", config):
        until(lambda: lab.status()["telemetry_workers"])
        done = lab.nvlctl("pki", "revoke", "controller", "worker1")
        assert "Ended the open calls of worker1" in done.stdout
        until(lambda: "has been revoked" in config.with_suffix(".log").read_text())
        assert not lab.status()["telemetry_workers"]


def test_a_revocation_holds_waiting_jobs_and_outlasts_the_state_folder(start_lab):
    lab = start_lab()
    ana = lab.config_for("user", "ana")
    lab.nvlctl("node", "drain", "r001-n[01-18]", "--reason", "firmware")
    lab.submit("hers", 1, config=ana)
    lab.nvlctl("backup", "before")
    said = lab.nvlctl("pki", "revoke", "user", "ana").stdout.splitlines()
    assert (said[0], said[-1].endswith(": hers.")) == ("Revoked the user ana.", True)

    lab.cluster.controller.kill()
    shutil.rmtree(lab.folder / "controller")
    lab.cluster.restart_controller()
    assert "revoked" in lab.nvlctl("status", config=ana, expect=1).stderr
    lab.nvlctl("restore", "before")
    assert "revoked" in lab.nvlctl("status", config=ana, expect=1).stderr
    lab.nvlctl("node", "undrain", "r001-n[01-18]")
    lab.run_job("later", 18, "--spares", "0")
    assert (lab.job("hers")["state"], lab.job("hers")["generation"]) == ("pending", 0)
    assert [event["job"] for event in lab.json("events") if event["kind"] == "job_held"] == ["hers"]


def test_agents_obey_a_store_that_was_put_back_to_before_a_restore(start_lab):
    lab = start_lab()
    lab.cluster.controller.kill()
    shutil.copytree(lab.folder / "controller", lab.folder / "copy")
    lab.cluster.restart_controller()
    lab.nvlctl("backup", "saved")
    piped = [BIN / "nvlctl", "restore", "/dev/stdin", "-o", "json"]
    data, env = (lab.folder / "saved").read_bytes(), {"NVLCTL_CONFIG": str(lab.config)}
    assert json.loads(subprocess.check_output(piped, input=data, env=env))["nodes"] == 18
    lab.submit("first", 18, "--spares", "0", "--wait", script="true")

    lab.cluster.controller.kill()
    shutil.rmtree(lab.folder / "controller")
    (lab.folder / "copy").rename(lab.folder / "controller")
    lab.cluster.restart_controller()
    assert lab.run_job("second", 18, "--spares", "0")["state"] == "running"


@pytest.mark.skipif(not shutil.which("strace"), reason="install strace")
def test_the_authoritys_key_and_a_backup_are_synced_with_their_folders(lab, tmp_path):
    trace, env = tmp_path / "trace", {"NVLCTL_CONFIG": str(lab.config)}
    for words, folders in (
        (["pki", "init", "--dir", tmp_path / "a/b"], [tmp_path, tmp_path / "a", tmp_path / "a/b"]),
        (["backup", tmp_path / "a/saved"], [tmp_path / "a"]),
    ):
        traced = [shutil.which("strace"), "-y", "-e", "trace=fsync", "-o", trace, BIN / "nvlctl"]
        subprocess.run([*traced, *words], env=env, check=True)
        calls = trace.read_text()
        assert all(f"<{folder}>" in calls for folder in folders)
        assert f"<{folders[-1]}>" in calls.rpartition("fsync(")[2]
