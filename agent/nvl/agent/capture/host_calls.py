"""Recording the calls that the readers make to `Sysfs` and `System`, and answering them again."""

import errno
import os
from collections.abc import Mapping, Sized
from functools import partial
from typing import Any, TypeVar

from nvl.agent.capture.model import Answer, SysfsCalls, SystemCalls
from nvl.agent.deadlines import Hung, is_overdue
from nvl.agent.host.system import Space, System
from nvl.agent.nics.sysfs import Sysfs

# Interfaces that are stacked on each other in a loop would keep the readers busy for years.
_MAX_WORK = 3_000_000

T = TypeVar("T")


class Recorder:
    """Stands in for its source, whose methods take one text or nothing."""

    def __init__(self, source: Sysfs | System) -> None:
        self._source, self.blocks = source, source.blocks
        #: By method and argument, the fields of an `Answer`.
        self.calls: dict[str, dict[str, dict[str, Any]]] = {}

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: str) -> Any:
        answers, key = self.calls.setdefault(method, {}), "".join(arguments)
        answers[key] = {"hangs": True}
        try:
            value = getattr(self._source, method)(*arguments)
        except OSError as error:
            _stop_if_overdue()
            answers[key] = {"errno": error.errno or 0}
            raise
        _stop_if_overdue()
        plain = value.decode("latin-1") if isinstance(value, bytes) else value
        answers[key] = {"value": list(plain) if isinstance(plain, tuple) else plain}
        return value


def _stop_if_overdue() -> None:
    """An answer that comes after its deadline stays recorded as a hang."""
    if is_overdue():
        raise Hung


class _Replayed:
    blocks = False
    _work = 0

    def _answer(self, answers: Mapping[str, Answer[T]], key: str, default: T | None = None) -> T:
        """What was not recorded gives the default, or else does not exist."""
        answer = answers.get(key)
        if answer and answer.hangs:
            raise Hung
        value = answer.value if answer else default
        self._work += 1
        if isinstance(value, Sized):
            self._work += len(value) // (100 if isinstance(value, str) else 1)
        if self._work > _MAX_WORK:
            raise ValueError("it describes more devices than any machine has")
        if value is None:
            number = errno.ENOENT if answer is None else answer.errno or 0
            raise OSError(number, os.strerror(number))
        return value


class ReplayedSysfs(_Replayed):
    def __init__(self, calls: SysfsCalls) -> None:
        self._calls = calls

    def read(self, path: str) -> bytes:
        return self._answer(self._calls.read, path).encode("latin-1")

    def names(self, path: str) -> list[str]:
        return self._answer(self._calls.names, path, [])

    def real_path(self, path: str) -> str:
        return self._answer(self._calls.real_path, path, f"/sys/{path}")

    def statistics(self, interface: str) -> dict[str, int]:
        return self._answer(self._calls.statistics, interface, {})

    def has_default_route(self, interface: str) -> bool:
        return self._answer(self._calls.has_default_route, interface, False)


class ReplayedSystem(_Replayed):
    def __init__(self, calls: SystemCalls) -> None:
        self._calls = calls

    def kernel(self) -> str:
        return self._answer(self._calls.kernel, "", "")

    def space(self, path: str) -> Space:
        return Space(*self._answer(self._calls.space, path))

    def real_path(self, path: str) -> str:
        return self._answer(self._calls.real_path, path, path)

    def mount_table(self) -> str:
        return self._answer(self._calls.mount_table, "", "")
