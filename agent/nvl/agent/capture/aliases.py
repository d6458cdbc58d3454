"""Random stand-ins for private values. Nothing that links them to the values is ever stored."""

import re
import secrets
import string

#: What says which kind of value follows, and stays.
_PREFIX = re.compile(r"(?:GPU-|MIG-|0[xX])?")
_SHORTEST_IDENTIFIER = 6
_TRIES = 100


class Aliases:
    def __init__(self) -> None:
        #: By a value's letters and digits in lower case, so that all its spellings agree.
        self._chosen: dict[str, str] = {}
        self._taken: set[str] = set()
        #: Values that are long enough to be recognised wherever else they stand.
        self.identifiers: set[str] = set()

    def identifier(self, value: str) -> str:
        """As `of`, for a serial number or the like."""
        bare = _split(value.strip())[1]
        if len(symbols := _symbols(bare)) >= _SHORTEST_IDENTIFIER:
            self.identifiers |= {bare, symbols}
        return self.of(value)

    def of(self, value: str) -> str:
        """It has the value's length, case and punctuation. A value of zeros is its own alias."""
        prefix, rest = _split(value)
        symbols = _symbols(rest)
        if not symbols.strip("0"):
            return value
        if symbols not in self._chosen:
            self._chosen[symbols] = self._choose(symbols)
        chosen = iter(self._chosen[symbols].upper() if rest.isupper() else self._chosen[symbols])
        return prefix + "".join(next(chosen) if _is_symbol(old) else old for old in rest)

    def _choose(self, symbols: str) -> str:
        if symbols.isascii() and symbols.isdigit():
            # It may be read as a number, which would lose a leading zero.
            alphabets = [string.digits[1:], *[string.digits] * (len(symbols) - 1)]
        elif set(symbols) <= set(string.hexdigits):
            alphabets = ["123456789abcdef", *["0123456789abcdef"] * (len(symbols) - 1)]
        else:
            alphabets = [string.digits if s.isdigit() else string.ascii_lowercase for s in symbols]
        # Very short values can use up every alias of their shape.
        for _ in range(_TRIES):
            alias = "".join(map(secrets.choice, alphabets))
            if alias != symbols and alias not in self._taken:
                break
        self._taken.add(alias)
        return alias


def _split(value: str) -> tuple[str, str]:
    rest = _PREFIX.sub("", value, count=1)
    return value[: len(value) - len(rest)], rest


def _is_symbol(character: str) -> bool:
    return character.isalnum() or not character.isascii()


def _symbols(value: str) -> str:
    return "".join(c.lower() if c.isascii() else c for c in value if _is_symbol(c))
