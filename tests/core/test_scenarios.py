"""Plays each story in tests/scenarios/ against the core. NVL_REWRITE=1 rewrites their output.

In a story, a line that starts with `$` is a step, and the lines below it are what it prints:
the events and notifications that it caused, or what nvlctl would show.
"""

import argparse
import os
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from nvl.cli.render import job_views, node_views, rack_map
from nvl.cli.render.output import plain
from nvl.common.hostlist import compress, expand
from nvl.common.identity import Identity, Role
from nvl.controller.agents import assignments
from nvl.controller.api import views
from nvl.core.state import inputs
from nvl.core.state.findings import Finding, Remedy, Scope, Verdict
from nvl.core.state.node import TaskKind
from nvl.core.state.policy import Mode, Quota
from nvl.options.spec import JobSpec, Recovery
from nvl.proto.v1.control_pb2 import Assignment
from tests.support.everyday_steps import EverydaySteps
from tests.support.fleet import PCIS, START, Fleet, topology_of
from tests.support.scale_out_steps import PortSteps
from tests.support.store_steps import StoreSteps
from tests.support.suspect_steps import SuspectSteps
from tests.support.training_steps import TrainingSteps
from tests.support.tray_steps import TraySteps

STORIES = sorted((Path(__file__).parents[1] / "scenarios").glob("*.txt"))
PCI = "0008:01:00"
UNREMARKABLE = {"node_joined", "job_submitted", "alert_fired", "alert_resolved"}


class Story(EverydaySteps, PortSteps, StoreSteps, SuspectSteps, TrainingSteps, TraySteps):
    def take(self, line):
        verb, *words = shlex.split(line)
        getattr(self, f"do_{verb.replace('-', '_')}")(*words)

    def play(self, line):
        try:
            self.take(line)
        except inputs.Refused as refusal:
            print(f"refused: {refusal}")
        for event in self.fleet.events:
            if event.kind not in UNREMARKABLE:
                print(event.message)
        for alert in self.fleet.notices:
            status = "resolved" if alert.ends_at else alert.severity
            print(f"webhook: {alert.name} {status}", *alert.subject.values())
        self.fleet.events.clear()
        self.fleet.notices.clear()
        self.fleet.check()

    def do_racks(self, *words):
        mode = Mode.OBSERVE if "observe" in words else Mode.ENFORCE
        settings = {key: int(value) for key, _, value in (w.partition("=") for w in words) if value}
        self.fleet = Fleet([int(word) for word in words if word.isdigit()], mode=mode, **settings)

    def do_submit(self, name, *flags):
        parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
        for flag in ("--nodes", "--spares", "--priority", "--retries", "--tensor-parallel"):
            parser.add_argument(flag, type=int)
        for flag in ("--degradable", "--warm-spares"):
            parser.add_argument(flag, action="store_true")
        parser.add_argument("--slice", type=int, dest="slice_size")
        parser.add_argument("--time", type=int, dest="time_limit_seconds")
        for flag in ("--restartable", "--preemptible", "--interactive"):
            parser.add_argument(flag, action="store_true")
        for flag in ("--racks", "--nodelist", "--exclude", "--after"):
            parser.add_argument(flag, type=lambda text: (*expand(text),))
        parser.add_argument("--recovery", type=Recovery)
        parser.add_argument("--user", default="ana", help="Anyone but ana is no operator.")
        spec = JobSpec(name, command=("x",), **vars(parser.parse_args(flags)))
        self.fleet.submit(spec, is_by_operator=spec.user == "ana")

    def do_cancel(self, name):
        self.fleet.put(inputs.Cancel(name, "ana"))

    def do_drain(self, nodes, owner, evict=None):
        self.fleet.put(inputs.Drain((*expand(nodes),), "repair", owner, evict == "--evict"))

    def do_drain_rack(self, rack, seconds):
        self.fleet.put(inputs.Drain((), "coolant", "sam", False, int(seconds), (rack,)))

    def do_opt_in(self, name):
        self.fleet.put(inputs.Update(name, "sam", restartable=True))

    def do_checkpoint(self, name):
        self.fleet.put(inputs.Checkpointed(name, self.fleet.unix))

    def do_undrain(self, nodes, owner, reason=""):
        which = {"is_all": True} if reason == "--all" else {"reason": reason}
        self.fleet.put(inputs.Undrain((*expand(nodes),), owner, owner, **which))

    def do_hold(self, nodes, owner, reason):
        self.fleet.put(inputs.Drain((*expand(nodes),), reason, owner))

    def do_down(self, nodes):
        self.fleet.put(inputs.MarkDown((*expand(nodes),), "no power", "sam"))

    def do_time(self, name, seconds):
        self.fleet.put(inputs.Update(name, "sam", time_limit_seconds=int(seconds)))

    def do_warned(self):
        told = {name: Assignment() for name in self.fleet.nodes}
        for name, assignment in told.items():
            assignments.describe(assignment, self.fleet.cluster, name, {})
        print(compress(name for name, each in told.items() if each.member.warning) or "nobody")

    def do_running(self):
        """What the nodes really run."""
        nodes = {}
        for node in self.fleet.nodes.values():
            if node.is_live:
                nodes.setdefault((node.latest.job_name, node.run[1]), []).append(node.name)
        for (job, launch), names in nodes.items():
            print(f"{job}, launch {launch}: {compress(names)}")

    def do_alerts(self):
        for alert in self.fleet.cluster.alerts.values():
            print(*(f"{label}={value}" for label, value in alert.labels.items()))

    def do_parts(self, name):
        print(*(part.node or part.name for part in self.fleet.cluster.incidents.find(name).parts))

    def do_mode(self, mode):
        self.fleet.reconfigure(mode=Mode(mode))

    def do_limit(self, user, *words):
        quota = Quota(**{key: int(value) for key, _, value in (w.partition("=") for w in words)})
        self.fleet.reconfigure(users={**self.fleet.policy.users, user: quota})

    def do_cannot_start(self, nodes):
        self.fleet.exit(expand(nodes), 126, "no such directory\n", not_started=True)

    def do_port_taken(self, name, free):
        job = self.fleet.cluster.job(name)
        self.fleet.nodes[job.ranks[0]].port_taken = job.id, job.generation, int(free)
        self.fleet.report(job.ranks[:1])
        print("port", job.master_port)

    def do_read_draining(self, nodes, summary, verdict):
        self.fleet.show(expand(nodes), Finding(summary, Verdict(verdict), summary, drains=True))

    def do_imex(self, nodes, switch):
        for name in expand(nodes):
            self.fleet.nodes[name].imex_running = switch == "on"
        self.fleet.report(expand(nodes))

    def do_fail(self, nodes):
        self.fleet.log(expand(nodes), remedy=Remedy.RESET)

    def do_log(self, nodes, verdict, summary):
        self.fleet.log(expand(nodes), Verdict(verdict), summary)

    def do_lose_link(self, nodes, *links):
        self.fleet.lose_links(expand(nodes), *map(int, links))

    def do_read(self, nodes, code=None, verdict=None, *links):
        """NVML shows this from now on; or with no code, nothing."""
        fabric = {"scope": Scope.FABRIC, "links": tuple(map(int, links))} if links else {}
        conditions = [Finding(code, Verdict(verdict), code, **fabric)] if code else []
        self.fleet.show(expand(nodes), *conditions)

    def do_fail_gpu(self, nodes):
        self.fleet.log(expand(nodes), pci=PCI)

    def do_reset_gpu(self, nodes, gpu="0"):
        self.fleet.log(expand(nodes), Verdict.IGNORE, "gpu_reset", pci=PCIS[int(gpu)])

    def do_switch_says(self, rack, what=None, *links):
        verdict = Verdict.FATAL if links else Verdict.DEGRADED
        finding = Finding("switch", verdict, what, links=tuple(map(int, links)))
        rack_id = self.fleet.cluster.rack(rack).id
        self.fleet.put(inputs.SwitchReport(rack_id, {"sw1": (finding,)} if what else {}))

    def do_commands(self, nodes, *kinds):
        for name in expand(nodes):
            self.fleet.nodes[name].tasks = frozenset(map(TaskKind, kinds))
        self.fleet.report(expand(nodes))

    def do_command_ends(self, node, problem=""):
        task = self.fleet.cluster.nodes[node].task
        self.fleet.nodes[node].task_end = inputs.TaskEnd(task.id, problem)
        self.fleet.report([node])

    def do_trade_trays(self, one, other):
        one, other = self.fleet.nodes[one], self.fleet.nodes[other]
        ones, others = one.hardware, other.hardware
        one.hardware, other.hardware = (
            replace(ones, gpus=others.gpus),
            replace(others, gpus=ones.gpus),
        )
        self.fleet.reboot([one.name, other.name], not_ready="")

    def do_clear(self, nodes, reason="", skip=None):
        self.fleet.put(inputs.ClearNodes((*expand(nodes),), "sam", reason, skip == "--skip"))

    def do_remove(self, nodes):
        self.fleet.put(inputs.RemoveNodes((*expand(nodes),), "sam"))

    def do_remove_rack(self, rack):
        self.fleet.put(inputs.RemoveRack(rack, "sam"))

    def do_rename(self, rack, name):
        self.fleet.put(inputs.RenameRack(rack, name, "sam"))

    def do_repartition(self, nodes, domain):
        for node in map(self.fleet.nodes.get, expand(nodes)):
            node.hardware = replace(node.hardware, domain=domain)
        self.fleet.report(expand(nodes))

    def do_pause(self, reason):
        self.fleet.put(inputs.Pause(reason, "sam"))

    def do_paused(self):
        print(self.fleet.cluster.brakes.paused)

    def do_resume(self):
        self.fleet.put(inputs.Resume("sam"))

    def do_withheld(self):
        print(*views.status(self.fleet.cluster).withheld, sep="\n")

    def do_timeline(self, name):
        incident = self.fleet.cluster.incidents.find(name)
        for event in incident.timeline:
            print(f"{event.at - START:>4.0f} s  {event.message}")

    def do_exit(self, nodes, status):
        self.fleet.exit(expand(nodes), int(status))

    def do_cut_off(self, nodes):
        self.fleet.cut_off(expand(nodes))

    def do_reconnect(self, nodes):
        self.fleet.reconnect(expand(nodes))

    def do_reboot(self, nodes):
        self.fleet.reboot(expand(nodes))

    def do_ready(self, nodes):
        self.fleet.ready(expand(nodes))

    def do_unready(self, node, why):
        self.fleet.nodes[node].not_ready = why
        self.fleet.report([node])

    def do_boot_unseen(self, nodes):
        self.fleet.reboot(expand(nodes), not_ready="")

    def do_impact(self, node):
        print(self.fleet.cluster.alerts[f"NodeFailed,node={node}"].annotations["impact"])

    def do_linger(self, nodes, switch):
        for name in expand(nodes):
            self.fleet.nodes[name].lingers = switch == "on"
        self.fleet.report(expand(nodes))

    def do_tick(self, seconds):
        self.fleet.tick(float(seconds))

    def do_restart(self, down_seconds):
        self.fleet.restart(float(down_seconds))

    def do_job(self, name):
        cluster = self.fleet.cluster
        job = plain(views.job_in_full(cluster, cluster.job(name), Identity(Role.USER, "ana")))
        if job["unreached"]:
            print("unreached:", *job["unreached"])
        print(f"generation {job['generation']}, {job_views.sentence(job)}")
        if job["slices"]:
            job_views.slices(job)

    def do_launches(self, name):
        print("ranks began at generations", *self.fleet.cluster.job(name).launches)

    def do_nodes(self, nodes):
        cluster = self.fleet.cluster
        summaries = [views.node_summary(cluster, cluster.node(name)) for name in expand(nodes)]
        node_views.listing([*map(plain, summaries)])

    def do_topology(self):
        rack_map.draw(plain(topology_of(self.fleet.cluster)))


@pytest.mark.parametrize("path", STORIES, ids=lambda path: path.stem)
def test_story(path, capsys):
    story, told = Story(), []
    for line in path.read_text().splitlines():
        if line.startswith("$ "):
            story.play(line[2:])
            told += [line, *(f"  {text}" for text in capsys.readouterr().out.splitlines() if text)]
        elif not line.startswith("  "):
            told.append(line)
    if os.environ.get("NVL_REWRITE"):
        path.write_text("\n".join(told) + "\n")
    assert told == path.read_text().splitlines()
