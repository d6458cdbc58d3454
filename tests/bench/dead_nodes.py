"""A loss of power as the network sees it: the node's connections go quiet, and none is closed.

Killing a process closes its sockets, and so does the simulator's `power_off`. Either would tell the
others at once what they really have to find out by waiting. This changes the routing rules, so it
is only for a network namespace of the caller's own.
"""

import subprocess

from nvl.sim.hardware import Fault
from tests.support.waiting import until


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def allow_muting():
    """The rule that delivers on loopback would otherwise come before any other."""
    _ip("rule add priority 2 lookup local", "rule delete priority 0")


def mute(connections):
    """Nothing more is sent from our end of each, not even an acknowledgement or a reset."""
    rule = "rule add priority 1 ipproto tcp sport {} dport {} blackhole"
    _ip(*(rule.format(*ports) for ports in connections))


def connections_of(*processes):
    """The local and the remote port of each."""
    every = (each for process in processes for each in process.net_connections("tcp"))
    return {(each.laddr.port, each.raddr.port) for each in every if each.raddr}


def connections_of_agent(lab, node):
    """All agents share a process. This one's are those that appear when it connects again."""
    agents = lab.cluster.agents.process()
    port = int(lab.cluster.client_config.controller[0].rpartition(":")[2])

    def to_controller():
        return {ports for ports in connections_of(agents) if ports[1] == port}

    lab.cluster.inject([node], Fault(silence=True))
    until(lambda: not lab.node(node)["connected"])
    others = to_controller()
    lab.cluster.inject([node], Fault(clear=True))
    until(lambda: lab.node(node)["connected"])
    return to_controller() - others
