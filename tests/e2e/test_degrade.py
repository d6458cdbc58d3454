"""Degrading, boosts, stalls and IMEX on a live rack, with jobs that know nothing of nvlctl."""

import json
import tomllib

import psutil
import tomli_w

from nvl.sim.hardware import load_hardware
from tests.support.lab import XID_79, is_asleep, is_running, members
from tests.support.waiting import until


def test_sixteen_nodes_survive_two_swaps_and_then_go_on_with_63_gpus(start_lab):
    lab = start_lab(power_boost_watts=450, probation_seconds=0)
    lab.run_job("run", 16, "--recovery", "in-place", "--degradable")
    first = lab.starts("run")

    def watts():
        gpus = load_hardware(lab.folder / "nodes/r001-n09").gpus
        return [gpu.power_limit_watts for gpu in gpus]

    for generation, node in ((2, "r001-n03"), (3, "r001-n07")):
        lab.inject(node, "--kmsg", XID_79)
        lab.await_starts("run", generation, 1)
    untouched = [start for start in first if start.node not in ("r001-n03", "r001-n07")]
    assert [is_running(start.pid) for start in untouched] == [True] * 14
    assert len(lab.starts("run")) == 18

    lab.inject("r001-n09", "--gpu", "2", "--gpu-lost")
    (reduced,) = lab.await_starts("run", 4, 1)
    job = lab.job("run")
    assert (job["state"], job["gpus"], members(job)[8]) == ("running", 63, "r001-n09")
    until(lambda: is_asleep(reduced.pid))
    assert psutil.Process(reduced.pid).environ()["CUDA_VISIBLE_DEVICES"] == "0,1,3"
    assert sum(is_running(start.pid) for start in untouched) == 13
    until(lambda: json.loads(first[0].membership.read_text())["generation"] == 4)
    content = json.loads(first[0].membership.read_text())
    assert sum(len(member["gpus"]) for member in content["members"]) == 63
    whole, small = content["replicas"][0], content["replicas"][8]
    assert small["gpus"] == [[8, 0], [8, 1], [8, 3]]
    assert round(small["share"] / whole["share"], 6) == round(0.75 * (1350 / 1200) ** 0.5, 6)
    assert "non_active_ranks_per_dp={(0, 0, 0): [2]}" in (
        lab.nvlctl("job", "show", "run", "--megatron").stdout
    )
    assert "1,350 W" in lab.nvlctl("job", "show", "run").stdout
    until(lambda: watts() == [1350, 1350, 1200, 1350])

    # The agent that raised them is killed, and its successor has no controller to ask.
    lab.cluster.controller.kill()
    lab.nvlctl("sim", "restart", "agents")
    until(lambda: watts() == [1200] * 4)
    lab.nvlctl("sim", "restart", "controller")
    until(lambda: watts() == [1350, 1350, 1200, 1350])
    assert is_running(reduced.pid)

    lab.inject("r001-n03", "--clear")
    (restored,) = lab.await_starts("run", 5, 1)
    assert (restored.node, restored.rank, lab.job("run")["gpus"]) == ("r001-n03", 8, 64)
    until(lambda: watts() == [1200] * 4)
    assert sum(is_running(start.pid) for start in untouched) == 13


def test_traffic_that_collapses_is_a_stall_and_blames_no_node(start_lab):
    lab = start_lab(stall_seconds=2, stall_restarts=1, silence_seconds=6)
    jobs = {"allow_root": True, "address": "127.0.0.1", "usual_traffic_seconds": 1}
    lab.configure_agents(jobs=jobs)
    lab.run_job("run", 2)
    until(lambda: lab.job("run")["idle_seconds"] is not None)
    lab.inject("r001-n[01-02]", "--idle")
    job = lab.await_job("run", generation=2)
    assert job["reason_codes"] == ["stalled"]
    assert members(job) == ["r001-n01", "r001-n02"]
    assert ("JobStalled", "run") in [alert[:2] for alert in lab.firing()]
    lab.inject("r001-n[01-02]", "--clear")
    until(lambda: not lab.firing())


def test_imex_gates_readiness_and_its_list_outlasts_a_swap(start_lab):
    lab = start_lab()
    homes = {f"r001-n{n:02}": lab.folder / f"nodes/r001-n{n:02}" for n in (1, 2)}

    def configure(name, address):
        path = lab.folder / "nodes" / name / "agent.toml"
        table = tomllib.loads(path.read_text())
        table["jobs"]["address"] = address
        if home := homes.get(name):
            table["imex"] = {
                "expected": True,
                "check_seconds": 0.3,
                "status_command": ["cat", str(home / "status")],
                "channels": "channels",
                "nodes_file": "nodes_config.cfg",
                "restart_command": ["sh", "-c", f"echo restart >> '{home}/restarts'"],
            }
        path.write_text(tomli_w.dumps(table))

    def lists():
        paths = [home / "nodes_config.cfg" for home in homes.values()]
        return [path.read_text().split() for path in paths if path.exists()]

    def await_reason(text):
        until(lambda: text in lab.node("r001-n01")["reason"])
        assert not lab.node("r001-n01")["schedulable"]

    addresses = [f"127.0.0.{n}" for n in range(1, 19)]
    for n, address in enumerate(addresses, 1):
        configure(f"r001-n{n:02}", address)
    lab.nvlctl("sim", "restart", "agents")
    until(lambda: lists() == [addresses] * 2)
    await_reason("IMEX is not up: cat exited with status 1")
    (homes["r001-n01"] / "status").write_text("NOT READY\n")
    await_reason("says NOT READY")
    for home in homes.values():
        (home / "status").write_text("READY\n")
    await_reason("IMEX has no channel")
    for home in homes.values():
        (home / "channels").mkdir()
        (home / "channels/channel0").touch()
    until(lambda: all(lab.node(name)["schedulable"] for name in homes))

    # Neither a swap nor a node's new address restarts it while the rack works.
    restarts = [(home / "restarts").read_text() for home in homes.values()]
    lab.run_job("run", 1, "--spares", "1")
    lab.inject("r001-n01", "--kmsg", XID_79)
    assert members(lab.await_job("run", generation=2)) == ["r001-n02"]
    configure("r001-n18", "127.0.0.99")
    lab.nvlctl("sim", "restart", "agents")
    until(lambda: lab.node("r001-n02")["schedulable"])
    assert [(home / "restarts").read_text() for home in homes.values()] == restarts
    assert lists() == [addresses] * 2
    lab.nvlctl("job", "cancel", "run")
    until(lambda: lists() == [[*addresses[:-1], "127.0.0.99"]] * 2)
