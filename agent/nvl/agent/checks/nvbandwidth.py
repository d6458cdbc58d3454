"""`nvbandwidth`, read from its plain output, since versions before 0.5 have no JSON."""

import re
import statistics
from collections.abc import Sequence

from nvl.agent.checks import tool
from nvl.agent.checks.verdicts import CheckBroken, NodeFailed

TESTS = ("host_to_device_memcpy_ce", "device_to_device_memcpy_read_ce")

_MATRIX = re.compile(
    r"^(?P<title>.*\(GB/s\))\n(?P<columns>(?: +\d+)+) *\n"
    r"(?P<rows>(?: ?\d+(?: +(?:\d+\.\d+|N/A))+ *\n)+)\s*SUM ",
    re.MULTILINE,
)
_WRONG_DATA = "Invalid value when checking the pattern|h_errorFlag == 0"


def check(program: str, extra: Sequence[str], tests: Sequence[str]) -> str:
    output = tool.run([tool.find(program), "-t", *tests, *extra])
    output.fail_on_gpu_fault()
    if line := output.line_with(_WRONG_DATA):
        raise NodeFailed(f"a copy arrived with wrong data: {line}")
    if output.status:
        raise output.no_result()
    parts = re.split(r"^Running (\w+)\.$", output.text, flags=re.MULTILINE)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    slowest = []
    for test in tests:
        # It exits with 0 after a test that it waives, does not know, or cannot finish.
        if not (copies := _copies(sections.get(test, ""))):
            waived = output.line_with("^Waiv") and "it may need GPUs with peer access"
            cause = output.line_with("^(ERROR|Error)") or waived or output.last_line
            raise output.no_result(f"{test} gave no bandwidth: {cause}")
        rate, place = min(copies)
        if not rate:
            raise CheckBroken(f"{test} measured nothing for {place}; is peer access off?")
        slowest.append((rate, f"{test}: the slowest is {place}, at {rate:.2f} GB/s"))
    # Host links are far slower than NVLink, so a minimum or a sum would hide one of the two.
    figure = statistics.geometric_mean(rate for rate, _ in slowest)
    return "\n".join([*(line for _, line in slowest), f"{figure:.2f}"])


def _copies(section: str) -> list[tuple[float, str]]:
    copies = []
    for matrix in _MATRIX.finditer(section):
        is_between_gpus = "GPU(row)" in matrix["title"] and "GPU(column)" in matrix["title"]
        columns = matrix["columns"].split()
        for row, *cells in map(str.split, matrix["rows"].splitlines()):
            if len(cells) != len(columns):
                return []
            for column, cell in zip(columns, cells, strict=True):
                rate = 0.0 if cell == "N/A" else float(cell)
                if not is_between_gpus:
                    copies.append((rate, f"GPU {column}"))
                elif row != column:
                    copies.append((rate, f"GPUs {row} and {column}"))
    return copies
