from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.common.tables import MISSING, Table, pack, unpack


def table(*values):
    return Table(("a", "b"), ("x", "y"), array("Q", values), 1.5)


@given(st.lists(st.integers(0, MISSING), min_size=4, max_size=4))
def test_the_layout_is_sent_once_and_values_arrive_whole(values):
    first, second = table(1, 2, 3, 4), table(*values)
    assert not pack(second, first).HasField("layout")
    assert unpack(pack(second, first), unpack(pack(first, None), None)) == second


def test_a_missing_value_is_not_a_zero():
    assert table(0, MISSING, 0, 0).row(0) == {"x": 0}


def test_malformed_tables_are_refused():
    whole = table(1, 2, 3, 4)
    with pytest.raises(ValueError, match="before its layout"):
        unpack(pack(whole, whole), None)
    with pytest.raises(ValueError, match="do not fill"):
        unpack(pack(table(1, 2, 3), None), None)
