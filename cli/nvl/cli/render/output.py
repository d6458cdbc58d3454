"""Printing JSON for scripts, CSV for spreadsheets, aligned text for people, and notes on stderr."""

import csv
import functools
import json
import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from nvl.common.text import printable

if TYPE_CHECKING:
    from google.protobuf.message import Message

#: A message as `plain` returns it. Tables are drawn from this too, so both formats agree.
Data = dict[str, Any]


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


Output = Annotated[
    Format, typer.Option("--output", "-o", case_sensitive=False, help="How to print the result.")
]


class Sheet(StrEnum):
    """The formats of a report, which is one row for each item."""

    TABLE = "table"
    JSON = "json"
    CSV = "csv"


SheetOutput = Annotated[
    Sheet, typer.Option("--output", "-o", case_sensitive=False, help="How to print the result.")
]

BARS = "▁▂▃▄▅▆▇█"
_COLOURS = {
    **dict.fromkeys(("healthy", "running", "succeeded", "resolved", "ok", "passed"), "green"),
    **dict.fromkeys(("degraded", "pending", "warning", "unknown"), "yellow"),
    **dict.fromkeys(("failed", "critical", "fatal", "faulty"), "red"),
}


class Styled(NamedTuple):
    text: str
    colour: str | None = None
    bold: bool = False


def state(word: str) -> Styled:
    """A health, job state or severity, in its colour."""
    return Styled(word, _COLOURS.get(word))


def plain(message: "Message") -> Data:
    """Every field by its proto name, with null for what is unset and enums in lower case."""
    return {
        name: None if may_be_unset and not message.HasField(name) else read(getattr(message, name))
        for name, may_be_unset, read in _fields(message.DESCRIPTOR)
    }


@functools.cache
def _fields(descriptor: Any) -> list[tuple[str, bool, Callable[[Any], Any]]]:
    return [
        (field.name, field.has_presence, _reader(field))
        for field in descriptor.fields
        if field.name != "next_page_token"
    ]


def _reader(field: Any) -> Callable[[Any], Any]:
    if field.message_type and field.message_type.GetOptions().map_entry:
        return lambda entries: dict(sorted(entries.items()))
    read = _item_reader(field)
    return (lambda items: [*map(read, items)]) if field.is_repeated else read


def _item_reader(field: Any) -> Callable[[Any], Any]:
    if kind := field.message_type:
        return _timestamp if kind.full_name == "google.protobuf.Timestamp" else plain
    if not field.enum_type:
        return lambda value: value
    values = field.enum_type.values_by_number
    prefix = values[0].name.removesuffix("UNSPECIFIED")
    words = {number: value.name.removeprefix(prefix).lower() for number, value in values.items()}
    words |= {number: "in-place" for number, word in words.items() if word == "in_place"}
    return lambda number: words.get(number, number)


def _timestamp(stamp: Any) -> str:
    return f"{stamp.ToDatetime().isoformat(timespec='milliseconds')}Z"


def emit(output: Format, data: Any, draw: Callable[[Any], None]) -> None:
    if output is Format.JSON:
        print(json.dumps(data, indent=2))
    else:
        draw(data)


def emit_array(items: Iterable[str]) -> None:
    """Of JSON texts, as they come. It is closed even after an error, so that it can be parsed."""
    separator = "\n  "
    sys.stdout.write("[")
    try:
        for item in items:
            sys.stdout.write(separator + item)
            separator = ",\n  "
    finally:
        print("\n]" if "," in separator else "]")


def emit_sheet(
    output: Sheet, rows: list[Data], columns: Sequence[str], draw: Callable[[Any], None]
) -> None:
    if output is not Sheet.CSV:
        emit(Format(output), rows, draw)
        return
    print(",".join(columns))
    # All text is quoted, since some spreadsheets split a bare cell at a semicolon or a tab.
    sheet = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    sheet.writerows([_cell(row[column]) for column in columns] for row in rows)


def _cell(value: object) -> object:
    """A spreadsheet runs text that looks like a formula, quoted or not, unless `'` comes first."""
    if isinstance(value, list):
        value = " ".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = printable(value)
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def line(*parts: object) -> None:
    """Whatever the parts hold is shown as text."""
    typer.echo("".join(render(styled(part)) for part in parts).rstrip(" "))


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "", gap: str = "  "
) -> None:
    """No cell is cut or wrapped, so that grep sees a whole row. No headers prints none."""
    cells = [[Styled(header, bold=True) for header in headers]] if headers else []
    cells += [[styled("-" if cell in (None, "") else cell) for cell in row] for row in rows]
    widths = [max(len(cell.text) for cell in column) for column in zip(*cells, strict=True)]
    lines = (
        gap.join(
            render(cell) + " " * (width - len(cell.text))
            for cell, width in zip(row, widths, strict=True)
        )
        for row in cells
    )
    typer.echo("".join(f"{indent}{text.rstrip(' ')}\n" for text in lines), nl=False)


def fields(*pairs: tuple[str, object]) -> None:
    """Labelled values, without the empty ones."""
    table([], [(Styled(label, bold=True), v) for label, v in pairs if v not in (None, "")])


def heading(text: str) -> None:
    line()
    line(Styled(text, bold=True))


def styled(part: object) -> Styled:
    cell = part if isinstance(part, Styled) else Styled(str(part))
    return cell._replace(text=printable(cell.text))


def render(cell: Styled) -> str:
    """typer.echo takes the styles out again when stdout is no terminal."""
    if os.environ.get("NO_COLOR") or not (cell.colour or cell.bold):
        return cell.text
    return typer.style(cell.text, fg=cell.colour, bold=cell.bold or None)


def moment(stamp: str | None) -> str | None:
    return stamp and f"{stamp[:10]} {stamp[11:19]}Z"


def age(stamp: str | None, until: str | None = None) -> str | None:
    if stamp is None:
        return None
    end = datetime.fromisoformat(until) if until else datetime.now(UTC)
    seconds = max(0, int((end - datetime.fromisoformat(stamp)).total_seconds()))
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
