import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.common.compression import unzipped
from nvl.common.text import decode, decode_stream

# Libraries that guess an encoding misread the short ones.
TEXTS = ["", "é", "x°", "user:p£ss€", "Fuß“ é", '<?xml encoding="koi8-r"?>é']
TEXTS += ["a,b\n" * 9999 + "José\n"]
WITH_BOM = ["utf-8", "utf-16-le", "utf-16-be"]


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_text_comes_back_however_it_was_saved(text):
    for newline in ("\n", "\r\n", "\r"):
        written = text.replace("\n", newline)
        saved = [written.encode(), written.encode("cp1252")]
        saved += [f"\ufeff{written}".encode(encoding) for encoding in WITH_BOM]
        assert [*map(decode, saved)] == [text] * len(saved)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_no_text_is_taken_for_another_encoding(text):
    saved = [text.encode(), *(f"\ufeff{text}".encode(encoding) for encoding in WITH_BOM)]
    assert [*map(decode, saved)] == [text] * len(saved)


def test_any_bytes_give_text():
    assert decode(b"caf\xe9 \x81") == "café \x81"


@pytest.mark.parametrize("encoding", WITH_BOM)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_stream_is_unpacked_and_follows_its_bom(encoding, pack):
    stream = io.BufferedReader(io.BytesIO(pack("\ufeffé\r\nb".encode(encoding))))
    assert decode_stream(unzipped(stream)).read().removeprefix("\ufeff") == "é\nb"
