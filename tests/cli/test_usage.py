"""What nvlctl does before it reaches a controller."""

import gzip
import importlib
import json
import os
import pkgutil
import pty
import shlex
import subprocess

import pytest
import typer.main
from cryptography import x509
from typer.testing import CliRunner

import nvl.cli.commands
from nvl.cli.main import app
from tests.support.commands import commands
from tests.support.free_ports import free_port
from tests.support.lab import BIN, run
from tests.support.services import write_config


@pytest.fixture
def nvlctl(certified):
    """With a config whose controller is not there."""
    config = write_config(certified, "operator", controller=f"127.0.0.1:{free_port()}")
    env = {"NVLCTL_CONFIG": str(config)}
    return lambda line, expect: run(
        "nvlctl", *shlex.split(line), expect=expect, env=env, cwd=certified
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("node drain n[4-1] --reason x", "runs backwards"),
        ("node undrain n[1-99999999]", "more than 65,536"),
        ("job submit --name ../x --nodes 1 -- true", "bad job name '../x'"),
        ("job submit --name x --nodes 0 -- true", "nodes must be from 1"),
        ("job submit --name x --nodes 99999999999999 -- true", "nodes must be from 1"),
        ("job submit --name x --nodes 32 --slice 5 -- true", "does not divide"),
        ("job submit --name x --nodes 1 --spares -1 -- true", "spares must be"),
        ("job submit --name x --nodes 1 --env =1 -- true", "KEY=VALUE"),
        ("job submit --name x --nodes 1", "no command"),
        ("job show \udcff", "not valid UTF-8"),
        ("status -o yaml", "yaml"),
        ("sim inject r001-n01", "name a fault"),
        ("sim inject r001-n01 --nic-loss nan", "from 0 to 1"),
        ("sim inject r001-n01 --silence", "not that of a simulated cluster"),
        ("sim up --racks 1 --dir new --set mdoe=observe", "did you mean mode?"),
        ("sim up --racks 1 --dir new --set observe", "KEY=VALUE"),
        ("sim up --racks 1 --dir new --webhook hook", "not a usable URL"),
        ("sim up --racks 1 --dir .", "is not the simulator's"),
        ("sim down --dir nowhere", "holds no simulated cluster"),
        ("pki issue user .. --dir pki", "cannot be a certificate's name"),
        ("pki issue user zoë --dir pki", "'zoë' cannot be a certificate's name"),
        ("pki revoke user ana,zoë", "'zoë' cannot be a certificate's name"),
        ("job cancel 'sweep-*'", "--name 'sweep-*'"),
        ("check run n1 --check nccl --chdir /tmp", "--chdir"),
        ("top --interval nan", "--interval"),
        ("pki issue user ana --dir nowhere", "holds no authority"),
    ],
    ids=ascii,
)
def test_bad_input_is_status_2_and_names_the_cause(nvlctl, line, cause):
    done = nvlctl(line, expect=2)
    assert cause in done.stderr
    assert done.stdout == ""


def test_an_absent_controller_is_status_3_in_one_line(nvlctl):
    (message,) = nvlctl("status", expect=3).stderr.splitlines()
    assert "nothing is listening there" in message


def test_pki_keeps_keys_private_and_overwrites_nothing(nvlctl, certified):
    nvlctl("pki init --dir site", expect=0)
    issued = json.loads(nvlctl("pki issue agent n[1-2] --dir site -o json", expect=0).stdout)
    assert [entry["dir"] for entry in issued] == ["site/agent/n1", "site/agent/n2"]
    keys = {path: path.read_bytes() for path in certified.glob("site/**/*.key")}
    assert [path.stat().st_mode & 0o777 for path in keys] == [0o600] * 3
    certificate = x509.load_pem_x509_certificate((certified / "site/agent/n2/tls.crt").read_bytes())
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [name.value for name in names] == ["nvlctl://agent/n2"]

    nvlctl("pki init --dir site", expect=1)
    nvlctl("pki issue agent n[0-2] --dir site", expect=1)
    assert {path: path.read_bytes() for path in certified.glob("site/**/*.key")} == keys


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("backup own/file", "file"),
        ("support-bundle own/file", "file"),
        ("plan capacity --racks 2 --svg own/file", "file"),
        ("pki issue user ana --dir pki --controller ctl1 --out own", "nvlctl.toml"),
        ("pki issue user ana --dir pki --out own", "ca.crt"),
    ],
)
@pytest.mark.parametrize(
    "content",
    [b"<svg>a year's work</svg>", gzip.compress(b"a"), b"\x1f\x8b"],
    ids=["text", "gzip", "cut"],
)
def test_no_command_replaces_a_file_of_another_kind(nvlctl, certified, line, name, content):
    (path := certified / "own" / name).parent.mkdir()
    path.write_bytes(content)
    assert f"own/{name} exists" in nvlctl(line, expect=1 if "pki" in line else 2).stderr
    assert [*path.parent.iterdir()] == [path]
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    "path", [path[1:] for path, _ in commands() if path[1] != "demo"], ids=" ".join
)
def test_each_command_has_an_example_and_takes_json(path):
    text = CliRunner().invoke(app, [*path, "--help"]).output
    assert f"nvlctl {' '.join(path)}" in text.partition("Examples:")[2]
    # These pass on another program's bytes.
    assert ("--output" in text) == (" ".join(path) not in ("run", "job exec", "job forward"))


def test_shell_completion():
    env = {"_NVLCTL_COMPLETE": "complete_bash", "COMP_WORDS": "nvlctl node d", "COMP_CWORD": "2"}
    assert run("nvlctl", env=env).stdout.split() == ["drain", "down"]


@pytest.mark.parametrize(("no_color", "styled"), [("", True), ("1", False)])
def test_a_terminal_gets_styles_unless_no_color_is_set(tmp_path, no_color, styled):
    screen, terminal = pty.openpty()
    command = [BIN / "nvlctl", "pki", "init", "--dir", tmp_path]
    subprocess.run(command, stdout=terminal, env=os.environ | {"NO_COLOR": no_color}, check=True)
    os.close(terminal)
    assert (b"\x1b[" in os.read(screen, 4096)) == styled
    os.close(screen)


def test_each_command_in_the_source_can_be_chosen():
    chosen = {command.callback.__wrapped__ for _, command in commands()}
    for found in pkgutil.iter_modules(nvl.cli.commands.__path__, "nvl.cli.commands."):
        part = getattr(importlib.import_module(found.name), "app", typer.Typer())
        assert {each.callback for each in part.registered_commands} <= chosen, found.name


def test_a_mistyped_command_gets_a_suggestion(nvlctl):
    assert "'status'" in nvlctl("stauts", expect=2).stderr
    assert "'submit'" in nvlctl("job sumbit", expect=2).stderr
