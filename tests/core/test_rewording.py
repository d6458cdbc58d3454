import subprocess
import sys
from pathlib import Path


def happenings(*flags):
    command = [sys.executable, "-m", "tests.core.rewording", *flags]
    root = Path(__file__).parents[2]
    return subprocess.check_output(command, cwd=root, text=True).splitlines()


def test_the_scenarios_go_the_same_way_with_every_message_reworded():
    *usual, message = happenings()
    *reworded, other_message = happenings("--reword")
    assert message != other_message
    assert reworded == usual
