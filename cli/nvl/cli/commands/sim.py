"""`nvlctl sim`: run a local cluster on simulated hardware."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from nvl.cli.arguments import Nodes, examples, number
from nvl.cli.render.output import Format, Output, count, emit, line, note
from nvl.common.client import CONFIG_VARIABLE, find_config
from nvl.common.errors import BadInput
from nvl.common.hostlist import expand
from nvl.common.nvl72 import GPU_ADDRESSES, LINKS_PER_GPU, TRAYS_PER_RACK
from nvl.common.urls import check_url
from nvl.sim import site
from nvl.sim.capture import capture_node
from nvl.sim.cluster import LocalCluster
from nvl.sim.hardware import Fault
from nvl.sim.injection import inject_fault
from nvl.sim.layout import MAX_RACKS, NIC_NAMES, BmcTrouble, HostTrouble, NvmlTrouble, SwitchTrouble

app = typer.Typer()

Folder = Annotated[
    Path, typer.Option("--dir", metavar="DIR", help="The folder for the simulated cluster's files.")
]


class Part(StrEnum):
    CONTROLLER = "controller"
    AGENTS = "agents"


def _cluster(folder: Path | None = None) -> LocalCluster:
    """By default, the one that the client's config names."""
    if folder is None:
        sim = find_config().sim
        if sim is None:
            raise BadInput(
                "the config file is not that of a simulated cluster; set "
                f"{CONFIG_VARIABLE}=DIR/nvlctl.toml"
            )
        folder = sim.dir
    return LocalCluster(folder)


@app.command(
    epilog=examples(
        "nvlctl sim up --racks 3 --dir lab && export NVLCTL_CONFIG=lab/nvlctl.toml",
        "nvlctl sim up --racks 1 --dir lab --set mode=observe --webhook http://127.0.0.1:9000",
    )
)
def up(
    racks: Annotated[
        int, typer.Option(min=1, max=MAX_RACKS, help="The number of racks. Each has 18 nodes.")
    ],
    folder: Folder,
    webhook: Annotated[
        str | None, typer.Option(metavar="URL", help="Post alerts to this URL.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a controller setting."),
    ] = None,
    switches: Annotated[
        bool,
        typer.Option(
            "--switches", help="Also simulate the switch trays, and have the controller poll them."
        ),
    ] = False,
    bmc: Annotated[
        bool,
        typer.Option(
            "--bmc", help="Also simulate each tray's BMC, and have the controller ask it."
        ),
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Start a cluster in the background, and wait until its nodes are ready."""
    try:
        webhook = webhook if webhook is None else check_url(webhook)
    except ValueError as error:
        raise BadInput(f"--webhook: {error}") from None
    cluster = _cluster(folder)
    had_cluster = bool(cluster.folder.stored_racks())
    cluster.up(racks, webhook, settings or [], switches=switches, bmc=bmc)
    if had_cluster:
        note(f"{folder} held a cluster before. Its jobs, holds and events carry on.")
    if racks > site.FULL_RATE_RACKS:
        seconds = site.sample_seconds(racks)
        note(f"At this size agents sample every {seconds:g} s. Kernel log lines arrive at once.")
    config, nodes = str(cluster.folder.client_config), racks * TRAYS_PER_RACK
    note(f"Ready: {nodes:,} nodes in {count(racks, 'rack')}.")
    emit(
        output,
        {"config": config, "racks": racks, "nodes": nodes},
        lambda _: line(f"export {CONFIG_VARIABLE}={shlex.quote(config)}"),
    )


@app.command(epilog=examples("nvlctl sim down --dir lab"))
def down(folder: Folder, output: Output = Format.TABLE) -> None:
    """Stop the cluster and its jobs. The files in DIR are not deleted."""
    cluster = _cluster(folder)
    cluster.down()
    emit(output, {"dir": str(cluster.folder.root)}, lambda _: note("Stopped."))


def _link(summary: str) -> Any:
    return typer.Option(metavar="N", min=0, max=LINKS_PER_GPU - 1, help=summary)


@app.command(
    epilog=examples(
        "nvlctl sim inject r001-n03 --kmsg 'NVRM: Xid (PCI:0008:01:00): 79, GPU has fallen off'",
        "nvlctl sim inject r001-n01 --switch-chip 5",
        "nvlctl sim inject r002-n05 --nic-loss 0.001 --nic mlx5_2",
        "nvlctl sim inject r001-n[01-18] --clear",
    )
)
def inject(
    nodes: Nodes,
    kmsg: Annotated[
        list[str] | None,
        typer.Option(metavar="LINE", help="Write this line to the node's kernel log."),
    ] = None,
    gpu: Annotated[
        int,
        typer.Option(
            min=0,
            max=len(GPU_ADDRESSES) - 1,
            help="The GPU that the flags from --gpu-lost to --gpu-reset apply to.",
        ),
    ] = 0,
    gpu_lost: Annotated[
        bool, typer.Option("--gpu-lost", help="Make the GPU fall off the bus.")
    ] = False,
    link_down: Annotated[int | None, _link("Make this NVLink of the GPU fail.")] = None,
    link_degrading: Annotated[
        int | None, _link("Make this NVLink of the GPU recover from errors repeatedly.")
    ] = None,
    recovery_action: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=5,
            help="Make the GPU ask for the recovery action that has this NVML number.",
        ),
    ] = None,
    access_timeout: Annotated[
        bool,
        typer.Option(
            "--access-timeout",
            help="Make the GPU report that it is recovering from an access timeout.",
        ),
    ] = False,
    nvml_fails: Annotated[
        NvmlTrouble | None,
        typer.Option(case_sensitive=False, help="Make NVML fail to read these fields of the GPU."),
    ] = None,
    gpu_reset: Annotated[bool, typer.Option("--gpu-reset", help="Reset the GPU.")] = False,
    switch_chip: Annotated[
        int | None, _link("Make this NVSwitch chip of the node's rack fail.")
    ] = None,
    switch_trouble: Annotated[
        SwitchTrouble | None,
        typer.Option(
            case_sensitive=False,
            help="Give this problem to the first switch tray of the node's rack.",
        ),
    ] = None,
    nic_loss: Annotated[
        float | None,
        number("Make the NICs lose this share of their packets.", 0, 1, "RATIO"),
    ] = None,
    nic_stall: Annotated[
        float | None,
        number("Make the NICs wait for credit for this share of the time.", 0, 1, "FRACTION"),
    ] = None,
    nic: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="The NIC that --nic-loss and --nic-stall apply to. Default: all."
        ),
    ] = None,
    idle: Annotated[
        bool, typer.Option("--idle", help="Stop all NVLink and NIC traffic, as when a job hangs.")
    ] = False,
    slow: Annotated[
        float | None,
        number("Take this share off the GPUs' clocks and power.", 0, 1, "SHARE"),
    ] = None,
    hot: Annotated[
        bool, typer.Option("--hot", help="Overheat the GPUs, which then slow down by 30%.")
    ] = False,
    host: Annotated[
        HostTrouble | None,
        typer.Option(case_sensitive=False, help="Give this problem to the node's host."),
    ] = None,
    bmc_trouble: Annotated[
        BmcTrouble | None,
        typer.Option(case_sensitive=False, help="Give this problem to the node's BMC."),
    ] = None,
    leak: Annotated[
        bool, typer.Option("--leak", help="Make one of the tray's leak detectors wet.")
    ] = False,
    silence: Annotated[
        bool,
        typer.Option(
            "--silence", help="Cut the agent off from the controller, so that the node is silent."
        ),
    ] = False,
    power_off: Annotated[
        bool,
        typer.Option("--power-off", help="Power the node off, which kills its agent and its jobs."),
    ] = False,
    reboot: Annotated[bool, typer.Option("--reboot", help="Reboot the node.")] = False,
    first_install: Annotated[
        bool,
        typer.Option(
            "--first-install",
            help="Act as if the faults happened before an agent first ran on the node.",
        ),
    ] = False,
    clear: Annotated[
        bool,
        typer.Option(
            "--clear", help="End all faults, and reboot the node if that is what it needs."
        ),
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Make simulated hardware fail, or recover."""
    fault = Fault(
        clear=clear,
        kmsg=tuple(kmsg or ()),
        gpu=gpu,
        gpu_lost=gpu_lost,
        link_down=link_down,
        link_degrading=link_degrading,
        recovery_action=recovery_action,
        access_timeout=access_timeout,
        nvml_fails=nvml_fails,
        gpu_reset=gpu_reset,
        switch_chip=switch_chip,
        switch_trouble=switch_trouble,
        nics=tuple(nic or NIC_NAMES),
        nic_loss=nic_loss,
        nic_stall=nic_stall,
        idle=idle,
        slow=slow,
        hot=hot,
        host=host,
        bmc_trouble=bmc_trouble,
        leak=leak,
        silence=silence,
        power_off=power_off,
        reboot=reboot,
        first_install=first_install,
    )
    if nic and nic_loss is None and nic_stall is None:
        raise BadInput("--nic only chooses the NIC; also give --nic-loss or --nic-stall")
    if fault == Fault(gpu=gpu):
        raise BadInput("name a fault, such as --power-off; --help lists them")
    names = expand(nodes)
    injected = {"injected_at": inject_fault(_cluster(), names, fault)}
    emit(output, injected, lambda _: line(f"Injected into {count(len(set(names)), 'node')}."))


@app.command(epilog=examples("nvlctl sim restart controller"))
def restart(
    part: Annotated[Part, typer.Argument(metavar="controller|agents", case_sensitive=False)],
    output: Output = Format.TABLE,
) -> None:
    """Kill the controller or the agents with SIGKILL, and start them again.

    They start from their state on disk. The command waits until the agents have connected.
    """
    cluster = _cluster()
    if part is Part.CONTROLLER:
        cluster.restart_controller()
    else:
        cluster.restart_agents()
    emit(output, {"restarted": part}, lambda _: note(f"Restarted the {part}."))


@app.command(
    epilog=examples("nvlctl sim capture r001-n01 tray.json && nvl-agent probe --capture tray.json")
)
def capture(
    node: Annotated[str, typer.Argument(metavar="NODE")],
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    output: Output = Format.TABLE,
) -> None:
    """Record what the agent reads on a simulated node, as `nvl-agent capture` does on a real one.

    The cluster need not be running.
    """
    capture_node(_cluster().folder, node, file)
    emit(output, {"captured": node, "file": str(file)}, lambda _: note(f"Wrote {file}."))
