"""The `[checks.NAME]` tables of the controller's config. docs/configuration.md is made from it."""

import dataclasses
import shlex
from typing import Annotated, Any

from nvl.common.config import AnyCase, Number, Seconds, as_list
from nvl.common.identity import NAME, NAME_RULE
from nvl.common.sections import AfterValidator, BeforeValidator, Field, Section
from nvl.core.state.checks import BURN_IN, COMMAND, Check, CheckScope, Occasion
from nvl.options.shipped_checks import SHIPPED
from nvl.options.spec import BadOption, JobSpec, check_spec

MAX_CHECKS = 16
MAX_CHECK_SECONDS = 86400
#: The checks that need no command.
BUILT_IN = {
    name: Check(
        name, each.command, CheckScope(each.scope), timeout_seconds=each.seconds, unit=each.unit
    )
    for name, each in SHIPPED.items()
} | {BURN_IN: Check(BURN_IN, (), timeout_seconds=1800)}

_USUAL = Check("", ())
_Words = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)
_Occasions = Annotated[tuple[Annotated[Occasion, AnyCase], ...], BeforeValidator(as_list)]


class CheckConfig(Section):
    #: The command, which runs once on each node of a trial. No shell reads it. A [check that comes
    #: with nvlctl](checks.md#the-checks-that-come-with-nvlctl) has defaults for this, `scope`,
    #: `timeout_seconds` and `unit`.
    command: Annotated[tuple[str, ...], _Words] | None = None
    #: What one trial runs on: a `node`, a `pair` or a `rack`. By default, a node.
    scope: Annotated[CheckScope, AnyCase] | None = None
    #: The Unix user that it runs as. `root` needs `jobs.allow_root` in the agent's config.
    user: Annotated[str, Field(pattern=NAME.pattern)] = _USUAL.user
    #: A table of variables for its environment.
    env: dict[str, str] = Field(default_factory=dict)
    #: How long one trial may take. By default, 600.
    timeout_seconds: Annotated[Seconds, Field(ge=1, le=MAX_CHECK_SECONDS)] | None = None
    #: The unit of the number that it prints. With this or `minimum`, it must print one.
    unit: Annotated[str, Field(max_length=20)] | None = None
    #: A lower number fails, whatever the other nodes give.
    minimum: Number | None = None
    #: A number fails if it is below its peers', or the node's own past, by more than this share.
    tolerance: Annotated[Number, Field(ge=0, le=1)] = _USUAL.tolerance
    #: [When it runs by itself](checks.md#when-checks-run). With `[]`, it runs only by hand.
    when: _Occasions = tuple(Occasion)
    #: The time between a node's scheduled runs.
    every_seconds: Annotated[Seconds, Field(ge=1)] = _USUAL.every_seconds
    #: Whether a new node takes no work until it has had this check.
    holds_new_nodes: bool = False

    def check(self, name: str) -> Check:
        given = self.model_dump(exclude_none=True, exclude={"env"})
        check = dataclasses.replace(BUILT_IN.get(name, Check(name, ())), **given)
        return dataclasses.replace(check, environment=dict(self.env))


def _named(tables: dict[str, CheckConfig]) -> dict[str, CheckConfig]:
    if len(tables) > MAX_CHECKS:
        raise ValueError(f"there can be up to {MAX_CHECKS} checks")
    for name, table in tables.items():
        if not NAME.fullmatch(name) or name == COMMAND:
            raise ValueError(f"{name[:80]!r} cannot be a check's name; use {NAME_RULE}")
        if name == BURN_IN and (table.command or table.scope not in (None, CheckScope.NODE)):
            raise ValueError(f"{name} runs each agent's own burn_in_command, and on one node")
        check = table.check(name)
        if not check.command and name != BURN_IN:
            raise ValueError(f"{name} has no command, and is not one of {', '.join(BUILT_IN)}")
        try:
            check_spec(JobSpec("check", "", 1, check.command or ("true",), environment=table.env))
        except BadOption as error:
            raise ValueError(f"{name}: {error}") from None
    return tables


def canonical_name(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _fold_names(tables: Any) -> Any:
    if not isinstance(tables, dict):
        return tables
    folded = {canonical_name(name): table for name, table in tables.items()}
    if len(folded) < len(tables):
        raise ValueError("two checks have the same name; rename one")
    return folded


Checks = Annotated[dict[str, CheckConfig], BeforeValidator(_fold_names), AfterValidator(_named)]
