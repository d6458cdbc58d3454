"""`nvlctl kubernetes`: commands that talk to the API server, and need no controller."""

import asyncio
import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Annotated

import typer

from nvl.cli.arguments import examples
from nvl.cli.render.output import Data, Format, Output, count, emit, line, note
from nvl.common.errors import NvlError
from nvl.kubernetes import names

app = typer.Typer()

Kubeconfig = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Default: the first in KUBECONFIG, or else ~/.kube/config."),
]


@app.command(
    epilog=examples("nvlctl kubernetes clean --dry-run", "nvlctl kubernetes clean --ungate")
)
def clean(
    kubeconfig: Kubeconfig = None,
    ungate: Annotated[
        bool, typer.Option("--ungate", help="Also let the pods at nvlctl's gate run anywhere.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count them.")] = False,
    output: Output = Format.TABLE,
) -> None:
    """Remove nvlctl's taints, cordons, labels, conditions, annotations and Events.

    It refuses while a controller still writes them. No pod is stopped.
    """
    if why := names.why_unusable():
        raise NvlError(why)
    from nvl.kubernetes import cleanup
    from nvl.kubernetes.api import Api

    usual = os.environ.get("KUBECONFIG", "").partition(os.pathsep)[0] or "~/.kube/config"

    async def run() -> cleanup.Tally:
        async with contextlib.aclosing(Api.open(kubeconfig or Path(usual).expanduser())) as api:
            return await cleanup.clean(api, ungates=ungate, is_trial=dry_run)

    def draw(tally: Data) -> None:
        parts = [count(tally[f"{kind}s"], kind) for kind in ("node", "pod", "event")]
        line(f"{'Would clean' if dry_run else 'Cleaned'} up {parts[0]}, {parts[1]} and {parts[2]}.")
        if tally["gated_pods"] and not ungate:
            note(f"The gate {names.GATE} holds {count(tally['gated_pods'], 'pod')}; see --ungate.")

    emit(output, dataclasses.asdict(asyncio.run(run())), draw)
