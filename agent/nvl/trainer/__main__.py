"""`python -m nvl.trainer train.py`: the command of a job that has one process a GPU."""

import argparse
import os
import sys

from nvl.trainer.errors import TrainerError, say
from nvl.trainer.launcher import Launcher
from nvl.trainer.membership import MembershipFile, own_node


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m nvl.trainer", description="Run a script once for each of this node's GPUs."
    )
    parser.add_argument(
        "--grace-seconds",
        type=float,
        default=10,
        help="how long nvlctl has to take a dead worker's GPU away, before the node's others stop",
    )
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not (path := os.environ.get("NVL_MEMBERSHIP")):
        parser.error("NVL_MEMBERSHIP is not set; outside nvlctl, use python or torchrun")
    command = [options.script, *options.arguments]
    try:
        return Launcher(command, MembershipFile(path), own_node(), options.grace_seconds).run()
    except TrainerError as error:
        say(str(error))
        return 1


sys.exit(main())
