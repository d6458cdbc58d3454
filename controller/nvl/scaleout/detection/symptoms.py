"""How strongly each port shows each symptom, in one window of its counters."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvl.scaleout.detection.thresholds import Thresholds

Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Times = NDArray[np.float64]


class Symptom(IntEnum):
    DOWN = 0
    FLAPS = 1
    PHYSICAL_LOSS = 2
    SYMBOL_ERRORS = 3
    CORRECTED_BITS = 4
    BELOW_RATE = 5
    BUFFER_LOSS = 6
    RETRANSMITS = 7
    SLOW_HOST = 8
    STALLS = 9
    ECN_MARKS = 10
    BURSTS = 11
    SATURATION = 12
    IMBALANCE = 13

    @property
    def word(self) -> str:
        return self.name.lower()


LOSSES = (Symptom.PHYSICAL_LOSS, Symptom.BUFFER_LOSS, Symptom.RETRANSMITS)

#: Those of one symptom see the same events from several sides, so the largest counts.
COUNTERS = {
    Symptom.FLAPS: ("link_downed", "link_down_events_phy"),
    Symptom.PHYSICAL_LOSS: ("port_rcv_errors", "rx_crc_errors_phy"),
    Symptom.SYMBOL_ERRORS: ("symbol_error", "rx_pcs_symbol_err_phy"),
    Symptom.CORRECTED_BITS: ("rx_corrected_bits_phy",),
    Symptom.BUFFER_LOSS: (
        *("port_xmit_discards", "rx_discards_phy", "tx_discards_phy"),
        *("rx_prio_discards", "rx_drops"),
    ),
    # A healthy port counts these when the fault is its peer's, or a switch's.
    Symptom.RETRANSMITS: (
        *("packet_seq_err", "local_ack_timeout_err", "retrans_pkts"),
        "port_rcv_remote_physical_errors",
    ),
    Symptom.SLOW_HOST: ("pausing_microseconds",),
    Symptom.STALLS: ("stalled_microseconds",),
    Symptom.ECN_MARKS: ("np_ecn_marked_roce_packets", "rp_cnp_handled"),
}
COLUMNS = (
    *("state", "rate_bytes_per_second", "rail", "plane"),
    *("tx_bytes", "rx_bytes", "tx_packets", "rx_packets"),
    *(name for names in COUNTERS.values() for name in names),
    "members_down",
)
STATE, RATE, RAIL, PLANE, TX_BYTES, RX_BYTES, TX_PACKETS, RX_PACKETS = range(8)
MEMBERS_DOWN = COLUMNS.index("members_down")
#: The 16-bit counters of physical and of buffer loss. A bad link fills one in seconds.
NARROW = [COLUMNS.index("port_rcv_errors"), COLUMNS.index("port_xmit_discards")]

#: As in telemetry.proto, read as signed.
MISSING, BLIND = -1, -2
STATE_DOWN, STATE_ACTIVE = 1, 4
STATE_NAMES = {1: "DOWN", 2: "INIT", 3: "ARMED", 4: "ACTIVE", 5: "ACTIVE_DEFER"}

#: Between the level that clears a yes-or-no symptom and the one that shows it.
_PERHAPS = 0.75
# Fewer lost packets than this give no ratio to speak of.
_FEWEST_LOST = 5
_LEAST_USE_TO_COMPARE = 0.2
_SPANS = {
    symptom: slice(COLUMNS.index(names[0]), COLUMNS.index(names[-1]) + 1)
    for symptom, names in COUNTERS.items()
}


class Window(NamedTuple):
    """Two readings of some nodes that have `width` ports each. Ports are along the last axis."""

    #: By column.
    before: Ints
    after: Ints
    seconds: Floats
    width: int
    #: The rate that each port should have, or 0 if it is not expected to be up.
    due_rate: Ints
    #: For each of NARROW: it filled up during the port's present trouble.
    filled: Mask


class Levels(NamedTuple):
    #: By symptom. NaN where it could not be measured.
    levels: Floats
    #: By column.
    rises: Floats
    is_busy: Mask
    is_idle: Mask
    use: Floats
    loss: Floats
    stall: Floats


def measure(window: Window, limits: Thresholds) -> Levels:
    before, after, seconds = window.before, window.after, window.seconds
    change = after - before
    rises = change.astype(np.float32)
    # A total that fell means a new agent, and then the port's other totals mean nothing either.
    restarted = (change[TX_BYTES] < 0) & (after[TX_BYTES] >= 0)
    np.putmask(rises, ((before | after | change) < 0) | restarted, np.nan)
    most = {symptom: np.fmax.reduce(rises[span]) for symptom, span in _SPANS.items()}
    # A port that is down still shows a rate, and a meaningless one.
    has_rate = (after[RATE] > 0) & (after[STATE] >= STATE_ACTIVE)
    rate = np.where(has_rate, after[RATE], np.nan).astype(np.float32)
    packets = np.fmax(rises[TX_PACKETS], rises[RX_PACKETS])
    least_packets = limits.min_packets_per_second * seconds
    is_busy, is_idle = packets > least_packets, packets <= least_packets
    packets = np.where(is_busy, packets, np.nan)
    use = np.minimum(np.fmax(rises[TX_BYTES], rises[RX_BYTES]) / (rate * seconds), 1)
    stall = np.minimum(most[Symptom.STALLS] / (1e6 * seconds), 1)

    levels = np.empty((len(Symptom), len(seconds)), np.float32)
    levels[Symptom.DOWN], levels[Symptom.BELOW_RATE] = _link_levels(window, rate)
    levels[Symptom.FLAPS] = most[Symptom.FLAPS]
    levels[list(LOSSES)], loss = _loss_levels(window, most, packets, limits)
    levels[Symptom.SYMBOL_ERRORS] = most[Symptom.SYMBOL_ERRORS] / seconds
    levels[Symptom.CORRECTED_BITS] = most[Symptom.CORRECTED_BITS] / (8 * rate * seconds)
    levels[Symptom.SLOW_HOST] = np.minimum(most[Symptom.SLOW_HOST] / (1e6 * seconds), 1)
    levels[Symptom.STALLS] = stall
    levels[Symptom.ECN_MARKS] = np.minimum(most[Symptom.ECN_MARKS] / packets, 1)
    levels[Symptom.BURSTS] = stall * (use < limits.burst_use_fraction)
    levels[Symptom.SATURATION] = use
    levels[Symptom.IMBALANCE] = _shortfall(use, window.width)
    return Levels(levels, rises, is_busy, is_idle, use, loss, stall)


def worst_counter(symptom: Symptom, rises: Floats) -> str:
    """Of one port's rises by column, the counter that shows the symptom most."""
    counts = rises[_SPANS[symptom]]
    if symptom in LOSSES and not (counts > 0).any():
        symptom, counts = Symptom.RETRANSMITS, rises[_SPANS[Symptom.RETRANSMITS]]
    return COUNTERS[symptom][int(np.fmax(counts, -1).argmax())]


def _link_levels(window: Window, rate: Floats) -> tuple[Times, Times]:
    was, state = window.before[STATE], window.after[STATE]
    is_up = state >= STATE_ACTIVE
    # The state is of one instant, so time counts only between two readings that agree.
    down = np.where((was >= 0) & (was < STATE_ACTIVE), 1, _PERHAPS) * ~is_up
    down = np.where(state >= 0, down * (window.due_rate > 0), np.nan)
    is_slow = (window.after[RATE] < window.due_rate) | (window.after[MEMBERS_DOWN] > 0)
    return down, np.where(np.isnan(rate), np.nan, is_slow)


def _loss_levels(
    window: Window, most: dict[Symptom, Floats], packets: Floats, limits: Thresholds
) -> tuple[Floats, Floats]:
    """The ratio for each of LOSSES, and the port's loss whatever its kind."""
    lost = np.stack([most[symptom] for symptom in LOSSES])
    resent = lost[-1]
    # Retransmits stand in for a counter that is stuck. They are weaker evidence, so for buffers
    # they only do when it was seen to fill up.
    stand_in = window.after[NARROW] == BLIND
    stand_in[1] &= window.filled[1] | (resent < limits.loss_ratio / 2 * packets)
    lost[:2] = np.where(stand_in, np.fmax(lost[:2], resent), lost[:2])
    ratios = np.minimum(lost / packets, 1)
    loss = np.fmax.reduce(ratios)
    np.putmask(ratios, (lost < _FEWEST_LOST) & (ratios >= limits.loss_ratio / 2), np.nan)
    return ratios, loss


def _shortfall(use: Floats, width: int) -> Floats:
    """How far each port's use is below that of its node's middle port. None below a quiet one."""
    by_node = use.reshape(-1, width)
    middle = np.sort(by_node, axis=1)[:, (width - 1) // 2 + (width == 2), None]
    shortfall = 1 - by_node / np.maximum(middle, _LEAST_USE_TO_COMPARE)
    return (shortfall * (middle >= _LEAST_USE_TO_COMPARE)).astype(np.float32).ravel()
