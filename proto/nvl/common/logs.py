"""Structured logs on stderr: JSON under systemd or into a file, plain lines on a terminal."""

import contextlib
import logging
import sys
from typing import Annotated, Literal

import structlog
from structlog.typing import EventDict, WrappedLogger

from nvl.common.config import AnyCase
from nvl.common.text import printable

LogLevel = Annotated[Literal["debug", "info", "warning", "error"], AnyCase]


class _Stderr:
    """Drops a line that cannot be written, so that a full disk does not stop the service."""

    def msg(self, message: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(message + "\n")

    debug = info = warning = error = exception = critical = msg


def _escape(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
    return {
        key: printable(value) if isinstance(value, str) and key != "exception" else value
        for key, value in event.items()
    }


def configure_logging(level: str) -> None:
    processors: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.format_exc_info,
    ]
    if sys.stderr.isatty():
        processors += [_escape, structlog.dev.ConsoleRenderer(colors=False)]
    else:
        processors.append(structlog.processors.JSONRenderer())
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
