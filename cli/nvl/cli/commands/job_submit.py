"""`nvlctl job submit` and `nvlctl job wait`."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from nvl.cli.arguments import DryRun, connect, duration, examples
from nvl.cli.commands import job_checks, job_file, job_filters, job_flags, job_shells
from nvl.cli.render import job_views, logs
from nvl.cli.render.output import Format, Output, emit, note, plain
from nvl.client import Client
from nvl.common.errors import BadInput, NvlError, Unreachable
from nvl.options import messages
from nvl.options.spec import JobSpec, Recovery
from nvl.proto.v1 import operator_pb2 as pb

app = typer.Typer()

#: The members of an interactive job only hold their nodes.
_HOLD = ("sleep", "infinity")


@app.command(
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "nvlctl job submit --name pretrain --nodes 32 --slice 16 -- torchrun train.py",
        "nvlctl job submit --name check --nodes 2 --wait --env NCCL_DEBUG=INFO -- ./check.sh",
        "nvlctl job submit --file pretrain.toml --nodes 64 --output 'logs/%x.%t.log'",
    ),
)
def submit(
    context: typer.Context,
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="COMMAND", help="The command to run, after --. No shell reads it."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            help="The job's name, which no other unfinished job may have. "
            "Required, except with --interactive."
        ),
    ] = None,
    nodes: Annotated[
        int | None,
        typer.Option(
            help="How many nodes to use. Each runs the command once. "
            "Required, except with --interactive."
        ),
    ] = None,
    slice_size: job_flags.SliceSize = None,
    spares: job_flags.Spares = None,
    racks: job_flags.Racks = None,
    nodelist: job_flags.Nodelist = None,
    exclude: job_flags.Exclude = None,
    priority: job_flags.Priority = 0,
    after: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="Start once these jobs have succeeded. If one does not, this is cancelled.",
        ),
    ] = None,
    restartable: job_flags.Restartable = False,
    preemptible: Annotated[
        bool,
        typer.Option(
            "--preemptible",
            help="Let the job borrow idle nodes, and be preempted when they are needed. "
            "Implies --restartable.",
        ),
    ] = False,
    time_limit_seconds: Annotated[
        float | None, duration("--time", "End the job after it has run this long.")
    ] = None,
    warning_signal: job_flags.WarningSignal = "",
    recovery: job_flags.RecoveryKind = Recovery.RESTART,
    warm_spares: job_flags.WarmSpares = False,
    degradable: job_flags.Degradable = False,
    tensor_parallel: job_flags.TensorParallel = None,
    retries: job_flags.Retries = 0,
    memory_bytes: job_flags.Memory = None,
    chdir: job_flags.Chdir = None,
    env: job_flags.Env = None,
    image: job_flags.Image = "",
    output_pattern: job_flags.OutputPattern = "",
    interactive: Annotated[
        bool,
        typer.Option(
            "--interactive",
            help="Give a prompt, or run COMMAND, on the job's first node. The job ends with it.",
        ),
    ] = False,
    file: Annotated[
        Path | None,
        typer.Option(
            "--file",
            "-f",
            is_eager=True,
            callback=job_file.use_as_defaults,
            help="A TOML job file. Its keys are these flags and `command`. Flags override it.",
        ),
    ] = None,
    wait: Annotated[
        bool,
        typer.Option(
            "--wait",
            help="Print the job's output until it ends. Exit with 0 if it succeeded, or else 1.",
        ),
    ] = False,
    dry_run: DryRun = False,
    output: job_flags.ShortOutput = Format.TABLE,
) -> None:
    """Submit a job. Its command runs as you, once on each of its nodes."""
    output, output_pattern = job_flags.format_and_pattern(output, output_pattern)
    if interactive:
        name = f"shell-{os.urandom(3).hex()}" if name is None else name
        # The shells on its other nodes outlive a node that fails.
        nodes, recovery = 1 if nodes is None else nodes, Recovery.IN_PLACE
        output_pattern = output_pattern or "/dev/null"
    if name is None or nodes is None:
        raise BadInput(f"the option {'--name' if name is None else '--nodes'} is missing")
    additions = [f"{key}={value}" for key, value in context.meta.get("env", {}).items()]
    spec = JobSpec(
        name=name,
        user="",
        nodes=nodes,
        command=_HOLD if interactive else tuple(command or ()),
        slice_size=slice_size,
        spares=spares,
        priority=priority,
        restartable=restartable,
        preemptible=preemptible,
        retries=retries,
        time_limit_seconds=time_limit_seconds,
        warning_signal=warning_signal,
        recovery=recovery,
        degradable=degradable,
        tensor_parallel=tensor_parallel,
        warm_spares=warm_spares,
        image=image,
        output_pattern=output_pattern,
        memory_bytes=memory_bytes,
        after=tuple(job_filters.words("--after", after)),
        interactive=interactive,
    )
    spec = job_flags.completed(spec, chdir, additions + (env or []), racks, nodelist, exclude)
    request = messages.to_request(spec, uuid.uuid4().hex)
    job_checks.print_warnings(spec)
    with connect() as client:
        if dry_run:
            preview = client.operator.PreviewSubmit(request)
            events = [*map(plain, preview.events)]
            emit(output, plain(preview.job) | {"events": events}, job_views.preview)
            _fail_if_cancelled(preview.job)
            return
        job = client.operator.SubmitJob(request)
        if interactive:
            raise typer.Exit(job_shells.prompt(client, job, command or ()))
        if wait:
            job = _print_output(client, job) if output is Format.TABLE else job
            _print_ends(output, [_await_end(client, job)])
            return
        if job.state == pb.JOB_STATE_PENDING:
            job = client.job(job.id, with_forecast=True)
    emit(output, plain(job), job_views.in_brief)
    _fail_if_cancelled(job)


def _fail_if_cancelled(job: pb.Job) -> None:
    """As it is at once, if it comes after a job that has failed."""
    if job.state == pb.JOB_STATE_CANCELLED:
        raise typer.Exit(1)


@app.command(epilog=examples("nvlctl job wait pretrain && ./publish.sh"))
def wait(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Jobs' names or ids.")],
    output: Output = Format.TABLE,
) -> None:
    """Wait for jobs to end. Exit with 0 if they all succeeded, or else 1."""
    with connect() as client:
        jobs = [*map(client.job, names)]
        _print_ends(output, [_await_end(client, job) for job in jobs])


def _print_output(client: Client, submitted: pb.Job) -> pb.Job:
    """Output that cannot be read does not change how the job has ended."""
    for job in client.watch(submitted.id):
        if job.generation or job.HasField("finished_at"):
            break
        note(job_views.sentence(plain(client.job(job.id, with_forecast=True))))
    try:
        if job.generation:
            batches = client.logs(job.id, follow=True, on_note=note)
            logs.print_text(batches, prefixed=job.nodes > 1, raw=False)
    except Unreachable:
        raise
    except NvlError as error:
        note(str(error))
    return job


def _await_end(client: Client, submitted: pb.Job) -> pb.Job:
    for job in client.watch(submitted.id):
        if not job.HasField("finished_at"):
            note(job_views.sentence(plain(job)))
    return job


def _print_ends(output: Format, jobs: Sequence[pb.Job]) -> None:
    """Exits with status 1 unless all succeeded."""
    failed = any(job.state != pb.JOB_STATE_SUCCEEDED for job in jobs)
    if len(jobs) == 1:
        emit(output, plain(jobs[0]), job_views.in_full if failed else job_views.in_brief)
    else:
        emit(output, [*map(plain, jobs)], job_views.each_in_brief)
    if failed:
        raise typer.Exit(1)
