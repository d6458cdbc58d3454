"""Declaring the tables of config files, with pydantic's names and on its engine, pydantic-core.

Importing pydantic itself would add a third to the time of every `nvlctl` command. Its markers mean
nothing to a `Section`, nor do these to its models.
"""

import copy
import functools
from collections.abc import Callable, Container, Mapping
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic_core import SchemaValidator, core_schema

F = TypeVar("F", bound=Callable[..., Any])
_Schema = Any
#: Gives the schema of a value, from that of its type so far. It goes in `Annotated`.
Marker = Callable[[_Schema], _Schema]

_REQUIRED: Any = object()
_BOUNDS = {"gt", "ge", "lt", "le", "min_length", "max_length", "pattern", "strict"}


def BeforeValidator(change: Callable[[Any], Any]) -> Marker:
    """`change` gets the value as it was written. It raises ValueError to refuse it."""
    return functools.partial(core_schema.no_info_before_validator_function, change)


def AfterValidator(change: Callable[[Any], Any]) -> Marker:
    """`change` gets a value of the right type. It raises ValueError to refuse it."""
    return functools.partial(core_schema.no_info_after_validator_function, change)


class _Field:
    def __init__(self, default_factory: Callable[[], Any] | None, bounds: dict[str, Any]) -> None:
        self.default_factory, self._bounds = default_factory, bounds

    def __call__(self, schema: _Schema) -> _Schema:
        """Bounds belong to the type itself, inside any validators."""
        if "schema" in schema:
            return schema | {"schema": self(schema["schema"])}
        return schema | self._bounds


def Field(*, default_factory: Callable[[], Any] | None = None, **bounds: Any) -> Any:
    """A marker, or a key's default."""
    if unknown := bounds.keys() - _BOUNDS:
        raise TypeError(f"Field takes no {unknown.pop()}")
    return _Field(default_factory, bounds)


def model_validator(*, mode: Literal["after"]) -> Callable[[F], F]:
    """Marks a method that checks a whole table, once each of its keys is right."""

    def mark(method: F) -> F:
        vars(method)["checks_table"] = True
        return method

    return mark


class Key(NamedTuple):
    #: Its type, without the outermost markers.
    annotation: Any
    default: Any
    default_factory: Callable[[], Any] | None
    schema: _Schema

    def is_required(self) -> bool:
        return self.default is _REQUIRED and not self.default_factory


def canonical_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


@dataclass_transform(kw_only_default=True)
class Section:
    """A table of a config file. Its keys may be in any case, with `-` or `_`."""

    model_fields: ClassVar[dict[str, Key]]

    def __init_subclass__(cls) -> None:
        hints = get_type_hints(cls, include_extras=True)
        del hints["model_fields"]
        cls.model_fields = {
            name: _key(hint, getattr(cls, name, _REQUIRED)) for name, hint in hints.items()
        }

    def __init__(self, **table: Any) -> None:
        vars(self).update(vars(self.model_validate(table)))

    def __setattr__(self, name: str, _: object) -> None:
        raise AttributeError(f"{name} cannot be changed; use model_copy")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(**{vars(self)})"

    @classmethod
    def model_validate(cls, table: Mapping[str, Any], context: object = None) -> Self:
        """Raises pydantic-core's `ValidationError`, with everything that is wrong."""
        section: Self = SchemaValidator(_table(cls)).validate_python(table, context=context)
        return section

    @classmethod
    def model_construct(cls, **values: Any) -> Self:
        """With defaults for the other keys. Nothing is checked."""
        section = object.__new__(cls)
        for name, key in cls.model_fields.items():
            if name in values:
                vars(section)[name] = values[name]
            elif not key.is_required():
                make = key.default_factory
                vars(section)[name] = make() if make else copy.copy(key.default)
        return section

    def model_copy(self, *, update: Mapping[str, Any]) -> Self:
        return self.model_construct(**vars(self) | dict(update))

    def model_dump(
        self,
        *,
        include: Container[str] | None = None,
        exclude: Container[str] = (),
        exclude_none: bool = False,
    ) -> dict[str, Any]:
        """Tables inside it become dicts too."""
        return {
            name: _dumped(value)
            for name, value in vars(self).items()
            if (include is None or name in include)
            and name not in exclude
            and not (exclude_none and value is None)
        }


def _dumped(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _dumped(item) for name, item in value.items()}
    return value.model_dump() if isinstance(value, Section) else value


def _key(hint: Any, default: Any) -> Key:
    annotation = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    if isinstance(default, _Field):
        return Key(annotation, _REQUIRED, default.default_factory, default(_schema(hint)))
    return Key(annotation, default, None, _schema(hint))


def _table(model: type[Section]) -> _Schema:
    def build(table: Any, check_keys: Callable[[Any], dict[str, Any]]) -> Section:
        if isinstance(table, model):
            return table
        section = model.model_construct(**check_keys(_folded(table)))
        for owner in reversed(model.__mro__):
            for member in vars(owner).values():
                if hasattr(member, "checks_table"):
                    member(section)
        return section

    keys = {
        name: core_schema.typed_dict_field(key.schema, required=key.is_required())
        for name, key in model.model_fields.items()
    }
    return core_schema.no_info_wrap_validator_function(
        build, core_schema.typed_dict_schema(keys, extra_behavior="forbid")
    )


def _folded(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    folded: dict[str, Any] = {}
    for key, value in table.items():
        if canonical_key(key) in folded:
            raise ValueError(f"{key} is set twice; remove one")
        folded[canonical_key(key)] = value
    return folded


def _path(value: object) -> Path:
    if not isinstance(value, str | Path):
        raise ValueError('write a path in quotes, like "/var/lib/name"')
    return Path(value)


_SIMPLE: dict[object, _Schema] = {
    bool: core_schema.bool_schema(),
    int: core_schema.int_schema(),
    float: core_schema.float_schema(allow_inf_nan=False),
    str: core_schema.str_schema(),
    Path: core_schema.no_info_plain_validator_function(_path),
}


def _schema(kind: Any) -> _Schema:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return functools.reduce(lambda schema, mark: mark(schema), parts[1:], _schema(parts[0]))
    if origin in (Union, UnionType) and parts[1:] == (NoneType,):
        return core_schema.nullable_schema(_schema(parts[0]))
    if origin is tuple and parts[1:] == (...,):
        return core_schema.tuple_schema([_schema(parts[0])], variadic_item_index=0)
    if origin is dict:
        return core_schema.dict_schema(*map(_schema, parts))
    if origin is Literal:
        return core_schema.literal_schema([*parts])
    if kind in _SIMPLE:
        return _SIMPLE[kind]
    if origin is None and issubclass(kind, Enum):
        return core_schema.enum_schema(kind, [*kind], sub_type="str")
    if origin is None and issubclass(kind, Section):
        return _table(kind)
    raise TypeError(f"a key of a config file cannot have the type {kind}")
