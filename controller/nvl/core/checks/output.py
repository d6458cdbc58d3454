"""Reading how a trial has ended from its nodes' exits."""

import math
import signal
from collections.abc import Sequence

from nvl.core.state.checks import Check, Ending, Trial
from nvl.core.state.node import Exit
from nvl.core.state.words import in_words

#: The check's own word that it could not test anything, and a shell's for a missing program.
_CANNOT_TEST = (125, 126, 127)
_DIGEST = "digest:"
_MAX_LAST_LINES = 400
_NO_NUMBER = "printed no usable number as its last line"


def take_exits(check: Check, trial: Trial, exits: Sequence[Exit | None]) -> None:
    """`exits` are in rank order. The first bad one ends the trial: the rest may wait for ever."""
    bad = [
        (end, name) for end, name in zip(exits, trial.nodes, strict=True) if end and end.status != 0
    ]
    if bad:
        end, name = min(bad, key=lambda pair: (not _is_broken(pair[0]), pair[0].at))
        trial.ending, trial.cause = _ending(check, end)
        trial.cause += f" on {name}" * (len(exits) > 1)
        trial.last_lines = end.last_lines[-_MAX_LAST_LINES:]
    elif all(exits) and (first := exits[0]):
        _read(check, trial, first.last_lines)


def require_values(trials: Sequence[Trial]) -> None:
    """Where most print a number, one that does not may have printed a warning after a low one."""
    completed = [trial for trial in trials if trial.ending is Ending.COMPLETED]
    lacking = [trial for trial in completed if trial.value is None]
    for trial in lacking if 2 * len(lacking) <= len(completed) else ():
        trial.ending, trial.cause = Ending.BROKEN, _NO_NUMBER


def _is_broken(end: Exit) -> bool:
    return end.not_started or end.status in _CANNOT_TEST or end.exceeded is not None


def _ending(check: Check, end: Exit) -> tuple[Ending, str]:
    if end.status is None:
        return Ending.BROKEN, "was cut short"
    if end.exceeded:
        return Ending.BROKEN, f"exceeded its limit on {end.exceeded}"
    if _is_broken(end):
        # The burn-in has no command here, and runs as the agent's user.
        who = f" as {check.user}" * bool(check.command)
        return Ending.BROKEN, f"could not run{who} (status {end.status})"
    if end.status == -signal.SIGALRM:
        return Ending.HUNG, f"had not ended after {in_words(check.timeout_seconds)}"
    how = f"exited with status {end.status}" if end.status > 0 else f"got signal {-end.status}"
    return Ending.FAILED, how


def _read(check: Check, trial: Trial, text: str) -> None:
    lines = [line.strip().lstrip("\ufeff") for line in text.splitlines() if line.strip()]
    digests = [line.removeprefix(_DIGEST) for line in lines[-3:] if line.startswith(_DIGEST)]
    try:
        value = float(lines[-1])
    except (IndexError, ValueError):
        value = None
    if check.needs_value if value is None else not math.isfinite(value):
        trial.ending, trial.cause = Ending.BROKEN, _NO_NUMBER
        trial.last_lines = text[-_MAX_LAST_LINES:]
        return
    trial.ending, trial.value = Ending.COMPLETED, value
    trial.digest = "".join(digests[-1:]).strip()[:128]
