"""How many GPUs a job has had, and when. Its fields are the stored format."""

from dataclasses import dataclass, field, replace

_MAX_SPANS = 32
_MAX_STAYS = 64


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

    def prolong(self, until: float) -> None:
        """It was thought to have lost its GPUs, and turns out to have kept them until then."""
        if self.spans and not ((last := self.spans[-1]).gpus or last.spare_gpus):
            self.spans[-1] = replace(last, since=max(last.since, until))

    def _merge_shortest(self) -> None:
        """Two neighbours become their mean, so the total stays exact."""
        spans = self.spans
        index = min(range(len(spans) - 2), key=lambda i: spans[i + 2].since - spans[i].since)
        first, second, following = spans[index : index + 3]
        share = (second.since - first.since) / (following.since - first.since)
        gpus = first.gpus * share + second.gpus * (1 - share)
        spare_gpus = first.spare_gpus * share + second.spare_gpus * (1 - share)
        spans[index : index + 2] = [Span(first.since, gpus, spare_gpus)]


@dataclass(slots=True)
class Stay:
    """One attempt of an outside scheduler's job, which may share its nodes with others."""

    attempt: int
    since: float
    #: By node.
    gpus: dict[str, int]
    until: float | None = None


@dataclass(slots=True)
class Stays:
    #: Oldest first.
    all: list[Stay] = field(default_factory=list)

    def begin(self, attempt: int, at: float, gpus: dict[str, int]) -> None:
        """Call whenever the attempt is heard of. It may gain nodes, and be given up too soon."""
        stays = self.all
        if stays and stays[-1].attempt == attempt:
            stays[-1].gpus, stays[-1].until = stays[-1].gpus | gpus, None
            return
        if stays:
            self.end(at)
            # A requeue is dated when it is heard of, which can be after the next start.
            stays[-1].until = min(stays[-1].until or at, at)
        if len(stays) >= _MAX_STAYS:
            # The first tells this job from a later one with its id.
            stays.remove(min(stays[1:], key=lambda stay: (stay.until or at) - stay.since))
        stays.append(Stay(attempt, at, gpus))

    def end(self, at: float) -> None:
        if self.all and self.all[-1].until is None:
            self.all[-1].until = at
