"""The `[scale_out]` table of the controller's config. docs/configuration.md is made from it."""

from typing import Annotated

from nvl.common.config import Number, Seconds
from nvl.common.sections import Field, Section
from nvl.scaleout.detection.thresholds import Thresholds

Share = Annotated[Number, Field(gt=0, le=1)]
Count = Annotated[int, Field(strict=True, ge=1, le=1000)]


class ScaleOutConfig(Section):
    #: The share of its packets that a port must lose for that to count as packet loss.
    loss_ratio: Share = Thresholds.loss_ratio
    #: The rate of symbol errors that raises a warning. Such errors often come before loss.
    symbol_errors_per_second: Annotated[Number, Field(gt=0, le=1e12)] = (
        Thresholds.symbol_errors_per_second
    )
    #: The share of bits corrected by FEC that raises a warning.
    corrected_bit_ratio: Share = Thresholds.corrected_bit_ratio
    #: The share of time that a port must be stalled, or be pausing the network, to count as
    #: congested.
    stall_fraction: Share = Thresholds.stall_fraction
    #: The share of its packets that must be marked by ECN for a port to count as congested.
    ecn_ratio: Share = Thresholds.ecn_ratio
    #: The share of its rate at which a port counts as saturated.
    use_fraction: Share = Thresholds.use_fraction
    #: A port has the symptom `bursts` if it is stalled for more than this share of the time while
    #: it is lightly used.
    burst_stall_fraction: Share = Thresholds.burst_stall_fraction
    #: For `bursts`, the share of its rate below which a port is lightly used.
    burst_use_fraction: Share = Thresholds.burst_use_fraction
    #: How far a port's traffic may fall below that of its node's median port, as a share of the
    #: latter.
    imbalance_fraction: Share = Thresholds.imbalance_fraction
    #: Loss is not judged on a port that carries fewer packets than this.
    min_packets_per_second: Annotated[Number, Field(ge=0)] = Thresholds.min_packets_per_second
    #: How long loss, stalls, pauses or ECN marks must last before an alert fires.
    fire_after_seconds: Seconds = Thresholds.fire_after_seconds
    #: How long high error rates, slow links, bursts, saturation or imbalance must last before an
    #: alert fires.
    sustained_seconds: Seconds = Thresholds.sustained_seconds
    #: How long a port must be down before an alert fires.
    down_seconds: Seconds = Thresholds.down_seconds
    #: How long a symptom must be gone from a busy port before its alert resolves.
    resolve_after_seconds: Seconds = Thresholds.resolve_after_seconds
    #: How long a symptom must be gone from an idle port before its alert resolves.
    idle_resolve_seconds: Annotated[Seconds, Field(ge=1)] = Thresholds.idle_resolve_seconds
    #: How many times a link must drop to count as flapping.
    flap_count: Count = Thresholds.flap_count
    #: The longest time between two drops that are counted together.
    flap_gap_seconds: Seconds = Thresholds.flap_gap_seconds
    #: How many short spells of loss count as sporadic loss.
    sporadic_count: Annotated[Count, Field(ge=2)] = Thresholds.sporadic_count
    #: The longest time between two spells that are counted together.
    sporadic_gap_seconds: Seconds = Thresholds.sporadic_gap_seconds
    #: Whether physical loss on a node's own port [fails the node](fabric.md#what-is-done), so that
    #: it is swapped out. Otherwise the node is only degraded.
    fail_lossy_nodes: bool = Thresholds.fail_lossy_nodes

    def thresholds(self) -> Thresholds:
        return Thresholds(**self.model_dump())
