"""Recording each NVLink's errors hour by hour, and finding the links that are degrading."""

import statistics
from dataclasses import dataclass, field

from nvl.agent.config import GpusConfig
from nvl.agent.findings import Finding, Verdict
from nvl.agent.gpus import symptoms
from nvl.agent.gpus.readings import MISSING, GpuReading
from nvl.common.codes import Code

HISTORY_HOURS = 7 * 24
_MAX_LINKS = 1024
# Errors mark a link only if they came in this many hours, and at this many times its siblings'.
_ERROR_HOURS, _ERROR_FACTOR = 3, 10
_BER_COLUMNS = ("effective_ber_packed", "symbol_ber_packed")


@dataclass
class History:
    """Its fields are the stored format."""

    #: By "GPU/LINK": rows of the Unix hour, recoveries and errors. Quiet hours are left out.
    hours: dict[str, list[list[int]]] = field(default_factory=dict)
    #: By "GPU/LINK", the evidence against each link that is degrading.
    warnings: dict[str, str] = field(default_factory=dict)

    def add(self, link: str, unix: float, recoveries: int, errors: int) -> None:
        if link not in self.hours and len(self.hours) >= _MAX_LINKS:
            return
        rows, hour = self.hours.setdefault(link, []), int(unix // 3600)
        if not rows or rows[-1][0] < hour:
            rows.append([hour, 0, 0])
        rows[-1][1] += recoveries
        rows[-1][2] += errors
        del rows[:-HISTORY_HOURS]

    def day(self, link: str, unix: float, days_ago: int = 0) -> list[list[int]]:
        last = int(unix // 3600) - 24 * days_ago
        return [row for row in self.hours.get(link, ()) if last - 24 < row[0] <= last]


def bit_error_rate(packed: int) -> float:
    """NVLink 5 packs a mantissa above an exponent, and says "none" as 15e-255."""
    exponent = packed & 0xFF
    return 0 if packed == MISSING or exponent == 0xFF else (packed >> 8 & 0xF) * 10.0**-exponent


def review(
    history: History, gpus: list[GpuReading], unix: float, config: GpusConfig
) -> list[Finding]:
    """A warning lasts until its link has had a whole day without trouble."""
    oldest = int(unix // 3600) - HISTORY_HOURS
    for link in [link for link, rows in history.hours.items() if rows[-1][0] <= oldest]:
        del history.hours[link]
    history.warnings = {
        link: why for link, why in history.warnings.items() if history.day(link, unix)
    }
    findings = []
    for gpu in gpus:
        for number in range(gpu.identity.link_count):
            link = f"{gpu.key}/{number}"
            if link in history.hours and link not in history.warnings:
                why = _recoveries(history, link, unix, config) or _errors(
                    history, gpu, number, unix, config
                )
                history.warnings |= {link: why} if why else {}
            if why := history.warnings.get(link, ""):
                action = "Nothing is drained for this. At the next chance, reseat the tray."
                what = f"has NVLink {number} degrading"
                findings.append(
                    symptoms.finding(
                        gpu,
                        Code.LINK_DEGRADING,
                        Verdict.DEGRADED,
                        what,
                        why,
                        action,
                        links=[number],
                    )
                )
    return findings


def _recoveries(history: History, link: str, unix: float, config: GpusConfig) -> str:
    days = [sum(row[1] for row in history.day(link, unix, ago)) for ago in (2, 1, 0)]
    if days[2] >= config.link_recoveries_per_day or 0 < days[0] <= days[1] < days[2]:
        return "recoveries and bit error alarms on each of the last three days: {}, {}, {}".format(
            *days
        )
    return ""


def _errors(history: History, gpu: GpuReading, number: int, unix: float, config: GpusConfig) -> str:
    def errors(link: int) -> list[int]:
        return [row[2] for row in history.day(f"{gpu.key}/{link}", unix) if row[2]]

    if not (own := errors(number)):
        return ""
    # The rate is an average since the last reset, so it counts only while errors still come.
    rate = max(
        (bit_error_rate(gpu.links[c][number]) for c in _BER_COLUMNS if c in gpu.links), default=0
    )
    if rate > config.link_bit_error_rate:
        return f"its bit error rate is {rate:.0e}, with {sum(own):,} new errors in a day"
    if len(own) < _ERROR_HOURS or sum(own) < config.link_errors_per_day:
        return ""
    usual = statistics.median(sum(errors(link)) for link in range(gpu.identity.link_count))
    if sum(own) < _ERROR_FACTOR * usual:
        return ""
    return (
        f"{sum(own):,} errors in {len(own)} hours of a day; the GPU's median link had {usual:,.0f}"
    )
