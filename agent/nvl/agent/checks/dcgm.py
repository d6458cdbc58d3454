"""`dcgmi diag`, whose JSON says "Fail" alike for a fault, a warning and a problem of set-up."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nvl.agent.checks import tool
from nvl.agent.checks.verdicts import CheckBroken, NodeFailed, first_of

# These are DCGM's DCGM_FR_* codes, which are the same in versions 3 and 4. Its severities would
# not do: a graphics process calls for a reset, and a bad library for isolation.
_HARDWARE = {
    *(4, 6, 7, 8, 52, 57, 58, 79, 80, 81, 83, 84, 85, 103, 105, 106, 118, 132),  # memory
    *(13, 14, 70, 71, 99, 119, 121),  # NVLink
    *(3, 98, 104, 107, 120),  # PCIe
    *(86, 87, 111, 113, 114, 115, 116),  # wrong data
    *(30, 50, 62, 110),  # too slow
    *(9, 42, 95, 125, 126, 128),  # InfoROM, overheating, the EUD's verdict, a reset is needed
}
#: Corrected errors and slowed clocks, with which a GPU can still work.
_WARNINGS = {5, 10, 12, 16, 40, 41, 43, 102}
#: Its tests look at the installation, and put no load on a GPU.
_DEPLOYMENT = "Deployment"


@dataclass(frozen=True)
class _Result:
    category: str
    status: str
    #: By what is wrong, its code, if it has one.
    errors: dict[str, int | None]


def check(program: str, extra: Sequence[str], level: str) -> str:
    output = tool.run([tool.find(program), "diag", "-r", level, "-j", *extra])
    results = _parse(output)
    errors = {text: code for r in results if r.status == "fail" for text, code in r.errors.items()}
    if faults := [text for text, code in errors.items() if code in _HARDWARE]:
        raise NodeFailed(first_of(faults))
    if others := [text for text, code in errors.items() if code not in _WARNINGS]:
        raise CheckBroken(f"DCGM reports a problem that may not be hardware: {first_of(others)}")
    if output.status and not errors:
        raise output.no_result("its report names no failure")
    on_gpus = [r for r in results if r.category != _DEPLOYMENT]
    if all(r.status == "skip" for r in on_gpus or results):
        raise CheckBroken("DCGM skipped every test of the GPUs; check that it supports this model")
    if errors:
        return f"DCGM passed, with a warning: {first_of(list(errors))}"
    return "DCGM passed."


def _parse(output: tool.Output) -> list[_Result]:
    start = re.search(r"^\{", output.text, re.MULTILINE)
    if not start:
        raise output.no_result()
    try:
        document, _ = json.JSONDecoder().raw_decode(output.text, start.start())
        results = [r for run in document.get("iterations", [document]) for r in _results(run)]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise output.no_result("its JSON is cut short, or of an unknown form") from None
    if unknown := {r.status for r in results} - {"pass", "skip", "fail", "warn"}:
        raise output.no_result(f"it reports the unknown status {min(unknown)!r}")
    return results


def _results(run: dict[str, Any]) -> Iterator[_Result]:
    report = run.get("DCGM Diagnostic") or run["DCGM GPU Diagnostic"]
    if "runtime_error" in report:
        raise CheckBroken(f"DCGM could not run: {report['runtime_error']}")
    # Version 3 leaves a null in a list for each test or GPU that did not run.
    for category in filter(None, report["test_categories"]):
        for test in filter(None, category["tests"]):
            told: set[str] = set()
            # Version 4's summary repeats each GPU's errors, and adds those that are no GPU's.
            for result in filter(None, [*test.get("results", []), test.get("test_summary")]):
                gpu = result.get("entity_id", result.get("gpu_id", result.get("gpu_ids")))
                group = result.get("entity_group", "GPU")
                place = test["name"] if gpu is None else f"{test['name']} on {group} {gpu}"
                said = _errors(result)
                errors = {
                    f"{place}: {text}": code
                    for text, code in said.items()
                    if gpu is not None or text not in told
                }
                status = result["status"].lower()
                if status == "fail":
                    told.update(said)
                yield _Result(category["category"], status, errors)


def _errors(result: dict[str, Any]) -> dict[str, int | None]:
    warnings = result.get("warnings") or "no reason is given"
    if isinstance(warnings, str):  # before version 3.3
        return {warnings: result.get("error_id")}
    # In the deployment tests of version 3.3, the text's key is "warnings".
    return {w.get("warning") or w["warnings"]: w.get("error_id") for w in filter(None, warnings)}
