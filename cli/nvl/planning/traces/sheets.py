"""Finding a trace's columns and numbers in a CSV file, and listing the unreadable rows."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nvl.common.csv_rows import Header, Row, possible_headers, rows_below
from nvl.common.errors import BadInput
from nvl.planning.json_input import plain_key

MAX_BYTES = 64 * 2**20
#: No time or count in a trace is larger. As seconds it is over 300 years.
MAX_NUMBER = 1e10

#: By column, the other names that it goes by.
Columns = Mapping[str, Collection[str]]

_SACCT_FREE_TEXT = re.compile("JobName|Constraints|.*Comment|SubmitLine|WorkDir|Extra|Std.*")
_SPACES = re.compile("[ '\u2019](?=[0-9]{3})")
_TOTALS = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?[0-9])([1-9][0-9]{{0,2}}([{group}][0-9]{{2,3}})*[{group}][0-9]{{3}}"
        rf"|[0-9]*)([{mark}][0-9]*)?([eE][+-]?[0-9]+)?"
    )
    for mark, group in (".,", ",.")
}


class Unreadable(Exception):
    """One row is of no use. The message says why."""


class Skipped(NamedTuple):
    place: str
    cause: str


def describe(skipped: Sequence[Skipped], most: int = 5) -> str:
    """How many rows were skipped, and which. Empty if none was."""
    if not skipped:
        return ""
    named = "; ".join(f"{place}: {cause}" for place, cause in skipped[:most])
    more = f"; and {len(skipped) - most:,} more" if len(skipped) > most else ""
    return f"skipped {len(skipped):,} unreadable row{'s' * (len(skipped) > 1)}: {named}{more}"


@dataclass
class Sheet:
    columns: Columns
    #: Each row's place, and its cells by column.
    rows: list[tuple[str, dict[str, str]]] = field(default_factory=list)
    #: The decimal mark. Empty while the file gives no sign of it.
    mark: str = "."

    def find_decimal_mark(self, numeric: Collection[str]) -> None:
        """Go by the cells that can be read only one way, such as 0,5 and 1,234,567."""
        votes = dict.fromkeys(_NUMBERS, 0)
        for _, cells in self.rows:
            for text in (cells.get(column, "") for column in numeric):
                if not text.isdecimal() and len(marks := _marks(_tidy(text))) == 1:
                    votes[marks[0]] += 1
        if votes["."] != votes[","]:
            self.mark = max(votes, key=lambda mark: votes[mark])

    def number(self, place: str, cells: Mapping[str, str], column: str) -> float:
        written = text = cell(cells, column)
        if not (text.isascii() and text.isdecimal()):
            text = _tidy(text)
            marks = _marks(text)
            if not self.mark and len(marks) == 2 and re.search("[.,]", text):
                raise BadInput(
                    f"{place}: the {column} {text} could have a decimal mark or a thousands "
                    "separator; save the file without thousands separators, and with commas "
                    "between cells"
                )
            mark = self.mark or (marks or ["."])[0]
            if mark not in marks:
                raise Unreadable(f"{column} {written[:40]!r} is not a number")
            text = text.replace("," if mark == "." else ".", "").replace(",", ".")
        if not 0 <= (value := float(text)) <= MAX_NUMBER:
            raise Unreadable(
                f"{column} {written[:40]} is {'negative' if value < 0 else 'too large'}"
            )
        return value


def cell(cells: Mapping[str, str], column: str) -> str:
    if "" in cells:
        raise Unreadable(cells[""])
    if not (text := cells.get(column, "")):
        raise Unreadable(f"it has no {column}")
    return text


def _tidy(number: str) -> str:
    return _SPACES.sub("", unicodedata.normalize("NFKC", number)).replace("\u2212", "-")


def _marks(text: str) -> list[str]:
    return [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text)]


def canonical(name: str, columns: Columns) -> str | None:
    return _column(plain_key(name), columns)


def _column(key: str, columns: Columns) -> str | None:
    return next((column for column, others in columns.items() if key in (column, *others)), None)


def read_sheet(
    text: str, *forms: Columns, optional: Columns | None = None, wanted: str = ""
) -> Sheet:
    """The rows below the first line that names every column of one of the forms.

    `wanted` is how a refusal names the forms, by default in full.
    """
    known = {key for form in forms for column in form for key in (column, *form[column])}
    lines, nearest = text.split("\n"), (1, "is it saved as CSV, with its header?")
    for header in possible_headers(lines):
        keys = [*map(plain_key, header.headings)]
        present = known.intersection(keys)
        for columns in forms:
            lacks = [c for c in columns if present.isdisjoint((c, *columns[c]))]
            if not lacks:
                names = [_column(key, {**(optional or {}), **columns}) for key in keys]
                if twice := next((c for c in columns if names.count(c) > 1), None):
                    raise BadInput(
                        f"line {header.line}: two columns could be the {twice}; remove one"
                    )
                rows = [*_by_column(_rows(lines, header, names), header.headings, names)]
                return Sheet(columns, rows, "" if header.delimiter == ";" else ".")
            if (has := len(columns) - len(lacks)) > nearest[0]:
                nearest = has, f"line {header.line} has nothing for {' or '.join(lacks)}"
    wanted = wanted or " or ".join(",".join(columns) for columns in forms)
    raise BadInput(f"found no header with the columns {wanted}; {nearest[1]}")


def _rows(lines: list[str], header: Header, names: list[str | None]) -> Iterator[Row]:
    least = max(at for at, name in enumerate(names, 1) if name)

    def width(line: str) -> int:
        """0 for prose. It has commas too, but every row of a trace has a cell with a time."""
        cells = line.split(header.delimiter)
        return len(cells) * any(cell.lstrip(' "')[:1].isdigit() for cell in cells)

    def are_rows(joined: Sequence[str]) -> bool:
        """Rows may leave out their last cells, but one such line could also end a note."""
        *between, last = map(width, joined[1:])
        return last >= len(names) or (last >= least and max(between, default=0) >= least)

    if header.delimiter == "|" and {"JobID", "JobIDRaw"} & {*lines[header.line - 1].split("|")}:
        return _sacct_rows(lines, header, names)
    # Strictly, or else a stray quote could join two numbers into one.
    return rows_below(lines, header, are_rows, strict=True)


def _sacct_rows(lines: list[str], header: Header, names: list[str | None]) -> Iterator[Row]:
    """sacct quotes nothing, so a quote in a job's name is text, and a | there shifts its cells."""
    free = [at for at, name in enumerate(header.headings) if _SACCT_FREE_TEXT.fullmatch(name)]
    can_realign = bool(free) and not any(names[free[0] : free[-1]])
    for number, line in enumerate(lines[header.line :], header.line + 1):
        cells = line.split("|")
        if can_realign and (extra := len(cells) - len(names)) > 0:
            del cells[free[0] : free[0] + extra]
        if len(cells) == len(names) or not line.strip():
            yield Row(number, cells)
        else:
            yield Row(number, [], _miscounted(len(cells), len(names)))


def _miscounted(cells: int, width: int) -> str:
    return f"it has {cells} cells, and the header has {width}"


def _by_column(
    rows: Iterator[Row], header: list[str], names: list[str | None]
) -> Iterator[tuple[str, dict[str, str]]]:
    """A broken row has only the cell "", which says what is wrong with it."""
    for number, record, problem in rows:
        place = f"line {number}"
        if problem:
            yield place, {"": problem}
            continue
        cells = [text.rstrip("\0").strip() for text in record]
        if any(cells[len(header) :]):
            yield place, {"": _miscounted(len(cells), len(header))}
        elif cells and _TOTALS.fullmatch(cells[0]):
            yield place, {"": "it is a total"}
        elif any(cells) and cells != header:
            yield place, {name: text for name, text in zip(names, cells, strict=False) if name}
