"""Printing checks and their results for people."""

import shlex

from nvl.cli.durations import spell
from nvl.cli.render.output import Data, Styled, heading, line, moment, state, table
from nvl.common.hostlist import compress


def together(runs: list[Data]) -> Data:
    """One report of several checks' runs."""

    def by_node(key: str) -> dict[str, str]:
        found: dict[str, list[str]] = {}
        for run in runs:
            for node, text in run[key].items():
                found.setdefault(node, []).append(f"{run['check']}: " * (len(runs) > 1) + text)
        return {node: "; ".join(texts) for node, texts in found.items()}

    return {
        "results": [
            {"check": run["check"], "unit": run["unit"]} | result
            for run in runs
            for result in run["results"]
        ],
        "suspects": [*dict.fromkeys(node for run in runs for node in run["suspects"])],
        "evidence": by_node("evidence"),
        "untested": by_node("untested"),
        "problems": [f"{run['check']}: {run['problem']}" for run in runs if run["problem"]],
        "broken": any(run["broken"] for run in runs),
        "lacks_peers": any(run["lacks_peers"] for run in runs),
    }


def report(view: Data) -> None:
    rows = [
        (
            result["check"],
            result["round"],
            compress(result["nodes"]),
            state(_outcome(result)),
            _value(result),
            result["detail"],
        )
        for result in view["results"]
    ]
    table(["CHECK", "ROUND", "NODES", "RESULT", "VALUE", "DETAIL"], rows)
    if printed := next((result for result in view["results"] if result["last_lines"]), None):
        heading(f"Last lines on {compress(printed['nodes'])}")
        for text in printed["last_lines"].splitlines():
            line("  | ", text)
    if view["untested"]:
        heading("Not tested")
        alike: dict[str, list[str]] = {}
        for node, why in view["untested"].items():
            alike.setdefault(why, []).append(node)
        table([], [(compress(nodes), why) for why, nodes in alike.items()])
    if view["suspects"]:
        heading("Suspects")
        table([], [(Styled(node, "red"), view["evidence"][node]) for node in view["suspects"]])
    line()
    for problem in view["problems"]:
        line(Styled(problem, "yellow"))
    if not (view["suspects"] or view["problems"]):
        line("No suspects." if view["untested"] else "Every node has passed.")
    if view["lacks_peers"]:
        line(Styled("A number had nothing to be compared with, and clears no suspect.", "yellow"))


def _outcome(result: Data) -> str:
    return "passed" if result["passed"] else "unknown" if result["inconclusive"] else "failed"


def _value(result: Data) -> str | None:
    return None if result["value"] is None else f"{result['value']:.5g} {result['unit']}".rstrip()


def latest(results: list[Data]) -> None:
    rows = [
        (each["check"], state(each["outcome"]), _value(each), moment(each["at"]), each["detail"])
        for each in results
    ]
    table(["CHECK", "RESULT", "VALUE", "TIME", "DETAIL"], rows)


def listing(checks: list[Data]) -> None:
    def when(check: Data) -> str:
        every = f"every {spell(check['every_seconds'])}"
        occasions = [every if each == "schedule" else each for each in check["when"]]
        return ", ".join(occasions) or ("by hand" if check["configured"] else "off")

    rows = [(c["name"], c["scope"], when(c), shlex.join(c["command"])) for c in checks]
    table(["NAME", "SCOPE", "RUNS", "COMMAND"], rows)
