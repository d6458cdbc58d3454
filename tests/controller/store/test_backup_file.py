import gzip
import itertools
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.common.errors import BadInput
from nvl.formats.backup_file import PIECE_BYTES, Backup, check, pack, unpack
from tests.support import depth

RECORDS = st.dictionaries(st.text(max_size=9), st.integers().map(lambda number: b"%d" % number))


@given(RECORDS, st.integers(1, 50), st.booleans())
def test_records_come_back_however_the_file_is_cut_or_saved(records, size, is_unpacked):
    data = b"".join(pack(Backup(7, records)))
    if is_unpacked:
        data = b"\xef\xbb\xbf" + gzip.decompress(data).replace(b"\n", b"\r\n\r\n")
    assert unpack(data[at : at + size] for at in range(0, len(data), size)) == Backup(7, records)


def test_over_a_gibibyte_is_written_and_read_a_piece_at_a_time():
    value = b'"%s"' % (b"x" * (1 << 20))
    records = {f"job/{number}": value for number in range(depth.scaled(1030))}
    records["noise"] = b'"%s"' % random.Random(1).randbytes(1 << 20).hex().encode()
    tracemalloc.start()
    try:
        pieces = [*pack(Backup(1, records))]
        restored = unpack(pieces, known=records).records
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert restored == records
    assert max(map(len, pieces)) == PIECE_BYTES
    assert peak < 40 << 20


@pytest.mark.parametrize(("piece", "cause"), [(b"x", "a line of 64 MiB"), (b"\n", "at most")])
def test_endless_input_is_refused(piece, cause):
    with pytest.raises(BadInput, match=cause):
        check(itertools.repeat(piece * PIECE_BYTES))
