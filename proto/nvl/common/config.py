"""Loading TOML config files, with errors that name the file, the key and the fix."""

import difflib
import re
import tomllib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

from pydantic_core import ValidationError, core_schema

from nvl.common.errors import BadInput
from nvl.common.sections import AfterValidator, BeforeValidator, Field, Section
from nvl.common.text import read_text, shorten

MAX_CONFIG_BYTES = 1 << 20
DEFAULT_PORT, ENROLMENT_PORT = 7472, 7473
#: Follows the file's name in an error. A support bundle shows that much of it, and no more.
NOT_TOML = "not valid TOML: "

_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_][A-Za-z0-9_.-]*)(?::([0-9]{1,5}))?")


class Problem(NamedTuple):
    text: str
    #: A file could not be opened for lack of permission, so the config itself may be right.
    needs_permission: bool


class BadConfig(BadInput):
    """The message has a line for each problem."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__("\n".join(problem.text for problem in problems))
        self.problems = problems


def problems_of(error: BadInput) -> Sequence[Problem]:
    """Each thing that made `load_config` raise this error."""
    if isinstance(error, BadConfig):
        return error.problems
    return [Problem(str(error), _needs_permission(error))]


def _needs_permission(error: BaseException | None) -> bool:
    while error and not isinstance(error, PermissionError):
        error = error.__context__
    return error is not None


def _beside_config(path: Path, info: core_schema.ValidationInfo) -> Path:
    folder: Path = info.context["folder"] if info.context else Path.cwd()
    try:
        return folder / path.expanduser()
    except RuntimeError:
        raise ValueError(f"no user here has the home folder {path.parts[0][:80]}") from None


def _readable(path: Path) -> Path:
    try:
        path.open("rb").close()
    except OSError as error:
        raise ValueError(
            f"cannot read {path} ({error.strerror}); correct the path or its permissions"
        ) from None
    return path


def with_port(address: str, default: int = DEFAULT_PORT) -> str:
    found = _ADDRESS.fullmatch(address.strip())
    if not found or not 0 < int(found[2] or default) < 65536:
        raise ValueError(f"{address!r} is not an address; write HOST:PORT, such as ctl1:{default}")
    return f"{found[1]}:{found[2] or default}"


def as_list(value: Any) -> Any:
    """One string may stand for a list, with commas between its items."""
    return [item for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a number, not true or false")
    return value


#: Lets a choice among words be written in any case.
AnyCase = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
#: A relative path starts at the config file's folder.
ConfigPath = Annotated[
    Path, partial(core_schema.with_info_after_validator_function, _beside_config)
]
ReadableFile = Annotated[ConfigPath, AfterValidator(_readable)]
Address = Annotated[str, AfterValidator(lambda text: with_port(text))]
EnrolmentAddress = Annotated[str, AfterValidator(lambda text: with_port(text, ENROLMENT_PORT))]
Addresses = Annotated[
    tuple[Address, ...], BeforeValidator(as_list), Field(min_length=1, max_length=9)
]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Seconds = Annotated[Number, Field(ge=0, le=366 * 86400)]

S = TypeVar("S", bound=Section)


def load_config(path: Path, model: type[S]) -> S:
    return check_config(read_table(path), model, source=str(path), folder=path.absolute().parent)


def read_table(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_CONFIG_BYTES)
    try:
        return _parse(text)
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f'{path}: {NOT_TOML}{error}. Lines look like key = "text"') from None
    except (RecursionError, ValueError):
        raise BadInput(f"{path}: a value is too long or nested too deeply") from None


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        # Text copied from a web page has no-break spaces, which look like any other.
        return tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "))


def check_config(table: Mapping[str, Any], model: type[S], *, source: str, folder: Path) -> S:
    try:
        return model.model_validate(table, context={"folder": folder})
    except ValidationError as error:
        problems = []
        for detail in error.errors()[:10]:
            cause = detail["ctx"]["error"] if detail["type"] == "value_error" else None
            text = f"{source}: {_explain(model, detail)}"
            problems.append(Problem(text, _needs_permission(cause)))
        raise BadConfig(problems) from None


def _explain(model: type[Section], detail: Mapping[str, Any]) -> str:
    place = [str(part) for part in detail["loc"] if part != "[key]"]
    key = shorten(".".join(place), 100)
    match detail["type"]:
        case "extra_forbidden":
            return f"{key}: unknown key; {_suggest(model, place)}"
        case "missing":
            return f"{key}: missing; add this key"
        case "dict_type":
            return f"{key}: should be a table; write it as [{key}] with its keys below"
        case "tuple_type":
            return f'{key}: should be a list, such as ["a", "b"]'
        case "too_short":
            return f"{key}: has no usable item; give at least one"
        case "too_long":
            return f"{key}: has too many items; the most is {detail['ctx']['max_length']}"
        case "value_error":
            return f"{key}: {detail['ctx']['error']}" if key else str(detail["ctx"]["error"])
    rule = detail["msg"].removeprefix("Input ")
    return f"{key}: {shorten(repr(detail['input']), 60)} {rule[0].lower()}{rule[1:]}"


def _suggest(model: type[Section], place: list[str]) -> str:
    *tables, key = place
    known = _keys(model)
    # The tables of a table of tables, such as [receivers.NAME], all take the same keys.
    is_named = len(tables) > 1 and tables not in known
    siblings = [path[-1] for path in known if path[:-1] == (tables[:-1] if is_named else tables)]
    for path in () if is_named else known:
        if path[-1] == key:
            home = f"under [{'.'.join(path[:-1])}]" if path[:-1] else "above the first [table]"
            return f"move it {home}"
    if close := difflib.get_close_matches(key[:100], siblings, n=1):
        return f"did you mean {close[0]}?"
    return f"remove it, or use one of {', '.join(siblings)}" if siblings else "remove it"


def _keys(model: type[Section]) -> list[list[str]]:
    """The path of every key that the model and its tables accept."""
    paths = []
    for name, field in model.model_fields.items():
        paths.append([name])
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                paths += [[name, *path] for path in _keys(kind)]
    return paths
