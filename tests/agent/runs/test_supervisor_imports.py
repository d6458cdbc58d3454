"""Python's start-up is most of what a run's start costs, so the supervisor imports little."""

import subprocess
import sys

from nvl.agent.runs.waiting_supervisor import SUPERVISOR


def test_the_supervisor_imports_nothing_slow():
    program = "import sys; sys.path.append(sys.argv[1]); import nvl.agent.runs.supervisor"
    root = SUPERVISOR.rsplit("/", 4)[0]
    command = [sys.executable, "-I", "-S", "-c", f"{program}; print(*sys.modules)", root]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "nvl.agent.runs.spawn" in loaded
    assert {"typing", "dataclasses", "json", "pathlib", "re", "socket"}.isdisjoint(loaded)
