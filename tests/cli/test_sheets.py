"""Reports as CSV."""

import csv
import io

import pytest

from nvl.cli.render.output import Sheet, emit_sheet


def cells(capsys, *values):
    columns = [f"c{n}" for n in range(len(values))]
    emit_sheet(Sheet.CSV, [dict(zip(columns, values, strict=True))], columns, None)
    header, row = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == columns
    return row


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\uff1d1"])
def test_text_that_looks_like_a_formula_stays_text(capsys, text):
    assert cells(capsys, text, [text, "b"]) == [f"'{text}", f"'{text} b"]


def test_other_values_come_back_as_they_are_on_one_line(capsys):
    row = cells(capsys, 'a,"b";=c', "x\r\n=1\x1b", -1.5, None, True)
    assert row == ['a,"b";=c', r"x\r\n=1\x1b", "-1.5", "", "true"]
