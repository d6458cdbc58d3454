"""Running torch_script.py with a Python that has torch, which the agent's own does not."""

import re
from collections.abc import Sequence
from pathlib import Path

from nvl.agent.checks import tool
from nvl.agent.checks.verdicts import CheckBroken, NodeFailed

_SCRIPT = Path(__file__).with_name("torch_script.py")


def check(python: str, arguments: Sequence[str]) -> str:
    # Run by its path, it would have this folder's modules in front of those that torch imports.
    with _SCRIPT.open("rb") as script:
        output = tool.run([tool.find(python, "--python"), "-u", "-", *arguments], script)
    output.fail_on_gpu_fault()
    if line := output.line_with("^wrong: "):
        raise NodeFailed(line.removeprefix("wrong: "))
    if output.line_with("No module named 'torch'"):
        raise CheckBroken(f"{python} has no torch; name a Python that has it with --python PATH")
    result = re.search(r"^result: (\w+) (\d+\.\d+)$", output.text, re.MULTILINE)
    if output.status or not result:
        raise output.no_result(
            output.line_with(r"^(\[rank\d+\]: )?[\w.]+Error: ") or output.last_line
        )
    return f"digest: {result[1]}\n{result[2]}"
