"""The pages of `nvlctl top`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.cli.render import screen
from nvl.cli.render.output import plain
from nvl.cli.render.top_views import METRICS, Page, Position, frame
from nvl.common.identity import Identity, Role
from nvl.controller.api import views
from nvl.options.spec import JobSpec
from tests.support.fleet import Fleet
from tests.support.in_process_controller import NASTY


@pytest.fixture(scope="module")
def seen():
    fleet = Fleet([18] * 128)
    for number in range(60):
        fleet.submit(JobSpec(f"job{number}", "ana", 32, ("x",)))
    fleet.log(["r100-n03"], summary="\t" + NASTY + "\u5bbd" * 80)
    return look(fleet)


def look(fleet):
    cluster, reader = fleet.cluster, Identity(Role.VIEWER, "v")
    status = views.status(cluster)
    status.now.GetCurrentTime()
    heat = {rack.name: [0.5, None, 0.5, 0.5] for rack in cluster.racks.values()} | {
        "r77": [0.99] * 4
    }
    return {
        "status": plain(status),
        "racks": [plain(views.rack_summary(cluster, rack)) for rack in cluster.racks.values()],
        "jobs": [plain(views.job_summary(cluster, job, reader)) for job in cluster.jobs.values()],
        "alerts": [plain(views.alert(alert)) for alert in cluster.alerts.values()],
        "fabric": {metric: {"rails": [0, 1, 2, 3], "racks": heat} for metric in METRICS},
    }


def text_of(rows):
    return "\n".join("".join(part.text for part in row) for row in rows)


@pytest.mark.parametrize("page", Page)
@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60), (20, 5), (1, 1)])
def test_each_page_fits_and_stays_text(seen, page, width, height):
    rows, _ = frame(seen, Position(page), width, height)
    assert len(rows) <= height
    assert max(map(screen.width_of, rows)) <= width
    assert text_of(rows).replace("\n", "").isprintable()


def test_one_small_screen_shows_every_rack_and_what_is_wrong(seen):
    text = text_of(frame(seen, Position(), 80, 24)[0])
    racks = text.partition("X failed node")[2].partition("JOBS")[0]
    assert (racks.count("#"), racks.count("."), racks.count("X")) == (119, 8, 1)
    assert "r97     ###X####" in racks
    assert all(word in text for word in ("NodeFailed", "job0", "r77", "q quit"))


def test_scrolling_reaches_the_last_rack_and_stops(seen):
    rows, position = frame(seen, Position(Page.RACKS, scroll=1000), 80, 24)
    assert "rack-serial-128" in text_of(rows)
    assert position.scroll < 64


def alert(name, summary, **labels):
    return {
        "labels": {"alertname": name, "severity": "critical", **labels},
        "annotations": {"summary": summary},
        "starts_at": "2025-02-01T09:00:00.000Z",
    }


@pytest.mark.parametrize("count", [1, 30], ids=["with room", "without"])
def test_a_number_is_never_cut_short(count):
    summary = "train failed: rank 0 on r1-n01 exited with status 126"
    seen = look(Fleet([2])) | {"alerts": [alert("JobFailed", summary)] * count}
    for width in range(40, 90):
        text = text_of(frame(seen, Position(), width, 24)[0])
        assert text.count("status") - text.count("status 126") == 0
        assert "status 126" in text or (count > 1 and "\u2026" in text)
        assert "status 126" in text_of(frame(seen, Position(Page.INCIDENTS), width, 24)[0])


@given(st.lists(st.text("a1 \u5bbd", max_size=12), max_size=8), st.integers(1, 30))
def test_folding_loses_nothing_and_a_cut_is_marked(texts, width):
    parts, whole = screen.row(*texts), "".join(texts).rstrip()
    folded, clipped = screen.fold([parts], width), screen.clip(parts, width)
    assert "".join(text_of(folded).split()) == whole.replace(" ", "")
    assert width <= 8 or max(map(screen.width_of, folded)) <= width
    assert screen.width_of(clipped) <= width
    kept = text_of([clipped])
    assert kept == whole or (kept[-1] == "\u2026" and whole.startswith(kept[:-1]))


def test_problems_that_do_not_fit_are_counted():
    seen = look(Fleet([2]))
    seen["status"]["problems"] = ["one", "two", "three", "four"]
    assert "2 more rows: `nvlctl status`" in text_of(frame(seen, Position(), 80, 24)[0])


@pytest.mark.parametrize(
    ("name", "chosen", "words"),
    [
        ("ScaleOutPacketLoss", None, "! 1 packet loss alert  loss on"),
        ("ScaleOutPacketLoss", "use", "! 1 packet loss alert  use on"),
        ("ScaleOutCongestion", None, "! 1 congestion alert  stall on"),
    ],
)
def test_the_fabric_does_not_look_well_during_its_alert(seen, name, chosen, words):
    alerted = seen | {"alerts": [alert(name, "mlx5_2 is down", node="r90-n02")]}
    text = text_of(frame(alerted, Position(metric=chosen), 80, 24)[0])
    title, first, *_ = text.partition("SCALE-OUT")[2].splitlines()
    assert words in title
    assert first.startswith("r90 ! ")


def test_the_nodes_of_a_rack_that_is_out_of_service_are_not_free():
    fleet = Fleet([6, 6])
    fleet.lose_links(["r1-n01", "r1-n02", "r1-n03"], 7)
    fleet.tick(2)
    text = text_of(frame(look(fleet), Position(), 80, 24)[0])
    assert "\n6 free, 6 unavailable\n" in text
    assert "r1 XXX___  r2 ......" in text
    assert "_ unavailable" in text
