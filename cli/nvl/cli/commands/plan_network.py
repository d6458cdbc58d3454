"""`nvlctl plan network`: estimate a model's traffic, and the network that it needs.

The defaults are the published design that docs/planning.md names.
"""

from dataclasses import asdict, replace
from math import gcd
from typing import Annotated, Any

import typer

from nvl.cli.arguments import examples, number
from nvl.cli.render.output import Data, Format, Output, Styled, emit, heading, line, table
from nvl.common.errors import BadInput
from nvl.planning.models import fat_tree, traffic
from nvl.planning.models.traffic import Training, savings

_MODELS = {"dense": "the dense model", "moe": "the mixture of experts"}

app = typer.Typer()


def _whole(text: str, least: int = 1) -> Any:
    return typer.Option(min=least, max=10**9, metavar="N", help=text)


def _real(text: str, least: float = 0.001) -> Any:
    return number(text, least, 1e9)


@app.command(
    epilog=examples(
        "nvlctl plan network",
        "nvlctl plan network --scale-up-gbps 800 -o json",
        "nvlctl plan network --hidden 16384 --sequence 8192 --tensor 8 --replicas 8 --racks 16",
    )
)
def network(
    hidden: Annotated[int, _whole("The model's hidden size.")] = 244_224,
    sequence: Annotated[int, _whole("The number of tokens in a micro-batch.")] = 32_000,
    tensor: Annotated[int, _whole("How many GPUs share one replica of a layer.")] = 18,
    replicas: Annotated[int, _whole("How many replicas of a layer a rack holds.")] = 4,
    racks: Annotated[int, _whole("How many racks in one site hold the same layer.")] = 87,
    experts: Annotated[
        int, _whole("The number of experts in a layer of the mixture of experts.")
    ] = 8,
    active_experts: Annotated[int, _whole("How many experts each token visits.")] = 2,
    expert_parallel: Annotated[
        int | None,
        _whole(
            "How many replicas share one set of experts. Default: as many as can within a rack."
        ),
    ] = None,
    activation_bits: Annotated[int, _whole("The number of bits in an activation.")] = 4,
    gradient_bits: Annotated[int, _whole("The number of bits in a gradient.")] = 8,
    weight_bits: Annotated[int, _whole("The number of bits in a weight.")] = 4,
    petaflops: Annotated[float, _real("One GPU's compute speed, in petaFLOP/s.")] = 20,
    scale_up_gbps: Annotated[float, _real("One GPU's speed within a rack, in Gb/s.")] = 14_400,
    scale_out_gbps: Annotated[float, _real("One GPU's speed between racks, in Gb/s.")] = 800,
    site_ms: Annotated[
        float, _real("The round trip between sites in milliseconds, or 0 for one site.", 0)
    ] = 60,
    accumulation: Annotated[
        int,
        _whole("To estimate gradient accumulation: how many micro-batches share one reduction."),
    ] = 4,
    compression: Annotated[
        float,
        _real("To estimate gradient compression: how many times smaller the gradients become.", 1),
    ] = 2,
    endpoints: Annotated[int, _whole("The number of GPUs on the scale-out network.")] = 800_000,
    ports: Annotated[int, _whole("The number of full-speed ports on a switch chip.", 4)] = 64,
    rails: Annotated[int, _whole("How many separate networks the GPUs are divided among.")] = 72,
    planes: Annotated[int, _whole("How many slower links each port is split into.")] = 4,
    output: Output = Format.TABLE,
) -> None:
    """Estimate communication times, switches and cables."""
    dense = traffic.Training(
        hidden=hidden,
        sequence=sequence,
        tensor=tensor,
        replicas=replicas,
        racks=racks,
        activation_bits=activation_bits,
        gradient_bits=gradient_bits,
        weight_bits=weight_bits,
        flops=petaflops * 1e15,
        scale_up_bytes_per_second=scale_up_gbps * 1e9 / 8,
        scale_out_bytes_per_second=scale_out_gbps * 1e9 / 8,
        site_round_trip_seconds=site_ms / 1e3,
    )
    spread = expert_parallel or gcd(experts, replicas)
    mixture = replace(dense, experts=traffic.Experts(experts, active_experts, spread))
    _check_experts(mixture)
    view: Data = {
        "dense": _model(dense, accumulation, compression),
        "moe": _model(mixture, accumulation, compression),
    }
    shapes = dict.fromkeys((r, p) for r in (1, rails) for p in (1, planes))
    view["fabrics"] = [asdict(fat_tree.design(endpoints, ports, *shape)) for shape in shapes]
    view["warnings"] = [
        f"{name} waits on the network for {share:.0%} of a step, "
        f"which is above {traffic.EXPOSED_LIMIT:.0%}"
        for key, name in _MODELS.items()
        if (share := view[key]["exposed_share"]) > traffic.EXPOSED_LIMIT
    ] + [
        f"the backward pass of {name} is too short to hide its gradients: "
        f"{view[key]['exposed_share_with_overhang']:.0%} of a step is then exposed"
        for key, name in _MODELS.items()
        if view[key]["exposed_share_with_overhang"] > view[key]["exposed_share"]
    ]
    emit(output, view, _draw)


def _check_experts(training: Training) -> None:
    experts, replicas = training.experts, training.replicas
    if experts.active > experts.count:
        raise BadInput(f"--active-experts {experts.active} is more than --experts {experts.count}")
    if experts.count % experts.spread:
        raise BadInput(f"--expert-parallel {experts.spread} must divide --experts {experts.count}")
    in_racks = experts.spread % replicas == 0 and experts.spread <= replicas * training.racks
    if replicas % experts.spread and not in_racks:
        raise BadInput(
            f"--expert-parallel {experts.spread} must divide a rack's {replicas} replicas, "
            f"or be a multiple of them up to {replicas * training.racks}"
        )


def _model(training: Training, accumulation: int, compression: float) -> Data:
    overhang = max(0, training.gradient_seconds - training.backward_seconds)
    return {
        "step_seconds": training.pass_steps() | training.gradient_steps(),
        "compute_seconds": training.compute_seconds,
        "exposed_share": training.exposed_share(),
        "exposed_share_with_overhang": training.exposed_share(overhang),
        "exposed_share_without_overlap": training.exposed_share(training.gradient_seconds),
        "savings": {
            technique: {"before_seconds": before, "after_seconds": after}
            for technique, (before, after) in savings(training, accumulation, compression).items()
        },
    }


def _draw(view: Data) -> None:
    models = [view[key] for key in _MODELS]
    steps = {s: [_ms(m["step_seconds"][s]) for m in models] for s in models[0]["step_seconds"]}
    shares = {
        "exposed, gradients hidden": "exposed_share",
        "exposed, hidden only by the backward pass": "exposed_share_with_overhang",
        "exposed, nothing hidden": "exposed_share_without_overlap",
    }
    table(
        ["ONE LAYER", "DENSE", "EXPERTS"],
        [
            *((step.replace("_", " "), *times) for step, times in steps.items()),
            ("compute, forward and backward", *(_ms(m["compute_seconds"]) for m in models)),
            *((label, *(f"{m[key]:.2%}" for m in models)) for label, key in shares.items()),
        ],
    )
    heading("Time spent on gradients in each micro-batch, without and with each technique")
    table(
        ["TECHNIQUE", "DENSE", "EXPERTS"],
        [
            (technique.replace("_", " "), *(_saving(**m["savings"][technique]) for m in models))
            for technique in models[0]["savings"]
        ],
    )
    heading("Scale-out network")
    plain = view["fabrics"][0]
    table(
        ["RAILS", "PLANES", "RADIX", "TIERS", "SWITCH CHIPS", "CABLES"],
        [
            (
                *(fabric[key] for key in ("rails", "planes", "radix", "tiers")),
                *(f"{fabric[k]:,}{_change(plain[k], fabric[k])}" for k in ("chips", "cables")),
            )
            for fabric in view["fabrics"]
        ],
    )
    if view["warnings"]:
        line()
    for warning in view["warnings"]:
        line(Styled(f"Warning: {warning}", "yellow"))


def _ms(seconds: float) -> str | None:
    return f"{seconds * 1e3:,.2f} ms" if seconds else None


def _saving(before_seconds: float, after_seconds: float) -> str:
    change = _change(before_seconds, after_seconds)
    return f"{before_seconds * 1e3:,.1f} to {after_seconds * 1e3:,.1f} ms{change}"


def _change(before: float, after: float) -> str:
    return f" ({after / before - 1:+.0%})" if before and after != before else ""
