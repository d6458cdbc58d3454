"""Programs that stand in for the tools, and `nvl-check` as a real process."""

import os
import subprocess
from dataclasses import dataclass

from tests.support.free_ports import free_port
from tests.support.lab import BIN


@dataclass
class Ended:
    status: int
    lines: list[str]

    @property
    def figure(self):
        assert self.status == 0, self.lines
        return float(self.lines[-1])

    @property
    def failure(self):
        assert self.status == 1, self.lines
        assert self.lines[-1].startswith("Failed: ")
        return self.lines[-1]

    @property
    def breakage(self):
        assert self.status == 125, self.lines
        assert self.lines[-1].startswith("The check is broken: ")
        return self.lines[-1]


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def printing(folder, output, status=0):
    """A program that leaves its arguments in the file `arguments`."""
    (folder / "output").write_bytes(output if isinstance(output, bytes) else output.encode())
    script = f"""#!/bin/sh
printf '%s\\n' "$*" > {folder}/arguments
cat {folder}/output
exit {status}
"""
    return write_program(folder / "tool", script)


def start(*arguments, **variables):
    return subprocess.Popen(
        [BIN / "nvl-check", *map(str, arguments)],
        env={"PATH": os.defpath} | {name: str(value) for name, value in variables.items()},
        cwd="/",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=180)
    finally:
        process.kill()
    return Ended(process.returncode, output.splitlines())


def check(*arguments, **variables):
    return finish(start(*arguments, **variables))


def pair_variables():
    return {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


def check_pair(arguments_0, arguments_1, **variables):
    variables |= pair_variables()
    second = start(*arguments_1, NODE_RANK=1, NVL_NODE="n1", **variables)
    first = start(*arguments_0, NODE_RANK=0, NVL_NODE="n0", **variables)
    return finish(first), finish(second)
