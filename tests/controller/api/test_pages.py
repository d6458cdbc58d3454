"""Each list's pages add up to the list."""

import pytest

from nvl.controller.api.list_calls import ListCalls
from nvl.core.state import inputs
from nvl.proto.v1 import operator_pb2 as pb
from tests.support.in_process_controller import Rig


@pytest.fixture
async def calls(certified):
    rig, calls = Rig(certified), ListCalls()
    await rig.start([18] * 12)
    await rig.fail(*[*rig.nodes][::18])
    names = tuple(rig.nodes)
    for number in range(12):
        await rig.put(inputs.Drain(names, "x" * 500, f"operator{number}"))
    drain = inputs.Drain(names[1:2], "\N{WRENCH}" * 500, "ana")
    await rig.put(*[drain, inputs.Undrain(names[1:2], "ana", "ana")] * 550)
    calls._writer = rig.writer
    yield calls
    await rig.stop()


async def test_pages_repeat_and_skip_nothing(calls):
    for method, field, fewest_pages in (
        ("ListNodes", "nodes", 2),
        ("GetTopology", "racks", 2),
        ("ListEvents", "events", 2),
        ("ListAlerts", "alerts", 1),
        ("ListIncidents", "incidents", 1),
    ):
        call, request = getattr(calls, method), getattr(pb, f"{method}Request")
        pages = [await call(request(page_token=""), None)]
        while token := pages[-1].next_page_token:
            pages.append(await call(request(page_token=token), None))
        whole = getattr(await call(request(), None), field)
        assert whole
        assert [item for page in pages for item in getattr(page, field)] == [*whole]
        assert len(pages) >= fewest_pages, method
