"""`nvlctl fabric check` and `nvlctl fabric import`, which read cabling files."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from nvl.cli.arguments import connect, examples
from nvl.cli.files.cabling import read_wiring
from nvl.cli.render import fabric_views
from nvl.cli.render.output import Format, Output, emit, note, plain
from nvl.common.errors import BadInput
from nvl.common.text import shorten
from nvl.formats.cabling_stream import pieces
from nvl.proto.v1.fabric_pb2_grpc import FabricStub
from nvl.scaleout.cabling.check import check
from nvl.scaleout.cabling.leaves import Cabling
from nvl.scaleout.cabling.wiring import BadCabling

app = typer.Typer()

Files = Annotated[
    list[Path],
    typer.Argument(
        metavar="FILE...",
        help="The output of ibnetdiscover, iblinkinfo or `lldpctl -f json`, or a CSV inventory. "
        "A file may be gzipped. Give - to read standard input.",
    ),
]

# The largest cabling takes far longer to store than any other call takes to answer.
_IMPORT_SECONDS = 120


@app.command(
    "check",
    epilog=examples(
        "ibnetdiscover > fabric.txt && nvlctl fabric check fabric.txt",
        "nvlctl fabric check lldp/*.json -o json",
    ),
)
def check_cabling(files: Files, output: Output = Format.TABLE) -> None:
    """Find cables on the wrong rail, missing leaves and uplinks, loops, and slow or narrow links.

    This needs no controller. Findings do not change the exit status.
    """
    emit(output, dataclasses.asdict(check(read_wiring(files))), fabric_views.check)


@app.command(
    "import",
    epilog=examples(
        "ibnetdiscover | nvlctl fabric import -", "nvlctl fabric import rail0.txt.gz rail1.txt.gz"
    ),
)
def import_cabling(files: Files, output: Output = Format.TABLE) -> None:
    """Tell the controller which leaf each port is cabled to.

    The files together replace the stored cabling. If any file is bad, nothing is changed.
    """
    wiring = read_wiring(files)
    source = ", ".join("stdin" if str(path) == "-" else path.name for path in files)
    try:
        messages = pieces(Cabling.of(wiring), source)
    except BadCabling as error:
        raise BadInput(f"{shorten(source, 200)}: {error}") from None
    with connect() as client:
        answer = FabricStub(client.channel).ImportCabling(iter(messages), timeout=_IMPORT_SECONDS)
    emit(output, plain(answer), fabric_views.imported)
    if wiring.is_excerpt:
        note("This is only a few lines of a capture. If it was cut off, import the whole one.")
    if answer.cabled < answer.ports:
        note(
            "Some ports are not in the cabling, so their alerts will name a rack and a rail, but "
            "no leaf. A port is matched by its GUID, or else by the names of its node and NIC. "
            "`nvlctl fabric port NODE` shows what was matched."
        )
