"""Printing a job's steps, goodput and shard map for people."""

from nvl.cli.durations import spell
from nvl.cli.render.output import Data, Styled, fields, heading, line, table
from nvl.common.errors import NvlError
from nvl.common.hostlist import compress


def draw(job: Data) -> None:
    if job["standbys"]:
        heading("Spares")
        table([], job["standbys"].items())
    if job["shard_map"] and job["shard_map"]["reduced"]:
        _reduced(job["shard_map"])
    if job["steps"] or job["goodput"]:
        heading("Training")
        fields(
            *(_steps(job["steps"]) if job["steps"] else ()),
            ("Checkpoint", "asked for, and not yet saved" * job["awaits_checkpoint"]),
            *(_goodput(job["goodput"]) if job["goodput"] else ()),
        )


def _reduced(shard_map: Data) -> None:
    heading(f"Reduced replicas, of {shard_map['replicas']}")
    rows = [
        (
            replica["index"],
            compress(replica["nodes"]),
            ",".join(map(str, replica["missing"])),
            f"{replica['share']:.2%}",
            f"{replica['boost_watts']:,g} W"
            if replica["boost_watts"]
            else replica["remark"] and f"none: {replica['remark']}",
        )
        for replica in shard_map["reduced"]
    ]
    slots = f"MISSING SLOTS (OF {shard_map['tensor_parallel']})"
    table(["REPLICA", "NODES", slots, "BATCH", "BOOST"], rows)


def _steps(steps: Data) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [("Step", f"{steps['step']:,} ({steps['phase']})")]
    if steps["p50_seconds"] is not None:
        times = ", ".join(f"{p} {_length(steps[f'{p}_seconds'])}" for p in ("p50", "p90", "p99"))
        rows.append(("Step time", times))
    if slowest := steps["slowest"]:
        share = Styled(f"{steps['communication_share']:.0%} of a step")
        if steps["is_communication_high"]:
            share = Styled(f"{share.text}: high, above 25%", "yellow")
        gpu = "" if slowest["gpu"] is None else f", GPU {slowest['gpu']}"
        busy, usual = _length(slowest["busy_seconds"]), _length(slowest["usual_busy_seconds"])
        who = f"{slowest['rank']} on {slowest['node']}{gpu}"
        rows += [
            ("Communication", share),
            ("Slowest rank", f"{who}: computes for {busy}, and the median rank for {usual}"),
            ("Its hardware", "; ".join(slowest["evidence"]) or "no finding, alert or slowdown"),
        ]
    return rows


def _goodput(goodput: Data) -> list[tuple[str, object]]:
    lost = sorted(goodput["lost_seconds"].items(), key=lambda pair: -pair[1])
    return [
        ("Goodput", f"{goodput['share']:.1%}: {_length(goodput['kept_seconds'])} of useful work"),
        ("Time lost", ", ".join(f"{_length(seconds)} to {cause}" for cause, seconds in lost)),
    ]


def _length(seconds: float) -> str:
    if seconds >= 100:
        return spell(seconds)
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def megatron_config(job: Data) -> Data:
    if not job["shard_map"]:
        why = f"is {job['state']}" if job["degradable"] else "was not submitted with --degradable"
        raise NvlError(f"{job['name']} has no shard map: it {why}")
    if not (config := job["shard_map"]["megatron"]):
        cause = job["shard_map"]["megatron_problem"]
        raise NvlError(f"{job['name']} has no NonuniformTPConfig: {cause}")
    inactive = {rank: each["slots"] for rank, each in enumerate(config["non_active_ranks_per_dp"])}
    return dict(config) | {"non_active_ranks_per_dp": inactive}


def megatron(config: Data) -> None:
    """As Python."""
    first = config["first_replicas"]
    if first != list(range(len(first))):
        line("# Megatron reduces only its first replicas, so renumber these and the rest after:")
        for rank, replica in enumerate(first):
            line(f"#   replica {replica} takes data-parallel rank {rank}")
    inactive = {(rank, 0, 0): slots for rank, slots in config["non_active_ranks_per_dp"].items()}
    line("NonuniformTPConfig(")
    for key in ("tp_base", "tp_spares", "num_reduced_tp_dp_ranks"):
        line(f"    {key}={config[key]},")
    line(f"    non_active_ranks_per_dp={inactive or None},")
    line(")")
