"""The picture that `nvlctl topology` draws: a row for each rack, a cell for each tray."""

import string

from nvl.cli.render.output import Data, Styled, count, line, table
from nvl.common.hostlist import compress

_JOB_COLOURS = ("cyan", "green", "magenta", "blue")
MARKS = {"failed": ("X", "red"), "unknown": ("?", "yellow"), "degraded": ("~", "yellow")}
_LEGEND = (
    "A member  a spare  + lent  . free  - reserved  X failed  ? unknown  ~ degraded  = drained"
)
#: An idle node that can take no work, and has no other mark that says so.
UNAVAILABLE = "_"
#: An outside scheduler has given the node to several jobs.
_UNUSABLE = ("failed", "unknown")
SHARED = "&"


def draw(topology: Data, indent: str = "") -> None:
    racks = topology["racks"]
    if not racks and not topology["unplaced"]:
        line("No agent has reported yet.")
        return
    nodes = [node for rack in racks for node in rack["nodes"]]
    jobs = dict.fromkeys(node["job"] for node in nodes if node["job"])
    numbers = {job: number for number, job in enumerate(jobs)}
    rows = [_row(rack["nodes"]) for rack in racks]
    trays = range(max(map(len, rows), default=0))
    table(
        ["RACK", *(f"{tray + 1:<2}" for tray in trays), "GPUS"],
        [
            (rack["name"], *(_cell(row.get(tray), numbers) for tray in trays), rack["gpus"])
            for rack, row in zip(racks, rows, strict=True)
        ],
        indent,
        gap=" ",
    )
    line()
    shared = [node for node in nodes if _is_shared(node)]
    more = f"  {UNAVAILABLE} unavailable" * any(map(_is_unavailable, nodes))
    line(indent, _LEGEND, more, f"  {SHARED} shared" * bool(shared))
    for job, number in numbers.items():
        line(indent, Styled(_letters(number), _colour(number)), " ", job)
    for node in shared:
        line(indent, f"{node['name']} has {', '.join(node['jobs'])}")
    for rack in (rack for rack in racks if rack["fault"]):
        line(indent, Styled(f"{rack['name']} is out of service: {rack['fault']}", "red"))
    for rack in racks:
        if len(parts := domains(rack)) > 1:
            listed = "; ".join(map(compress, parts.values()))
            line(indent, f"{rack['name']} has {len(parts)} NVLink domains: {listed}")
    if unplaced := [node["name"] for node in topology["unplaced"]]:
        line(indent, f"{count(len(unplaced), 'node')} in no known rack: {compress(unplaced)}")


def domains(rack: Data) -> dict[str, list[str]]:
    """By NVLink domain, the names of the nodes that are known to be in it."""
    found: dict[str, list[str]] = {}
    for node in filter(lambda node: node["domain"], rack["nodes"]):
        found.setdefault(node["domain"], []).append(node["name"])
    return found


def strip(nodes: list[Data], numbers: dict[str, int]) -> list[Styled]:
    """One character for each tray. Trouble hides the job, and letters repeat."""
    cells = []
    for node in _row(nodes).values():
        is_known = node is None or node["job"] is None or node["job"] in numbers
        cell = _cell(node, numbers) if is_known else Styled("*")
        cells.append(cell._replace(text=cell.text[-1]))
    return cells


def letter(number: int) -> Styled:
    """What stands for a job in a `strip`."""
    return Styled(_letters(number)[-1], _colour(number))


def _row(nodes: list[Data]) -> dict[int, Data | None]:
    """By position, with gaps for missing trays, where the hardware tells positions apart."""
    by_tray = {node["tray"]: node for node in nodes}
    if None in by_tray or len(by_tray) < len(nodes) or max(by_tray) > 2 * len(nodes) + 18:
        return dict(enumerate(nodes))
    return {tray: by_tray.get(tray) for tray in range(max(by_tray) + 1)}


def _cell(node: Data | None, numbers: dict[str, int]) -> Styled:
    if node is None:
        return Styled(" ")
    mark, colour = MARKS.get(node["health"], ("", None))
    mark += "=" * bool(node["holds"]) + "+" * bool(node["lent_to"])
    mark = SHARED * _is_shared(node) + mark + UNAVAILABLE * _is_unavailable(node)
    if node["job"] is None:
        return Styled(mark or ("-" if node["kept_for"] else "."), colour)
    letters = _letters(numbers[node["job"]])
    is_member = bool(node["job"]) and not is_spare(node)
    text = letters if is_member else letters.lower()
    return Styled(text + mark, colour or _colour(numbers[node["job"]]), bold=is_member)


def _is_unavailable(node: Data) -> bool:
    is_marked = node["job"] or node["holds"] or node["health"] in ("failed", "unknown")
    return not (is_free(node) or is_marked)


def is_free(node: Data) -> bool:
    """To whichever scheduler has its rack."""
    codes = {*node["reason_codes"]} - {"degraded", "chosen_last"}
    return bool(node["schedulable"]) or codes == {"outside_scheduler"}


def _is_shared(node: Data) -> bool:
    return len(node["jobs"]) > 1 and not node["lent_to"]


def _letters(number: int) -> str:
    """A to Z, then AA and on, without the X that marks a failure."""
    alphabet = string.ascii_uppercase.replace("X", "")
    rest, last = divmod(number, len(alphabet))
    return (_letters(rest - 1) if rest else "") + alphabet[last]


def _colour(number: int) -> str:
    return _JOB_COLOURS[number % len(_JOB_COLOURS)]


def is_spare(node: Data) -> bool:
    """A member has no rank either, while the controller lacks a current record of its job."""
    runs_own_job = node["busy"] and not (node["lent_to"] or node["schedulable"])
    # An outside scheduler's job keeps a node that it cannot use.
    is_out = node["scheduler"] != "nvlctl" and (node["holds"] or node["health"] in _UNUSABLE)
    return bool(node["job"]) and node["rank"] is None and not (runs_own_job or is_out)


def lacking(missing_trays: list[int]) -> str:
    """They are numbered from 1, as the map's columns are."""
    numbers = ", ".join(str(tray + 1) for tray in missing_trays)
    return f"tray{'s' * (len(missing_trays) > 1)} {numbers}"
