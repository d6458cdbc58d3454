from typing import Annotated

import pydantic
import pytest

from nvl.common.config import Seconds
from nvl.common.sections import Field, Section, model_validator


class Inner(Section):
    seconds: Annotated[Seconds, Field(ge=1)] = 5

    @model_validator(mode="after")
    def _not_seven(self):
        if self.seconds == 7:
            raise ValueError("not seven")
        return self


class Outer(Inner):
    name: str
    tables: dict[str, Inner] = {}  # noqa: RUF012 (each gets a copy)
    inner: Inner = Field(default_factory=Inner)


def test_keys_are_converted_and_the_rest_have_defaults_of_their_own():
    one, other = Outer(name="a", SECONDS="2"), Outer(name="a", inner=Inner(seconds=3))
    assert one.model_dump() == {"seconds": 2, "name": "a", "tables": {}, "inner": {"seconds": 5}}
    assert other.inner.seconds == 3
    assert one.tables is not other.tables


@pytest.mark.parametrize(
    ("table", "places"),
    [
        (
            {"seconds": 0.5, "tables": {"t": {"x": 1}}},
            [("seconds",), ("name",), ("tables", "t", "x")],
        ),
        ({"name": "a", "inner": {"seconds": 7}}, [("inner",)]),
        ({"name": "a", "seconds": 7}, [()]),
    ],
)
def test_every_problem_is_found_in_its_place(table, places):
    with pytest.raises(pydantic.ValidationError) as raised:
        Outer(**table)
    assert [detail["loc"] for detail in raised.value.errors()] == places


def test_a_section_changes_only_by_being_copied():
    first = Outer(name="a")
    with pytest.raises(AttributeError):
        first.name = "b"
    assert first.model_copy(update={"name": "b"}) == Outer(name="b") != first


@pytest.mark.parametrize("hint", [set[int], Annotated[int, pydantic.Field(gt=0)]])
def test_what_could_not_be_checked_cannot_be_declared(hint):
    with pytest.raises(TypeError):
        type("Bad", (Section,), {"__annotations__": {"key": hint}})
