"""What must outlive the store: who is revoked, and the latest turn that agents may have seen.

Each controller, leading or not, keeps a copy beside its certificate and one in its state folder.
Both only ever grow, so any copies can be merged.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import structlog
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from nvl.common.files import replace_file
from nvl.controller.store import codec
from nvl.controller.store.interface import Store, StoreError, Turn
from nvl.core.state.records import Holder

log = structlog.get_logger()

NOTES_FILE = "revocations.json"
_FOLLOW_SECONDS = 2

_Number = Annotated[int, Field(ge=0, lt=2**62)]


class _Notes(BaseModel):
    """Its fields are the stored format: add only fields that have defaults."""

    epoch: _Number = 0
    term: _Number = 0
    revoked_at: dict[str, FiniteFloat] = {}

    def __or__(self, other: "_Notes") -> "_Notes":
        pairs = sorted([*self.revoked_at.items(), *other.revoked_at.items()])
        epoch, term = max(self.epoch, other.epoch), max(self.term, other.term)
        return _Notes.model_construct(epoch=epoch, term=term, revoked_at=dict(pairs))


class StoreNotes:
    def __init__(self, certificate_folder: Path, state_folder: Path) -> None:
        self._paths = certificate_folder / NOTES_FILE, state_folder / NOTES_FILE
        self._notes = _read(self._paths[0]) | _read(self._paths[1])
        self._written: dict[Path, _Notes] = {}
        self._writing = asyncio.Lock()
        #: For `nvlctl status`.
        self.problem = ""

    @property
    def revoked_at(self) -> dict[str, float]:
        return self._notes.revoked_at

    def latest_turn(self) -> Turn:
        return Turn(self._notes.epoch, self._notes.term)

    def add(self, holders: Iterable[Holder], turn: Turn | None = None) -> None:
        revoked = {h.identity: h.revoked_at for h in holders if h.revoked_at}
        epoch, term = turn or Turn()
        self._notes |= _Notes.model_construct(epoch=epoch, term=term, revoked_at=revoked)

    async def save(self) -> None:
        async with self._writing:
            if due := [path for path in self._paths if self._written.get(path) != self._notes]:
                await asyncio.to_thread(self._write, due, self._notes)

    async def follow(self, store: Store) -> NoReturn:
        """Any standby may be the first to lead once the store is lost."""
        while True:
            turn, records = await store.peek(codec.key(Holder, "").rstrip("/"))
            with contextlib.suppress(StoreError):
                if turn.term:
                    self.add(await asyncio.to_thread(codec.decode_all, Holder, records), turn)
            if self._notes.term:
                await self.save()
            await asyncio.sleep(_FOLLOW_SECONDS)

    def _write(self, paths: Sequence[Path], notes: _Notes) -> None:
        problem = ""
        for path in paths:
            try:
                # Controllers may share the folder of their certificate.
                whole = (notes | _read(path)).model_dump_json(indent=1)
                replace_file(path, whole.encode(), durable=True)
                self._written[path] = notes
            except OSError as error:
                if notes.revoked_at and path == self._paths[0]:
                    problem = (
                        f"cannot write {path} ({error.strerror}), so revocations would be lost "
                        "with the state folder; let the controller write there"
                    )
        self.problem = problem


def _read(path: Path) -> _Notes:
    """One that is damaged is made again from the store and the other copy."""
    try:
        return _Notes.model_validate_json(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        return _Notes()
    except (OSError, UnicodeError, ValidationError) as error:
        log.warning("revocations_unreadable", file=str(path), cause=str(error)[:300])
        return _Notes()
