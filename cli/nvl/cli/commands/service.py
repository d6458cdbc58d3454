"""`nvlctl service`: run, scale, update and stop inference services."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from nvl.cli.arguments import DryRun, connect, duration, examples
from nvl.cli.commands import inherited, job_checks, job_flags
from nvl.cli.render import service_views
from nvl.cli.render.output import Format, Output, emit, line, note, plain
from nvl.client import POLL_SECONDS, Client
from nvl.common.errors import NvlError
from nvl.options import messages
from nvl.options.spec import JobSpec
from nvl.proto.v1 import services_pb2 as pb
from nvl.proto.v1.services_pb2_grpc import ServicesStub

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="A service's name.")]
ReadyPath = Annotated[
    str | None,
    typer.Option(
        metavar="/PATH",
        help="A replica is ready while a GET of this succeeds. Without it, while its port is open.",
    ),
]
ReadyTimeout = Annotated[
    float | None,
    duration("--ready-timeout", "How long a replica may take to become ready. At first 30m."),
]
Wait = Annotated[
    bool,
    typer.Option(
        "--wait", help="Wait until every replica is ready. Exit with 1 if that is given up."
    ),
]
_MOST = 2**31
_UNDER_WAY = pb.SERVICE_STATE_RUNNING, pb.SERVICE_STATE_UPDATING
#: For the old replica to stop, where it must go first.
_SLACK_SECONDS = 30


@app.command(
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "nvlctl service submit --name chat --replicas 3 --nodes 2 --ready-path /health -- ./serve"
    ),
)
def submit(
    command: job_flags.Command,
    name: Annotated[
        str, typer.Option(help="The service's name. Its jobs are NAME.1, NAME.2 and so on.")
    ],
    nodes: Annotated[int, typer.Option(help="The nodes of each replica, which share a rack.")],
    replicas: Annotated[int, typer.Option(min=0, max=_MOST, help="How many replicas to run.")] = 1,
    ready_path: ReadyPath = None,
    ready_timeout: ReadyTimeout = None,
    linger: Annotated[
        float | None,
        duration(
            "--linger", "The longest that a leaving replica may finish requests. Default: 30s."
        ),
    ] = None,
    spares: job_flags.Spares = None,
    racks: job_flags.Racks = None,
    nodelist: Annotated[
        list[str] | None, typer.Option(metavar="NODES", help="Use only these nodes.")
    ] = None,
    exclude: job_flags.Exclude = None,
    priority: job_flags.Priority = 0,
    restartable: Annotated[
        bool,
        typer.Option("--restartable", help="Let nvlctl move replicas, to make room for a job."),
    ] = False,
    memory_bytes: job_flags.Memory = None,
    chdir: job_flags.Chdir = None,
    env: job_flags.Env = None,
    image: job_flags.Image = "",
    output_pattern: job_flags.OutputPattern = "",
    wait: Wait = False,
    dry_run: DryRun = False,
    output: job_flags.ShortOutput = Format.TABLE,
) -> None:
    """Start a service. Rank 0 of each replica must serve on the port in NVL_SERVICE_PORT."""
    output, output_pattern = job_flags.format_and_pattern(output, output_pattern)
    spec = JobSpec(
        name=name,
        user="",
        nodes=nodes,
        command=tuple(command),
        spares=spares,
        priority=priority,
        restartable=restartable,
        image=image,
        output_pattern=output_pattern,
        memory_bytes=memory_bytes,
    )
    spec = job_flags.completed(spec, chdir, env, racks, nodelist, exclude)
    job_checks.print_warnings(spec)
    request = pb.SubmitServiceRequest(
        job=messages.to_request(spec, ""),
        replicas=replicas,
        ready_path=ready_path or "",
        ready_timeout_seconds=ready_timeout,
        linger_seconds=linger,
        dry_run=dry_run,
    )
    _change(lambda api: api.SubmitService(request), output, wait=wait and not dry_run)


def _change(call: Callable[[ServicesStub], pb.Service], output: Format, *, wait: bool) -> None:
    with connect() as client:
        service = call(ServicesStub(client.channel))
        service, problem = _settled(client, service) if wait else (service, "")
    emit(output, plain(service), service_views.in_full)
    if problem:
        raise NvlError(problem)


def _settled(client: Client, service: pb.Service) -> tuple[pb.Service, str]:
    """With why it will not settle, if it will not."""
    began_as, told, progress_at = service.state, "", time.monotonic()
    seen: set[str] = set()
    while not _is_settled(service) and service.state in (began_as, *_UNDER_WAY):
        if ready := {replica.job for replica in service.replicas if replica.ready} - seen:
            seen, progress_at = seen | ready, time.monotonic()
        patience = service.ready_timeout_seconds + service.linger_seconds + _SLACK_SECONDS
        if time.monotonic() - progress_at > patience:
            return service, f"{service.name} is still not ready, and goes on trying"
        if (words := service_views.sentence(plain(service))) != told:
            note(told := words)
        time.sleep(POLL_SECONDS)
        service = client.patiently(client.service, service.id)
    if service.state in (began_as, *_UNDER_WAY):
        return service, ""
    return service, service.reason or f"{service.name} has been stopped"


def _is_settled(service: pb.Service) -> bool:
    is_whole = service.ready == service.wanted == len(service.replicas)
    return is_whole and not service.leaving and service.state != pb.SERVICE_STATE_UPDATING


@app.command(epilog=examples("nvlctl service show chat -o json"))
def show(name: Name, output: Output = Format.TABLE) -> None:
    """Show a service, and each replica's state and endpoint."""
    with connect() as client:
        emit(output, plain(client.service(name)), service_views.in_full)


@app.command("list", epilog=examples("nvlctl service list"))
def list_services(output: Output = Format.TABLE) -> None:
    """List the services, oldest first."""
    with connect() as client:
        listed = ServicesStub(client.channel).ListServices(pb.ListServicesRequest()).services
    emit(output, [*map(plain, listed)], service_views.listing)


@app.command(
    epilog=examples(
        "nvlctl service endpoints chat", "nvlctl service endpoints chat --follow -o json"
    )
)
def endpoints(
    name: Name,
    follow: Annotated[
        bool,
        typer.Option("--follow", "-f", help="Print the whole list on one line, at each change."),
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Print the HOST:PORT of each replica that is ready for requests."""
    with connect() as client:
        if not follow:
            emit(output, [*client.service(name).endpoints], service_views.endpoints)
            return
        for listed in client.endpoints(name):
            line(json.dumps(listed) if output is Format.JSON else " ".join(listed))


@app.command(epilog=examples("nvlctl service scale chat 8"))
def scale(
    name: Name,
    replicas: Annotated[int, typer.Argument(min=0, max=_MOST, metavar="REPLICAS")],
    wait: Wait = False,
    output: Output = Format.TABLE,
) -> None:
    """Change how many replicas a service has."""
    request = pb.ScaleServiceRequest(name=name, replicas=replicas)
    _change(lambda api: api.ScaleService(request), output, wait=wait)


@app.command(
    epilog=examples(
        "nvlctl service update chat --wait -- ./serve.sh --model v2",
        "nvlctl service update chat --env MODEL=/models/v2",
    )
)
def update(
    name: Name,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[COMMAND]", help="A new command, after --.")
    ] = None,
    ready_path: ReadyPath = None,
    ready_timeout: ReadyTimeout = None,
    memory_bytes: job_flags.Memory = None,
    chdir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new working directory.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Set a variable. May be repeated.")
    ] = None,
    image: Annotated[str | None, typer.Option(help="A new container image.")] = None,
    wait: Wait = False,
    output: Output = Format.TABLE,
) -> None:
    """Replace a service's replicas, one at a time. What you do not give stays as it is."""
    directory = inherited.directory_of(chdir) if chdir else ""
    request = pb.UpdateServiceRequest(
        name=name,
        command=command,
        environment=inherited.variables(env or []) | ({"PWD": directory} if chdir else {}),
        directory=directory,
        image=image,
        memory_bytes=memory_bytes,
        ready_path=ready_path,
        ready_timeout_seconds=ready_timeout,
    )
    _change(lambda api: api.UpdateService(request), output, wait=wait)


@app.command(epilog=examples("nvlctl service stop chat"))
def stop(
    name: Name,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait until its replicas have ended.")
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Stop a service. Its replicas first finish the requests that they have."""
    _change(lambda api: api.StopService(pb.ServiceRequest(name=name)), output, wait=wait)
