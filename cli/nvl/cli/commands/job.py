"""`nvlctl job`: the commands that show, change and cancel jobs. Other modules have the rest."""

import shlex
from typing import Annotated

import typer

from nvl.cli import periods
from nvl.cli.arguments import DryRun, connect, duration, examples
from nvl.cli.commands import job_filters
from nvl.cli.menu import menu
from nvl.cli.render import fabric_views, job_views, logs, stack_views, training_views
from nvl.cli.render.output import Data, Format, Output, count, emit, note, plain
from nvl.client import Client
from nvl.common.errors import BadInput, NvlError, Unreachable
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1.fabric_pb2 import GetJobTrafficRequest
from nvl.proto.v1.fabric_pb2_grpc import FabricStub

_ELSEWHERE = {
    "submit": ("job_submit", "Submit a job."),
    "wait": ("job_submit", "Wait for jobs to end."),
    "exec": ("job_shells", "Run a command beside a rank of your job."),
    "forward": ("job_shells", "Carry connections to a port beside a rank of your job."),
}

app = typer.Typer(cls=menu(_ELSEWHERE))

Name = Annotated[str, typer.Argument(metavar="NAME", help="A job's name or id.")]


@app.command(
    epilog=examples("nvlctl job show pretrain -o json", "nvlctl job show pretrain --megatron")
)
def show(
    name: Name,
    megatron: Annotated[
        bool,
        typer.Option(
            "--megatron", help="Print only the shard map, as Megatron's NonuniformTPConfig."
        ),
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Show a job's state, nodes, steps, goodput, generations and network traffic."""
    with connect() as client:
        job = plain(client.job(name, with_forecast=True))
        if megatron:
            emit(output, training_views.megatron_config(job), training_views.megatron)
            return
        traffic = _traffic(client, job["id"])
    emit(output, job | {"traffic": traffic}, job_views.in_full)
    if traffic and output is Format.TABLE:
        fabric_views.job_traffic(traffic)


def _traffic(client: Client, job_id: str) -> Data | None:
    """None if the controller cannot say, which is no reason to show nothing of the job."""
    try:
        return plain(FabricStub(client.channel).GetJobTraffic(GetJobTrafficRequest(name=job_id)))
    except NvlError as error:
        note(f"The job's traffic is left out: {error}")
        return None


@app.command(
    "list", epilog=examples("nvlctl job list", "nvlctl job list --user ana --state pending,running")
)
def list_jobs(
    users: job_filters.Users = None,
    states: job_filters.States = None,
    patterns: job_filters.Patterns = None,
    since: periods.Since = None,
    until: periods.Until = None,
    output: Output = Format.TABLE,
) -> None:
    """List recently finished jobs, then running ones, then the queue in its order.

    With --since or --until, list the jobs of that period, from the history.
    """
    periods.check(since, until)
    with connect() as client:
        brief = output is Format.TABLE
        if since is None and until is None:
            jobs = client.jobs(brief=brief)
        else:
            jobs = _of_period(client, since, until, job_filters.words("--user", users), brief=brief)
    chosen = job_filters.chosen(map(plain, jobs), users, states, patterns)
    emit(output, sorted(chosen, key=job_views.list_order), job_views.listing)


def _of_period(
    client: Client, since: float | None, until: float | None, users: list[str], *, brief: bool
) -> list[pb.Job]:
    """The unfinished ones are read first, so that a job which ends meanwhile is not missed."""
    unfinished = client.jobs(brief=brief, unfinished=True)
    user = users[0] if len(users) == 1 else ""
    past = [*client.history.jobs(since, until, user, brief=brief, on_gap=periods.note_gap)]
    ended = {job.id for job in past}
    begun = (job for job in unfinished if until is None or job.submitted_at.seconds < until)
    return [*past, *(job for job in begun if job.id not in ended)]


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
        int | None, typer.Option(min=0, max=2**31, help="Print only this rank. Default: all.")
    ] = None,
    generation: Annotated[
        int | None,
        typer.Option(min=1, max=2**31, help="The generation to print. Default: the current one."),
    ] = None,
    tail: Annotated[
        int | None,
        typer.Option(min=0, max=2**31, help="Print only this many of each rank's last lines."),
    ] = None,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow", "-f", help="Keep printing until the job ends, even if a node is replaced."
        ),
    ] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Send terminal escape codes to the terminal unchanged.")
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


@app.command(epilog=examples("nvlctl job stacks pretrain", "nvlctl job stacks slurm/1234 --saved"))
def stacks(
    name: Name,
    saved: Annotated[
        bool, typer.Option("--saved", help="Show those that were gathered at its latest stall.")
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Show where a job's processes are, and name the nodes that hang it. It pauses none of them."""
    with connect() as client:
        emit(output, plain(client.stacks(name, saved=saved)), stack_views.draw)


@app.command(
    epilog=examples(
        "nvlctl job update notebook --restartable", "nvlctl job update $NVL_JOB --checkpointed"
    )
)
def update(
    name: Name,
    restartable: Annotated[
        bool | None,
        typer.Option(
            "--restartable/--no-restartable",
            help="Whether the job may be moved to make room for another.",
        ),
    ] = None,
    priority: Annotated[
        int | None,
        typer.Option(min=-1_000_000, max=1_000_000, help="A new priority. Higher starts first."),
    ] = None,
    time_limit: Annotated[
        float | None,
        duration(
            "--time", "A new limit on its running time, counted from its start, or 0 for none."
        ),
    ] = None,
    checkpointed: Annotated[
        bool,
        typer.Option(
            "--checkpointed",
            help="Record that the job has just saved a checkpoint, so a move would lose little.",
        ),
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Change a job that has not finished."""
    if (restartable, priority, time_limit, checkpointed) == (None, None, None, False):
        raise BadInput("nothing to change; give a flag such as --priority, or see --help")
    request = pb.UpdateJobRequest(
        name=name,
        restartable=restartable,
        priority=priority,
        time_limit_seconds=time_limit,
        checkpointed=checkpointed,
    )
    with connect() as client:
        emit(output, plain(client.operator.UpdateJob(request)), job_views.in_brief)


@app.command(
    epilog=examples(
        "nvlctl job cancel pretrain", "nvlctl job cancel --name 'sweep-*' --state pending"
    )
)
def cancel(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Jobs' names or ids.")
    ] = None,
    users: job_filters.Users = None,
    states: job_filters.States = None,
    patterns: job_filters.Patterns = None,
    dry_run: DryRun = False,
    output: Output = Format.TABLE,
) -> None:
    """Cancel jobs. Their processes get SIGTERM, and SIGKILL after the grace period.

    Name the jobs, or choose them with flags. Without --user, flags choose only among your own jobs,
    and never a service's replicas.
    """
    if bool(names) == bool(users or states or patterns):
        raise BadInput("either name the jobs, or choose them with --user, --state or --name")
    if pattern := next((name for name in names or () if "*" in name or "?" in name), None):
        raise BadInput(
            f"{pattern[:80]!r} is a pattern; give it as --name {shlex.quote(pattern[:80])}, "
            "with --dry-run to see what it matches"
        )
    with connect() as client:
        if names and len(names) == 1 and not dry_run:
            emit(output, plain(client.cancel(names[0])), job_views.in_brief)
            return
        if names:
            jobs = [plain(client.job(name)) for name in names]
        else:
            unfinished = client.jobs(brief=True, unfinished=True)
            own = (j for j in unfinished if j.scheduler in ("", "nvlctl") and not j.service)
            users = users or [job_filters.own_name(client)]
            jobs = job_filters.chosen(map(plain, own), users, states, patterns)
        if not jobs:
            note("No unfinished job matches.")
        if dry_run:
            note(f"Nothing was changed. This would cancel {count(len(jobs), 'job')}.")
            emit(output, jobs, job_views.each_in_brief)
        else:
            _cancel_all(client, jobs, output)


def _cancel_all(client: Client, jobs: list[Data], output: Format) -> None:
    """The end of the queue goes first, so that none of these starts on the nodes of another."""
    cancelled, refusals = [], []
    for job in sorted(jobs, key=job_views.list_order)[::-1]:
        try:
            cancelled.append(plain(client.cancel(job["id"])))
        except Unreachable:
            raise
        except NvlError as error:
            refusals.append(str(error))
    emit(output, cancelled[::-1], job_views.each_in_brief)
    if refusals:
        raise NvlError("\n".join(refusals))


@app.command(epilog=examples("nvlctl job release pretrain"))
def release(name: Name, output: Output = Format.TABLE) -> None:
    """Let a held job run. A restore, or revoking its user's certificates, can hold a job."""
    with connect() as client:
        job = client.release(name)
    emit(output, plain(job), job_views.in_brief)
