"""`nvlctl job`: submitting, changing, watching and cancelling."""

from typing import Annotated

import typer

from nvl.cli.arguments import (
    connect,
    duration,
    examples,
    group,
)
from nvl.cli.commands import fabric, job_submit
from nvl.cli.render import fabric_views, job_views, logs, training_views
from nvl.cli.render.output import Format, Output, emit, note, plain
from nvl.common.errors import BadInput
from nvl.proto.v1 import operator_pb2 as pb

app = group("Submit, watch and cancel jobs.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="A job's name or id.")]


app.command(
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "nvlctl job submit --name pretrain --nodes 32 --slice 16 -- torchrun train.py",
        "nvlctl job submit --name check --nodes 2 --wait --env NCCL_DEBUG=INFO -- ./check.sh",
        "nvlctl job submit --file pretrain.toml --nodes 64 --output 'logs/%x.%t.log'",
    ),
)(job_submit.submit)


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
