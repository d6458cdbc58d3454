"""What a capture holds: each call that the readers made, with its answer."""

from typing import Annotated, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

KIND = "nvlctl capture"
#: Rises when a release writes something that the one before it could not read.
FORMAT = 1

T = TypeVar("T")
Count = Annotated[int, Field(ge=0, lt=1 << 128)]
Texts = Annotated[list[str], Field(fail_fast=True)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class NvmlAnswer(_Part):
    value: JsonValue = None
    #: What the call wrote through each of its pointers.
    filled: list[JsonValue] = []
    #: NVML's return code.
    error: Annotated[int, Field(ge=0, lt=1 << 32)] = 0


class Nvml(_Part):
    #: By call and arguments, such as `nvmlDeviceGetName(gpu0)`.
    calls: dict[str, NvmlAnswer]
    #: Set, with no calls, if the process that made them hung or crashed.
    problem: str = ""
    problem_code: int = 0


class Answer(_Part, Generic[T]):
    value: T | None = None
    errno: Annotated[int, Field(ge=0, lt=4096)] | None = None
    hangs: bool = False

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if (self.value is not None) + (self.errno is not None) + self.hangs != 1:
            raise ValueError("it must have exactly one of value, errno and hangs")
        return self


class SysfsCalls(_Part):
    """For each method of `Sysfs`, its answers by argument. A file's bytes are Latin-1 text."""

    read: dict[str, Answer[Annotated[str, Field(max_length=1 << 16)]]] = {}
    names: dict[str, Answer[Texts]] = {}
    real_path: dict[str, Answer[str]] = {}
    statistics: dict[str, Answer[dict[str, Count]]] = {}
    has_default_route: dict[str, Answer[bool]] = {}


class SystemCalls(_Part):
    """The same for `System`. The argument of a method that takes none is empty."""

    kernel: dict[str, Answer[str]] = {}
    space: dict[str, Answer[Annotated[list[Count], Field(min_length=4, max_length=4)]]] = {}
    real_path: dict[str, Answer[str]] = {}
    mount_table: dict[str, Answer[str]] = {}


class KernelLog(_Part):
    lines: Texts
    #: How many lines of a flood were not kept.
    left_out: Count = 0
    problem: str = ""


class Capture(_Part):
    kind: Literal["nvlctl capture"]
    format: Annotated[int, Field(ge=1)]
    #: The release of nvlctl that made it, and when.
    release: str
    made_at: str
    mounts: Texts
    timeout_seconds: float
    nvml: Nvml
    sysfs: SysfsCalls
    system: SystemCalls
    kernel_log: KernelLog
