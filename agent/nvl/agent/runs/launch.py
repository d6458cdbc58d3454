"""Building a run's command, environment and membership file from its job's plan."""

import json
import os
import pwd
import sys
from collections.abc import Sequence
from pathlib import Path

from nvl.agent.config import COMMAND_PATH, WRAPPER_FIELD, JobsConfig
from nvl.agent.runs.supervisor_spec import CommandSpec, CopySpec, SupervisorSpec
from nvl.common import output_files
from nvl.proto.v1.control_pb2 import CheckPlan, JobPlan, Member

MEMBERSHIP_VARIABLE = "NVL_MEMBERSHIP"
_MEMBERSHIP_VERSION = 1
_USUAL_UMASK, _PRIVATE_UMASK = 0o022, 0o077
_HOOK_GRACE_SECONDS = 1
_MAX_VARIABLE_BYTES = 130_000
#: In a run's folder: the list of its job's members, and the socket for its workers' reports.
MEMBERSHIP_FILE, REPORT_SOCKET = "membership.json", "report"


def spec(
    job: JobPlan, member: Member, node: str, folder: Path, config: JobsConfig, grace_seconds: float
) -> SupervisorSpec:
    """What the supervisor of the run in `folder` is to do. `member` is empty for a standby."""
    membership_path = folder / MEMBERSHIP_FILE
    if member.launch:
        variables = environment(member, membership_path, config)
    else:
        variables = _standby_environment(job, node, membership_path)
        if config.processes_per_node:
            # It must start as many workers as the member whose place it may take.
            variables.setdefault("PET_NPROC_PER_NODE", str(config.processes_per_node))
    main = CommandSpec(
        command=[*_wrapper(job, folder, config), *job.command],
        user=job.user,
        allow_root=config.allow_root,
        directory=job.directory,
        environment=variables,
        grace_seconds=grace_seconds,
        umask=job.umask if job.HasField("umask") else _USUAL_UMASK,
        chown_paths=[str(folder / REPORT_SOCKET)],
    )
    if job.image and not config.launch_wrapper:
        main["image_problem"] = "the agent's config has no jobs.launch_wrapper"
    whole = SupervisorSpec(
        folder=str(folder), output_limit_bytes=config.output_limit_mib << 20, main=main
    )
    # A hook has the agent's rights, so nothing that the submitter wrote is in its environment.
    facts = {"NVL_USER": job.user} | _common(job, node, membership_path)
    limits = config.hook_seconds, _HOOK_GRACE_SECONDS
    if config.prolog_command:
        whole["prolog"] = site_command(config.prolog_command, facts, *limits)
    if config.epilog_command:
        whole["epilog"] = site_command(config.epilog_command, facts, *limits)
    if path := output_path(job, member, node):
        whole["output_copy"] = _output_copy(job, path if member.launch else "", config)
    return whole


def make_check(whole: SupervisorSpec, check: CheckPlan, burn_in: Sequence[str]) -> None:
    """Turn a job's spec into a check's."""
    main, seconds = whole["main"], max(1, check.limit_seconds)
    main["limit_seconds"] = seconds
    if check.is_burn_in:
        # It has the agent's rights, so nothing that came from the controller is in its environment.
        facts = {name: main["environment"][name] for name in ("NVL_NODE", MEMBERSHIP_VARIABLE)}
        whole["main"] = site_command(burn_in or ["false"], facts, seconds, main["grace_seconds"])
    elif check.is_sites:
        path = main["environment"].get("PATH", COMMAND_PATH)
        main["environment"]["PATH"] = f"{path}:{Path(sys.executable).parent}"


def site_command(
    command: Sequence[str], variables: dict[str, str], limit_seconds: float, grace_seconds: float
) -> CommandSpec:
    """A command from the agent's own config, which runs as the agent's user."""
    return CommandSpec(
        command=list(command),
        user=pwd.getpwuid(os.geteuid()).pw_name,
        allow_root=True,
        directory="/",
        environment={"PATH": COMMAND_PATH} | variables,
        grace_seconds=grace_seconds,
        limit_seconds=limit_seconds,
    )


def _output_copy(job: JobPlan, path: str, config: JobsConfig) -> CopySpec:
    # Someone who gave no umask and asked for no file has not agreed that others may read one.
    umask = _USUAL_UMASK if job.output_pattern else _PRIVATE_UMASK
    return CopySpec(
        path=path,
        user=job.user,
        allow_root=config.allow_root,
        directory=job.directory,
        umask=job.umask if job.HasField("umask") else umask,
        limit_bytes=config.output_file_limit_mib << 20,
        cut_short=output_files.CUT_SHORT,
    )


def _wrapper(job: JobPlan, folder: Path, config: JobsConfig) -> list[str]:
    """Each word stays one word, whatever is put in it."""
    values = {"image": job.image, "directory": job.directory, "run_dir": str(folder)}
    values |= {"job": job.name, "user": job.user}
    words = config.launch_wrapper if job.image else ()
    return [WRAPPER_FIELD.sub(lambda found: values[found[1]], word) for word in words]


def output_path(job: JobPlan, member: Member, node: str) -> str:
    return output_files.path_of(
        output_files.settle(job.output_pattern, job.directory, len(job.members)),
        job.directory,
        name=job.name,
        id=job.id,
        user=job.user,
        node=node,
        rank=member.rank,
        launch=member.launch,
    )


def _standby_environment(job: JobPlan, node: str, membership_path: Path) -> dict[str, str]:
    """It has no rank yet, and will learn everything from its membership file."""
    return {**job.environment, **_common(job, node, membership_path), "NVL_STANDBY": "1"}


def environment(member: Member, membership_path: Path, config: JobsConfig) -> dict[str, str]:
    job = member.job
    me = job.members[member.rank]
    rendezvous = {
        "NODE_RANK": str(member.rank),
        "NNODES": str(len(job.members)),
        "MASTER_ADDR": job.master_addr,
        "MASTER_PORT": str(job.master_port),
    }
    # The indices are NVML's, and by default CUDA counts in another order.
    devices = {
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, me.gpus)),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    processes = config.processes_per_node or len(me.gpus) or 1
    return {
        # torchrun takes each PET_NAME as the default of its option --name.
        "PET_NPROC_PER_NODE": str(processes),
        **job.environment,
        **(devices if job.replicas else {}),
        **rendezvous,
        **{f"PET_{name}": value for name, value in rendezvous.items()},
        **_common(job, me.node, membership_path),
        **_hosts(job),
        **_service(job),
        "NVL_STANDBY": "0",
    }


def _hosts(job: JobPlan) -> dict[str, str]:
    """In rank order. Linux refuses to start a program that has a longer variable."""
    lists = {
        "NVL_HOSTS": ",".join(peer.address or peer.node for peer in job.members),
        "NVL_NODES": ",".join(peer.node for peer in job.members),
    }
    return {name: text for name, text in lists.items() if len(text) < _MAX_VARIABLE_BYTES}


def _service(job: JobPlan) -> dict[str, str]:
    plan = job.service
    return {"NVL_SERVICE": plan.name, "NVL_SERVICE_PORT": str(plan.port)} if plan.port else {}


def _common(job: JobPlan, node: str, membership_path: Path) -> dict[str, str]:
    return {
        "NVL_JOB": job.name,
        "NVL_JOB_ID": job.id,
        "NVL_NODE": node,
        "NVL_GENERATION": str(job.generation),
        MEMBERSHIP_VARIABLE: str(membership_path),
        "NVL_REPORT": str(membership_path.with_name(REPORT_SOCKET)),
    }


def membership(job: JobPlan) -> bytes:
    content: dict[str, object] = {
        "version": _MEMBERSHIP_VERSION,
        "generation": job.generation,
        "master_addr": job.master_addr,
        "master_port": job.master_port,
        "members": [
            {
                "rank": rank,
                "node": peer.node,
                "gpus": list(peer.gpus),
                "rack": peer.rack,
                "slice": peer.slice,
            }
            for rank, peer in enumerate(job.members)
        ],
        "job_id": job.id,
        "gpus_per_node": job.gpus_per_node,
        "checkpoint_request": job.checkpoint_request,
    }
    if job.replicas and job.gpus_per_node:
        content["tensor_parallel"] = job.tensor_parallel
        content["replicas"] = [
            {"gpus": [divmod(slot, job.gpus_per_node) for slot in each.slots], "share": each.share}
            for each in job.replicas
        ]
    return json.dumps(content).encode() + b"\n"
