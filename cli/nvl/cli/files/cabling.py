"""Reading cabling files from disk, compressed or not."""

import gzip
import io
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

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
    try:
        with (
            open(sys.stdin.fileno(), "rb", closefd=False)
            if str(path) == "-"
            else path.open("rb") as file
        ):
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) <= MAX_BYTES and data.startswith(b"\x1f\x8b"):
        data = _unpack(data)
    if len(data) > MAX_BYTES:
        raise BadCabling(f"larger than the limit of {MAX_BYTES:,} bytes, unpacked")
    return data


def _unpack(packed: bytes) -> bytes:
    data = bytearray()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(packed)) as file:
            while len(data) <= MAX_BYTES and (chunk := file.read1(1 << 16)):
                data += chunk
    except (EOFError, OSError, zlib.error) as error:
        cause = "cut off" if isinstance(error, EOFError) else f"damaged ({error})"
        raise BadCabling(f"the gzip data is {cause}", data.count(b"\n") + 1) from None
    return bytes(data)
