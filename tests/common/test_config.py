import errno
import re
from pathlib import Path

import pytest

from nvl.agent.config import AgentConfig
from nvl.common.config import load_config, problems_of
from nvl.common.errors import BadInput
from nvl.controller.config.controller import ControllerConfig
from tests.support.lab import ROOT

SAMPLE = (ROOT / "systemd/controller.toml").read_text()
SAMPLES = [("controller.toml", ControllerConfig), ("agent.toml", AgentConfig)]


def load(folder, content, model=ControllerConfig):
    path = folder / "site.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path, model)


@pytest.mark.parametrize(("name", "model"), SAMPLES)
def test_a_sample_loads_as_shipped_and_with_every_line_switched_on(certified, name, model):
    text = (ROOT / "systemd" / name).read_text()
    (certified / "webhook.secret").write_text("whsec_" + "A" * 43 + "=\r\n")
    (certified / "bmc.login").write_text("monitor:secret\n")
    shipped = load(certified, text, model)
    assert shipped.tls.key == certified / name.removesuffix(".toml") / "tls.key"
    assert load(certified, re.sub(r"(?m)^#(?=\S)", "", text), model) != shipped


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("# caf\xe9\n" + text).encode("cp1252"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "  \n\n").rstrip(),
        lambda text: text.replace('mode = "observe"', 'Mode = "OBSERVE"').replace("[tls]", "[TLS]"),
        lambda text: text.replace(" = ", "\N{NO-BREAK SPACE}= "),
        lambda text: text.replace("rack_names", "rack-names"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(certified, save):
    assert load(certified, save(SAMPLE)) == load(certified, SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("#silence_seconds", "silence_secs", "silence_secs: unknown key; did you mean silence_sec"),
        ("#silence_seconds = 15", "silence_seconds = -1", "silence_seconds: -1 should be greater"),
        ("#silence_seconds = 15", "silence_seconds = nan", "silence_seconds: nan should be"),
        ("#silence_seconds = 15", "silence_seconds = true", "silence_seconds: write a number"),
        ('= "observe"', '= "on"', "mode: 'on' should be 'observe' or 'enforce'"),
        ('= "observe"', '= "observe"\nMODE = "enforce"', "MODE is set twice"),
        ('= "observe"', "= observe", r"not valid TOML: .*line \d+"),
        ("0.0.0.0:7472", "0.0.0.0:99999", "listen: .* write HOST:PORT"),
        ("[tls]", "[tls]\nlog_level = 1", r"tls.log_level: unknown key; move it above the first"),
        ("controller/tls.crt", "gone.crt", "tls.cert: cannot read .*gone.crt .*correct the path"),
        ("controller/tls.key", "agent/tls.key", "tls: key .* is not the unencrypted PEM key of"),
        ("controller/ca.crt", "site.toml", "tls: ca .* holds no PEM certificate"),
        ("#[webhook]", '[webhook]\nurl = "alerts"', "webhook.url: not a usable URL"),
        (
            "#[webhook]",
            'link_dwon = "ignore"',
            "verdicts.link_dwon: .* did you mean link_down",
        ),
        ("#[webhook]", 'xid_13 = "bad"', "verdicts.xid_13: 'bad' should be 'ignore'"),
        ('= "observe"', '= "observe"\nusers = 1', r"users: should be a table; write it as .users"),
        ('"controller/tls.crt"', "1", "tls.cert: write a path in quotes"),
        ("#[webhook]", "[etcd]\nendpoints = 1", "etcd.endpoints: should be a list"),
        ("#[webhook]", "[etcd]\nendpoints = []", "etcd.endpoints: .* give at least one"),
        ("#[webhook]", f"[etcd]\nendpoints = {['a'] * 10}", "etcd.endpoints: .* the most is 9"),
        ("#[webhook]", "[webhook]", "webhook.url: missing"),
        ("#[webhook]", "x = " + "[" * 100_000, "nested too deeply"),
        ("#[webhook]", "#" * (1 << 20), "larger than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_names_the_file_the_key_and_the_fix(certified, old, new, message):
    with pytest.raises(BadInput, match=f"site.toml.*{message}"):
        load(certified, SAMPLE.replace(old, new))


@pytest.mark.parametrize(
    ("forbidden", "expected"), [("", [False]), ("tls.key", [True, False]), ("site.toml", [True])]
)
def test_each_problem_says_whether_it_is_one_of_permission(
    certified, monkeypatch, forbidden, expected
):
    path, real_open = certified / "site.toml", Path.open
    path.write_text("no_such_key = 1\n" + SAMPLE)

    def open_unless_forbidden(file, *arguments):
        if file.name == forbidden:
            raise PermissionError(errno.EACCES, "Keine Berechtigung")
        return real_open(file, *arguments)

    # Root, who runs these tests in a container, may open any file.
    monkeypatch.setattr(Path, "open", open_unless_forbidden)
    with pytest.raises(BadInput) as raised:
        load_config(path, ControllerConfig)
    assert [problem.needs_permission for problem in problems_of(raised.value)] == expected
