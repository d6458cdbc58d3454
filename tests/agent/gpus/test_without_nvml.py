import contextlib
import os
import subprocess

import psutil
import pytest

from tests.bench.footprint import connected_agent
from tests.support import depth
from tests.support.lab import BIN, ROOT, run
from tests.support.waiting import until


def test_nvml_is_closed_for_as_long_as_the_command_lives(tmp_path):
    depth.skip_if_fast()
    with connected_agent(tmp_path) as (process, health):
        agent, words = psutil.Process(process.pid), ["-c", tmp_path / "agent.toml", "without-nvml"]
        until(lambda: health() == "healthy")
        (first,) = agent.children()
        command = [BIN / "nvl-agent", *words, "--", "sh", "-c", "echo; read -r line"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            holder.stdout.readline()
            with contextlib.suppress(psutil.NoSuchProcess):
                assert first.status() == psutil.STATUS_ZOMBIE or not first.open_files()
            until(lambda: health() == "unknown")
            assert agent.children() == []
            holder.kill()
            until(lambda: health() == "healthy")
        run("nvl-agent", *words, "--", "sh", "-c", "exit 7", expect=7)
        assert "'nonesuch'" in run("nvl-agent", *words, "--", "nonesuch", expect=2).stderr
    run("nvl-agent", *words, "--", "true")


@pytest.mark.parametrize("status", [0, 3])
def test_the_sample_remediation_starts_again_what_it_stopped(tmp_path, status):
    stand_ins = {
        "systemctl": '[ "$1" = is-active ] || echo "$@"\n'
        'case "$*" in is-active*imex | is-active*persistenced) ;; is-active*) exit 3 ;; esac',
        "fuser": "exit 1",
        "nvidia-smi": f'echo "$@"; exit {status}',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def mend(remedy):
        variables = os.environ | {"PATH": str(tmp_path), "NVL_REMEDY": remedy}
        script = ["/bin/sh", ROOT / "systemd/mend-gpu.sh"]
        done = subprocess.run(script, env=variables, capture_output=True, text=True)
        return done.returncode, done.stdout.splitlines()

    services = ["nvidia-imex", "nvidia-persistenced"]
    stops, starts = [f"stop {s}" for s in services], [f"start {s}" for s in services[::-1]]
    assert mend("reset") == (status, [*stops, "--gpu-reset", *starts])
    assert mend("reboot") == (0, ["reboot"])
    assert mend("") == (2, [])
