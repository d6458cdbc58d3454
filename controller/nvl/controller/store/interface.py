"""What the controller asks of a store. `sqlite_store` and `etcd_store` provide it."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, NoReturn, Protocol

from nvl.common.errors import NvlError
from nvl.formats.store_version import describe_newer


class StoreError(NvlError):
    """Nothing was changed."""


class DamagedRecord(StoreError):
    def __init__(self, key: str, why: str) -> None:
        self.cause = f"the stored record {key} is {why}"
        super().__init__(
            f"{self.cause}; start the controller on an empty store, and `nvlctl restore` a backup"
        )


class Deposed(Exception):
    """This controller's term is over. A commit that raised it may or may not have been made."""


class Turn(NamedTuple):
    """Agents ignore an assignment from an earlier turn than their last."""

    epoch: int = 0
    term: int = 0

    def following(self, latest: "Turn") -> "Turn":
        """For a store whose last turn this was. It has gone back in time if `latest` is later."""
        has_gone_back = latest.epoch > self.epoch or latest.term > self.term
        epoch = after(max(self.epoch, latest.epoch)) if has_gone_back else self.epoch
        return Turn(epoch, after(max(epoch, self.term, latest.term)))


class Store(Protocol):
    @property
    def problem(self) -> str:
        """For `nvlctl status`. Empty while all is well."""

    def leading(self, on_wait: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        """Waits for this controller's turn, and says why. The rest may be called only within."""

    async def hold(self) -> NoReturn:
        """Erases what commits have replaced, and raises `Deposed` once the turn is lost."""

    def load(self) -> dict[str, bytes]:
        """Every record. Only before the term's first commit."""

    def begin_term(self) -> Turn:
        """The store's epoch, and a term that no earlier controller has used."""

    async def commit(self, records: Mapping[str, bytes | None]) -> None:
        """All or nothing. None deletes a record."""

    async def dump(self) -> dict[str, bytes]:
        """Every record, as of one moment between commits. No value is copied."""

    async def peek(self, kind: str) -> tuple[Turn, dict[str, bytes]]:
        """At any time: another leader's turn and its records of one kind, as far as known."""

    async def replace(self, records: Mapping[str, bytes]) -> None:
        """Makes these the only records, in a new epoch. No commit can follow in this term."""


def after(number: int) -> int:
    """The next term or epoch. An old copy of the store has old numbers, so the clock has a say."""
    return max(number + 1, time.time_ns() // 1000)


def difference(old: Mapping[str, bytes], new: Mapping[str, bytes]) -> dict[str, bytes | None]:
    """The commit that makes one into the other."""
    changed = {key: value for key, value in new.items() if old.get(key) != value}
    return {**dict.fromkeys(old.keys() - new.keys()), **changed}


def update(records: dict[str, bytes], commit: Mapping[str, bytes | None]) -> None:
    for key, value in commit.items():
        if value is None:
            records.pop(key, None)
        else:
            records[key] = value


def newer_format(what: object, version: int) -> StoreError:
    return StoreError(describe_newer(what, version))
