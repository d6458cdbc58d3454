"""Recognising a repeated call, which a client sends when a leader dies before answering."""

import hashlib
import secrets
from contextvars import ContextVar

from nvl.core.state.inputs import CallersSeen, Input, Once, ReportFinding, Submit

#: Of the call that this task serves: its caller, and the id that is the same in each attempt.
call = ContextVar("call", default="")


def unique(purpose: str) -> bytes:
    """32 bytes that nobody else can guess, and that are the same in each attempt."""
    return hashlib.sha256(f"{purpose} {call.get() or secrets.token_hex()}".encode()).digest()


def receipt(kind: type[Input]) -> str:
    return unique(kind.__name__)[:8].hex()


def once(item: Input) -> Input:
    """A call has one input of each kind, but for those that are harmless to repeat."""
    is_harmless = isinstance(item, Submit | CallersSeen | ReportFinding)
    return Once(receipt(type(item)), item) if call.get() and not is_harmless else item
