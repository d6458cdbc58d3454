"""A job file: `job submit`'s flags in TOML."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import BeforeValidator

from nvl.cli import durations
from nvl.common.config import AnyCase, ConfigPath, Section, load_config
from nvl.common.errors import BadInput
from nvl.options.checks import BadOption
from nvl.options.spec import JobSpec, Recovery


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        raise ValueError("put it in quotes, since as a number 3.10 would become 3.1")
    return str(value) if isinstance(value, int) else value


def _duration(value: Any) -> Any:
    try:
        durations.seconds(text := str(value))
    except typer.BadParameter as error:
        raise ValueError(str(error)) from None
    return text


Text = Annotated[str, BeforeValidator(_as_text)]
# As text, true is no number, and "32" is one.
Whole = Annotated[int, BeforeValidator(str)]
Words = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)


class JobFile(Section):
    command: Annotated[list[Text], Words] | None = None
    name: Text | None = None
    nodes: Whole | None = None
    slice: Whole | None = None
    spares: Whole | None = None
    priority: Whole | None = None
    restartable: bool | None = None
    preemptible: bool | None = None
    time: Annotated[str, BeforeValidator(_duration)] | None = None
    signal: str | None = None
    recovery: Annotated[Recovery, AnyCase] | None = None
    warm_spares: bool | None = None
    degradable: bool | None = None
    tensor_parallel: Whole | None = None
    retries: Whole | None = None
    chdir: ConfigPath | None = None
    image: str | None = None
    output: str | None = None
    env: dict[str, Text] = {}  # noqa: RUF012 (pydantic copies it)

    def check(self, path: Path) -> None:
        """What `job submit` would refuse, whatever flags supplied the keys that are missing."""
        from nvl.options.checks import check_spec

        # A missing key gets the value that suits the others best, not the flag's default.
        spec = JobSpec(
            name="job" if self.name is None else self.name,
            user="",
            nodes=(self.slice or 1) if self.nodes is None else self.nodes,
            command=("true",) if self.command is None else (*self.command,),
            slice_size=self.slice,
            spares=self.spares,
            priority=self.priority or 0,
            retries=self.retries or 0,
            directory="/",
            environment=self.env,
            time_limit_seconds=durations.seconds(self.time) if self.time else None,
            warning_signal=self.signal or "",
            recovery=self.recovery or Recovery.IN_PLACE,
            degradable=self.degradable is not False,
            tensor_parallel=self.tensor_parallel,
            warm_spares=bool(self.warm_spares),
            image=self.image or "",
            output_pattern=self.output or "",
        )
        try:
            check_spec(spec)
        except BadOption as error:
            raise BadInput(f"{path}: {error}") from None


_PARAMETERS = {"slice": "slice_size", "time": "time_limit", "output": "output_file"}


def use_as_defaults(context: typer.Context, path: Path | None) -> None:
    """So that flags overrule it. Its `env` goes in `context.meta`, since flags add to that."""
    if path is not None:
        given = load_config(path, JobFile).model_dump(exclude_none=True, mode="json")
        context.meta["env"] = given.pop("env")
        context.default_map = {_PARAMETERS.get(key, key): value for key, value in given.items()}
