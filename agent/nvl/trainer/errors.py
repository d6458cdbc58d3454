"""The trainer's exceptions, its logger, and the exit status of a job that was told to stop."""

import logging
import os

log = logging.getLogger("nvl.trainer")

#: After SIGUSR1. Not 0, which would tell nvlctl that the job is complete.
STOPPED_STATUS = os.EX_TEMPFAIL


class TrainerError(Exception):
    """This process cannot go on."""


class GenerationBroken(BaseException):
    """This generation cannot go on, though the next may.

    It travels through the script's forward pass, where `except Exception` must not stop it.
    """
