"""The steps of a story that concern suspects and checks."""

import json
import tomllib
from dataclasses import replace

from nvl.cli.render import check_views
from nvl.cli.render.output import plain
from nvl.common.hostlist import compress, expand
from nvl.controller.api.checks import run_view
from nvl.controller.config.checks import CheckConfig
from nvl.core.state import inputs
from nvl.core.state.checks import COMMAND, Check, CheckScope
from nvl.core.state.suspects import Diagnosis, StackGroup
from tests.support.fleet_parts import USUAL_LOAD

GROUPS = (StackGroup(("any",), 1, "sleeping", ("main (train.py:1)",)),)


class SuspectSteps:
    def do_stacks_show(self, name, what, how=None):
        """The nodes that hang it, and perhaps "work"; or "nothing", "work" or "never"."""
        named = () if what in ("nothing", "work", "never") else expand(what)
        suspects = dict.fromkeys(named, "sleeps while the rest wait")
        diagnosis = Diagnosis(
            GROUPS, suspects, "all wait alike" * (not named), "work" in (what, how)
        )
        self.work(name).diagnosis = None if what == "never" else diagnosis

    def do_quiet(self, name):
        self.do_works(name, "traffic")
        self.do_hangs(name)
        self.work(name).is_quiet = True

    def do_load(self, name, nodes, *words):
        figures = {
            key: json.loads(value) for key, _, value in (word.partition("=") for word in words)
        }
        self.work(name).loads |= dict.fromkeys(expand(nodes), replace(USUAL_LOAD, **figures))

    def do_suspects(self, name):
        for suspect in self.view(name)["suspects"]:
            print(suspect["kind"], suspect["node"], suspect["evidence"])

    def do_notes(self, key):
        for name, text in self.fleet.cluster.alerts[key].annotations.items():
            if name in ("suspects", "evidence", "action"):
                print(f"{name}: {text}")

    def do_define(self, name, *settings):
        table = {"command": "test"} | tomllib.loads("\n".join(settings))
        checks = {**self.fleet.policy.checks, name: CheckConfig(**table).check(name)}
        self.fleet.reconfigure(checks=checks)

    def do_undefine(self, name):
        checks = {key: check for key, check in self.fleet.policy.checks.items() if key != name}
        self.fleet.reconfigure(checks=checks)

    def do_join(self, rack, tray, busy=None):
        name = f"r{rack}-n{int(tray):02}"
        self.fleet.nodes[name] = self.fleet.make_node(name, int(rack), int(tray) - 1)
        self.fleet.nodes[name].gpus_in_use = bool(busy)
        self.fleet.report([name])

    def do_finds(self, nodes, speed, status="0", prints=None):
        for node in map(self.fleet.nodes.get, expand(nodes)):
            node.speed, node.check_status = float(speed), int(status)
            node.check_prints = prints and prints.replace("\\n", "\n")

    def do_start_check(self, nodes, what="node", user="ana"):
        """`what` is a scope for a command, or a check's name. Anyone but ana is no operator."""
        check = self.fleet.policy.checks.get(what) or Check(COMMAND, ("test",), CheckScope(what))
        self.run_id = (
            f"{len(self.fleet.cluster.check_runs) + int(self.fleet.serving * 100):x}".ljust(32, "f")
        )
        self.fleet.put(
            inputs.StartCheck(self.run_id, check, (*expand(nodes),), user, user == "ana")
        )

    def do_stop_check(self):
        self.fleet.put(inputs.StopCheck(self.run_id, "ana"))

    def do_result(self, rows=None):
        while self.fleet.cluster.check_runs[self.run_id].finished_at is None:
            self.fleet.tick(1)
        view = check_views.together([plain(run_view(self.fleet.cluster.check_runs[self.run_id]))])
        for result in view["results"] if rows else ():
            print(result["round"], compress(result["nodes"]), result["value"], result["detail"])
        print(*view["problems"], "lacks peers" * view["lacks_peers"], sep="\n")
        for node, text in (*view["evidence"].items(), *view["untested"].items()):
            print("suspect" if node in view["suspects"] else "untested", node, text)

    def do_check(self, *words):
        self.do_start_check(*words)
        self.do_result()

    def do_checking(self):
        print(compress(name for name, node in self.fleet.nodes.items() if node.check) or "nobody")

    def do_results(self, nodes):
        for node in map(self.fleet.cluster.node, expand(nodes)):
            for name, result in node.checks.items():
                print(node.name, name, result.outcome, result.value, result.detail)
