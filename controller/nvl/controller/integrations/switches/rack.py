"""One rack's switch trays taken together: what they answer, and the findings that follow."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence

import aiohttp

from nvl.controller.config.switches import SwitchesConfig
from nvl.controller.integrations.switches.nmx import Chip, Errors, ErrorWatch
from nvl.controller.integrations.switches.nvue import Answer, Ports, Unknown
from nvl.controller.integrations.switches.tray import NOT_ASKED, SwitchTray
from nvl.core.state.findings import Finding, Scope, Verdict

_COMPLAINTS = {
    "health": "is not healthy",
    "apps": "has an NVLink fabric service down",
    "partitions": "has an unhealthy partition",
}
_NONE_LISTED = {
    "apps": "no tray lists any NVLink fabric service; is the cluster disabled?",
    "partitions": "no tray lists any partition",
}
#: A chip is dead when this share of its ports is down, beyond what is usual in its rack.
_DEAD_SHARE = 1 / 3
_TELEMETRY = "telemetry"

#: By tray, or by chip if that cannot be placed in a tray.
Findings = Mapping[str, tuple[Finding, ...]]
Readings = dict[str, Answer | Unknown]


class SwitchRack:
    def __init__(self, hosts: Sequence[str], config: SwitchesConfig) -> None:
        size = config.chips_per_tray
        self.trays = {
            host: SwitchTray(host, range(position * size, (position + 1) * size), config)
            for position, host in enumerate(hosts)
        }
        self._config = config
        #: In the order in which to try them for NMX-T.
        self._sources = list(self.trays.values())
        self._watch = ErrorWatch()
        self._errors: Errors | Unknown = NOT_ASKED
        self._places: dict[Chip, SwitchTray] = {}
        self._blamed: list[Chip] = []
        self._seen_last: set[tuple[str, object]] = set()

    async def poll(self, session: aiohttp.ClientSession) -> None:
        await asyncio.gather(*(tray.poll(session) for tray in self.trays.values()))
        if not self._config.nmxt_url:
            return
        errors, blamed, places = await self._scrape(session), [], {}
        if isinstance(errors, Errors):
            config = self._config
            blamed = errors.blamed(len(self.trays) * config.chips_per_tray, config.ports_per_chip)
            places = self._place(errors)
            if any(chip.host and chip not in places for chip in blamed):
                await asyncio.gather(*(t.ask_host_name(session) for t in self.trays.values()))
                places = self._place(errors)
        self._errors, self._blamed, self._places = errors, blamed, places

    async def _scrape(self, session: aiohttp.ClientSession) -> Errors | Unknown:
        """Only the primary tray is sure to serve NMX-T, and its answer is the whole rack's."""
        failures, deadline = [], time.monotonic() + self._config.timeout_seconds
        for tray in sorted(self._sources, key=lambda tray: not tray.is_primary):
            scrape = await tray.scrape(session)
            self._sources.remove(tray)
            if not isinstance(scrape, Unknown):
                self._sources.insert(0, tray)
                return self._watch.take(scrape, time.monotonic())
            self._sources.append(tray)
            failures.append(Unknown(f"NMX-T on {tray.name}: {scrape.cause}"))
            if time.monotonic() >= deadline:
                break
        return failures[0] if failures else NOT_ASKED

    def _place(self, errors: Errors) -> dict[Chip, SwitchTray]:
        """A host name that several trays share, as a factory's is, places nothing."""
        places = {}
        for chip in errors.links:
            if len(found := [t for t in self.trays.values() if t.is_called(chip.host)]) == 1:
                places[chip] = found[0]
        return places

    def readings(self) -> dict[str, Readings]:
        """By tray. A chip that is to blame, and that is in no known tray, follows them."""
        readings = {}
        for name, tray in self.trays.items():
            own = {q: answer or self._elsewhere(q) for q, answer in tray.answers.items()}
            if self._config.nmxt_url:
                own[_TELEMETRY] = self._telemetry(tray)
            readings[name] = own | {"ports": self._ports(tray)}
        for chip in self._blamed:
            if chip not in self._places:
                readings[str(chip)] = {_TELEMETRY: self._blame([chip])}
        return readings

    def problems(self) -> dict[str, str]:
        """By what cannot be read. What the rack lacks as a whole is told once."""
        problems = {}
        for name, tray in self.trays.items():
            own = (*tray.answers.values(), self._ports(tray))
            if causes := [answer.cause for answer in own if isinstance(answer, Unknown)]:
                problems[name] = f"cannot read the switch {name}: {causes[0]}"
        if self.trays and not problems:
            first = next(iter(self.trays))
            shared = (*map(self._elsewhere, _NONE_LISTED), self._config.nmxt_url and self._errors)
            if causes := [answer.cause for answer in shared if isinstance(answer, Unknown)]:
                problems[first] = f"cannot read the rack of the switch {first}: {causes[0]}"
        return problems

    def _elsewhere(self, question: str) -> Answer | Unknown:
        """Services and partitions are the rack's, and only its primary tray lists them."""
        answers = {name: tray.answers[question] for name, tray in self.trays.items()}
        for name, answer in answers.items():
            if isinstance(answer, Answer):
                return Answer(False, f"none here; see {name}")
        if any(answers.values()):
            return Unknown("it lists none, and the tray that would cannot be read")
        return Unknown(_NONE_LISTED[question])

    def _telemetry(self, tray: SwitchTray) -> Answer | Unknown:
        if isinstance(errors := self._errors, Unknown):
            return errors
        chips, whose = [chip for chip in errors.links if self._places.get(chip) is tray], "its"
        if not chips:
            chips, whose = [c for c in errors.links if c not in self._places], "the rack's"
            if not chips or set(chips) & set(self._blamed):
                return Unknown("NMX-T does not say which ports are this tray's")
        elif blamed := [chip for chip in chips if chip in self._blamed]:
            return self._blame(blamed)
        erred, links = (
            sum(count[chip] for chip in chips) for count in (errors.erred, errors.links)
        )
        return Answer(False, f"{erred} of {whose} {links} links erred in the last hour")

    def _blame(self, chips: Sequence[Chip]) -> Answer:
        assert isinstance(self._errors, Errors)
        counts = (f"{self._errors.bad[chip]} links of the chip {chip}" for chip in chips)
        return Answer(True, f"{' and '.join(counts)} have rising bit errors")

    def _ports(self, tray: SwitchTray) -> Answer | Unknown:
        if isinstance(ports := tray.ports, Unknown):
            return ports
        listed, unknown = ports.listed.total(), ports.unknown.total()
        is_dead = bool(self._dead_chips(tray))
        if not is_dead and len(_down_shares(ports)) < len(ports.listed):
            return Unknown(f"{unknown} of its {listed} ports do not say whether they are up")
        detail = f"{listed - unknown - ports.down.total()} of {listed} up"
        return Answer(is_dead, f"{detail}, {unknown} unknown" if unknown else detail)

    def _dead_chips(self, tray: SwitchTray) -> tuple[int, ...]:
        """Nodes that are off leave ports down on every chip alike. A dead chip has far more."""
        readable = [other.ports for other in self.trays.values() if isinstance(other.ports, Ports)]
        shares = sorted(share for ports in readable for share in _down_shares(ports).values())
        if not (isinstance(ports := tray.ports, Ports) and shares):
            return ()
        usual = shares[(len(shares) - 1) // 2]
        return tuple(
            number
            for chip, number in enumerate(tray.chips)
            if ports.listed[chip] and ports.down[chip] / ports.listed[chip] - usual >= _DEAD_SHARE
        )

    def findings(self, stored: Findings) -> Findings:
        """A fault counts at its second poll. One whose reading has failed stands as it was."""
        readings, seen, result = self.readings(), set(), {}
        is_unscraped = self._config.nmxt_url and not (
            isinstance(self._errors, Errors) and self._watch.has_compared
        )
        for name in dict.fromkeys([*readings, *stored]):
            before, own = stored.get(name, ()), readings.get(name, {})
            unknown = {question for question, a in own.items() if isinstance(a, Unknown)}
            unknown |= {_TELEMETRY} if is_unscraped else set()
            lasting = [f for f in before if f.code.removeprefix("switch_") in unknown]
            for finding in self._reported_findings(name, own):
                seen.add((name, finding.key))
                if (name, finding.key) in self._seen_last or finding.key in [f.key for f in before]:
                    lasting.append(finding)
            if lasting:
                result[name] = tuple(sorted(lasting, key=lambda finding: finding.key))
        self._seen_last = {*seen}
        return result

    def _reported_findings(self, name: str, readings: Readings) -> Iterator[Finding]:
        tray = self.trays.get(name)
        for question, answer in readings.items():
            if isinstance(answer, Unknown) or not answer.is_faulty:
                continue
            verdict = Verdict.FATAL if question == "ports" else Verdict.DEGRADED
            if tray:
                what, links = self._complaint(tray, question)
                summary = f"the switch tray {name} {what}"
                action = f"Log in to {name} and run `nv show system health`."
            else:
                summary, links = f"the switch chip {name} has rising bit errors", ()
                action = "Log in to the tray that has that chip, and run `nv show system health`."
            code = f"switch_{question}"
            yield Finding(code, verdict, summary, "", answer.detail, action, Scope.FABRIC, links)

    def _complaint(self, tray: SwitchTray, question: str) -> tuple[str, tuple[int, ...]]:
        """With the rack's numbers for the chips concerned."""
        if question == "ports":
            links = self._dead_chips(tray)
            return f"has lost the ports of chip {', '.join(map(str, links))}", links
        if question == _TELEMETRY:
            units = {chip.unit for chip in self._blamed if self._places.get(chip) is tray}
            links = tuple(number for unit, number in enumerate(tray.chips, 1) if unit in units)
            chips = f"chip {', '.join(map(str, links))}" if links else "a chip"
            return f"has rising bit errors on {chips}", links
        return _COMPLAINTS[question], ()


def _down_shares(ports: Ports) -> dict[int, float]:
    """For each chip, unless its unknown ports are enough to hide its death."""
    return {
        chip: ports.down[chip] / count
        for chip, count in ports.listed.items()
        if ports.unknown[chip] / count < _DEAD_SHARE
    }
