import asyncio

from nvl.agent.runs.launch import site_command
from nvl.agent.runs.run import Run, RunRecord
from nvl.sim.processes import kill_runs
from tests.support.lab import is_running
from tests.support.waiting import eventually


async def test_a_simulated_loss_of_power_ends_a_repair_command(tmp_path):
    run, note = Run(tmp_path / "repair", RunRecord(1, "", 0, 1, "boot-1")), tmp_path / "pid"
    command = site_command(["sh", "-c", f"echo $$ > {note}; exec sleep 120"], {}, 120, 1)
    run.start(b"{}", {"folder": str(run.folder), "output_limit_bytes": 99, "main": command}, int)
    try:
        pid = int(await eventually(lambda: note.exists() and note.read_text()))
        await asyncio.to_thread(kill_runs, [tmp_path])
        assert not is_running(pid)
    finally:
        run.stop(0)
        await eventually(lambda: run.end)
