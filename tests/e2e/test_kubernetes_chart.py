"""The Helm chart: what it grants, and its controller and agent as the manual installs them."""

import os
import re

from nvl.client import Client
from nvl.common.errors import NvlError
from nvl.common.service import release
from nvl.controller.integrations.kubernetes.access import NEEDED, TO_ENROL
from tests.support.control_plane import HOME, ControlPlane, helm, render_chart
from tests.support.kubelet import Kubelet, token_of
from tests.support.lab import ROOT, run
from tests.support.namespaces import ran_isolated
from tests.support.waiting import until


def granted(*flags):
    (role,) = (part for part in render_chart(*flags) if part["kind"] == "ClusterRole")
    return {(*r["apiGroups"], *r["resources"]): (*r["verbs"],) for r in role["rules"]}


def test_the_chart_is_clean_and_grants_only_what_is_used():
    helm("lint", "--strict", ROOT / "chart")
    assert granted() == NEEDED | TO_ENROL
    assert granted("--set=agent.enabled=false") == NEEDED
    assert f"appVersion: {release()}\n" in helm("show", "chart", ROOT / "chart")


def test_the_controller_has_a_folder_for_sqlites_temporary_files():
    (controller,) = (part for part in render_chart() if part["kind"] == "StatefulSet")
    (container,) = controller["spec"]["template"]["spec"]["containers"]
    writable = {m["mountPath"] for m in container["volumeMounts"] if not m.get("readOnly")}
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert "/var/tmp" in writable


def test_the_image_is_built_from_all_that_the_wheel_needs():
    copies = re.findall(r"(?m)^COPY (?!--)(.*) /source", (ROOT / "Containerfile").read_text())
    copied = {path for line in copies for path in line.split()}
    needed = re.findall(r'(?m)^"(.*)" = "share/', (ROOT / "pyproject.toml").read_text())
    assert copied >= {*needed, "agent", "cli", "controller", "proto"}
    assert all((ROOT / path).exists() for path in copied)


def test_the_charts_agent_enrols_with_its_controller(request, tmp_path):
    # In a network of its own, the chart's ports are free.
    if ran_isolated(request):
        return
    (tmp_path / "plane").mkdir()
    plane, pki = ControlPlane(tmp_path / "plane"), tmp_path / "pki"
    kubelet = Kubelet(
        plane,
        tmp_path / "kubelet",
        lambda node, _: tmp_path / node,
        [f"nvlctl-controller.{HOME}.svc"],
    )
    run("nvlctl", "pki", "init", "--dir", pki)
    run(
        *("nvlctl", "pki", "issue", "admin", "alice", "--controller=localhost"),
        *(f"--dir={pki}", f"--out={tmp_path}/alice"),
    )
    environment = {"NVLCTL_CONFIG": str(tmp_path / "alice/nvlctl.toml")}

    def agents():
        try:
            with Client(tmp_path / "alice/nvlctl.toml") as client:
                return [node.name for node in client.nodes() if node.connected]
        except NvlError:
            return []

    def agents_pod():
        (pod,) = plane.list("pods", HOME, labelSelector="app.kubernetes.io/component=agent")
        return pod

    def enrol(token, node):
        flags = "--controller", "localhost", "--authority", pki / "ca.crt", "--node", node
        return run(
            "nvl-agent", "-c", tmp_path / "other/a.toml", "enrol", *flags, input=token, expect=1
        ).stderr

    with plane.running(), kubelet.running():
        plane.add_node("tray-1")
        meta = {"name": "nvlctl-authority", "namespace": HOME}
        volume = {
            "capacity": {"storage": "5Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": "/x"},
        }
        for part in (
            {
                "kind": "ConfigMap",
                "metadata": meta,
                "data": {"ca.crt": (pki / "ca.crt").read_text()},
            },
            {
                "kind": "Secret",
                "metadata": meta,
                "stringData": {"ca.key": (pki / "ca.key").read_text()},
            },
            {"kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": volume},
        ):
            plane.apply({"apiVersion": "v1"} | part)
        os.mkfifo(log := tmp_path / "kmsg")
        without_gpus = f"agent.config.gpus.expected=0,agent.config.gpus.kernel_log={log}"
        for part in render_chart(f"--set={without_gpus},agent.runtimeClassName="):
            plane.apply(part)
        try:
            assert until(agents, 120) == ["tray-1"]
        finally:
            print(*map(kubelet.output, plane.list("pods", HOME)))
        until(lambda: len(plane.get("nodes", "", "tray-1")["status"]["conditions"]) == 5)
        until((tmp_path / "tray-1/pods/shared/start").exists)
        assert "Kubernetes" in run("nvlctl", "doctor", env=environment).stdout

        pod = agents_pod()
        assert "tray-1, not on tray-2" in enrol(token_of(plane, pod, "nvlctl"), "tray-2")
        assert "connected" in enrol(token_of(plane, pod, "nvlctl"), "tray-1")
        for token in (token_of(plane, pod), plane.token_for(HOME, "default", audiences=["nvlctl"])):
            assert "agent_service_account" in enrol(token, "tray-1")
        # A restart forgets those refusals, which would keep this address out for a minute.
        (controller,) = plane.list(
            "pods", HOME, labelSelector="app.kubernetes.io/component=controller"
        )
        plane.delete("pods", HOME, controller["metadata"]["name"])
        until(lambda: not agents())
        until(agents)

        run("nvlctl", "pki", "revoke", "agent", "tray-1", env=environment)
        plane.delete("pods", HOME, pod["metadata"]["name"])
        until(
            lambda: any(
                "was revoked" in kubelet.output(each)
                for each in plane.list("pods", HOME)
                if each["metadata"]["uid"] != pod["metadata"]["uid"]
            )
        )
        run("nvlctl", "pki", "token", "tray-1", env=environment)
        until(agents, 120)


def test_the_api_server_accepts_the_chart_in_each_form(plane):
    for flags in (
        (),
        ("--set=controller.enabled=false,agent.controller=ctl1.example",),
        (
            "--set=agent.enabled=false,controller.secret=s,controller.hosts={a,b},controller.storage.className=fast",
        ),
    ):
        for part in render_chart(*flags):
            assert plane.apply(part, dryRun="All")["kind"] == part["kind"]
