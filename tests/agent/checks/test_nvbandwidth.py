import pytest

from tests.agent.checks.stand_ins import check, printing

HEAD = """\
nvbandwidth Version: v0.8
Built from Git version: v0.8

Device 0: NVIDIA GB200 (00000008:01:00)

Running host_to_device_memcpy_ce.
memcpy CE CPU(row) -> GPU(column) bandwidth (GB/s)
           0         1         2
 0    201.50    200.00    202.25

SUM host_to_device_memcpy_ce 603.75

"""
HEALTHY = f"""{HEAD}\
Running device_to_device_memcpy_read_ce.
memcpy CE GPU(row) -> GPU(column) bandwidth (GB/s)
           0         1         2
 0       N/A    803.10    802.20
 1    801.30       N/A    800.00
 2    804.40    805.50       N/A

SUM device_to_device_memcpy_read_ce 4816.50
COEFFICIENT_OF_VARIATION device_to_device_memcpy_read_ce 0.00

"""


@pytest.fixture
def measure(tmp_path):
    return lambda output, status=0, *flags: check(
        "nvbandwidth", "--program", printing(tmp_path, output, status), *flags
    )


@pytest.mark.parametrize("diagonal", [" N/A", "0.00"])
def test_a_healthy_node(measure, diagonal):
    assert measure(HEALTHY.replace(" N/A", diagonal)).figure == 400


def test_one_slow_link_of_either_kind_lowers_the_figure(measure):
    assert measure(HEALTHY.replace("202.25", " 50.00")).figure == 200
    ended = measure(HEALTHY.replace("805.50", "450.00"))
    assert ended.figure == 300
    assert "GPUs 2 and 1" in ended.lines[-2]


def test_a_chosen_test(measure, tmp_path):
    assert measure(HEAD, 0, "--test", "host_to_device_memcpy_ce", "--", "-i", "5").figure == 200
    assert (tmp_path / "arguments").read_text() == "-t host_to_device_memcpy_ce -i 5\n"


@pytest.mark.parametrize(
    "line",
    [
        " Invalid value when checking the pattern at 0x7f0000",
        "[CUDA_ERROR_NVLINK_UNCORRECTABLE] uncorrectable NVLink error detected",
    ],
)
def test_faults(measure, line):
    assert line.strip() in measure(HEAD + line, 1).failure


@pytest.mark.parametrize(
    ("output", "status", "cause"),
    [
        ("[CUDA_ERROR_NO_DEVICE] no CUDA-capable device is detected", 1, "NO_DEVICE"),
        (HEAD + "Waived: \n", 0, "peer access"),
        (HEALTHY.replace("803.10", "   N/A"), 0, "GPUs 0 and 1"),
        (HEALTHY[: HEALTHY.index(" 2    804")], 0, "gave no bandwidth"),
        (HEALTHY.replace("801.30", "   inf"), 0, "gave no bandwidth"),
    ],
    ids=range(5),
)
def test_no_usable_result(measure, output, status, cause):
    assert cause in measure(output, status).breakage
