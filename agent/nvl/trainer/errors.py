"""The trainer's exceptions, its messages, and its workers' exit statuses."""

import logging
import os
import sys

log = logging.getLogger("nvl.trainer")

#: After SIGUSR1. Not 0, which would tell nvlctl that the job is complete.
STOPPED_STATUS = os.EX_TEMPFAIL
#: Of a worker that asks its launcher for a new process.
RESTART_STATUS = 117


def say(text: str) -> None:
    """For what a user must see, however the script has set up logging."""
    print(f"nvl.trainer: {text}", file=sys.stderr, flush=True)


class TrainerError(Exception):
    """This process cannot go on."""


class GenerationBroken(BaseException):
    """This generation cannot go on, though the next may.

    It travels through the script's forward pass, where `except Exception` must not stop it.
    """
