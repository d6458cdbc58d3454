"""Reading a sketch, which is a cluster as counts of nodes. docs/planning.md has the format."""

import difflib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nvl.common.errors import BadInput
from nvl.common.text import read_text, shorten
from nvl.planning import json_input

VERSION = 1
MAX_BYTES = 64 * 2**20
MAX_NODES = 2**20
MAX_RACKS = 2**17
MAX_COST_PER_NODE = 1e12
#: Why a node that is in a rack may not count among its healthy ones.
OUT_OF_SERVICE = ("failed", "unknown", "drained", "slurm")


class Part(NamedTuple):
    rack: str
    nodes: int
    spares: int


class SketchedJob(NamedTuple):
    name: str
    slices: tuple[Part, ...]
    restartable: bool
    cost_per_node: float


@dataclass
class Sketch:
    #: By rack: its healthy nodes, and those of them that no job has.
    healthy: dict[str, int] = field(default_factory=dict)
    free: dict[str, int] = field(default_factory=dict)
    #: By rack, how many of the free nodes are degraded.
    degraded: dict[str, int] = field(default_factory=dict)
    #: By rack and cause, its other nodes.
    out_of_service: dict[str, dict[str, int]] = field(default_factory=dict)
    jobs: list[SketchedJob] = field(default_factory=list)
    #: The keys that mean nothing here, each with the first place that has it.
    ignored: dict[str, str] = field(default_factory=dict)

    def rack_size(self, rack: str) -> int:
        return self.healthy[rack] + sum(self.out_of_service.get(rack, {}).values())


def read_sketch(path: Path) -> Sketch:
    text = read_text(path, MAX_BYTES)
    try:
        return _Reader().read(json_input.parse(text))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


class _Reader:
    def __init__(self) -> None:
        self._sketch = Sketch()

    def read(self, document: Any) -> Sketch:
        sketch = self._sketch
        keys = ("racks", "jobs", "version", "degraded", "out_of_service")
        top = self._record(document, "the sketch", keys, required=1)
        if (version := _count(top.get("version", VERSION), "version")) != VERSION:
            raise BadInput(f"version: this nvlctl reads version {VERSION}, not {version}")
        racks = _expect(top["racks"], dict, "racks")
        if len(racks) > MAX_RACKS:
            raise BadInput(f"racks: there are {len(racks):,}, over the limit of {MAX_RACKS:,}")
        sketch.healthy = {rack: _count(n, f"racks.{rack[:80]}") for rack, n in racks.items()}
        sketch.free = dict(sketch.healthy)
        for rack, causes, place in self._by_rack(top, "out_of_service"):
            counts = self._record(causes, place, OUT_OF_SERVICE, required=0).items()
            sketch.out_of_service[rack] = {why: _count(n, f"{place}.{why}") for why, n in counts}
        if (total := sum(map(sketch.rack_size, racks))) > MAX_NODES:
            raise BadInput(f"racks: they have {total:,} nodes, over the limit of {MAX_NODES:,}")

        names: dict[str, int] = {}
        for index, entry in enumerate(_expect(top.get("jobs", []), list, "jobs")):
            job = self._job(entry, f"jobs[{index}]")
            if (first := names.setdefault(job.name, index)) != index:
                raise BadInput(
                    f"jobs[{index}].name: jobs[{first}] is named {_shown(job.name)} too; rename "
                    "one of them"
                )
            sketch.jobs.append(job)
        for rack, value, place in self._by_rack(top, "degraded"):
            sketch.degraded[rack] = count = _count(value, place)
            if count > sketch.free[rack]:
                raise BadInput(f"{place}: {count} is more than its {sketch.free[rack]} free nodes")
        return sketch

    def _job(self, value: Any, place: str) -> SketchedJob:
        keys = ("name", "slices", "restartable", "preemptible", "cost_per_node")
        job = self._record(value, place, keys, required=2)
        name = _name(job["name"], f"{place}.name")
        slices = _expect(job["slices"], list, f"{place}.slices")
        if not slices:
            raise BadInput(f"{place}.slices: the job {_shown(name)} needs at least one slice")
        parts = tuple(self._part(s, f"{place}.slices[{n}]", name) for n, s in enumerate(slices))
        flags = [_expect(job[key], bool, f"{place}.{key}") for key in keys[2:4] if key in job]
        cost = job.get("cost_per_node", 1)
        if type(cost) not in (int, float) or not 0 <= cost <= MAX_COST_PER_NODE:
            limits = f"from 0 to {MAX_COST_PER_NODE:g}"
            raise BadInput(f"{place}.cost_per_node: must be {limits}, not {_shown(cost)}")
        return SketchedJob(name, parts, any(flags), cost)

    def _part(self, value: Any, place: str, job: str) -> Part:
        sketch = self._sketch
        part = self._record(value, place, ("rack", "nodes", "spares"), required=2)
        rack = self._rack(part["rack"], f"{place}.rack")
        nodes = _count(part["nodes"], f"{place}.nodes", least=1)
        spares = _count(part["spares"], f"{place}.spares") if "spares" in part else 0
        sketch.free[rack] -= nodes + spares
        if sketch.free[rack] < 0:
            healthy = sketch.healthy[rack]
            raise BadInput(
                f"{place}: with the job {_shown(job)}, the jobs in rack {_shown(rack)} exceed its "
                f"nodes: they use {healthy - sketch.free[rack]}, and it has {healthy}"
            )
        return Part(rack, nodes, spares)

    def _rack(self, value: Any, place: str) -> str:
        if (rack := _name(value, place)) not in self._sketch.healthy:
            raise BadInput(f'{place}: unknown rack {_shown(rack)}; list it under "racks"')
        return rack

    def _by_rack(self, top: dict[str, Any], key: str) -> list[tuple[str, Any, str]]:
        entries = _expect(top.get(key, {}), dict, key).items()
        return [(self._rack(rack, key), value, f"{key}.{rack[:80]}") for rack, value in entries]

    def _record(
        self, value: Any, place: str, keys: tuple[str, ...], required: int
    ) -> dict[str, Any]:
        """The known keys that are not null. The first `required` of them must be there."""
        record = {}
        for written, item in _expect(value, dict, place).items():
            key = written if written in keys else json_input.plain_key(written)
            if key in record:
                raise BadInput(f"{place}: has the key {_shown(key)} twice")
            if key not in keys:
                self._ignore(key, place, keys)
            elif item is not None:
                record[key] = item
        for key in keys[:required]:
            if key not in record:
                raise BadInput(f'{place}: lacks "{key}"')
        return record

    def _ignore(self, key: str, place: str, keys: tuple[str, ...]) -> None:
        """A misspelt key would change the answer, so it is refused. Others may be notes."""
        if key not in self._sketch.ignored:
            if near := difflib.get_close_matches(key[:80], keys, 1, 0.75):
                raise BadInput(f'{place}: unknown key {_shown(key)}; did you mean "{near[0]}"?')
            self._sketch.ignored[key] = place


_KINDS = {dict: "an object", list: "a list", bool: "true or false"}


def _expect(value: Any, kind: type, place: str) -> Any:
    if not isinstance(value, kind):
        raise BadInput(f"{place}: must be {_KINDS[kind]}, not {_shown(value)}")
    return value


def _name(value: Any, place: str) -> str:
    """A rack called 7 is a string as a key, and is easily written as a number elsewhere."""
    if type(value) not in (str, int) or value == "":
        raise BadInput(f"{place}: must be a name, not {_shown(value)}")
    return str(value)


def _count(value: Any, place: str, least: int = 0) -> int:
    if isinstance(value, str) and value.isdecimal() and len(value) < 10:
        value = int(value)
    if type(value) is not int and not (type(value) is float and value.is_integer()):
        raise BadInput(f"{place}: must be a whole number, not {_shown(value)}")
    if value < 0:
        raise BadInput(f"{place}: a count cannot be negative, and this is {_shown(value)}")
    if not least <= value <= MAX_NODES:
        raise BadInput(f"{place}: must be from {least} to {MAX_NODES:,}, not {_shown(value)}")
    return int(value)


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return _KINDS[type(value)]
    return shorten(json.dumps(value, ensure_ascii=False), 80)
