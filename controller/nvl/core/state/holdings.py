"""How many GPUs a job has had, and when. Its fields are the stored format."""

from dataclasses import dataclass, field

_MAX_SPANS = 32


@dataclass(frozen=True, slots=True)
class Span:
    """It lasts until the next begins."""

    since: float
    #: Those of its running members.
    gpus: float
    #: Those of its spares, lent or not, and of the slices that it holds while it waits.
    spare_gpus: float


@dataclass(slots=True)
class Holdings:
    #: Oldest first. A finished job's last has no GPUs. Empty if it has never had any.
    spans: list[Span] = field(default_factory=list)

    def note(self, at: float, gpus: int, spare_gpus: int) -> None:
        spans = self.spans
        last = spans[-1] if spans else Span(at, 0, 0)
        if (gpus, spare_gpus) == (last.gpus, last.spare_gpus):
            return
        if spans and at <= last.since:
            spans.pop()
        spans.append(Span(max(at, last.since), gpus, spare_gpus))
        if len(spans) > _MAX_SPANS:
            self._merge_shortest()

    def _merge_shortest(self) -> None:
        """Two neighbours become their mean, so the total stays exact."""
        spans = self.spans
        index = min(range(len(spans) - 2), key=lambda i: spans[i + 2].since - spans[i].since)
        first, second, following = spans[index : index + 3]
        share = (second.since - first.since) / (following.since - first.since)
        gpus = first.gpus * share + second.gpus * (1 - share)
        spare_gpus = first.spare_gpus * share + second.spare_gpus * (1 - share)
        spans[index : index + 2] = [Span(first.since, gpus, spare_gpus)]
