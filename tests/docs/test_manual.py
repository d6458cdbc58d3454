"""The manual against the product."""

import re
import shlex
import socket
import subprocess
import sys
import tomllib

import pytest
import typer.main

from nvl.cli.main import app
from tests.docs.references import DOCS, PAGES, commands
from tests.support.lab import BIN, ROOT, XID_79
from tests.support.waiting import until

MANUAL = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_the_references_are_up_to_date(page):
    assert (DOCS / page).read_text() == PAGES[page](), "run `make docs`"


@pytest.mark.parametrize("page", MANUAL, ids=lambda path: path.name)
def test_each_command_and_flag_that_is_named_exists(page):
    known = dict(commands())
    groups = {path[:n] for path in known for n in (1, 2)}
    root = {flag for each in typer.main.get_command(app).params for flag in each.opts}
    text = page.read_text().replace("\\\n", " ")
    code = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    mentions = re.findall(r"`(nvlctl\s[^`]*)`", re.sub("(?s)```.*?```", "", text))
    mentions += re.findall(r"(?m)(?:^ *|&& |\| |\$\()(nvlctl .*)", code)
    for mention in mentions:
        words = tuple(re.split(r"\s(?:--|&&|\||#)\s", mention)[0].split())
        path = next((words[:n] for n in (4, 3, 2) if words[:n] in known), None)
        flags = {found for word in words for found in re.findall(r"^\[?(--[a-z-]+)", word)}
        if path is None:
            assert tuple(word for word in words if word not in flags) in groups, mention
        options = known[path].params if path else []
        has = {flag for each in options for flag in (*each.opts, *each.secondary_opts)}
        assert flags <= has | root | {"--help", "--install-completion"}, mention


@pytest.mark.parametrize("page", MANUAL, ids=lambda path: path.name)
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_each_path_that_the_developers_pages_name_exists():
    for page in ("modules.md", "development.md"):
        for path in re.findall(r"`((?:\w+/nvl|tests)/[^` ]*)`", (DOCS / page).read_text()):
            assert (ROOT / path).exists(), path


def test_the_map_has_each_folder_of_the_source():
    text = (DOCS / "modules.md").read_text()
    mapped = set(re.findall(r"(?m)^\| `(\w+/nvl/\w+/)` \|", text))
    for package, table in re.findall(r"(?m)^\| In `(.*)` .*\n((?:\|.*\n)+)", text):
        mapped |= {package + name for name in re.findall(r"(?m)^\| `(\w+/)`", table)}
    inits = [*ROOT.glob("*/nvl/*/__init__.py"), *ROOT.glob("*/nvl/*/*/__init__.py")]
    folders = {f"{path.parent.relative_to(ROOT)}/" for path in inits}
    assert mapped == folders - {"proto/nvl/proto/v1/"}


def test_the_install_guide_has_one_script_for_each_step():
    """The test that runs those scripts takes them by position, and is skipped on most machines."""
    sections = re.split(r"(?m)^## ", (DOCS / "install.md").read_text())
    steps = [int(section[0].isdigit()) for section in sections]
    assert [section.count("```sh\n") for section in sections] == steps


def test_the_operators_table_and_the_examples_run(start_lab):
    lab = start_lab(stop_grace_seconds=0.5)
    (lab.folder / "torchrun").write_text('#!/bin/sh\necho "$NCCL_DEBUG"; exec sleep 600\n')
    (lab.folder / "torchrun").chmod(0o755)
    (lab.folder / "pretrain.toml").write_text(job_file := blocks("jobs.md", "toml")[0])
    env = {"PATH": f"{lab.folder}:{BIN}:/usr/bin:/bin", "NVLCTL_CONFIG": str(lab.config)}
    script = blocks("operate.md", "python")[0]
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    job, host = lab.job("check"), [socket.gethostname().encode()]
    assert job["reason_codes"] == ["completed"]
    assert printed.splitlines() == [job["reason"], f"0 {host}", f"1 {host}"]

    lab.nvlctl("job", "submit", "--file", "pretrain.toml", "--nodes", "2", env=env)
    log = lab.folder / "logs/pretrain.001.log"
    assert (
        until(lambda: log.exists() and log.read_text()).strip()
        == (tomllib.loads(job_file)["env"]["NCCL_DEBUG"])
    )
    lab.inject("r001-n18", "--kmsg", XID_79)
    until(lab.firing)
    (lab.folder / "dmesg").write_text(XID_79)
    values = {"NODES": "r001-n17", "NODE": "r001-n17", "RACK": "r001", "NUMBER": "1"}
    values |= {"FILE": "dmesg", "NAME": "pretrain", "2h": "0", "TIME": "1d"}
    table = re.search(r"(?m)(^\|.*\n)+", (DOCS / "operate.md").read_text())[0]
    *lines, rename, remove_node, remove_rack = re.findall(r"`nvlctl ([^`]*)`", table)
    (down,) = (line for line in lines if line.startswith("node down"))
    (rollout,) = (line for line in lines if line.startswith("maintenance start"))
    lines = [line for line in lines if line not in (down, rollout)]
    for line in lines:
        words = shlex.split(re.sub(r" \[--[^]]*\]", "", line))
        lab.nvlctl(*(values.get(word, word) for word in words))
    for line in (down, remove_node, remove_rack):
        assert lab.nvlctl(*(values.get(word, word) for word in line.split()), expect=1).stderr
    lab.nvlctl(*(values.get(word, word) for word in rename.split()))
    for line in blocks("availability.md", "sh")[0].splitlines():
        lab.nvlctl(*line.split()[1:])
    assert lab.node("r001-n01")["rack"] == "pretrain"
    values |= {"RACKS": "pretrain", "ACTION": "reboot"}
    lab.nvlctl(*(values.get(word, word) for word in rollout.split()))
