"""`nvlctl run`: run a command inside a Slurm allocation, with its other nodes as spares."""

import hashlib
import os
import shlex
import sys
import uuid
from typing import Annotated

import typer

from nvl.cli.arguments import examples
from nvl.cli.commands import job_flags
from nvl.cli.slurm import calls
from nvl.cli.slurm.driver import Driver
from nvl.common.errors import BadInput
from nvl.common.nvl72 import TRAYS_PER_RACK
from nvl.common.text import is_utf8
from nvl.options import messages
from nvl.options.spec import BadOption, JobSpec, Recovery, check_spec

app = typer.Typer()

_SPARES = 2
_MAX_SHOWN_LENGTH = 4096


@app.command(
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "nvlctl run --nodes 16 -- torchrun train.py",
        "nvlctl run --nodes 32 --slice 16 --recovery in-place --warm-spares -- "
        "python -m nvl.trainer train.py",
    ),
)
def run(
    command: job_flags.Command,
    nodes: Annotated[int, typer.Option(help="How many of the allocation's nodes run the command.")],
    slice_size: job_flags.SliceSize = None,
    recovery: job_flags.RecoveryKind = Recovery.RESTART,
    warm_spares: job_flags.WarmSpares = False,
    degradable: job_flags.Degradable = False,
    tensor_parallel: job_flags.TensorParallel = None,
    retries: job_flags.Retries = 0,
    warning_signal: job_flags.WarningSignal = "",
    srun_flag: Annotated[
        list[str] | None,
        typer.Option(metavar="FLAG", help="A further flag for srun. May be repeated."),
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(
            metavar="PROGRAM",
            help="A Python that has nvlctl, on the nodes or in their container. Default: this one.",
        ),
    ] = None,
) -> None:
    """Run a command in a Slurm allocation, in place of srun. Its other nodes are the spares."""
    workers = os.environ.get("PET_NPROC_PER_NODE")
    directory = os.getcwd()
    spec = JobSpec(
        name="run",
        user="",
        nodes=nodes,
        command=_as_shown(command),
        slice_size=slice_size,
        recovery=recovery,
        warm_spares=warm_spares,
        degradable=degradable,
        tensor_parallel=tensor_parallel,
        retries=retries,
        warning_signal=warning_signal,
        directory=directory if is_utf8(directory) else "/",
        # The rest of the environment goes with srun. The agent's default must not override this.
        environment={"PET_NPROC_PER_NODE": workers[:20]} if workers and is_utf8(workers) else {},
    )
    try:
        check_spec(spec)
    except BadOption as error:
        raise BadInput(str(error)) from None
    advice = f"submit it with `sbatch {_sbatch_flags(spec)}`"
    number, allocated = (os.environ.get(f"SLURM_JOB_{name}", "") for name in ("ID", "NUM_NODES"))
    if not number.isdecimal():
        raise BadInput(f"this is not inside a Slurm allocation; put it in a script, and {advice}")
    if allocated.isdecimal() and int(allocated) < nodes:
        raise BadInput(f"job {number} has {allocated} nodes, and {nodes} are wanted; {advice}")
    driver = Driver(calls.connect(), f"slurm/{number}")
    options = messages.to_request(spec, uuid.uuid4().hex)
    try:
        status = driver.run(options, command, python or sys.executable, srun_flag or ())
    except BadInput as error:
        raise BadInput(f"{error}; {advice}") from None
    sys.stdout.flush()
    # A call to the controller may still be waiting, in a thread that cannot be stopped.
    os._exit(status)


def _as_shown(command: list[str]) -> tuple[str, ...]:
    """The controller only shows the command, and recognises it after a requeue."""
    whole = shlex.join(command)
    if len(whole) <= _MAX_SHOWN_LENGTH:
        return tuple(command)
    return whole[: _MAX_SHOWN_LENGTH // 2], "...", hashlib.sha256(whole.encode()).hexdigest()


def _sbatch_flags(spec: JobSpec) -> str:
    size = spec.slice_size or (spec.nodes if spec.nodes <= TRAYS_PER_RACK else 16)
    segment = max(size, min(size + _SPARES, TRAYS_PER_RACK))
    total = -(-spec.nodes // size) * segment
    return f"--nodes={total}{f' --segment={segment}' * (total > segment)} --exclusive --no-kill"
