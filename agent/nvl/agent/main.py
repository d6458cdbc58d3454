"""The `nvl-agent` program."""

import argparse
import asyncio
import getpass
import json
import os
import signal
import sys
from pathlib import Path

from nvl.agent import probe
from nvl.agent.agent import Agent
from nvl.agent.config import AgentConfig, GpusConfig, HostConfig, short_host_name
from nvl.agent.connection.uplink import Uplink
from nvl.agent.gpus.nvml_lock import NvmlLock, run_without_nvml
from nvl.agent.gpus.source import NvmlProcess, read_once
from nvl.agent.health.monitor import Machine
from nvl.agent.nics.sysfs import SysfsFolder
from nvl.agent.survey import local_sources, survey
from nvl.common import service
from nvl.common.config import as_list, check_config, load_config
from nvl.common.errors import BadInput
from nvl.common.logs import configure_logging
from nvl.common.text import decode
from nvl.common.tls import silence_grpc

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nvl-agent",
        description="Report this node's health to the controller, and run the jobs it assigns.",
        epilog="With no command, it runs as the service.",
    )
    service.add_common_flags(parser, "/etc/nvlctl/agent.toml")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    look = commands.add_parser("probe", help="show what the agent sees here; needs no config")
    look.add_argument("--capture", type=Path, metavar="FILE", help="show a capture instead")
    look.add_argument("-o", "--output", type=str.lower, choices=["table", "json"], default="table")
    record = commands.add_parser(
        "capture", help="record what the agent reads here, with names and serial numbers replaced"
    )
    record.add_argument("file", type=Path, metavar="FILE", help="the JSON file to write")
    for command in (look, record):
        command.add_argument("--sysfs", type=Path, metavar="DIR", help="default: /sys")
        command.add_argument(
            "--mount",
            action="append",
            default=[],
            metavar="PATH",
            help="a mount point that jobs write to; repeat it for each",
        )
    join = commands.add_parser("enrol", aliases=["enroll"], help="get a certificate with a token")
    join.add_argument(
        "--controller",
        action="append",
        required=True,
        metavar="HOST[:PORT]",
        help="repeat it for each",
    )
    trust = join.add_mutually_exclusive_group(required=True)
    trust.add_argument("--fingerprint", help="of the certificate authority")
    trust.add_argument("--authority", type=Path, metavar="FILE", help="or its certificate")
    join.add_argument("--token", default="-", help="default: read it from standard input")
    join.add_argument("--node", default=short_host_name(), help="default: %(default)s")
    closed = commands.add_parser(
        "without-nvml", help="run a command, such as a reload of the driver, with NVML closed"
    )
    closed.add_argument("words", nargs="+", metavar="COMMAND", help="put -- before it")
    return parser


def _enrol(arguments: argparse.Namespace) -> None:
    from nvl.agent.enrol import enrol, fingerprint_of

    token = arguments.token
    if token == "-":
        token = getpass.getpass("Token: ") if os.isatty(0) else decode(os.read(0, 6144))
    controllers = as_list(",".join(arguments.controller))
    fingerprint = (
        fingerprint_of(arguments.authority) if arguments.authority else arguments.fingerprint
    )
    print(enrol(controllers, arguments.node, token, fingerprint, arguments.config))


async def _serve(config: AgentConfig) -> None:
    # Jobs must be able to pass through to their membership files, but not to list or read the rest.
    with service.own_state_dir(config.state_dir, 0o711):
        machine = Machine(
            _BOOT_ID.read_text().strip(),
            NvmlProcess(config.gpus.nvml_timeout_seconds, NvmlLock(config.state_dir)),
            SysfsFolder(config.ports.sysfs),
        )
        agent = Agent(config, machine)
        await service.run_together(service.until_stopped(), agent.run(), Uplink(agent).run())


def _what_to_read(arguments: argparse.Namespace) -> tuple[Path, HostConfig]:
    sysfs = arguments.sysfs or Path("/sys")
    if not sysfs.is_dir():
        raise BadInput(f"--sysfs: {sysfs} is not a folder")
    table = {"mounts": arguments.mount}
    return sysfs, check_config(table, HostConfig, source="--mount", folder=Path("/"))


async def _probe(arguments: argparse.Namespace) -> None:
    if arguments.capture:
        from nvl.agent.capture.replay import replay_file

        if arguments.sysfs or arguments.mount:
            raise BadInput("a capture has its own /sys and mounts; leave out --sysfs and --mount")
        seen = await replay_file(arguments.capture)
    else:
        sysfs, config = _what_to_read(arguments)
        nvml = await read_once(GpusConfig().nvml_timeout_seconds)
        seen = probe.describe(await survey(local_sources(nvml, sysfs), config))
    print(json.dumps(seen, indent=2) if arguments.output == "json" else probe.as_tables(seen))


async def _capture(arguments: argparse.Namespace) -> None:
    from nvl.agent.capture.record import capture_this_machine

    print(await capture_this_machine(arguments.file, *_what_to_read(arguments)))


def main() -> None:
    arguments = _parser().parse_args()
    with service.exit_on_error("nvl-agent"):
        if look := {"probe": _probe, "capture": _capture}.get(arguments.command):
            # A read that hangs is in the output, and needs no warning beside it.
            configure_logging("error")
            asyncio.run(look(arguments))
        elif arguments.command == "without-nvml":
            config = load_config(arguments.config, AgentConfig)
            patience = config.sample_seconds + config.gpus.nvml_timeout_seconds + 5
            sys.exit(run_without_nvml(config.state_dir, arguments.words, patience))
        elif arguments.command:
            _enrol(arguments)
        else:
            # Certificates reload by themselves. Other settings need a restart, which stops no job.
            signal.signal(signal.SIGHUP, lambda *_: None)
            config = load_config(arguments.config, AgentConfig)
            configure_logging(config.log_level)
            silence_grpc()
            asyncio.run(_serve(config))


if __name__ == "__main__":
    main()
