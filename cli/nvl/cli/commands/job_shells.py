"""`nvlctl job exec` and `nvlctl job forward`, and the prompt of `job submit --interactive`."""

import asyncio
import re
import signal
from collections.abc import Sequence
from typing import Annotated

import typer

from nvl.cli.arguments import connect, examples
from nvl.cli.render.output import note
from nvl.cli.shells import console, listener
from nvl.client import Client
from nvl.client.shells import run_shell
from nvl.common.errors import BadInput, NvlError, Unreachable
from nvl.common.shell_stream import ShellStream
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1.shells_pb2 import ShellPlan, ShellRequest

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="The name or id of a job of yours.")]
Rank = Annotated[int | None, typer.Option(min=0, max=2**31, help="The rank. Default: 0.")]
Node = Annotated[
    str | None, typer.Option("--node", metavar="NODE", help="Choose the rank by its node.")
]


@app.command(
    "exec",
    epilog=examples(
        "nvlctl job exec pretrain --rank 3 -- nvidia-smi", "nvlctl job exec pretrain --tty"
    ),
)
def execute(
    name: Name,
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[COMMAND]",
            help="The command to run, after --. Default with --tty: your login shell.",
        ),
    ] = None,
    rank: Rank = None,
    node: Node = None,
    is_terminal: Annotated[
        bool, typer.Option("--tty", "-t", help="Give the command a terminal.")
    ] = False,
) -> None:
    """Run a command beside a rank of your job, in its environment. Exit with its status."""
    if not (command or is_terminal):
        raise BadInput("give a command after --, or --tty for your login shell")
    request = _request(name, rank, node, _plan(command or (), is_terminal=is_terminal))
    with connect() as client:
        raise typer.Exit(_Attachment(client, request).run())


@app.command(
    epilog=examples("nvlctl job forward notebook 8888", "nvlctl job forward pretrain 16006:6006")
)
def forward(
    name: Name,
    ports: Annotated[
        str,
        typer.Argument(
            metavar="[LOCAL:]PORT",
            help="The port on the rank's node, after the one to listen on here if that differs. "
            "A LOCAL of 0 picks a free one.",
        ),
    ],
    rank: Rank = None,
    node: Node = None,
) -> None:
    """Carry connections from this machine's loopback to a port beside a rank of your job."""
    local, port = _ports(ports)
    request = _request(name, rank, node, ShellPlan(port=port))
    with connect() as client, listener.listen(local) as listening:

        async def work(stream: ShellStream, node: str) -> None:
            here, target = f"{listener.LOOPBACK}:{listening.getsockname()[1]}", f"{node}:{port}"
            print(f"Forwarding {here} to {target}. Ctrl-C stops it.", flush=True)
            await listener.forward(listening, stream, target)

        asyncio.run(run_shell(client, request, work, note))


def prompt(client: Client, job: pb.Job, command: Sequence[str]) -> int:
    """Wait for an interactive job, and run `command` or the login shell on its rank 0."""
    plan = _plan(command, is_terminal=console.has_terminal())
    attachment = _Attachment(client, ShellRequest(job=job.id, plan=plan, is_prompt=True))

    def attach() -> int | NvlError:
        """After an outage the wait is taken up again, but a prompt that had opened is not."""
        try:
            return attachment.run()
        except NvlError as error:
            if attachment.has_opened:
                return error
            raise

    try:
        outcome = client.patiently(attach)
    except BaseException:
        if not attachment.has_opened:
            _cancel(client, job)
        raise
    if isinstance(outcome, NvlError):
        raise type(outcome)(f"your prompt has ended: {outcome}\n{_what_now(client, job)}")
    return outcome


class _Attachment:
    """A command beside a rank, joined to this process's standard streams."""

    def __init__(self, client: Client, request: ShellRequest) -> None:
        self._client, self._request = client, request
        self.has_opened = False

    def run(self) -> int:
        try:
            return asyncio.run(run_shell(self._client, self._request, self._work, note))
        except BrokenPipeError:
            return 128 + signal.SIGPIPE
        except NvlError:
            if self.has_opened and self._request.plan.HasField("terminal"):
                # The cursor may be anywhere on its line.
                note("")
            raise

    async def _work(self, stream: ShellStream, _: str) -> None:
        self.has_opened = True
        await console.join(stream, is_terminal=self._request.plan.HasField("terminal"))


def _cancel(client: Client, job: pb.Job) -> None:
    try:
        if not client.job(job.id).HasField("finished_at"):
            client.cancel(job.id)
            note(f"Cancelled {job.name}.")
    except NvlError as error:
        note(f"{job.name} could not be cancelled, but will end by itself: {error}")


def _what_now(client: Client, job: pb.Job) -> str:
    try:
        if (latest := client.job(job.id)).HasField("finished_at"):
            return f"{job.name} has ended: {latest.reason}"
    except Unreachable:
        pass
    except NvlError:
        return f"{job.name} ends once it has had no shell for 30 s"
    return (
        f"{job.name} keeps its nodes until it has had no shell for 30 s; "
        f"`nvlctl job exec {job.name} --tty` gets you back in"
    )


def _plan(command: Sequence[str], *, is_terminal: bool) -> ShellPlan:
    return ShellPlan(command=command, terminal=console.describe_terminal() if is_terminal else None)


def _request(name: str, rank: int | None, node: str | None, plan: ShellPlan) -> ShellRequest:
    if rank is not None and node is not None:
        raise BadInput("give --rank or --node, and not both")
    if node is not None:
        return ShellRequest(job=name, node=node, plan=plan)
    return ShellRequest(job=name, rank=rank or 0, plan=plan)


def _ports(text: str) -> tuple[int, int]:
    if found := re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text):
        local, port = int(found[1] or found[2]), int(found[2])
        if port and max(local, port) <= 0xFFFF:
            return local, port
    raise BadInput(f"{text[:80]!r} is not PORT or LOCAL:PORT, with ports from 1 to 65535")
