"""Commands on services: submit, scale, update and stop. Each checks before it changes anything."""

import re
from dataclasses import replace

from nvl.core.scheduling import admission
from nvl.core.services import replica_life
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import Invalid, Refused
from nvl.core.state.policy import MAX_REPLICAS, MAX_SERVICES
from nvl.core.state.service import (
    Revision,
    ScaleService,
    Service,
    StopService,
    SubmitService,
    UpdateService,
)
from nvl.core.state.view import ClusterView
from nvl.core.state.words import counted
from nvl.options.spec import JobSpec, Recovery

READY_SECONDS, LINGER_SECONDS = 1800, 30
_MAX_SECONDS = 86400
#: It leaves room for a replica's number in its job's name.
_MAX_NAME = 50
_READY_PATH = re.compile(r"(/[!-~]{0,255})?")


def submit(cluster: Cluster, command: SubmitService) -> None:
    if command.service_id in cluster.services:
        return
    spec = replace(command.spec, slice_size=command.spec.nodes)
    _check_revision(spec, command.ready_path)
    _check_options(command.spec)
    _check_count(command.replicas)
    ready = _seconds("--ready-timeout", command.ready_seconds, READY_SECONDS, least=1)
    linger = _seconds("--linger", command.linger_seconds, LINGER_SECONDS, least=0)
    sample = admission.new_job(
        cluster, command.service_id, spec, is_by_operator=command.is_by_operator
    )
    largest = max(map(len, cluster.rack_nodes.values()), default=spec.nodes)
    if spec.nodes > largest:
        raise Invalid(f"a replica lies in one rack, and the largest has {counted(largest, 'node')}")
    _make_room(cluster, spec.name)
    latest, now = Revision(1, cluster.now.unix, spec, command.ready_path), cluster.now.unix
    # A service would otherwise move from one drained node to the next.
    choice = sample.choice and replace(sample.choice, drained=frozenset())
    shape = sample.spares_wanted, choice
    cluster.save(Service(command.service_id, latest, command.replicas, now, *shape, ready, linger))
    size = f"{counted(command.replicas, 'replica')} of {counted(spec.nodes, 'node')}"
    cluster.log(EventKind.SERVICE_SUBMITTED, f"{spec.name} submitted: {size}", actor=spec.user)


def _check_options(spec: JobSpec) -> None:
    if len(spec.name) > _MAX_NAME:
        raise Invalid(f"a service's name has at most {_MAX_NAME} characters")
    unsuited = {
        "--slice": spec.slice_size not in (None, spec.nodes),
        "--time": spec.time_limit_seconds,
        "--retries": spec.retries,
        "--preemptible": spec.preemptible,
        "--recovery": spec.recovery is not Recovery.RESTART,
        "--degradable": spec.degradable,
        "--after": spec.after,
        "--interactive": spec.interactive,
    }
    if flag := next((flag for flag, is_given in unsuited.items() if is_given), None):
        raise Invalid(f"a service cannot have {flag}")


def _check_revision(spec: JobSpec, ready_path: str) -> None:
    admission.check_options(spec)
    if not _READY_PATH.fullmatch(ready_path):
        raise Invalid(
            f"{ready_path[:80]!r} is not a path to probe; write one like /health, in up to 256 "
            "ASCII characters with no spaces"
        )


def _check_count(replicas: int) -> None:
    if not 0 <= replicas <= MAX_REPLICAS:
        raise Invalid(f"a service has from 0 to {MAX_REPLICAS:,} replicas, not {replicas:,}")


def _seconds(flag: str, given: float | None, usual: float, *, least: int) -> float:
    if given is not None and not least <= given <= _MAX_SECONDS:
        raise Invalid(f"{flag} must be from {least} s to a day")
    return usual if given is None else given


def _make_room(cluster: Cluster, name: str) -> None:
    """A stopped service stays on record until its name or its place is needed."""
    services = cluster.services.values()
    namesake = next((service for service in services if service.name == name), None)
    if namesake and namesake.stopped_at is None:
        raise Refused(f"a service named {name} is running; update it, or pick another name")
    if namesake and cluster.replicas_of(namesake.id):
        raise Refused(f"the last service named {name} is still stopping; try again in a moment")
    if namesake:
        cluster.delete(namesake)
    elif len(services) >= MAX_SERVICES:
        over = [s for s in services if s.stopped_at and not cluster.replicas_of(s.id)]
        if not over:
            raise Refused(f"there are {MAX_SERVICES:,} services already; stop one first")
        cluster.delete(min(over, key=lambda service: service.stopped_at or 0))


def _running(cluster: ClusterView, name: str) -> Service:
    service = cluster.service(name)
    if service.stopped_at is not None:
        raise Refused(f"{service.name} has been stopped; submit it again")
    return service


def scale(cluster: Cluster, command: ScaleService) -> None:
    service = _running(cluster, command.name)
    _check_count(command.replicas)
    replica_life.release(cluster, service)
    if command.replicas != service.replicas:
        message = f"{service.name} is scaled from {service.replicas:,} to {command.replicas:,}"
        service.replicas = command.replicas
        cluster.save(service)
        cluster.log(EventKind.SERVICE_SCALED, message, actor=command.actor)


def update(cluster: Cluster, command: UpdateService) -> None:
    service = _running(cluster, command.name)
    old = service.latest
    spec = replace(
        old.spec,
        command=command.command or old.spec.command,
        environment={**old.spec.environment, **command.environment},
        directory=command.directory or old.spec.directory,
        image=old.spec.image if command.image is None else command.image,
        memory_bytes=old.spec.memory_bytes
        if command.memory_bytes is None
        else command.memory_bytes,
    )
    path = old.ready_path if command.ready_path is None else command.ready_path
    _check_revision(spec, path)
    service.ready_seconds = _seconds(
        "--ready-timeout", command.ready_seconds, service.ready_seconds, least=1
    )
    # A revision from a backup may be one that its user has since replaced for a good reason.
    is_known_good = service.trusted.has_served and not service.is_held
    service.previous = service.trusted if is_known_good else None
    service.latest, service.update_problem = (
        Revision(old.number + 1, cluster.now.unix, spec, path),
        "",
    )
    replica_life.release(cluster, service)
    message = f"{service.name} is being updated to revision {service.latest.number}"
    cluster.log(EventKind.UPDATE_STARTED, message, actor=service.user)


def stop(cluster: Cluster, command: StopService) -> None:
    service = cluster.service(command.name)
    if service.stopped_at is not None:
        return
    service.stopped_at, service.replicas = cluster.now.unix, 0
    service.previous, service.update_problem, service.problem = None, "", ""
    # Environments hold secrets, and this one is not needed again.
    service.latest.spec = replace(service.latest.spec, environment={})
    replica_life.release(cluster, service)
    cluster.log(EventKind.SERVICE_STOPPED, f"{service.name} is stopped", actor=command.actor)
