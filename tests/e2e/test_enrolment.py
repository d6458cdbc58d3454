"""Tokens, renewal, revocation and reloads, with the real programs."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from nvl.common.identity import Identity, Role
from nvl.pki.authority import Authority
from nvl.sim.processes import kill_runs
from tests.support.etcd import rewrite
from tests.support.free_ports import free_port
from tests.support.hosts import hosts
from tests.support.lab import BIN, USER, is_running, run
from tests.support.namespaces import ran_isolated
from tests.support.recordings import play, recording
from tests.support.services import service, write_config
from tests.support.waiting import until

MINUTE = 1 / 1440


def test_two_nodes_enrol_run_a_job_through_renewals_and_one_is_cut_off(request, tmp_path):
    if ran_isolated(request):
        return
    env = play(recording("h100-sxm"), tmp_path)
    with hosts(3) as (head, *trays), contextlib.ExitStack() as stack:
        authority = Authority.create(tmp_path / "pki")
        me = Identity(Role.CONTROLLER, head.address)
        authority.issue(me, tmp_path / "controller", days=MINUTE / 2)
        authority.issue(Identity(Role.OPERATOR, USER), tmp_path / "operator", days=1)
        enrolment = {"authority_dir": "pki", "listen": head.address, "certificate_days": MINUTE / 2}
        config = write_config(
            tmp_path, "controller", listen=head.address, state_dir="store", enrolment=enrolment
        )
        client = {"NVLCTL_CONFIG": str(write_config(tmp_path, "operator", controller=head.address))}
        stack.enter_context(service("nvl-controller", config, prefix=head.prefix))

        def nvlctl(*words):
            return json.loads(run("nvlctl", *words, "-o", "json", env=client).stdout)

        token = nvlctl("pki", "token", "n[0-1]")
        for number, tray in enumerate(trays):
            (home := tmp_path / f"n{number}").mkdir()
            os.mkfifo(home / "kmsg")
            stack.callback(kill_runs, [home / "state"])
            command = [*tray.prefix, BIN / "nvl-agent", "-c", home / "agent.toml", "enrol"]
            command += ["--controller", head.address, "--fingerprint", token["fingerprint"]]
            subprocess.run(
                [*command, "--node", home.name], input=token["token"].encode(), check=True
            )
            local = {"gpus": {"kernel_log": "kmsg"}, "ports": {"sysfs": "."}}
            rewrite(home / "agent.toml", state_dir="state", jobs={"allow_root": True}, **local)
            stack.enter_context(service("nvl-agent", home / "agent.toml", env, tray.prefix))

        script = f"echo $$ > {tmp_path}/$NVL_NODE/pid; exec sleep 600"
        flags = ["--name=run", "--nodes=2", "--slice=1", "sh", "-c", script]
        run("nvlctl", "job", "submit", *flags, env=client, cwd=tmp_path)
        pids = [tmp_path / name / "pid" for name in ("n0", "n1")]
        until(lambda: all(path.exists() and path.read_text() for path in pids))
        files = ["controller/tls.crt", "n0/agent/tls.crt", "n1/agent/tls.crt"]
        ends = [x509.load_pem_x509_certificate((tmp_path / name).read_bytes()) for name in files]
        until(lambda: datetime.now(UTC) > max(each.not_valid_after_utc for each in ends))
        until(lambda: all(node["connected"] for node in nvlctl("node", "list")))
        assert nvlctl("job", "show", "run")["generation"] == 1

        nvlctl("pki", "revoke", "agent", "n1")
        until(lambda: "has been revoked" in (tmp_path / "n1/agent.log").read_text())
        until(lambda: [node["connected"] for node in nvlctl("node", "list")] == [True, False])
        assert all(is_running(int(path.read_text())) for path in pids)


@pytest.fixture
def enrolling(start_lab):
    address = f"127.0.0.1:{free_port()}"
    lab = start_lab(**{"enrolment.authority_dir": "pki", "enrolment.listen": address})

    def enrol(node, token, expect=0, home=None):
        config = lab.folder / (home or node) / "agent.toml"
        flags = [f"--{key}={token[key]}" for key in ("token", "fingerprint")]
        flags += ["--controller", address, "--node", node]
        return run("nvl-agent", "-c", config, "enrol", *flags, expect=expect).stderr

    return lab, enrol


def test_a_token_works_once_for_each_of_its_names_and_takes_over_none(enrolling):
    lab, enrol = enrolling
    token, brief = (
        lab.json("pki", "token", "new,r001-n01"),
        lab.json("pki", "token", "x", "--lasts=1s"),
    )
    assert "was not sent" in enrol("new", token | {"fingerprint": "0" * 64}, expect=1)
    enrol("new", token)
    assert (lab.folder / "new/agent/tls.key").stat().st_mode & 0o777 == 0o600
    assert "already enrolled" in enrol("new", token, expect=1, home="twin")
    assert "already enrolled" in enrol("r001-n01", token, expect=1)
    lab.nvlctl("pki", "revoke", "agent", "new")
    assert "revoked after this token" in enrol("new", token, expect=1, home="twin")
    enrol("new", lab.json("pki", "token", "new"), home="twin")
    assert "wrong or has expired" in enrol("x", brief, expect=1)
    for path in lab.folder.glob("controller/*"):
        assert token["token"].encode() not in path.read_bytes()
    until(lambda: "too many refused" in enrol("x", token | {"token": "wrong"}, expect=1))


def test_an_operator_cannot_take_a_live_nodes_name_nor_leave_a_token_behind(enrolling):
    lab, enrol = enrolling
    sam = lab.config_for("operator", "sam")
    earlier = lab.json("pki", "token", "r001-n01,new,newer", config=sam)
    enrol("new", earlier)
    lab.nvlctl("pki", "revoke", "agent", "r001-n01,new", config=sam)
    until(lambda: not lab.node("r001-n01")["connected"])
    lab.nvlctl("pki", "revoke", "agent", "r001-n01", config=sam)
    lab.nvlctl("node", "remove", "r001-n01", config=sam)
    assert "revoked after this token" in enrol("r001-n01", earlier, expect=1)
    assert "have an admin" in lab.nvlctl("pki", "token", "r001-n01", config=sam, expect=1).stderr
    enrol("r001-n01", lab.json("pki", "token", "r001-n01"))
    enrol("new", lab.json("pki", "token", "new", config=sam))

    lab.nvlctl("pki", "revoke", "operator", "sam")
    assert "sam made this token" in enrol("newer", earlier, expect=1)
    found = lab.json("doctor", "--controller-config", lab.cluster.folder.controller_config)
    assert "operator/sam" in next(each for each in found if "keys" in each["check"])["detail"]


def test_a_person_renews_and_is_revoked_and_a_later_certificate_works(enrolling):
    lab, _ = enrolling
    ana, sam = lab.folder / "ana/nvlctl.toml", lab.config_for("operator", "sam")
    flags = (
        "--dir=pki",
        "--out=ana",
        "--days=1",
        "--controller",
        lab.cluster.client_config.controller[0],
    )
    lab.nvlctl("pki", "issue", "user", "ana", *flags)
    assert not (lab.folder / "pki/user").exists()
    lives = set()
    for _ in range(3):
        certificate = x509.load_pem_x509_certificate(ana.with_name("tls.crt").read_bytes())
        span = certificate.not_valid_after_utc - certificate.not_valid_before_utc
        lives.add((certificate.serial_number, span))
        lab.nvlctl("pki", "renew", config=ana)
    assert [span for _, span in lives] == [timedelta(days=1, hours=1)] * 3
    lab.nvlctl("status", config=ana)
    assert (
        "only an admin" in lab.nvlctl("pki", "revoke", "user", "ana", config=sam, expect=1).stderr
    )
    lab.nvlctl("pki", "revoke", "user", "ana")
    lab.nvlctl("sim", "restart", "controller")
    assert "has been revoked" in lab.nvlctl("pki", "renew", config=ana, expect=1).stderr
    lab.nvlctl("status", config=lab.config_for("user", "ana"))


def test_certificates_that_are_not_renewed_are_one_alert_until_they_are_replaced(start_lab):
    lab = start_lab()
    authority, nodes = Authority.load(lab.folder / "pki"), ["r001-n03", "r001-n04"]

    def certify(name, used, left):
        """As a site's own authority would, with no note of the time of issue."""
        path, now = lab.folder / "nodes" / name / "tls/tls.crt", datetime.now(UTC)
        old = x509.load_pem_x509_certificate(path.read_bytes())
        span = now - timedelta(days=used), now + timedelta(days=left)
        builder = x509.CertificateBuilder(old.issuer, x509.Name([]), old.public_key(), 7, *span)
        for extension in old.extensions:
            builder = builder.add_extension(extension.value, critical=extension.critical)
        new = builder.sign(authority.key, hashes.SHA256())
        path.write_bytes(new.public_bytes(serialization.Encoding.PEM))

    for name in nodes:
        certify(name, 355, 10)
    until(lambda: "certificate of r001-n[03-04] expires" in lab.nvlctl("alert", "list").stdout)
    assert lab.firing() == [("CertificateExpiring", "agent")]
    for name in nodes:
        certify(name, 1, 365)
    until(lambda: not lab.firing())


def test_an_authority_under_a_sites_own_root_issues_what_works(tmp_path):
    def authority(name, issuer=None):
        key = rsa.generate_private_key(65537, 2048)
        subject, now = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.now(UTC)
        above, signer = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
        span = now - timedelta(days=1), now + timedelta(days=9)
        builder = x509.CertificateBuilder(above, subject, key.public_key(), 1, *span)
        builder = builder.add_extension(x509.BasicConstraints(True, None), critical=True)
        return builder.sign(signer, hashes.SHA256()), key

    root, pem = authority("root"), serialization.Encoding.PEM
    ours, key = authority("nvlctl", root)
    (tmp_path / "ca.crt").write_bytes(ours.public_bytes(pem) + root[0].public_bytes(pem))
    plain = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (tmp_path / "ca.key").write_bytes(key.private_bytes(pem, *plain))
    address = f"localhost:{free_port()}"
    run("nvlctl", "pki", "issue", "controller", "localhost", "--dir", tmp_path)
    run("nvlctl", "pki", "issue", "viewer", "v", "--dir", tmp_path, "--controller", address)
    (tmp_path / "controller/localhost").rename(tmp_path / "served")
    with service("nvl-controller", write_config(tmp_path, "served", listen=address, state_dir="s")):
        client = {"NVLCTL_CONFIG": str(tmp_path / "viewer/v/nvlctl.toml")}
        assert "observe" in run("nvlctl", "status", env=client).stdout


def test_a_reload_takes_effect_and_a_bad_one_keeps_the_old_config(start_lab):
    lab = start_lab(mode="observe")
    lab.run_job("run", 2)
    path, controller = lab.cluster.folder.controller_config, lab.cluster.controller.process()
    good = path.read_text()

    def reload(**keys):
        path.write_text(good)
        rewrite(path, **keys)
        controller.send_signal(signal.SIGHUP)

    reload(mode="enforced")
    until(lambda: "old one holds" in str(lab.status()["problems"]))
    reload(listen="127.0.0.1:1")
    until(lambda: "listen takes a restart" in str(lab.status()["problems"]))
    Authority.create(lab.folder / "other")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        reload(enrolment={"authority_dir": str(lab.folder / "other"), "listen": address})
        until(lambda: "enrolment.listen: cannot listen" in str(lab.status()["problems"]))
    reload(mode="enforce", users={USER: {"nodes": 3, "priority": 5}})
    until(lambda: (lab.status()["mode"], lab.status()["problems"]) == ("enforce", []))

    assert "up to 3 nodes" in lab.submit("large", 4, expect=1).stderr
    assert "priorities up to 5" in lab.submit("pushy", 1, "--priority=6", expect=1).stderr
    assert "has 2 in use" in lab.submit("more", 2).stdout
    lab.inject("r001-n18", "--host=gpu-pcie")
    until(lambda: lab.node("r001-n18")["health"] == "degraded")
    url = f"https://127.0.0.1:{free_port()}/{{host}}"
    switches = {"racks": {"r001": "tray1"}, "credentials_file": "login", "nvue_url": url}
    (lab.folder / "login").write_text("nobody:nothing")
    reload(verdicts={"pcie_link_slow": "ignore"}, switches=switches, scale_out={"loss_ratio": 0.5})
    lab.await_starts("more", 1, 2)
    until(lambda: lab.node("r001-n18")["health"] == "healthy")
    until(lambda: "tray1" in str(lab.status()["problems"]))
    assert "agent_disconnected" not in {entry["event"] for entry in lab.controller_log()}
    assert [is_running(start.pid) for start in lab.starts("run")] == [True] * 2
