"""What the environment says of the nodes that run a check together."""

import json
import os
from pathlib import Path

from nvl.agent.checks.verdicts import CheckBroken


def rank() -> int:
    return int(os.environ.get("NODE_RANK", 0))


def size() -> int:
    return int(os.environ.get("NNODES", 1))


def gpus_per_node() -> int:
    return int(_required("PET_NPROC_PER_NODE"))


def master() -> tuple[str, int]:
    return _required("MASTER_ADDR"), int(_required("MASTER_PORT"))


def node_names() -> list[str]:
    members = json.loads(Path(_required("NVL_MEMBERSHIP")).read_text())["members"]
    return [member["node"] for member in sorted(members, key=lambda member: member["rank"])]


def _required(name: str) -> str:
    if not os.environ.get(name):
        raise CheckBroken(f"{name} is not set; set it, or use `nvlctl check run`")
    return os.environ[name]
