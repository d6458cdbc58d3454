"""The role and name of a certificate's holder, written in it as `nvlctl://ROLE/NAME`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

#: Nodes, racks and Unix users. Safe as a file name, a label and a command's argument.
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,62}")
NAME_RULE = "up to 63 letters, digits, '.', '_', '@' and '-', starting with a letter, digit or '_'"


class Role(StrEnum):
    CONTROLLER = "controller"
    AGENT = "agent"
    VIEWER = "viewer"
    USER = "user"
    OPERATOR = "operator"
    ADMIN = "admin"


_URI = re.compile(rf"nvlctl://({'|'.join(Role)})/({NAME.pattern})")


@dataclass(frozen=True)
class Identity:
    role: Role
    name: str

    @property
    def key(self) -> str:
        return f"{self.role}/{self.name}"

    @property
    def uri(self) -> str:
        return f"nvlctl://{self.key}"


def identify(alternative_names: Iterable[str]) -> Identity | None:
    """None unless the certificate names exactly one identity."""
    found = [match for name in alternative_names if (match := _URI.fullmatch(name))]
    return Identity(Role(found[0][1]), found[0][2]) if len(found) == 1 else None
