"""Telling a fault from its echoes. A bad cable's peers retransmit, and a slow host's peers stall.

An echo is a symptom that a healthy port shows because of another port's fault.
Peers are in the same job, mostly on the same rail, and cannot suffer much more than the culprit.
Levels are by port, and 0 where there is none. `peer_set` numbers the sets of possible peers.
"""

import numpy as np

from nvl.scaleout.detection.symptoms import Floats, Ints, Mask

# A lost packet is counted at both ends, and the ends are measured over different windows.
_IN_ALL = 4
_EACH = 2


def of_all(peer_set: Ints, level: Floats, source: Floats) -> Mask:
    """The ports of peer sets whose sources account for all that the set shows."""
    shown, caused = (np.bincount(peer_set, values) for values in (level, source))
    return (shown <= _IN_ALL * caused)[peer_set] & (level > 0)


def of_one(peer_set: Ints, level: Floats, source: Floats, times: float = _EACH) -> Mask:
    """The ports that one source in their peer set could account for."""
    worst = np.zeros(peer_set.max() + 1, np.float32)
    sources = np.flatnonzero(source)
    np.maximum.at(worst, peer_set[sources], source[sources])
    return (level > 0) & (level <= times * worst[peer_set])


def of_worst(peer_set: Ints, level: Floats, group: Ints, is_sure: Mask, blamed: Mask) -> Mask:
    """The ports of peer sets where one group stands out, and accounts for the rest.

    That is how a fault looks that only a switch counts: errors in the sending direction of a
    cable, or on a leaf's uplinks. A group that is `blamed` already need not stand out so far.
    """
    echoes = np.zeros(len(peer_set), bool)
    showing = np.flatnonzero(level)
    for number in set(peer_set[showing[is_sure[showing]]].tolist()):
        ports = showing[peer_set[showing] == number]
        sums = np.bincount(group[ports], level[ports], minlength=2)
        worst = sums.argmax()
        is_worst = group[ports] == worst
        margin = 1 if blamed[ports[is_worst]].all() else _EACH
        stands_out = sums[worst] >= margin * np.partition(sums, -2)[-2]
        if stands_out and is_sure[ports[is_worst]].any():
            echoes[ports[~is_worst]] = sums.sum() - sums[worst] <= _IN_ALL * sums[worst]
    return echoes


def in_peer_sets_of(fewest: int, peer_set: Ints, ports: Mask) -> Mask:
    """By port, whether its peer set has that many of these ports."""
    return (np.bincount(peer_set, ports) >= fewest)[peer_set]
