"""Reading cabling files from disk, compressed or not."""

from collections.abc import Sequence
from pathlib import Path

from nvl.cli.files.streams import open_input
from nvl.common.compression import GZIP_ERRORS
from nvl.common.errors import BadInput
from nvl.common.text import decode
from nvl.scaleout.cabling.formats import parse
from nvl.scaleout.cabling.wiring import BadCabling, Wiring, merged

#: A capture of 400 switches takes 2 MB.
MAX_BYTES = 32 << 20


def read_wiring(paths: Sequence[Path]) -> Wiring:
    """`-` is stdin. LLDP output is that of the node that its file is named for."""
    parts = []
    for path in paths:
        try:
            parts.append(parse(decode(_read(path)), path.name.partition(".")[0]))
        except BadCabling as error:
            raise BadInput(f"{path}: {error}") from None
    return merged(parts)


def _read(path: Path) -> bytes:
    data = bytearray()
    with open_input(path) as stream:
        try:
            # In pieces, so that an error can say how far the file was good.
            while len(data) <= MAX_BYTES and (piece := stream.read1(1 << 16)):
                data += piece
        except GZIP_ERRORS as error:
            cause = "cut off" if isinstance(error, EOFError) else f"damaged ({error})"
            raise BadCabling(f"the gzip data is {cause}", data.count(b"\n") + 1) from None
    if len(data) > MAX_BYTES:
        raise BadCabling(f"it is larger than the limit of {MAX_BYTES:,} bytes when unpacked")
    return bytes(data)
