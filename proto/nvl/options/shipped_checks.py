"""The checks that come with nvlctl, which a site turns on by name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shipped:
    command: tuple[str, ...]
    scope: str  # "node", "pair" or "rack"
    seconds: float  # the deadline
    unit: str  # of the figure; empty if the check has none
    summary: str


SHIPPED: dict[str, Shipped] = {
    "dcgm": Shipped(
        command=("nvl-check", "dcgm"),
        scope="node",
        seconds=900,
        unit="",
        summary="Runs DCGM's diagnostics on every GPU.",
    ),
    "nvbandwidth": Shipped(
        command=("nvl-check", "nvbandwidth"),
        scope="node",
        seconds=300,
        unit="GB/s",
        summary="Measures copies from the host to each GPU, and between GPUs.",
    ),
    "nccl": Shipped(
        command=("nvl-check", "nccl"),
        scope="pair",
        seconds=300,
        unit="GB/s",
        summary="Measures the bus bandwidth of NCCL's all-reduce, and verifies its sums.",
    ),
    "ib-write-bw": Shipped(
        command=("nvl-check", "ib-write-bw"),
        scope="pair",
        seconds=300,
        unit="Gb/s",
        summary="Measures RDMA writes over each scale-out port.",
    ),
    "torch": Shipped(
        command=("nvl-check", "torch"),
        scope="node",
        seconds=300,
        unit="TFLOP/s",
        summary="Multiplies matrices on every GPU, and compares the results bit for bit.",
    ),
}
