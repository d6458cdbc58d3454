"""The flags that `nvlctl job submit` and `nvlctl run` share."""

from typing import Annotated

import typer

from nvl.options.spec import Recovery

Command = Annotated[
    list[str],
    typer.Argument(metavar="COMMAND", help="The command to run, after --. No shell reads it."),
]
SliceSize = Annotated[
    int | None,
    typer.Option(
        "--slice",
        help="How many nodes must share a rack. Default: the whole job if a rack can hold it, "
        "or else 16.",
    ),
]
WarningSignal = Annotated[
    str,
    typer.Option(
        "--signal",
        metavar="NAME",
        help="The signal that warns the job before it is stopped. Default: the site's setting, "
        "normally SIGUSR1.",
    ),
]
RecoveryKind = Annotated[
    Recovery,
    typer.Option(
        case_sensitive=False,
        help="Whether the other nodes restart or carry on when one node is replaced.",
    ),
]
WarmSpares = Annotated[
    bool,
    typer.Option(
        "--warm-spares",
        help="Start the command on the spares too, so that they take over faster. "
        "Needs nvl.trainer and --recovery in-place.",
    ),
]
Degradable = Annotated[
    bool,
    typer.Option(
        "--degradable",
        help="If a GPU fails and no node can take over, carry on without that GPU.",
    ),
]
TensorParallel = Annotated[
    int | None,
    typer.Option(
        help="The GPUs in one replica of a degradable job. Default: those of one node. "
        "A size reported by nvl.trainer overrides this flag.",
    ),
]
Retries = Annotated[
    int, typer.Option(help="How many times to restart the job after an application error.")
]
