"""The directory and environment that a command inherits from whoever submits it."""

import os
from pathlib import Path

from nvl.cli.render.output import note
from nvl.common.errors import BadInput
from nvl.common.text import is_utf8

# These describe the submitter's machine, and would mislead on a node.
_NOT_INHERITED = {"CUDA_VISIBLE_DEVICES", "HOSTNAME", "NOTIFY_SOCKET", "NVL_SHELL", "OLDPWD"}


def directory_of(chdir: Path | None) -> str:
    try:
        directory = os.path.abspath(chdir or ".")
    except FileNotFoundError:
        raise BadInput(
            "the working directory has been deleted; cd to another, or give --chdir a full path"
        ) from None
    if not is_utf8(directory):
        raise BadInput("the directory's name is not valid UTF-8; choose another with --chdir")
    return directory


def environment_with(additions: list[str]) -> dict[str, str]:
    environment = {}
    for key, value in os.environ.items():
        if not is_utf8(key + value):
            note(f"{key} is not valid UTF-8, so the job will not have it")
        elif key and key not in _NOT_INHERITED:
            environment[key] = value
    return environment | variables(additions)


def variables(additions: list[str]) -> dict[str, str]:
    environment = {}
    for addition in additions:
        key, equals, value = addition.partition("=")
        if not key or not (equals or key in os.environ):
            raise BadInput(f"--env {addition[:80]!r}: write it as KEY=VALUE")
        environment[key] = value if equals else os.environ[key]
        if not is_utf8(key + environment[key]):
            raise BadInput(f"--env {key[:80]}: its value is not valid UTF-8")
    return environment
