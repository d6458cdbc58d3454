"""The times that --since, --until and --at take."""

import time
from datetime import datetime

import pytest
import typer

from nvl.cli import times


@pytest.mark.parametrize("read", [times.past, times.future])
@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("2026-03-01T14:30Z", 1772375400),
        ("2026-03-01t16:30:00+02:00", 1772375400),
        ("2026-03-01 14:30", datetime(2026, 3, 1, 14, 30).timestamp()),
        ("2026-03-01", datetime(2026, 3, 1).timestamp()),
    ],
)
def test_a_date_is_the_same_moment_in_both_directions(read, text, moment):
    assert read(text) == moment


@pytest.mark.parametrize(
    ("read", "text", "offset"),
    [(times.past, "2h", -7200), (times.future, "1d12h", 129600), (times.past, "now", 0)],
)
def test_a_length_counts_from_now(read, text, offset):
    before = time.time()
    moment = read(text)
    assert before + offset <= moment <= time.time() + offset


@pytest.mark.parametrize(
    "text", ["", "yesterdays", "2026-03", "14:30", "2026", "2026-02-30", "-2h"]
)
def test_what_could_be_misread_is_refused(text):
    with pytest.raises(typer.BadParameter, match="is not a time"):
        times.past(text)


def test_what_could_be_a_month_is_not_read_as_a_minute():
    with pytest.raises(typer.BadParameter, match="months or minutes"):
        times.past("1M")
