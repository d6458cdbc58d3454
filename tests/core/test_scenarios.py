"""Plays each story in tests/scenarios/ against the core. NVL_REWRITE=1 rewrites their output.

In a story, a line that starts with `$` is a step, and the lines below it are what it prints:
the events and notifications that it caused, or what nvlctl would show.
"""

import argparse
import os
import shlex
from pathlib import Path

import pytest

from nvl.cli import job_views, node_views, rack_map
from nvl.cli.output import plain
from nvl.common.hostlist import expand
from nvl.common.identity import Identity, Role
from nvl.controller import views
from nvl.core import inputs
from nvl.core.job import JobSpec, Recovery
from nvl.core.node import Verdict
from nvl.core.policy import Mode
from tests.support.fleet import Fleet

STORIES = sorted((Path(__file__).parents[1] / "scenarios").glob("*.txt"))
UNREMARKABLE = {"node_joined", "job_submitted", "alert_fired", "alert_resolved"}


class Story:
    def play(self, line):
        verb, *words = shlex.split(line)
        try:
            getattr(self, f"do_{verb.replace('-', '_')}")(*words)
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
        self.fleet = Fleet([int(word) for word in words if word.isdigit()], mode=mode)

    def do_submit(self, name, *flags):
        parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
        for flag in ("--nodes", "--spares", "--priority", "--retries"):
            parser.add_argument(flag, type=int)
        parser.add_argument("--slice", type=int, dest="slice_size")
        parser.add_argument("--recovery", type=Recovery)
        self.fleet.submit(JobSpec(name, "ana", command=("x",), **vars(parser.parse_args(flags))))

    def do_cancel(self, name):
        self.fleet.put(inputs.Cancel(name, "ana"))

    def do_drain(self, nodes, owner, evict=None):
        self.fleet.put(inputs.Drain((*expand(nodes),), "repair", owner, evict == "--evict"))

    def do_undrain(self, nodes, owner):
        self.fleet.put(inputs.Undrain((*expand(nodes),), owner, owner))

    def do_fail(self, nodes):
        self.fleet.log(expand(nodes))

    def do_log(self, nodes, verdict, summary):
        self.fleet.log(expand(nodes), Verdict(verdict), summary)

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
        rack_map.draw(plain(views.topology(self.fleet.cluster)))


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
