"""The one CSV reader, for files as people and spreadsheets save them.

Such a file may have a title above its header, any of four delimiters, and stray quotes. The caller
knows the columns, so it chooses the header, and it decides what a broken row costs.
"""

import csv
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

HEADER_WITHIN_LINES = 50

_DELIMITERS = ",;\t|"
_MAX_HEADER_LENGTH = 10_000
# Reading starts again below each broken row, so this bounds the work that one can cause.
_MAX_ROW_LINES = 100


class Header(NamedTuple):
    line: int
    delimiter: str
    headings: list[str]


class Row(NamedTuple):
    #: Its first line, counted from 1.
    line: int
    cells: list[str]
    #: What is wrong with it. A row that has a problem has no cells.
    problem: str = ""


def possible_headers(lines: Sequence[str]) -> Iterator[Header]:
    """Each of the first lines, split at each delimiter in turn."""
    for number, line in enumerate(lines[:HEADER_WITHIN_LINES], 1):
        for delimiter in _DELIMITERS:
            start = [line[:_MAX_HEADER_LENGTH]]
            cells = next(csv.reader(start, delimiter=delimiter, skipinitialspace=True), [])
            yield Header(number, delimiter, [cell.strip() for cell in cells])


def rows_below(
    lines: Sequence[str],
    header: Header,
    are_rows: Callable[[Sequence[str]], bool],
    *,
    strict: bool,
) -> Iterator[Row]:
    """A quoted cell may run over several lines, but not over other rows.

    `are_rows` says whether lines that a pair of quotes has joined are really several rows. With
    `strict`, text after a closing quote is a problem; without, it joins the cell.
    """
    at = header.line
    while at < len(lines):
        end = min(at + _MAX_ROW_LINES, len(lines))
        # Only a quote that never closes makes the reader take the extra, empty line.
        ahead = (f"{lines[n]}\n" if n < end else "" for n in range(at, end + 1))
        reader = csv.reader(ahead, delimiter=header.delimiter, skipinitialspace=True, strict=strict)
        try:
            cells, problem = next(reader), ""
        except csv.Error as error:
            cells, problem = [], f"it is not valid CSV ({error}); look for a stray quote"
        last = at + reader.line_num
        if last > end:
            problem = "a quote opens and never closes; remove it, or close it"
        elif last > at + 1 and are_rows(lines[at:last]):
            problem = (
                f"a quote opens here and closes on line {last}, which hides the rows between; "
                "remove it, or close it"
            )
        yield Row(at + 1, [] if problem else cells, problem)
        at = at + 1 if problem else last
