"""Converting a job's options to and from the protobuf messages that carry them.

An option has the same name in `JobSpec` and in each message. nvl.core must not import this module.
"""

from nvl.options.spec import BadOption, JobSpec, Recovery
from nvl.proto.v1 import control_pb2
from nvl.proto.v1 import operator_pb2 as pb

_RECOVERY_TO_PROTO = {
    Recovery.RESTART: pb.RECOVERY_RESTART,
    Recovery.IN_PLACE: pb.RECOVERY_IN_PLACE,
}
_RECOVERY_FROM_PROTO = {
    pb.RECOVERY_UNSPECIFIED: Recovery.RESTART,
    **{number: recovery for recovery, number in _RECOVERY_TO_PROTO.items()},
}


def to_request(spec: JobSpec, job_id: str) -> pb.SubmitJobRequest:
    """What a client submits. Call `check_spec` first, since protobuf holds no negative count."""
    return pb.SubmitJobRequest(
        id=job_id,
        name=spec.name,
        nodes=spec.nodes,
        command=spec.command,
        slice_size=spec.slice_size,
        spares=spec.spares,
        priority=spec.priority,
        restartable=spec.restartable,
        recovery=_RECOVERY_TO_PROTO[spec.recovery],
        retries=spec.retries,
        directory=spec.directory,
        environment=spec.environment,
        preemptible=spec.preemptible,
        time_limit_seconds=spec.time_limit_seconds,
        warning_signal=spec.warning_signal,
        degradable=spec.degradable,
        tensor_parallel=spec.tensor_parallel,
        warm_spares=spec.warm_spares,
        image=spec.image,
        output_pattern=spec.output_pattern,
        umask=spec.umask,
        racks=spec.racks,
        nodelist=spec.nodelist,
        exclude=spec.exclude,
        after=spec.after,
        memory_bytes=spec.memory_bytes,
        interactive=spec.interactive,
    )


def from_request(request: pb.SubmitJobRequest, user: str) -> JobSpec:
    """What the controller stores. `user` comes from the caller's certificate."""
    if request.recovery not in _RECOVERY_FROM_PROTO:
        raise BadOption("this controller does not know that kind of recovery")
    has = request.HasField
    return JobSpec(
        name=request.name,
        user=user,
        nodes=request.nodes,
        command=tuple(request.command),
        slice_size=request.slice_size if has("slice_size") else None,
        spares=request.spares if has("spares") else None,
        priority=request.priority,
        restartable=request.restartable,
        recovery=_RECOVERY_FROM_PROTO[request.recovery],
        retries=request.retries,
        directory=request.directory or "/",
        environment=dict(request.environment),
        preemptible=request.preemptible,
        time_limit_seconds=request.time_limit_seconds if has("time_limit_seconds") else None,
        warning_signal=request.warning_signal,
        degradable=request.degradable,
        tensor_parallel=request.tensor_parallel if has("tensor_parallel") else None,
        warm_spares=request.warm_spares,
        image=request.image,
        output_pattern=request.output_pattern,
        umask=request.umask if has("umask") else None,
        racks=tuple(request.racks),
        nodelist=tuple(request.nodelist),
        exclude=tuple(request.exclude),
        after=tuple(request.after),
        memory_bytes=request.memory_bytes if has("memory_bytes") else None,
        interactive=request.interactive,
    )


def to_public_view(spec: JobSpec) -> pb.Job:
    """The options that every caller may see."""
    return pb.Job(
        name=spec.name,
        user=spec.user,
        nodes=spec.nodes,
        priority=spec.priority,
        restartable=spec.restartable,
        recovery=_RECOVERY_TO_PROTO[spec.recovery],
        retries=spec.retries,
        preemptible=spec.preemptible,
        time_limit_seconds=spec.time_limit_seconds,
        degradable=spec.degradable,
        warm_spares=spec.warm_spares,
        racks=spec.racks,
        nodelist=spec.nodelist,
        exclude=spec.exclude,
        after=spec.after,
        memory_bytes=spec.memory_bytes,
        interactive=spec.interactive,
    )


def to_private_view(spec: JobSpec) -> pb.Job:
    """The further options that only the job's owner and operators may see."""
    return pb.Job(
        command=spec.command,
        directory=spec.directory,
        image=spec.image,
        output_pattern=spec.output_pattern,
    )


def to_plan(spec: JobSpec) -> control_pb2.JobPlan:
    """The options that an agent needs to start the job."""
    return control_pb2.JobPlan(
        name=spec.name,
        user=spec.user,
        command=spec.command,
        directory=spec.directory,
        environment=spec.environment,
        image=spec.image,
        output_pattern=spec.output_pattern,
        umask=spec.umask,
        memory_bytes=spec.memory_bytes,
    )
