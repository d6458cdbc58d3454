"""`nvlctl job`: submitting, changing, watching and cancelling."""

import os
import uuid
from pathlib import Path
from typing import Annotated

import typer

from nvl.cli.arguments import (
    DryRun,
    connect,
    duration,
    examples,
    group,
    is_utf8,
)
from nvl.cli.commands import fabric, job_checks
from nvl.cli.files import job_file
from nvl.cli.render import fabric_views, job_views, logs, training_views
from nvl.cli.render.output import Format, Output, emit, note, plain
from nvl.client import Client, own_umask
from nvl.common import output_files
from nvl.common.errors import BadInput
from nvl.options.checks import BadOption
from nvl.options.spec import JobSpec, Recovery
from nvl.proto.v1 import operator_pb2 as pb

app = group("Submit, watch and cancel jobs.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="A job's name or id.")]

# These describe the submitter's machine, and would mislead on a node.
_NOT_INHERITED = {"CUDA_VISIBLE_DEVICES", "HOSTNAME", "NOTIFY_SOCKET", "OLDPWD"}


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
        list[str], typer.Argument(metavar="COMMAND", help="After --. No shell reads it.")
    ],
    name: Annotated[str, typer.Option(help="Unique among unfinished jobs.")],
    nodes: Annotated[int, typer.Option(help="How many nodes run the command, once each.")],
    slice_size: Annotated[
        int | None,
        typer.Option("--slice", help="Nodes that must share a rack. Default: all, or else 16."),
    ] = None,
    spares: Annotated[
        int | None, typer.Option(help="For each slice. Default: 2 from 16 nodes up, else 0.")
    ] = None,
    priority: Annotated[int, typer.Option(help="Higher goes first.")] = 0,
    restartable: Annotated[
        bool, typer.Option("--restartable", help="It may be moved to make room for another job.")
    ] = False,
    preemptible: Annotated[
        bool, typer.Option("--preemptible", help="Also: it may borrow idle nodes, and gives way.")
    ] = False,
    time_limit: Annotated[float | None, duration("--time", "End it after running so long.")] = None,
    signal: Annotated[
        str, typer.Option(metavar="NAME", help="Warns it of a stop. Default: the site's, SIGUSR1.")
    ] = "",
    recovery: Annotated[
        Recovery,
        typer.Option(case_sensitive=False, help="Whether a swap restarts the other members."),
    ] = Recovery.RESTART,
    warm_spares: Annotated[
        bool, typer.Option("--warm-spares", help="Spares start it too, and wait. For nvl.trainer.")
    ] = False,
    degradable: Annotated[
        bool, typer.Option("--degradable", help="With no spare, go on without a failed GPU.")
    ] = False,
    tensor_parallel: Annotated[
        int | None, typer.Option(help="GPUs in a replica, for the shard map. Default: a node's.")
    ] = None,
    retries: Annotated[int, typer.Option(help="Restarts after application errors.")] = 0,
    chdir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where it runs. Default: here.")
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Add to your environment, which the job inherits."),
    ] = None,
    image: Annotated[str, typer.Option(help="Run it in this container image.")] = "",
    output_file: Annotated[
        str,
        typer.Option(
            "--output",
            metavar="PATTERN",
            help="Append output to this file: %x name, %j id, %u user, %N node, %t rank, "
            f"%g generation. Default: {output_files.DEFAULT_PATTERN}; /dev/null for none.",
        ),
    ] = "",
    file: Annotated[
        Path | None,
        typer.Option(
            "--file",
            "-f",
            is_eager=True,
            callback=job_file.use_as_defaults,
            help="A TOML file with any of these flags as keys, and `command`.",
        ),
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return when it ends: 0 if it succeeded, else 1.")
    ] = False,
    dry_run: DryRun = False,
    output: Annotated[
        Format, typer.Option("-o", case_sensitive=False, help="How to print the result.")
    ] = Format.TABLE,
) -> None:
    """Queue a job, to run as you on every one of its nodes."""
    if output_file.lower() in [*Format]:
        # As on every other command. A file of that name is ./json.
        output, output_file = Format(output_file.lower()), ""
    # No shell has seen a quoted pattern or a job file's, and a folder called ~ is a trap.
    output_file = os.path.expanduser(output_file)
    if not is_utf8(output_file):
        raise BadInput("the output file's name is not valid UTF-8; choose another with --output")
    additions = [f"{key}={value}" for key, value in context.meta.get("env", {}).items()]
    directory = _directory(chdir)
    spec = JobSpec(
        name=name,
        user="",
        nodes=nodes,
        command=tuple(command),
        slice_size=slice_size,
        spares=spares,
        priority=priority,
        restartable=restartable,
        preemptible=preemptible,
        retries=retries,
        directory=directory,
        environment=_environment(additions + (env or [])) | {"PWD": directory},
        time_limit_seconds=time_limit,
        warning_signal=signal,
        recovery=recovery,
        degradable=degradable,
        tensor_parallel=tensor_parallel,
        warm_spares=warm_spares,
        image=image,
        output_pattern=output_file,
        umask=own_umask(),
    )
    request = _request(spec)
    job_checks.warn_of(spec)
    with connect() as client:
        if dry_run:
            preview = plain(client.operator.PreviewSubmit(request))
            emit(output, preview["job"] | {"events": preview["events"]}, job_views.preview)
            return
        job = client.operator.SubmitJob(request)
        if wait:
            job = _wait(client, job)
    failed = wait and job.state != pb.JOB_STATE_SUCCEEDED
    emit(output, plain(job), job_views.in_full if failed else job_views.in_brief)
    if failed:
        raise typer.Exit(1)


def _request(spec: JobSpec) -> pb.SubmitJobRequest:
    """Checked here first, since protobuf cannot even hold a negative count."""
    from nvl.options.checks import check_spec

    try:
        check_spec(spec)
    except BadOption as error:
        raise BadInput(str(error)) from None
    return pb.SubmitJobRequest(
        id=uuid.uuid4().hex,
        name=spec.name,
        nodes=spec.nodes,
        slice_size=spec.slice_size,
        spares=spec.spares,
        priority=spec.priority,
        restartable=spec.restartable,
        recovery=pb.Recovery.Value(f"RECOVERY_{spec.recovery.name}"),
        retries=spec.retries,
        command=spec.command,
        directory=spec.directory,
        environment=spec.environment,
        preemptible=spec.preemptible,
        time_limit_seconds=spec.time_limit_seconds,
        warning_signal=spec.warning_signal,
        degradable=spec.degradable,
        tensor_parallel=spec.tensor_parallel,
        warm_spares=spec.warm_spares,
        image=spec.image,
        output_pattern=spec.output_pattern,
        umask=spec.umask,
    )


def _directory(chdir: Path | None) -> str:
    try:
        directory = os.path.abspath(chdir or ".")
    except FileNotFoundError:
        raise BadInput(
            "the working directory has been deleted; cd to another, or give --chdir a whole path"
        ) from None
    if not is_utf8(directory):
        raise BadInput("the directory's name is not valid UTF-8; choose another with --chdir")
    return directory


def _environment(additions: list[str]) -> dict[str, str]:
    environment = {}
    for key, value in os.environ.items():
        if not is_utf8(key + value):
            note(f"{key} is not valid UTF-8, so the job will not have it")
        elif key and key not in _NOT_INHERITED:
            environment[key] = value
    for addition in additions:
        key, equals, value = addition.partition("=")
        if not key or not (equals or key in os.environ):
            raise BadInput(f"--env {addition[:80]!r}: write it as KEY=VALUE")
        environment[key] = value if equals else os.environ[key]
        if not is_utf8(key + environment[key]):
            raise BadInput(f"--env {key[:80]}: its value is not valid UTF-8")
    return environment


def _wait(client: Client, submitted: pb.Job) -> pb.Job:
    for job in client.watch(submitted.id):
        if not job.HasField("finished_at"):
            note(job_views.sentence(plain(job)))
    return job


@app.command(
    epilog=examples("nvlctl job show pretrain -o json", "nvlctl job show pretrain --megatron")
)
def show(
    name: Name,
    megatron: Annotated[
        bool, typer.Option("--megatron", help="Only its shard map, as a NonuniformTPConfig.")
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Show a job: its state and why, its nodes, steps, goodput, generations and traffic."""
    with connect() as client:
        job = plain(client.job(name))
        if megatron:
            emit(output, training_views.megatron_config(job), training_views.megatron)
            return
        traffic = fabric.job_traffic(client, job["id"])
    emit(output, job | {"traffic": traffic}, job_views.in_full)
    if traffic and output is Format.TABLE:
        fabric_views.job_traffic(traffic)


@app.command("list", epilog=examples("nvlctl job list"))
def list_jobs(output: Output = Format.TABLE) -> None:
    """List recently finished jobs, then running ones, then the queue in its order."""
    with connect() as client:
        jobs = client.jobs(brief=output is Format.TABLE)
    emit(output, sorted(map(plain, jobs), key=job_views.list_order), job_views.listing)


@app.command(
    "logs",
    epilog=examples(
        "nvlctl job logs pretrain --rank 0 --follow",
        "nvlctl job logs pretrain --generation 1 --tail 20",
    ),
)
def show_logs(
    name: Name,
    rank: Annotated[
        int | None, typer.Option(min=0, max=2**31, help="Only this rank. Default: all.")
    ] = None,
    generation: Annotated[
        int | None, typer.Option(min=1, max=2**31, help="Default: the current one.")
    ] = None,
    tail: Annotated[
        int | None, typer.Option(min=0, max=2**31, help="Only each rank's last lines.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job ends, through swaps.")
    ] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Pass terminal escapes through instead of showing them.")
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Print what a job has written to its standard output and error."""
    with connect() as client:
        job = client.job(name)
        batches = client.logs(
            job.id, rank=rank, generation=generation, tail=tail, follow=follow, on_note=note
        )
        if output is Format.TABLE:
            logs.print_text(batches, prefixed=rank is None and job.nodes > 1, raw=raw)
        elif follow:
            logs.print_json_lines(batches)
        else:
            logs.print_json_array(batches)


@app.command(
    epilog=examples(
        "nvlctl job update notebook --restartable", "nvlctl job update $NVL_JOB --checkpointed"
    )
)
def update(
    name: Name,
    restartable: Annotated[
        bool | None, typer.Option("--restartable/--no-restartable", help="Whether it may be moved.")
    ] = None,
    priority: Annotated[int | None, typer.Option(min=-1_000_000, max=1_000_000)] = None,
    time_limit: Annotated[float | None, duration("--time", "A new limit, or 0 for none.")] = None,
    checkpointed: Annotated[
        bool, typer.Option("--checkpointed", help="It has just saved, so a move would lose little.")
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Change a job that has not finished."""
    if (restartable, priority, time_limit, checkpointed) == (None, None, None, False):
        raise BadInput("name a change, such as --restartable; --help lists them")
    request = pb.UpdateJobRequest(
        name=name,
        restartable=restartable,
        priority=priority,
        time_limit_seconds=time_limit,
        checkpointed=checkpointed,
    )
    with connect() as client:
        emit(output, plain(client.operator.UpdateJob(request)), job_views.in_brief)


@app.command(epilog=examples("nvlctl job cancel pretrain"))
def cancel(name: Name, output: Output = Format.TABLE) -> None:
    """Stop a job: SIGTERM to all its processes, then SIGKILL after a grace."""
    with connect() as client:
        job = client.cancel(name)
    emit(output, plain(job), job_views.in_brief)


@app.command(epilog=examples("nvlctl job release pretrain"))
def release(name: Name, output: Output = Format.TABLE) -> None:
    """Let a job run that a restore, or its user's revocation, has held."""
    with connect() as client:
        job = client.release(name)
    emit(output, plain(job), job_views.in_brief)
