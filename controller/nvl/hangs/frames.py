"""What a Python stack shows: a wait for peers, work that one rank does alone, or a helper."""

import functools
import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

#: Waits that have no collective's name. Like the names, they follow "wait in".
RENDEZVOUS, BACKWARD, SOME_COLLECTIVE = "the rendezvous", "the backward pass", "a collective"
SHUTDOWN, TRAINER, GPU = "destroy_process_group", "nvl.trainer", "a call to the GPU"
#: These wake often while they wait.
POLLING_WAITS = (RENDEZVOUS, TRAINER)
POINT_TO_POINT = {"send", "recv", "isend", "irecv", "batch_isend_irecv"}

_WAITS = {
    **{name: name for name in (*POINT_TO_POINT, SHUTDOWN, "barrier", "all_reduce", "all_gather")},
    **{name: name for name in ("broadcast", "gather", "scatter", "reduce", "all_to_all")},
    **{f"{name}_object_list": name for name in ("broadcast", "scatter", "send", "recv")},
    **{f"{name}_object": name for name in ("gather", "all_gather")},
    **{f"reduce_scatter{end}": "reduce_scatter" for end in ("", "_tensor", "_single")},
    **dict.fromkeys(("all_gather_into_tensor", "all_gather_single"), "all_gather"),
    **dict.fromkeys(("init_process_group", "new_group", "init_device_mesh"), RENDEZVOUS),
    "all_to_all_single": "all_to_all",
    "monitored_barrier": "barrier",
}
_LAUNCHERS = (
    *(f"torch/distributed/{name}" for name in ("elastic/agent/", "launcher/", "run.py")),
    "nvl/trainer/launcher.py",
)
_HELPERS = (
    "torch/utils/data/_utils/worker.py",
    "torch/_inductor/compile_worker/",
    "python/multiprocessing/resource_tracker.py",
)
_POOLS = {
    ("worker", "python/multiprocessing/pool.py"),
    ("_process_worker", "python/concurrent/futures/process.py"),
    ("serve_forever", "python/multiprocessing/managers.py"),
}
_COMMUNICATION = ("torch/distributed/", "torch/nn/parallel/")
_TRAINER_WAITS = ("nvl/trainer/transport.py", "nvl/trainer/meeting/", "nvl/trainer/commits/commits")
_SAVERS = (
    "torch/serialization.py",
    "torch/distributed/checkpoint/",
    "torch/onnx/",
    "torch/export/",
    "safetensors/",
    *(f"nvl/trainer/{name}" for name in ("managed/saving", "commits/writer", "commits/folder")),
)
_COMPILERS = ("torch/_inductor/", "torch/_dynamo/", "torch/fx/", "triton/", "sympy/")
#: A wait that ends in one of these belongs to the frame that called it.
_PLUMBING = ("python/", "torch/_ops.py", "torch/futures/", "torch/utils/_contextlib.py")
_LIBRARIES = ("python/", "torch/", "nvl/trainer/", "<frozen")

_FRAME = re.compile(r"(\S*) \((.*):-?\d+\)")
_STANDARD = re.compile(r"^python3\.\d+t?/")
_WORD = re.compile(r"[A-Z]?[a-z]+")
_SAVING = re.compile(r"sav(e|er|es|ing)|checkpoint(s|er|ing)?|ckpt|snapshot|(export|upload)\w*")
_EVALUATING = re.compile(r"eval(uat\w+)?|validat(e|ion)")
#: Activation checkpointing, and a `train_and_evaluate` that is on the stack throughout.
_NOT_SOLO = re.compile(r"forward|backward|activation|gradient_check|train_(and|eval)")


class Role(Enum):
    LAUNCHER = auto()
    HELPER = auto()
    #: A launcher whose workers have all ended well.
    FINISHED = auto()
    OTHER = auto()


class Call(NamedTuple):
    """A frame, less its line."""

    function: str
    file: str
    #: The function's, without its class.
    name: str
    is_library: bool
    is_helper: bool
    is_saving: bool
    #: Whether it is work that a job may leave to one rank.
    is_solo: bool
    is_pipeline: bool
    is_stage: bool


@dataclass(frozen=True, eq=False)
class Stack:
    """Workers with the same frames share one, so they compare by identity."""

    frames: tuple[str, ...]
    calls: tuple[Call, ...]
    role: Role
    #: What it seems to wait for its peers in, or empty.
    wait: str
    #: The frames from the job's own innermost one outwards.
    site: tuple[str, ...]
    is_solo: bool
    is_pipeline: bool
    #: The job's functions that are named for a stage.
    stages: frozenset[str]

    @property
    def is_in_standard_library(self) -> bool:
        return any(call.file.startswith("python/") for call in self.calls[:1])

    @property
    def is_in_loader(self) -> bool:
        return any(call.file.startswith("torch/utils/data/") for call in self.calls)

    @property
    def is_compiling(self) -> bool:
        return any(call.file.startswith(_COMPILERS) for call in self.calls[:1])

    def apart_from(self, other: "Stack") -> tuple[tuple[Call, ...], tuple[Call, ...]]:
        """The calls that the other does not share, and the innermost one that it does, if any."""
        shared = {*other.calls}
        own = tuple(call for call in self.calls if call not in shared)
        return own, tuple(call for call in self.calls if call in shared and not call.is_library)[:1]


def read(frames: tuple[str, ...]) -> Stack:
    calls = tuple(map(_call, frames))
    # The libraries that the job's own innermost frame has called.
    depth = next((i for i, c in enumerate(calls) if not c.is_library), len(calls))
    role = _role(calls)
    wait = _wait(calls[:depth]) if role is Role.OTHER else ""
    if role is Role.LAUNCHER and any(call.name == "_rendezvous" for call in calls):
        wait = RENDEZVOUS
    return Stack(
        frames=frames,
        calls=calls,
        role=role,
        wait=wait,
        site=frames[depth:],
        is_solo=any(call.is_solo for call in calls),
        is_pipeline=wait in POINT_TO_POINT or any(call.is_pipeline for call in calls),
        stages=frozenset(call.function for call in calls if call.is_stage),
    )


@functools.lru_cache(maxsize=4096)
def _call(frame: str) -> Call:
    found = _FRAME.fullmatch(frame)
    function, file = (found[1], _STANDARD.sub("python/", found[2])) if found else ("", "")
    name, is_library = function.rpartition(".")[2], file.startswith(_LIBRARIES)
    words = [] if is_library else [word.lower() for word in _WORD.findall(function)]
    telling = [] if _NOT_SOLO.search(function) else words
    is_saving = file.startswith(_SAVERS) or any(map(_SAVING.fullmatch, telling))
    return Call(
        function=function,
        file=file,
        name=name,
        is_library=is_library,
        is_helper=file.startswith(_HELPERS) or (name, file) in _POOLS,
        is_saving=is_saving,
        is_solo=is_saving or any(map(_EVALUATING.fullmatch, telling)),
        is_pipeline="/pipelining/" in file or "/pipeline_parallel/" in file,
        is_stage="stage" in words,
    )


def _role(calls: tuple[Call, ...]) -> Role:
    if any(call.is_helper for call in calls):
        return Role.HELPER
    for call in calls:
        # A forked worker has its launcher's frames below its own.
        if call.name == "_bootstrap":
            break
        if call.file.startswith(_LAUNCHERS):
            is_finished = any(each.name == "_exit_barrier" for each in calls)
            return Role.FINISHED if is_finished else Role.LAUNCHER
    return Role.OTHER


def _wait(calls: tuple[Call, ...]) -> str:
    """Only the innermost frames count, since DDP and autograd also call the job's own code."""
    inner = next((call for call in calls if not call.file.startswith(_PLUMBING)), None)
    if inner is None or inner.file.startswith(_SAVERS):
        return ""
    if inner.file.startswith(_TRAINER_WAITS):
        return TRAINER
    if inner.file.startswith("torch/autograd/"):
        return BACKWARD
    if inner.file.startswith(("torch/cuda/", "torch/accelerator/")):
        return GPU if inner.name == "synchronize" else ""
    if not inner.file.startswith(_COMMUNICATION):
        return ""
    names = [c.name for c in calls if c.file.startswith(_COMMUNICATION) and c.name in _WAITS]
    return _WAITS[names[-1]] if names else SOME_COLLECTIVE
