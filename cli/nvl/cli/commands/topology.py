"""`nvlctl topology`: draw the racks, or export them for Slurm or Kubernetes."""

import itertools
import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated

import typer

from nvl.cli.arguments import connect, examples
from nvl.cli.render import rack_map
from nvl.cli.render.output import Data, Format, Output, count, emit, line, note, plain
from nvl.common.errors import BadInput, NvlError
from nvl.common.hostlist import compress, expand
from nvl.common.identity import NAME
from nvl.proto.v1 import operator_pb2 as pb

app = typer.Typer(subcommand_metavar="[COMMAND]")

CLIQUE_LABEL = "nvidia.com/gpu.clique"


class Target(StrEnum):
    CONF = "conf"
    YAML = "yaml"
    KUBERNETES = "kubernetes"


@dataclass
class _Block:
    name: str
    #: None if it is not known, and for a standalone host.
    domain: str | None
    nodes: list[str] = field(default_factory=list)


@app.callback(invoke_without_command=True, epilog=examples("nvlctl topology"))
def topology(context: typer.Context, output: Output = Format.TABLE) -> None:
    """Draw each rack's trays by job and health."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"output": output}}
        return
    with connect() as client:
        emit(output, plain(client.topology()), rack_map.draw)


@app.command(
    epilog=examples(
        "nvlctl topology export > topology.conf",
        "nvlctl topology export --format yaml --racks 'r[001-016]' --block-size 16 > topology.yaml",
        "nvlctl topology export --format kubernetes > label-nodes.sh",
    )
)
def export(
    target: Annotated[
        Target,
        typer.Option(
            "--format",
            case_sensitive=False,
            help="Slurm's topology.conf or topology.yaml, or kubectl commands that label nodes.",
        ),
    ] = Target.CONF,
    racks: Annotated[
        str | None,
        typer.Option(metavar="RACKS", help="Export only these racks, given as a hostlist."),
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65536,
            help="The block size that Slurm plans with. Default: the size of the smallest block.",
        ),
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Print a Slurm block for each NVLink domain, or a Kubernetes clique label for each node."""
    wanted = None if racks is None else expand(racks)
    with connect() as client:
        topology = client.topology()
    emit(output, blocks(topology, wanted, block_size), lambda found: _draw(target, found))
    if topology.unplaced:
        names = compress(node.name for node in topology.unplaced)
        note(f"These nodes are left out, because their NVLink domain is not known yet: {names}")


def blocks(topology: pb.Topology, wanted: list[str] | None, size: int | None) -> Data:
    if unknown := {*(wanted or ())} - {rack.name for rack in topology.racks}:
        raise BadInput(f"no rack is named {min(unknown)[:80]!r}; `nvlctl topology` shows them")
    racks = [rack for rack in topology.racks if wanted is None or rack.name in wanted]
    if not racks:
        raise NvlError("there is no rack to export yet, and Slurm would not start without one")
    # A default name holds a serial number, which is whatever the rack's agents said.
    if odd := next((rack.name for rack in racks if not NAME.fullmatch(rack.name)), None):
        raise NvlError(
            f"{odd[:80]!r} cannot be a block's name; first rename the rack with `nvlctl rack "
            "rename`"
        )
    found = _by_domain([*map(plain, racks)], taken={rack.name for rack in topology.racks})
    smallest = min(found, key=lambda block: len(block.nodes))
    least = f"{smallest.name} has {count(len(smallest.nodes), 'node')}"
    if size and size > len(smallest.nodes):
        raise BadInput(
            f"--block-size: {least}, and Slurm 24.11 does not start with a block below that size; "
            "lower it, or leave the rack out with --racks"
        )
    if not size and any(len(block.nodes) > len(smallest.nodes) for block in found):
        note(
            f"Slurm plans with the size of the smallest block, and {least}. Use --racks to leave "
            "that rack out."
        )
    size = size or len(smallest.nodes)
    return {
        # Each further size joins neighbouring blocks in pairs, which Slurm then prefers together.
        "block_sizes": [size * 2**level for level in range(len(found).bit_length())],
        "blocks": [
            {"block": block.name, "nodes": compress(block.nodes), "clique": block.domain}
            for block in found
        ],
    }


def _by_domain(racks: list[Data], taken: set[str]) -> list[_Block]:
    """A block is named after its first rack, and numbered if that rack has several."""
    found: dict[str, _Block] = {}
    for rack in racks:
        name, parts = rack["name"], rack_map.domains(rack)
        if len(parts) <= 1:
            domain = next(iter(parts), None)
            block = found.setdefault(domain or f"rack {name}", _Block(name, domain))
            block.nodes += [node["name"] for node in rack["nodes"]]
            continue
        numbered = (f"{name}-{number}" for number in itertools.count(1))
        names = (each for each in numbered if each not in taken)
        for domain, nodes in parts.items():
            found.setdefault(domain, _Block(next(names), domain)).nodes += nodes
        if unknown := [node["name"] for node in rack["nodes"] if not node["domain"]]:
            note(
                f"These nodes are left out, because their NVLink domain within {name} is not "
                f"known: {compress(unknown)}"
            )
    return [*found.values()]


def lines(target: Target, found: Data) -> Iterator[str]:
    if target is Target.CONF:
        yield "# slurm.conf needs TopologyPlugin=topology/block"
        yield from (f"BlockName={b['block']} Nodes={b['nodes']}" for b in found["blocks"])
        yield f"BlockSizes={','.join(map(str, found['block_sizes']))}"
    elif target is Target.YAML:
        yield from ("- topology: nvlctl", "  cluster_default: true", "  block:")
        yield from (f"    block_sizes: {found['block_sizes']}", "    blocks:")
        for block in found["blocks"]:
            yield f"      - block: {json.dumps(block['block'])}"
            yield f"        nodes: {json.dumps(block['nodes'])}"
    else:
        for block in filter(lambda block: block["clique"], found["blocks"]):
            label = f"{CLIQUE_LABEL}={block['clique']}"
            yield shlex.join(
                ["kubectl", "label", "--overwrite", "node", *expand(block["nodes"]), label]
            )


def _draw(target: Target, found: Data) -> None:
    for text in lines(target, found):
        line(text)
