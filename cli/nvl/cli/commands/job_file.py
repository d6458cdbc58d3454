"""The job file, which has the flags of `nvlctl job submit` as keys."""

import dataclasses
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from nvl.cli import durations, sizes
from nvl.cli.commands import job_flags
from nvl.common.config import AnyCase, ConfigPath, as_list, load_config
from nvl.common.errors import BadInput
from nvl.common.sections import BeforeValidator, Field, Marker, Section
from nvl.options.spec import BadOption, JobSpec, Recovery, check_spec


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        raise ValueError("put it in quotes, since as a number 3.10 would become 3.1")
    return str(value) if isinstance(value, int) else value


def _read_by(parser: Callable[[str], object]) -> Marker:
    """It stays text, as its flag's default must be."""

    def check(value: object) -> str:
        try:
            parser(text := str(value))
        except typer.BadParameter as error:
            raise ValueError(str(error)) from None
        return text

    return BeforeValidator(check)


def _hostlists(value: Any) -> Any:
    try:
        return job_flags.names(map(str, value if isinstance(value, list) else [value]))
    except BadInput as error:
        raise ValueError(str(error)) from None


Text = Annotated[str, BeforeValidator(_as_text)]
# Going through text refuses true as a number, and accepts "32".
Whole = Annotated[int, BeforeValidator(str)]
Hostlist = Annotated[tuple[str, ...], BeforeValidator(_hostlists)]
Words = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)


class JobFile(Section):
    """The keys of a job file. Each is named after its flag."""

    command: Annotated[tuple[Text, ...], Words] | None = None
    name: Text | None = None
    nodes: Whole | None = None
    slice: Whole | None = None
    spares: Whole | None = None
    rack: Hostlist | None = None
    nodelist: Hostlist | None = None
    exclude: Hostlist | None = None
    priority: Whole | None = None
    restartable: bool | None = None
    preemptible: bool | None = None
    time: Annotated[str, _read_by(durations.seconds)] | None = None
    signal: str | None = None
    recovery: Annotated[Recovery, AnyCase] | None = None
    warm_spares: bool | None = None
    degradable: bool | None = None
    tensor_parallel: Whole | None = None
    retries: Whole | None = None
    memory: Annotated[str, _read_by(sizes.size)] | None = None
    after: Annotated[tuple[Text, ...], BeforeValidator(as_list)] | None = None
    interactive: bool | None = None
    chdir: ConfigPath | None = None
    image: str | None = None
    output: str | None = None
    env: dict[str, Text] = Field(default_factory=dict)

    def check(self, path: Path) -> None:
        """Raise what `job submit` would refuse, whatever flags supplied the missing keys."""
        given = _by_parameter(self.model_dump(exclude_none=True, exclude={"chdir", "env"}))
        if self.time is not None:
            given["time_limit_seconds"] = durations.seconds(self.time)
        if self.memory is not None:
            given["memory_bytes"] = sizes.size(self.memory)
        # A missing key gets the value that suits the others best, not the flag's default.
        lenient = JobSpec(
            name="job",
            user="",
            nodes=self.slice or 1,
            command=("true",),
            environment=self.env,
            recovery=Recovery.IN_PLACE,
            degradable=True,
        )
        try:
            check_spec(dataclasses.replace(lenient, **given))
        except BadOption as error:
            raise BadInput(f"{path}: {error}") from None


#: The keys whose parameter of `submit`, and field of `JobSpec`, has another name.
_RENAMED_KEYS = {
    "slice": "slice_size",
    "rack": "racks",
    "time": "time_limit_seconds",
    "signal": "warning_signal",
    "memory": "memory_bytes",
    "output": "output_pattern",
}


def _by_parameter(by_key: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED_KEYS.get(key, key): value for key, value in by_key.items()}


def use_as_defaults(context: typer.Context, path: Path | None) -> None:
    """Flags override the job file. Its `env` goes in `context.meta`, since flags add to that."""
    if path is not None:
        given = load_config(path, JobFile).model_dump(exclude_none=True)
        context.meta["env"] = given.pop("env")
        context.default_map = _by_parameter(given)
