"""The flags that `nvlctl job submit` shares with `nvlctl run` and `nvlctl service submit`."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from nvl.cli import sizes
from nvl.cli.commands import inherited
from nvl.cli.render.output import Format
from nvl.client import own_umask
from nvl.common import output_files
from nvl.common.errors import BadInput
from nvl.common.hostlist import expand
from nvl.common.text import is_utf8
from nvl.options.spec import BadOption, JobSpec, Recovery, check_spec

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
Spares = Annotated[
    int | None,
    typer.Option(
        help="Spare nodes for each slice. Default: 2 for slices of 16 or more, or else 0."
    ),
]
Racks = Annotated[
    list[str] | None,
    typer.Option("--rack", metavar="RACKS", help="Use only these racks, such as r[001-002]."),
]
Nodelist = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NODES",
        help="Use only these nodes. An operator's job runs on them even if they are drained.",
    ),
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="NODES", help="Use none of these nodes.")
]
Priority = Annotated[int, typer.Option(help="Jobs with a higher priority start first.")]
Restartable = Annotated[
    bool,
    typer.Option(
        "--restartable",
        help="Let nvlctl stop the job and start it elsewhere, to make room for another.",
    ),
]
Memory = Annotated[
    int | None,
    typer.Option(
        "--memory",
        metavar="SIZE",
        parser=sizes.size,
        help=f"The most memory to use on each node. {sizes.HELP}",
    ),
]
Chdir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The job's working directory. Default: the current one."),
]
Env = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="Set a variable. The job also inherits your environment. May be repeated.",
    ),
]
Image = Annotated[str, typer.Option(help="Run the command in this container image.")]
OutputPattern = Annotated[
    str,
    typer.Option(
        "--output",
        metavar="PATTERN",
        help="Append output to this file: %x name, %j id, %u user, %N node, %t rank, "
        f"%g generation. Default: {output_files.DEFAULT_PATTERN}; /dev/null for none.",
    ),
]
ShortOutput = Annotated[
    Format, typer.Option("-o", case_sensitive=False, help="How to print the result.")
]


def names(hostlists: Iterable[str] | None) -> tuple[str, ...]:
    """An empty one is refused, since an unset variable must not come to mean the whole cluster."""
    return tuple(dict.fromkeys(name for each in hostlists or () for name in expand(each)))


def format_and_pattern(output: Format, pattern: str) -> tuple[Format, str]:
    if pattern.lower() in [*Format]:
        # `--output json` picks the format, as on every other command. ./json names a file.
        return Format(pattern.lower()), ""
    # No shell expands ~ in a quoted pattern or a job file, and nobody wants a folder called ~.
    pattern = os.path.expanduser(pattern)
    if not is_utf8(pattern):
        raise BadInput("the output file's name is not valid UTF-8; choose another with --output")
    return output, pattern


def completed(
    spec: JobSpec, chdir: Chdir, env: Env, racks: Racks, nodelist: Nodelist, exclude: Exclude
) -> JobSpec:
    """With what it inherits and the nodes that it chooses, and checked."""
    directory = inherited.directory_of(chdir)
    spec = dataclasses.replace(
        spec,
        directory=directory,
        environment=inherited.environment_with(env or []) | {"PWD": directory},
        umask=own_umask(),
        racks=names(racks),
        nodelist=names(nodelist),
        exclude=names(filter(None, exclude or ())),
    )
    try:
        check_spec(spec)
    except BadOption as error:
        raise BadInput(str(error)) from None
    return spec
