import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.common.errors import BadInput
from nvl.common.hostlist import compress, expand
from tests.support.recordings import DATA

CASES = [json.loads(line) for line in (DATA / "hostlist_cases.jsonl").read_text().splitlines()]


def cases(op, *, error):
    chosen = [case for case in CASES if (case["op"], case["error"]) == (op, error)]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["input"][:40])


@cases("hostnames", error=False)
def test_expands_as_slurm_does(case):
    # With three pairs of brackets, scontrol's order is an accident of its implementation.
    order = sorted if case["input"].count("[") > 2 else list
    assert order(expand(case["input"])) == order(case["output"])


@cases("hostlist", error=False)
def test_compresses_as_slurm_does(case):
    assert [compress(expand(case["input"]))] == case["output"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no host"),
        ("n[1-", "do not pair up"),
        ("n[[1]]", "do not pair up"),
        ("n[]", "not a number"),
        ("n[a-c]", "not a number"),
        ("n[4-1]", "runs backwards"),
        ("n$(id)", "it has '\\$'"),
        ("n[0-999999999999]", "more than 65,536"),
        ("n[1-999]x[1-999]y[1-999]", "more than 65,536"),
    ],
)
def test_refusal_names_the_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        expand(text)


@given(st.lists(st.from_regex(r"[ab]{1,2}-?[0-9]{0,3}", fullmatch=True), min_size=1))
def test_compress_is_undone_by_expand(hosts):
    assert expand(compress(hosts)) == hosts
