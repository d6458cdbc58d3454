"""Slips that people make at the command line, on a simulated cluster."""

import json
import os

import pytest


@pytest.mark.parametrize(
    "line",
    [
        "backup",
        "support-bundle",
        "top --svg",
        "fabric heatmap --svg",
        "plan capacity --racks 2 --svg",
    ],
)
def test_a_command_replaces_an_empty_file_and_its_own(lab, tmp_path, line):
    (path := tmp_path / "nightly").touch()
    for _ in range(2):
        os.utime(path, (0, 0))
        lab.nvlctl(*line.split(), path)
        assert path.stat().st_mtime > 0
        assert path.stat().st_size > 0


def test_a_job_that_is_cancelled_at_once_is_a_failure(lab):
    lab.submit("first", 1)
    lab.nvlctl("job", "cancel", "first")
    for flags in ([], ["--dry-run"]):
        assert "cancelled" in lab.submit("second", 1, "--after=first", *flags, expect=1).stdout


def test_a_service_that_is_taken_for_a_job_is_named(lab):
    lab.nvlctl("service", "submit", "--name=chat", "--nodes=1", "--replicas=0", "true")
    for command in ("logs", "show", "cancel"):
        assert "nvlctl service show chat" in lab.nvlctl("job", command, "chat", expect=1).stderr
    lab.nvlctl("service", "stop", "chat")


def test_the_format_counts_before_a_subcommand_too(lab):
    early = lab.nvlctl("topology", "-o", "json", "export").stdout
    assert json.loads(early) == lab.json("topology", "export")
