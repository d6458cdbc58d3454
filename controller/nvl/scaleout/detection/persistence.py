"""Which symptoms have lasted, with hysteresis. What was not measured changes nothing."""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np

from nvl.scaleout.detection.symptoms import COLUMNS, Floats, Ints, Levels, Mask, Symptom, Times
from nvl.scaleout.detection.thresholds import Thresholds

# Counters are read at slightly different moments, so a rate exactly at its threshold wobbles.
_TOLERANCE = 0.95
# One long window, as after a gap in the samples, does not show that anything persists.
_MOST_OF_ONE_WINDOW = 0.9
# A symptom may have begun at the very end of the first window that shows it.
_MOST_OF_FIRST_WINDOW = 0.2


class _Rule(NamedTuple):
    fire: float
    clear: float
    seconds: float
    #: Traffic is needed to see that the symptom has gone.
    needs_traffic: bool = True
    #: It also counts once it has come this often, never more than `gap_seconds` apart.
    repeats: float = np.inf
    gap_seconds: float = 0


class Rules:
    """Each field of `_Rule`, as an array by symptom."""

    def __init__(self, limits: Thresholds) -> None:
        def halving(level: float, seconds: float, needs_traffic: bool = True) -> _Rule:
            return _Rule(level * _TOLERANCE, level / 2, seconds, needs_traffic)

        soon, sustained = limits.fire_after_seconds, limits.sustained_seconds
        loss = halving(limits.loss_ratio, soon)._replace(
            repeats=limits.sporadic_count, gap_seconds=limits.sporadic_gap_seconds
        )
        rules = {
            Symptom.DOWN: _Rule(1, 0.5, limits.down_seconds, False),
            Symptom.FLAPS: _Rule(1, 0.5, np.inf, False, limits.flap_count, limits.flap_gap_seconds),
            Symptom.PHYSICAL_LOSS: loss,
            Symptom.SYMBOL_ERRORS: halving(limits.symbol_errors_per_second, sustained, False),
            Symptom.CORRECTED_BITS: halving(limits.corrected_bit_ratio, sustained, False),
            Symptom.BELOW_RATE: _Rule(1, 0.5, sustained, False),
            Symptom.BUFFER_LOSS: loss,
            Symptom.RETRANSMITS: loss,
            Symptom.SLOW_HOST: halving(limits.stall_fraction, soon),
            Symptom.STALLS: halving(limits.stall_fraction, soon),
            Symptom.ECN_MARKS: halving(limits.ecn_ratio, soon),
            Symptom.BURSTS: halving(limits.burst_stall_fraction, sustained),
            Symptom.SATURATION: _Rule(limits.use_fraction, limits.use_fraction * 0.9, sustained),
            Symptom.IMBALANCE: halving(limits.imbalance_fraction, sustained),
        }
        table = np.array([rules[symptom] for symptom in Symptom], np.float32).T
        self.fire, self.clear, self.seconds, _, self.repeats, self.gap_seconds = table
        self.needs_traffic = table[3] > 0
        self.resolve_seconds = limits.resolve_after_seconds
        self.least_grace_seconds = soon
        #: What an idle second is worth, against a busy and clean one.
        self.idle_worth = limits.resolve_after_seconds / limits.idle_resolve_seconds


@dataclass
class Persistence:
    """Each array is by symptom, then by port. All zeros is a port of which nothing is known."""

    #: Anything below is still changing. Only these are updated, and on a healthy network few are.
    changing: Mask
    #: It was above the clearing level when last measured, or is one repeat from counting.
    suspected: Mask
    #: It has lasted, and has not yet been gone for long enough.
    confirmed: Mask
    #: Confirmed, still present, and nothing else has explained it lately. New alerts need this.
    established: Mask
    in_episode: Mask
    episodes: Floats
    present_seconds: Floats
    absent_seconds: Floats
    #: Its smoothed level while suspected.
    level: Floats
    #: When an established symptom may be alerted on, and when it stops waiting for its neighbours.
    ready_at: Times
    overdue_at: Times
    #: By column, then by port: the last window in which any symptom was present.
    rises: Floats

    @classmethod
    def blank(cls, ports: int) -> Self:
        shape = (len(Symptom), ports)
        kinds = [bool] * 5 + [np.float32] * 4 + [np.float64] * 2
        arrays = [np.zeros(shape, kind) for kind in kinds]
        arrays.append(np.zeros((len(COLUMNS), ports), np.float32))
        return cls(*arrays)

    def adopt(self, old: Self, ports: Ints, old_ports: Ints) -> None:
        for field in fields(self):
            getattr(self, field.name)[:, ports] = getattr(old, field.name)[:, old_ports]

    def update(self, ports: Ints, seen: Levels, seconds: Floats, rules: Rules, now: float) -> None:
        moving = (seen.levels >= rules.clear[:, None]) | self.changing.take(ports, axis=1)
        kind, row = np.divmod(np.flatnonzero(moving), len(ports))
        if not len(kind):
            return
        at = kind * self.changing.shape[1] + ports[row]
        level, seconds = seen.levels[moving], seconds[row]
        high, raised = level >= rules.fire[kind], level >= rules.clear[kind]
        idle = seen.is_idle[row] & rules.needs_traffic[kind] & ~raised
        low = (level < rules.clear[kind]) & ~idle

        due = rules.seconds[kind]
        in_episode = self.in_episode.take(at)
        most = due * np.where(in_episode, _MOST_OF_ONE_WINDOW, _MOST_OF_FIRST_WINDOW)
        gain = np.where(high, np.minimum(seconds, most), -seconds * raised)
        present = np.maximum(self.present_seconds.take(at) + gain, 0) * ~low
        onsets = np.where(kind == Symptom.FLAPS, level, ~in_episode)
        episodes = self.episodes.take(at) + np.where(high, onsets, 0)
        recurs = episodes >= rules.repeats[kind]

        gap = np.maximum(rules.gap_seconds[kind], rules.resolve_seconds)
        hold = np.where(recurs, gap, rules.resolve_seconds)
        credit = np.minimum(seconds, hold * _MOST_OF_ONE_WINDOW)
        absent = self.absent_seconds.take(at) + credit * low + seconds * idle * rules.idle_worth
        absent *= ~raised
        is_over = (low | idle) & (absent >= hold)

        was_confirmed, was_established = self.confirmed.take(at), self.established.take(at)
        has_lasted = high & (present >= due)
        counts = has_lasted | (high & recurs)
        established = (counts | (was_established & (recurs | ~low))) & ~is_over
        confirmed = (counts | was_confirmed) & ~is_over
        # A steady fault that has ended is over. It is not one of several blips.
        episodes *= ~(is_over & (was_confirmed | (absent >= gap)))
        was_suspected = self.suspected.take(at)
        is_close = (episodes > 0) & (episodes >= rules.repeats[kind] - 1)
        suspected = raised | is_close | (was_suspected & ~low & ~is_over)

        self.present_seconds.put(at, present * ~is_over)
        self.absent_seconds.put(at, absent)
        self.episodes.put(at, episodes)
        self.in_episode.put(at, (in_episode | high) & ~low & ~is_over)
        self.suspected.put(at, suspected)
        self.confirmed.put(at, confirmed)
        self.established.put(at, established)
        self.changing.put(at, suspected | confirmed | (episodes > 0))
        # The first window is partly from before the symptom, so its level is not used.
        smooth = np.where(
            was_confirmed | (present > due / 2), (self.level.take(at) + level) / 2, level
        )
        self.level.put(at[raised], smooth[raised])
        if high.any():
            shown = row[high & (kind <= Symptom.ECN_MARKS) & (~was_confirmed | has_lasted)]
            self.rises[:, ports[shown]] = seen.rises[:, shown]
        if (new := established & ~was_established).any():
            # Neighbours get a window to show the same. A symptom that lasted has given them one.
            grace = np.maximum(1.2 * seconds[new], rules.least_grace_seconds).astype(np.float64)
            self.ready_at.put(at[new], now + grace * ~has_lasted[new])
            patience = np.where(has_lasted[new], 2 * grace, np.maximum(2 * grace, gap[new]))
            self.overdue_at.put(at[new], now + patience)

    def mark_explained(self, symptoms: slice, ports: Mask) -> None:
        """Something else explains these. When it ends, they must last afresh to raise an alert.

        Otherwise the ports that report last would each get an alert as a shared fault clears.
        """
        self.established[symptoms] &= ~ports
        self.present_seconds[symptoms] *= ~(ports & self.confirmed[symptoms])
