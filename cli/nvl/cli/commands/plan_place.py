"""`nvlctl plan place`: show where a job would go in a sketch or snapshot of a cluster."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from nvl.cli.arguments import examples
from nvl.cli.render.output import Data, Format, Output, count, emit, heading, line, note, table
from nvl.planning.placement import what_if
from nvl.planning.placement.sketch import read_sketch
from nvl.planning.placement.what_if import Answer

MAX_COUNT = 2**20

app = typer.Typer()


@app.command(
    epilog=examples(
        "nvlctl plan place --cluster sketch.json --nodes 64",
        "nvlctl plan place --cluster sketch.json --nodes 32 --slice 16 --defrag -o json",
    )
)
def place(
    cluster: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="The output of `nvlctl snapshot`, or a sketch of a cluster in that form.",
        ),
    ],
    nodes: Annotated[int, typer.Option(min=1, max=MAX_COUNT, help="How many nodes the job needs.")],
    size: Annotated[
        int | None,
        typer.Option(
            "--slice",
            min=1,
            max=MAX_COUNT,
            help="How many nodes must share a rack. Default: all of them if they fit in one "
            "rack, otherwise 16.",
        ),
    ] = None,
    spares: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=MAX_COUNT,
            help="How many spare nodes each slice should have. Default: 2 for a slice of 16 "
            "nodes or more, otherwise 0.",
        ),
    ] = None,
    defrag: Annotated[
        bool, typer.Option("--defrag", help="Move restartable jobs if that makes room.")
    ] = False,
    thorough: Annotated[
        bool,
        typer.Option(
            "--thorough",
            help="Like --defrag, but spend some seconds searching for the cheapest moves.",
        ),
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Show where a job would go, or why it would wait."""
    # Nothing here makes cycles, so the collector would only walk a large sketch again and again.
    gc.disable()
    try:
        sketch = read_sketch(cluster)
        for key, where in list(sketch.ignored.items())[:5]:
            note(f"{cluster}: {where}: ignored the key {key[:80]!r}")
        request = what_if.with_defaults(sketch, nodes, size, spares)
        answer = what_if.try_job(sketch, request, defrag=defrag or thorough, thorough=thorough)
    finally:
        gc.enable()
    emit(output, _view(answer), _draw)


def _view(answer: Answer) -> Data:
    search = answer.search
    return {
        "feasible": bool(answer.slices),
        "reason": _reason(answer),
        "slices": [part._asdict() for part in answer.slices],
        "moves": [
            {"job": move.job, "nodes": move.nodes, "from": move.sources, "to": move.targets}
            for move in answer.moves
        ],
        "cost": search.plan.cost if search and search.plan else 0,
        "proven_best": search.proven if search else True,
        "planning_seconds": answer.seconds,
    }


def _reason(answer: Answer) -> str:
    search = answer.search
    if not answer.slices:
        if search is None:
            return answer.obstacle
        if search.proven:
            return f"{answer.obstacle} No moves of restartable jobs would make room."
        return (
            f"{answer.obstacle} The search reached its limit without finding moves that make room."
        )
    names = list(dict.fromkeys(part.rack for part in answer.slices))
    text = f"fits in {', '.join(names) if len(names) <= 4 else count(len(names), 'rack')}"
    if not search or not search.plan:
        return text
    nodes = count(sum(move.nodes for move in answer.moves), "node")
    text += f" after moving {count(len(answer.moves), 'job')} ({nodes})"
    if search.proven:
        return f"{text}; no plan is cheaper"
    return f"{text}; it costs {search.plan.cost:,.6g}, and no plan is below {search.bound:,.6g}"


def _draw(view: Data) -> None:
    line("Yes: it " if view["feasible"] else "No: ", view["reason"])
    if view["moves"]:
        heading("Moves")
        table(
            ["JOB", "NODES", "FROM", "TO"],
            [(m["job"], m["nodes"], ",".join(m["from"]), ",".join(m["to"])) for m in view["moves"]],
        )
    if view["slices"]:
        heading("Slices, in rank order")
        table(["RACK", "NODES", "SPARES"], [list(part.values()) for part in view["slices"]])
