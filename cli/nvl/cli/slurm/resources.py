"""Giving each task of the step its whole node, however the job asked for its CPUs and GPUs.

By itself a step gets one task's share of them, and none of the GPUs that came with `--exclusive`.
"""

import os
import subprocess

#: sbatch sets these, and srun would take them as its own flags.
_SHARES = (
    *("SLURM_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU", "SLURM_TRES_PER_TASK"),
    *("SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES", "SLURM_GPU_BIND", "SLURM_TRES_BIND"),
    *("SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GPUS_PER_TASK"),
)
_SQUEUE_SECONDS = 60


def shares() -> dict[str, str]:
    """The variables to hide from srun."""
    return {name: os.environ[name] for name in _SHARES if name in os.environ}


def flags() -> list[str]:
    """Slurm says how many GPUs a node has only on one of the job's nodes."""
    if not (gpus := os.environ.get("SLURM_GPUS_ON_NODE", "")).isdecimal() or not int(gpus):
        return ["--whole"]
    return ["--whole", f"--gres={','.join([f'gpu:{gpus}', *_other_resources()])}"]


def _other_resources() -> list[str]:
    """Such as NICs. A step that names its GPUs no longer inherits these."""
    job = f"--jobs={os.environ['SLURM_JOB_ID']}"
    command = ["squeue", "--noheader", "--all", "--Format=tres-per-node:", job]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SQUEUE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return []
    asked = done.stdout.partition("\n")[0].split(",")
    names = (each.removeprefix("gres/") for each in asked if each.startswith("gres/"))
    return [name for name in names if name.partition(":")[0] != "gpu"]
