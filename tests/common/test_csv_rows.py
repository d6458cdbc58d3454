import pytest

from nvl.common.csv_rows import possible_headers, rows_below


def read(text, *, strict=False):
    lines = text.split("\n")
    header = next(each for each in possible_headers(lines) if each.headings == ["id", "note"])
    rows = rows_below(lines, header, lambda joined: joined[-1][:1].isdigit(), strict=strict)
    return [(row.line, None if row.problem else row.cells) for row in rows]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_rows_have_their_first_lines_below_a_title(delimiter):
    text = 'Title\n\nid, "note"\n1,"two\nlines"\n2, b'.replace(",", delimiter)
    assert read(text) == [(4, ["1", "two\nlines"]), (6, ["2", "b"])]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("last", ["c", 'c"'])
def test_a_stray_quote_costs_only_its_own_row(strict, last):
    rows = read(f'id,note\n1,"a\n2,b\n3,{last}', strict=strict)
    assert rows == [(2, None), (3, ["2", "b"]), (4, ["3", last])]


def test_text_after_a_closing_quote_is_the_callers_choice():
    assert read('id,note\n1,"a" b') == [(2, ["1", "a b"])]
    assert read('id,note\n1,"a" b', strict=True) == [(2, None)]
