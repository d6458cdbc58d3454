"""What a member's processes are told: their environment and their membership file."""

import json
from pathlib import Path

from nvl.agent.config import JobsConfig
from nvl.proto.v1.control_pb2 import Member

MEMBERSHIP_VARIABLE = "NVL_MEMBERSHIP"
_MEMBERSHIP_VERSION = 1


def environment(member: Member, membership_path: Path, config: JobsConfig) -> dict[str, str]:
    job = member.job
    me = job.members[member.rank]
    rendezvous = {
        "NODE_RANK": str(member.rank),
        "NNODES": str(len(job.members)),
        "MASTER_ADDR": job.master_addr,
        "MASTER_PORT": str(job.master_port),
    }
    return {
        # torchrun takes each PET_NAME as the default of its option --name.
        "PET_NPROC_PER_NODE": str(config.processes_per_node or len(me.gpus) or 1),
        **job.environment,
        **rendezvous,
        **{f"PET_{name}": value for name, value in rendezvous.items()},
        "NVL_JOB": job.name,
        "NVL_NODE": me.node,
        "NVL_GENERATION": str(job.generation),
        MEMBERSHIP_VARIABLE: str(membership_path),
    }


def membership(member: Member) -> bytes:
    job = member.job
    content = {
        "version": _MEMBERSHIP_VERSION,
        "generation": job.generation,
        "master_addr": job.master_addr,
        "master_port": job.master_port,
        "members": [
            {"rank": rank, "node": peer.node, "gpus": list(peer.gpus)}
            for rank, peer in enumerate(job.members)
        ],
    }
    return json.dumps(content).encode() + b"\n"
