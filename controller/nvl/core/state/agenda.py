"""What needs another look, now or at a set time."""

import heapq


class Agenda:
    """A set of names to review. Reviews are idempotent, so an early or extra one is harmless."""

    def __init__(self) -> None:
        self._due: dict[str, None] = {}
        self._heap: list[tuple[float, str]] = []
        self._earliest: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self._due)

    def __contains__(self, name: str) -> bool:
        return name in self._due

    def add(self, name: str) -> None:
        self._due[name] = None

    def add_at(self, name: str, serving: float) -> None:
        """Only a name's earliest time is kept: each review must ask again for what it awaits."""
        if serving < self._earliest.get(name, float("inf")):
            self._earliest[name] = serving
            heapq.heappush(self._heap, (serving, name))

    @property
    def next_at(self) -> float:
        """No later than the next review."""
        return self._heap[0][0] if self._heap else float("inf")

    def advance(self, serving: float) -> None:
        while self._heap and self._heap[0][0] <= serving:
            at, name = heapq.heappop(self._heap)
            if self._earliest.get(name) == at:
                del self._earliest[name]
                self.add(name)

    def take(self) -> list[str]:
        due, self._due = self._due, {}
        return list(due)
