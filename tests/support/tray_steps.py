"""The steps of a story about hosts' faults, tools' reports and BMCs."""

from nvl.common.hostlist import expand
from nvl.core.state import inputs
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.node import Power
from nvl.core.state.site import Response


def dead_mount(path):
    finding = Finding("mount_dead", Verdict.DEGRADED, f"{path} does not answer", drains=True)
    return inputs.HostFault(finding, 35)


class TraySteps:
    def do_mount(self, nodes, path, state):
        for node in map(self.fleet.nodes.get, expand(nodes)):
            node.host_faults = {p: f for p, f in node.host_faults.items() if p != path}
            if state != "back":
                node.host_faults[path] = dead_mount(path) if state == "dead" else None
        self.fleet.report(expand(nodes))

    def do_fill_disk(self, name):
        finding = Finding("disk_full", Verdict.DEGRADED, "/tmp is full", drains=True)
        self.fleet.nodes[name].host_faults = {"/tmp": inputs.HostFault(finding, 35)}
        self.fleet.report([name])

    def do_verdict(self, code, verdict):
        self.fleet.reconfigure(verdicts={code: Verdict(verdict)})

    def do_report(self, nodes, code, verdict, evidence="", drain=""):
        verdict = None if verdict == "--clear" else Verdict(verdict)
        names = (*expand(nodes),)
        self.fleet.put(inputs.ReportFinding(names, code, "nhc", verdict, evidence, bool(drain)))

    def do_withdraw_on_node(self, name, code):
        self.fleet.put(inputs.ReportFinding((name,), code, name))

    def do_bmc(self, nodes, says):
        for node in map(self.fleet.nodes.get, expand(nodes)):
            node.bmc_obeys = says != "refuses"
            node.power = Power.ON if says == "refuses" else Power(says)

    def do_cut_power(self, nodes):
        for name in expand(nodes):
            self.fleet.power_off(name)

    def do_bmc_commands(self):
        print(", ".join(map(" ".join, self.fleet.commands)) or "none")
        self.fleet.commands.clear()

    def do_leak(self, node, state):
        if not self.fleet.policy.signals:
            self.fleet.reconfigure(signals={"tray_leak": Response(evacuates=False)})
        rack = node.partition("-")[0]
        self.fleet.put(inputs.FacilitySignal("tray_leak", rack, state == "wet", "a leak", node))
