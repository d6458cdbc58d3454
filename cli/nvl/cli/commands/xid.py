"""`nvlctl xid explain`: judge the errors in a saved kernel log, as the agent would."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Annotated

import typer

from nvl.agent.findings import Finding, Scope, Verdict
from nvl.agent.kernel.xid import Scanner
from nvl.cli.arguments import examples
from nvl.cli.files import saved_logs
from nvl.cli.files.streams import STDIN, open_input
from nvl.cli.render.output import Data, Format, Output, count, emit_array, line, note, state, table
from nvl.common.text import decode_stream

app = typer.Typer()

_MAX_KINDS = 1000


@app.command(epilog=examples("dmesg | nvlctl xid explain", "nvlctl xid explain kern.log -o json"))
def explain(
    file: Annotated[
        Path | None,
        typer.Argument(
            help="A log from dmesg, journalctl or /dev/kmsg, as text or JSON. Default: standard "
            "input."
        ),
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Name each GPU, NVLink, NIC, PCIe and memory error in a kernel log, and say what to do."""
    with open_input(file or STDIN) as stream:
        found = findings(decode_stream(stream))
        if output is Format.JSON:
            emit_array(json.dumps(_entry(*each)) for each in found)
        else:
            _print_summary(found)


def findings(text: IO[str]) -> Iterator[tuple[int, Finding]]:
    """Each with its line's number."""
    scanner = Scanner()
    for number, message in saved_logs.messages(text):
        if finding := scanner.take(message):
            yield number, finding


def _entry(number: int, finding: Finding) -> Data:
    kind, _, code = finding.code.rpartition("_")
    return {
        "kind": kind if code.isdigit() else finding.code,
        "code": int(code) if code.isdigit() else None,
        "pci": finding.pci,
        "verdict": finding.verdict.name.lower(),
        "drains": finding.drains,
        "action": finding.action,
        "summary": finding.summary,
        "links": finding.links,
        "line": number,
    }


def _print_summary(found: Iterable[tuple[int, Finding]]) -> None:
    """A row for each different finding. Past the bound, only the worst kinds are kept apart."""
    rows: dict[tuple[str, str, Verdict], tuple[int, int, Finding]] = {}
    others = 0
    for number, finding in found:
        key = finding.summary, finding.pci, finding.verdict
        room = _MAX_KINDS * (2 if finding.verdict is Verdict.FATAL else 1)
        if key in rows or len(rows) < room:
            first, lines, _ = rows.get(key, (number, 0, finding))
            rows[key] = first, lines + 1, finding
        else:
            others += 1
    if not rows:
        note("The log holds no Xid, SXid, lost GPU or other hardware error.")
        return
    table(
        ["LINE", "TIMES", "PCI", "VERDICT", "WHAT"],
        [
            (n, times, f.pci or "-", state(f.verdict.name.lower()), f.summary)
            for n, times, f in rows.values()
        ],
    )
    if others:
        line(f"And {count(others, 'line')} of other kinds; -o json lists every one.")
    # The first of the worst is likeliest to be the cause. A request for a reset only follows one.
    worst = max(
        (f for _, _, f in rows.values()), key=lambda f: (f.verdict, f.scope is not Scope.RECOVERY)
    )
    line()
    where = f" on {worst.pci}" if worst.pci else ""
    line(f"What to do, for {worst.summary}{where}:")
    line(f"  {worst.action}")
    if (worst.scope, worst.verdict) == (Scope.FABRIC, Verdict.FATAL):
        line("  If other nodes of the rack logged the same link, check its switch instead.")
