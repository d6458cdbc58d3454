import pytest

from nvl.core.inputs import RaiseAlert, ResolveAlert
from nvl.core.records import AlertName
from nvl.fabric.thresholds import PortWatch, Thresholds, Window


def window(loss=0.0, stall=0.0, packets=5_000_000, seconds=5):
    lost, stalled = round(loss * packets), round(stall * seconds * 1e6)
    rises = {"tx_packets": packets, "packet_seq_err": lost, "stalled_microseconds": stalled}
    return Window(seconds, rises)


def firing_after(*windows):
    watch, firing = PortWatch("n1", "mlx5_0", Thresholds()), set()
    for verdict in (verdict for each in windows for verdict in watch.observe(each)):
        assert isinstance(verdict, RaiseAlert | ResolveAlert)
        (firing.add if isinstance(verdict, RaiseAlert) else firing.discard)(verdict.name)
    return firing


LOSSY, CLEAN = window(loss=1e-4), window()


@pytest.mark.parametrize(
    ("windows", "firing"),
    [
        pytest.param([LOSSY] * 2, {AlertName.PACKET_LOSS}, id="steady loss"),
        pytest.param([window(stall=0.4)] * 2, {AlertName.CONGESTION}, id="steady stall"),
        pytest.param([window(loss=1e-5, stall=0.05)] * 20, set(), id="background"),
        pytest.param([LOSSY, CLEAN] * 10, set(), id="blips"),
        pytest.param([window(loss=0.01, seconds=60)], set(), id="one long window"),
        pytest.param([window(loss=0.5, packets=10)] * 20, set(), id="too little traffic"),
        pytest.param([LOSSY] * 2 + [CLEAN] * 3, set(), id="recovered"),
        pytest.param([LOSSY] * 2 + [window(loss=8e-5)] * 9, {AlertName.PACKET_LOSS}, id="hovering"),
        pytest.param([LOSSY] * 2 + [Window(5, {})] * 9, {AlertName.PACKET_LOSS}, id="unreadable"),
    ],
)
def test_what_fires(windows, firing):
    assert firing_after(*windows) == firing
