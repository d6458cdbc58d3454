"""What counts as a symptom, and for how long. docs/configuration.md explains each setting."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    loss_ratio: float = 1e-4
    symbol_errors_per_second: float = 10
    corrected_bit_ratio: float = 1e-5
    stall_fraction: float = 0.2
    ecn_ratio: float = 0.1
    use_fraction: float = 0.95
    burst_stall_fraction: float = 0.1
    burst_use_fraction: float = 0.3
    imbalance_fraction: float = 0.5
    min_packets_per_second: float = 10_000
    fire_after_seconds: float = 8
    sustained_seconds: float = 60
    down_seconds: float = 60
    resolve_after_seconds: float = 12
    idle_resolve_seconds: float = 300
    flap_count: int = 3
    flap_gap_seconds: float = 600
    sporadic_count: int = 4
    sporadic_gap_seconds: float = 120
    fail_lossy_nodes: bool = False
