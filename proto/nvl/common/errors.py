"""Errors that reach a person as one message and an exit code, never as a traceback."""


class NvlError(Exception):
    """Refused or failed. The message says what is wrong, where, and what to do next."""

    exit_code = 1


class Denied(NvlError):
    """The caller's role does not allow it."""


class BadInput(NvlError):
    exit_code = 2


class Unreachable(NvlError):
    exit_code = 3
