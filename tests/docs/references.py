"""Writes docs/cli.md from the commands, and docs/configuration.md from the config models."""

import inspect
import re
from pathlib import Path
from typing import get_args, get_origin

from nvl.agent.config import AgentConfig
from nvl.common.client import ClientConfig
from nvl.common.sections import Section
from nvl.common.tls import TlsConfig
from nvl.controller.config.controller import ControllerConfig
from nvl.controller.config.worker import WorkerConfig
from tests.support.commands import commands

DOCS = Path(__file__).parents[2] / "docs"
FILES = [
    (
        ControllerConfig,
        "nvl-controller reads `/etc/nvlctl/controller.toml` when it starts, and again on SIGHUP, "
        "which `systemctl reload nvl-controller` sends.",
    ),
    (
        AgentConfig,
        "nvl-agent reads `/etc/nvlctl/agent.toml` when it starts. Restarting the agent does not "
        "restart any job.",
    ),
    (WorkerConfig, "nvl-telemetry reads `/etc/nvlctl/telemetry.toml` when it starts."),
    (
        ClientConfig,
        "nvlctl reads the file that `NVLCTL_CONFIG` names. Without that variable, it reads "
        "`~/.config/nvlctl/nvlctl.toml` if that exists, and otherwise `/etc/nvlctl/nvlctl.toml`. "
        "Set `NO_COLOR` to turn colours off.",
    ),
]
_CONFIGURATION = """# Configuration

<!-- `make docs` writes this from the comments in the config models. -->

Config files are TOML, and [systemd/](../systemd) has samples. A relative path starts at the config
file's folder. A command can be a string or a list of words, and is not passed through a shell.

If a file has an unknown key or a bad value, the program exits with status 2. To find such mistakes
beforehand, run `nvlctl config check FILE`.
"""
_CLI = """# Commands

<!-- `make docs` writes this from the commands' own help. -->

Every command that prints data takes `-o table|json`. Programs should read the JSON, because the
wording of tables and messages may change. NODES is a Slurm hostlist, such as `r001-n[01-04]`.

| Exit status | Meaning |
|---|---|
| 0 | The command succeeded. |
| 1 | The request was refused, or it failed. |
| 2 | The usage or the input was wrong. |
| 3 | The controller could not be reached. |
"""


def _table_of(field):
    """The model of the field's table if it is one, and whether it is a table of such tables."""
    kinds = (field.annotation, *get_args(field.annotation))
    found = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
    return found[0] if found else None, get_origin(field.annotation) is dict


def tables(model, path=(), above=None):
    yield path, model, above
    for name, field in model.model_fields.items():
        table, is_named = _table_of(field)
        if table:
            yield from tables(table, (*path, name, *["NAME"] * is_named), (model, name))


def _meaning(model, name):
    owner = next(kind for kind in model.__mro__ if name in vars(kind).get("__annotations__", ()))
    found = re.search(rf"((?:    #: .*\n)+)    {name}:", inspect.getsource(owner))
    assert found, f"{owner.__name__}.{name} needs a #: comment"
    return " ".join(line.removeprefix("    #: ") for line in found[1].splitlines())


def _default(field):
    value = field.default
    if field.is_required():
        return "required"
    if field.default_factory or value in (None, (), ""):
        return ""
    if isinstance(value, tuple):
        return "all" if len(value) > 4 else f"`{' '.join(value)}`"
    if isinstance(value, bool | str | Path):
        return f"`{str(value).lower() if isinstance(value, bool) else value}`"
    return f"{value:.3g}" if value % 1 else f"{value:.0f}"


def configuration():
    lines, has_shown_tls = [_CONFIGURATION], False
    for model, place in FILES:
        for path, table, above in tables(model):
            title = f"### `[{'.'.join(path)}]`" if path else f"## {place.split()[0]}"
            lines += [title, "", _meaning(*above) if above else place, ""]
            if table is TlsConfig and has_shown_tls:
                continue
            has_shown_tls |= table is TlsConfig
            lines += ["| Key | Default | Meaning |", "|---|---|---|"]
            for name, field in table.model_fields.items():
                if not _table_of(field)[0]:
                    lines.append(f"| `{name}` | {_default(field)} | {_meaning(table, name)} |")
            lines.append("")
    return "\n".join(lines)


def cli():
    lines = [_CLI]
    for path, command in commands():
        context = command.make_context(" ".join(path), [], resilient_parsing=True)
        records = filter(None, (each.get_help_record(context) for each in command.params))
        lines += [f"## {' '.join(path)}", "", command.help, ""]
        rows = [
            "| `{}` | {} |".format(*(text.replace("|", "\\|") for text in record))
            for record in records
            if "How to print the result" not in record[1]
        ]
        lines += ["| Argument | Meaning |", "|---|---|", *rows, ""] if rows else []
        if examples := [line.strip() for line in (command.epilog or "").splitlines()[2:]]:
            lines += ["```sh", *examples, "```", ""]
    return "\n".join(lines)


PAGES = {"cli.md": cli, "configuration.md": configuration}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (DOCS / page).write_text(write())
