"""The `[scale_out]` table of the controller's config. docs/configuration.md is made from it."""

from typing import Annotated

from pydantic import Field

from nvl.common.config import Number, Seconds, Section
from nvl.scaleout.detection.thresholds import Thresholds

Share = Annotated[Number, Field(gt=0, le=1)]
Count = Annotated[int, Field(strict=True, ge=1, le=1000)]


class ScaleOutConfig(Section):
    #: The share of a port's packets whose loss is a [symptom](fabric.md#what-is-detected).
    loss_ratio: Share = Thresholds.loss_ratio
    #: The rate of symbol errors that warns of loss to come.
    symbol_errors_per_second: Annotated[Number, Field(gt=0, le=1e12)] = (
        Thresholds.symbol_errors_per_second
    )
    #: The same for the share of bits that FEC corrects.
    corrected_bit_ratio: Share = Thresholds.corrected_bit_ratio
    #: The share of time stalled or pausing that is congestion.
    stall_fraction: Share = Thresholds.stall_fraction
    #: The share of packets marked that is congestion.
    ecn_ratio: Share = Thresholds.ecn_ratio
    #: The share of its rate at which a port is saturated.
    use_fraction: Share = Thresholds.use_fraction
    #: Bursts are inferred from stalls above this, at use below `burst_use_fraction`.
    burst_stall_fraction: Share = Thresholds.burst_stall_fraction
    #: The use below which stalls mean bursts.
    burst_use_fraction: Share = Thresholds.burst_use_fraction
    #: How far a port's traffic may fall below that of its node's middle port.
    imbalance_fraction: Share = Thresholds.imbalance_fraction
    #: Loss is not judged on a quieter port.
    min_packets_per_second: Annotated[Number, Field(ge=0)] = Thresholds.min_packets_per_second
    #: How long loss, stalls, pauses and marks must last.
    fire_after_seconds: Seconds = Thresholds.fire_after_seconds
    #: The same for error rates, slow links, bursts, saturation and imbalance.
    sustained_seconds: Seconds = Thresholds.sustained_seconds
    #: The same for a port that is down.
    down_seconds: Seconds = Thresholds.down_seconds
    #: How long a symptom must be gone from a busy port.
    resolve_after_seconds: Seconds = Thresholds.resolve_after_seconds
    #: The same for an idle one.
    idle_resolve_seconds: Annotated[Seconds, Field(ge=1)] = Thresholds.idle_resolve_seconds
    #: So many drops of a link are flaps.
    flap_count: Count = Thresholds.flap_count
    #: The longest time between two of them.
    flap_gap_seconds: Seconds = Thresholds.flap_gap_seconds
    #: So many short spells of loss are sporadic loss.
    sporadic_count: Annotated[Count, Field(ge=2)] = Thresholds.sporadic_count
    #: The longest time between two of them.
    sporadic_gap_seconds: Seconds = Thresholds.sporadic_gap_seconds
    #: Whether physical loss on a node's own port [fails it](fabric.md#what-is-done), so that it is
    #: swapped out.
    fail_lossy_nodes: bool = Thresholds.fail_lossy_nodes

    def thresholds(self) -> Thresholds:
        return Thresholds(**self.model_dump())
