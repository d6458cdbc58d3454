"""The command line of `nvl-check`, and its exit status."""

import argparse
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from nvl.agent.checks import dcgm, ib_write_bw, nccl, nvbandwidth, torch_check
from nvl.agent.checks.verdicts import BROKEN, FAILED, CheckBroken, NodeFailed
from nvl.options.shipped_checks import SHIPPED

#: People see only the end of a run's output, and that must hold the whole of the cause.
_LONGEST_CAUSE = 350


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """The usual status, 2, would fail the node."""
        raise CheckBroken(f"{message}; see `{self.prog} --help`")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="nvl-check",
        description="Tests this node's hardware.",
        epilog=f"Exits with 0 if the node passes, {FAILED} if it fails, and {BROKEN} if the check "
        "itself is broken.",
    )
    commands = parser.add_subparsers(dest="name", required=True)

    def add(name: str, program: str, *aliases: str) -> argparse.ArgumentParser:
        summary, epilog = SHIPPED[name].summary, "Arguments after -- go to the program."
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        command.add_argument(
            "--program", *aliases, default=program, metavar="PATH", help="default: %(default)s"
        )
        return command

    add("dcgm", "dcgmi").add_argument(
        "--level", default="2", help="1 to 4, or names of DCGM's tests (default: %(default)s)"
    )
    add("nvbandwidth", "nvbandwidth").add_argument(
        "--test",
        action="append",
        metavar="NAME",
        help=f"a test to run; may be repeated (default: {' and '.join(nvbandwidth.TESTS)})",
    )
    add("nccl", "all_reduce_perf").add_argument(
        "--mpirun",
        default=nccl.MPIRUN,
        metavar="COMMAND",
        help="starts one process on each node (default: %(default)s)",
    )
    rdma = add("ib-write-bw", "ib_write_bw")
    rdma.add_argument(
        "--device",
        action="append",
        default=[],
        metavar="PATTERN",
        help="RDMA devices to test; may be repeated (default: the scale-out ports)",
    )
    rdma.add_argument(
        "--sysfs", type=Path, default="/sys", metavar="PATH", help="default: %(default)s"
    )
    rdma.add_argument(
        "--wait",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long to wait for the other node (default: %(default)s)",
    )
    add("torch", "python3", "--python").epilog = (
        "After --: --size N for the side of the matrices, --seconds S for the time under load, "
        "--wait S for the other nodes, and --cpu to leave the GPUs alone."
    )
    return parser


def _check(arguments: list[str]) -> str:
    """The lines that end a run that passes."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flags, extra = _parser().parse_args(arguments[:end]), arguments[end + 1 :]
    match flags.name:
        case "dcgm":
            return dcgm.check(flags.program, extra, flags.level)
        case "nvbandwidth":
            return nvbandwidth.check(flags.program, extra, flags.test or nvbandwidth.TESTS)
        case "nccl":
            return nccl.check(flags.program, extra, flags.mpirun)
        case "ib-write-bw":
            return ib_write_bw.check(flags.program, extra, flags.device, flags.sysfs, flags.wait)
        case _:
            return torch_check.check(flags.program, extra)


def _end(status: int, verdict: str, cause: object) -> NoReturn:
    print(f"{verdict}: {' '.join(str(cause).split())[:_LONGEST_CAUSE]}")
    sys.exit(status)


def main() -> None:
    try:
        print(_check(sys.argv[1:]))
    except NodeFailed as error:
        _end(FAILED, "Failed", error)
    except CheckBroken as error:
        _end(BROKEN, "The check is broken", error)
    except Exception as error:  # Python's own status, 1, would fail the node.
        if not isinstance(error, OSError | ValueError):
            traceback.print_exc()
        _end(BROKEN, "The check is broken", f"{type(error).__name__}: {error}")
