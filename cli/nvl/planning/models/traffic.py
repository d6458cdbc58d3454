"""How long one transformer layer spends communicating, from sizes and link speeds alone.

A layer is a pipeline stage. A ring's reduce-scatter or all-gather sends (N-1)/N of the data from
each of N ranks. Latency and congestion are left out, but for the round trip between sites.
"""

from dataclasses import dataclass, replace

#: Above this share of a step, communication deserves a change of design.
EXPOSED_LIMIT = 0.25


@dataclass(frozen=True)
class Experts:
    count: int
    #: How many of them each token visits.
    active: int
    #: How many replicas share one set of experts between them.
    spread: int


#: A dense layer is one expert, which every replica has and every token visits.
DENSE = Experts(1, 1, 1)


@dataclass(frozen=True)
class Training:
    hidden: int
    #: Tokens in a micro-batch.
    sequence: int
    #: GPUs in a replica of the layer; replicas in a rack; racks of them in a site.
    tensor: int
    replicas: int
    racks: int
    activation_bits: int
    gradient_bits: float
    weight_bits: int
    #: Of one GPU.
    flops: float
    scale_up_bytes_per_second: float
    scale_out_bytes_per_second: float
    site_round_trip_seconds: float
    experts: Experts = DENSE

    @property
    def compute_seconds(self) -> float:
        """Forward and backward. The backward pass does twice the work of the forward one."""
        s, h = self.sequence, self.hidden
        forward = (8 + 16 * self.experts.active) * s * h**2 + 4 * s**2 * h
        return 3 * forward / (self.tensor * self.flops)

    @property
    def backward_seconds(self) -> float:
        return self.compute_seconds * 2 / 3

    def pass_steps(self) -> dict[str, float]:
        """Seconds that compute waits for, once forward and once backward."""
        up, out = self.scale_up_bytes_per_second, self.scale_out_bytes_per_second
        activations = self.sequence * self.hidden * self.activation_bits / 8
        shard, spread = activations / self.tensor, self.experts.spread
        near = min(spread, self.replicas)
        # To the experts and back. The two networks carry their parts at the same time.
        to_each = 2 * self.experts.active * shard / spread
        return {
            "tensor_parallel": 4 * _ring(self.tensor) * activations / up,
            "pipeline_hop": shard / out,
            "expert_all_to_all": to_each * max((near - 1) / up, (spread - near) / out),
        }

    def gradient_steps(self) -> dict[str, float]:
        """Seconds to reduce the gradients and share the new weights, racks first."""
        inside = across = 0.0
        for parameters, replicas, racks in self._shards():
            inside += _ring(replicas) * parameters / self.scale_up_bytes_per_second
            across += _ring(racks) * parameters / replicas / self.scale_out_bytes_per_second
        return {
            "reduce_scatter_in_rack": inside * self.gradient_bits / 8,
            "reduce_scatter_across_racks": across * self.gradient_bits / 8,
            "between_sites": self.site_round_trip_seconds,
            "all_gather_across_racks": across * self.weight_bits / 8,
            "all_gather_in_rack": inside * self.weight_bits / 8,
        }

    @property
    def gradient_seconds(self) -> float:
        return sum(self.gradient_steps().values())

    @property
    def flat_gradient_seconds(self) -> float:
        """With one ring through every replica, which runs at the speed of its slowest link."""
        up, out = self.scale_up_bytes_per_second, self.scale_out_bytes_per_second
        seconds = sum(
            _ring(replicas * racks) * parameters / (min(up, out) if racks > 1 else up)
            for parameters, replicas, racks in self._shards()
        )
        return seconds * (self.gradient_bits + self.weight_bits) / 8 + self.site_round_trip_seconds

    def exposed_share(self, gradient_seconds: float = 0) -> float:
        """The share of a step spent waiting, if so much of the gradients' time is not hidden."""
        waiting = 2 * sum(self.pass_steps().values()) + gradient_seconds
        return waiting / (waiting + self.compute_seconds)

    def _shards(self) -> list[tuple[float, int, int]]:
        """A GPU's attention and expert parameters, each with its copies in a rack and its racks."""
        unit, spread = self.hidden**2 / self.tensor, self.experts.spread
        near = min(spread, self.replicas)
        experts = 8 * unit * self.experts.count / spread
        return [
            (4 * unit, self.replicas, self.racks),
            (experts, self.replicas // near, self.racks * near // spread),
        ]


def savings(
    training: Training, accumulation: int, compression: float
) -> dict[str, tuple[float, float]]:
    """By technique, the gradients' seconds a micro-batch without it and with it."""
    seconds = training.gradient_seconds
    compressed = replace(training, gradient_bits=training.gradient_bits / compression)
    return {
        "hierarchical_reduction": (training.flat_gradient_seconds, seconds),
        "gradient_accumulation": (seconds, seconds / accumulation),
        "gradient_compression": (seconds, compressed.gradient_seconds),
    }


def _ring(ranks: int) -> float:
    return (ranks - 1) / ranks
