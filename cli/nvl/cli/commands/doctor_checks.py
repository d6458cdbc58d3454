"""The checks that `nvlctl doctor` runs. None of them changes anything or sends an alert."""

import asyncio
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from nvl.agent.config import AgentConfig
from nvl.agent.gpus.health import judge
from nvl.agent.gpus.source import read_once
from nvl.agent.kernel.kmsg import KernelLog
from nvl.agent.runs.containment import UNCONTAINED_FILE
from nvl.cli.commands.config import MODELS, Kind
from nvl.cli.durations import spell
from nvl.client import Client, ClientConfig
from nvl.common.client import config_path
from nvl.common.config import load_config, problems_of
from nvl.common.errors import BadInput, Denied, NvlError
from nvl.common.hostlist import compress
from nvl.common.identity import Identity, Role
from nvl.common.service import release
from nvl.common.tls import TlsConfig, silence_grpc
from nvl.controller.config.controller import ControllerConfig
from nvl.controller.config.receivers import ReceiverConfig
from nvl.pki.authority import keys_left_in
from nvl.pki.certificates import identity_of, life_of
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1.access_pb2 import RenewRequest
from nvl.proto.v1.access_pb2_grpc import AccessStub

_CLOCK_SECONDS = 5
_CONNECT_SECONDS = 5
_ISSUE = "Issue a new one with `nvlctl pki issue`, or enrol the node again."
_CONTAIN = "Run the agent as root, from nvl-agent.service. See docs/containment.md."


class Result(NamedTuple):
    check: str
    state: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str = ""


def config_files(agent: Path | None, controller: Path | None) -> dict[Kind, Path]:
    files = {}
    for kind, named in ((Kind.AGENT, agent), (Kind.CONTROLLER, controller)):
        if named or os.path.exists(f"/etc/nvlctl/{kind}.toml"):
            files[kind] = named or Path(f"/etc/nvlctl/{kind}.toml")
    return files | ({Kind.CLIENT: path} if (path := config_path()) else {})


def examine(files: Mapping[Kind, Path]) -> Iterator[Result]:
    silence_grpc()
    if not files:
        fix = "Follow the install guide, or set NVLCTL_CONFIG."
        yield Result("config", "failed", "this machine has no nvlctl config file", fix)
    for kind, path in files.items():
        try:
            config = load_config(path, MODELS[kind])
        except BadInput as error:
            for problem in problems_of(error):
                fix = "Run this as root." if problem.needs_permission else "Correct the file."
                yield Result(f"{kind} config", "failed", problem.text, fix)
            continue
        yield Result(f"{kind} config", "ok", str(path))
        if isinstance(config, AgentConfig):
            yield _certificate(kind, config.tls, Identity(Role.AGENT, config.node))
            yield from (_reach(config), _nvml(config), _kernel_log(config.gpus.kernel_log))
            yield from _own_limits(config)
        elif isinstance(config, ControllerConfig):
            yield _certificate(kind, config.tls)
            if config.enrolment and (left := keys_left_in(config.enrolment.authority_dir)):
                detail = (
                    "the controller's user can read these people's keys, and so act as them: "
                    f"{', '.join(map(str, left))}"
                )
                fix = "Move each folder to its holder, or delete it if they have a copy."
                yield Result("people's keys", "warning", detail, fix)
            receivers = {"webhook": config.webhook.as_receiver()} if config.webhook else {}
            receivers |= config.receivers
            with ThreadPoolExecutor(17) as pool:
                yield from pool.map(_receiver, receivers, receivers.values())
        elif isinstance(config, ClientConfig):
            yield _certificate(kind, config.tls)
            yield from _cluster(config)
    if Kind.AGENT not in files:
        yield Result("NVML and kernel log", "skipped", "this machine has no agent config file")


def _certificate(kind: Kind, tls: TlsConfig, wanted: Identity | None = None) -> Result:
    check, material, now = f"{kind} certificate", tls.read(), time.time()
    chain = x509.load_pem_x509_certificates(material.cert)
    roots = x509.load_pem_x509_certificates(material.ca)
    if not any(_has_issued(root, link) for root in roots for link in chain):
        return Result(check, "failed", f"{tls.cert} is not from the authority in {tls.ca}", _ISSUE)
    holder = identity_of(chain[0])
    if holder is None or holder != (wanted or holder):
        whose = holder.uri if holder else "no role"
        fix = f"Set `node` to the certificate's name. Or: {_ISSUE}" if wanted else _ISSUE
        return Result(check, "failed", f"{tls.cert} names {whose}", fix)
    if now < chain[0].not_valid_before_utc.timestamp():
        return Result(check, "failed", "it is not valid yet", "Set this machine's clock.")
    life = life_of(chain[0])
    end = time.strftime("%F %TZ", time.gmtime(life.expires_at))
    if now >= life.expires_at:
        return Result(check, "failed", f"it expired at {end}", _ISSUE)
    if now >= life.warning_at:
        fix = "Run `nvlctl pki renew`." if kind is Kind.CLIENT else _ISSUE
        return Result(check, "warning", f"it expires at {end}", fix)
    return Result(check, "ok", f"{holder.role} {holder.name}, until {end}")


def _has_issued(root: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(root)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def _unreachable(check: str, error: NvlError) -> Result:
    fix = "Check `systemctl status nvl-controller`, the address in the config, and the firewall."
    return Result(check, "failed", str(error), _ISSUE if isinstance(error, Denied) else fix)


def _reach(config: AgentConfig) -> Result:
    """It calls Renew, which is the only agent's call that does not disturb the running agent."""
    check = "agent's controller"
    try:
        with Client(ClientConfig(controller=config.controller, tls=config.tls)) as client:
            answer = AccessStub(client.channel).Renew(RenewRequest())
    except NvlError as error:
        return _unreachable(check, error)
    ahead = time.time() - answer.answered_at.ToMilliseconds() / 1000
    return _clocks(check, {config.node: ahead}, "it answers, and its clock agrees")


def _nvml(config: AgentConfig) -> Result:
    reading = asyncio.run(read_once(config.gpus.nvml_timeout_seconds))
    health = judge(reading, expected_gpus=config.gpus.expected)
    if health.conditions:
        first = health.conditions[0]
        return Result("NVML", "failed", f"{first.summary}: {first.evidence}", first.action)
    if health.not_ready:
        fix = "Check that `nvidia-smi` works. On a host without GPUs, set gpus.expected = 0."
        return Result("NVML", "failed", health.not_ready, fix)
    return Result("NVML", "ok", f"{len(reading.gpus)} GPUs, driver {reading.driver_version or '-'}")


def _kernel_log(path: Path) -> Result:
    try:
        KernelLog(path).close()
    except OSError as error:
        fix = f"Run the agent and this command as root. In a container, pass {path} through."
        return Result("kernel log", "failed", f"cannot read {path}: {error.strerror}", fix)
    return Result("kernel log", "ok", f"{path} can be read")


def _own_limits(config: AgentConfig) -> Iterator[Result]:
    """Only the agent can tell, since that depends on how it was started."""
    try:
        cause = (config.state_dir / UNCONTAINED_FILE).read_text()
    except OSError:
        return
    if cause:
        yield Result("agent's job limits", "warning", f"not enforced ({cause})", _CONTAIN)
    else:
        yield Result("agent's job limits", "ok", "memory and processes are limited")


def _limits(agents: Sequence[pb.Agent]) -> Result:
    causes = {agent.node: agent.uncontained for agent in agents if agent.uncontained}
    if not causes:
        return Result("job limits", "ok", "no node that runs nvlctl's jobs lacks them")
    node, cause = next(iter(causes.items()))
    detail = f"not enforced on {compress(causes)} ({f'{node}: ' * (len(causes) > 1)}{cause})"
    return Result("job limits", "warning", detail, _CONTAIN)


def _receiver(name: str, receiver: ReceiverConfig) -> Result:
    check = f"receiver {name}"
    try:
        proxy = receiver.proxy_address()
    except ValueError as error:
        return Result(check, "failed", str(error), "Correct the variable, or set `proxy`.")
    url = urlsplit(proxy or receiver.address())
    address = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    try:
        with socket.create_connection(address, _CONNECT_SECONDS) as connection:
            if url.scheme == "https":
                receiver.ssl_context().wrap_socket(connection, server_hostname=url.hostname).close()
    except (OSError, UnicodeError) as error:
        fix = "Correct its url, proxy or ca_file, or start it. Then run `nvlctl alert test`."
        cause = getattr(error, "strerror", None) or error
        return Result(check, "failed", "{}:{}: {}".format(*address, cause), fix)
    return Result(
        check, "ok", "its proxy " * bool(proxy) + "{}:{} accepts connections".format(*address)
    )


def _cluster(config: ClientConfig) -> Iterator[Result]:
    try:
        with Client(config) as client:
            agents = client.operator.ListAgents(pb.ListAgentsRequest()).agents
            status = client.operator.GetStatus(pb.GetStatusRequest(checks_access=True))
            ahead = {"this machine": time.time() - status.now.ToMilliseconds() / 1000}
    except NvlError as error:
        yield _unreachable("controller", error)
        return
    yield Result("controller", "ok", f"it answers, in {status.mode} mode")
    for problem in status.problems:
        fix = "Fix that problem. `journalctl -u nvl-controller` has the details."
        yield Result("controller", "failed", problem, fix)
    for each in status.scheduler_settings:
        if each.is_failure:
            yield Result(each.source, "failed", each.detail, each.fix)
        else:
            yield Result(each.source, "warning" if each.fix else "ok", each.detail, each.fix)
    if (away := status.nodes["total"] - len(agents)) > 0:
        fix = "Find them with `nvlctl node list`, and run `nvlctl doctor` on one of them."
        yield Result("agents", "warning", f"{away:,} of them are not connected", fix)
    ahead |= {agent.node: agent.clock_ahead_seconds for agent in agents}
    yield _clocks("clocks", ahead, f"all are within {_CLOCK_SECONDS} s of the controller's")
    yield _versions(status.version, agents)
    yield _limits(agents)
    if not status.receivers:
        fix = "Add a [receivers.NAME] table to the controller's config."
        yield Result(
            "receivers", "warning", "no receiver is configured, so alerts reach nobody", fix
        )
    elif status.undelivered:
        detail = f"{status.undelivered:,} notifications are undelivered"
        yield Result("receivers", "warning", detail, "`nvlctl alert test` shows which one fails.")
    else:
        yield Result(
            "receivers",
            "ok",
            f"every notification has been delivered to {', '.join(status.receivers)}",
        )


def _clocks(check: str, ahead: Mapping[str, float], if_good: str) -> Result:
    off = {name: abs(seconds) for name, seconds in ahead.items() if abs(seconds) > _CLOCK_SECONDS}
    if not off:
        return Result(check, "ok", if_good)
    detail = f"{compress(off)}: up to {spell(max(off.values()))} away from the controller's clock"
    return Result(check, "warning", detail, "Turn on NTP: `timedatectl set-ntp true`.")


def _versions(controller: str, agents: Sequence[pb.Agent]) -> Result:
    others = {"this nvlctl": release(), **{agent.node: agent.version for agent in agents}}
    differing = {name: version for name, version in others.items() if version != controller}
    if not differing:
        return Result("versions", "ok", f"all are {controller}")
    far = [name for name, version in differing.items() if not is_next_to(version, controller)]
    versions = ", ".join(sorted({differing[name] for name in far or differing}))
    detail = f"{compress(far or differing)}: {versions}, and the controller is {controller}"
    fix = "Finish the upgrade. A release works only with the one before it and the one after it."
    return Result("versions", "failed" if far else "warning", detail, fix)


def is_next_to(version: str, other: str) -> bool:
    """A release is a major and a minor number. The last minor of a major cannot be known here."""
    found = [re.match(r"([0-9]{1,9})\.([0-9]{1,9})", each) for each in (version, other)]
    if not all(found):
        return False
    old, new = sorted((int(each[1]), int(each[2])) for each in filter(None, found))
    return new <= (old[0], old[1] + 1) or new == (old[0] + 1, 0)
