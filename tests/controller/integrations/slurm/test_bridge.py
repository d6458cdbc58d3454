from tests.support.lab import is_running
from tests.support.waiting import eventually

NODE = "r1-n01"


async def test_an_absent_or_hung_scontrol_delays_no_swap_and_is_tried_again(rig):
    table = {"bin_dir": ".", "nvlctl_racks": ["r1"], "poll_seconds": 0.1, "timeout_seconds": 0.2}
    await rig.start([2, 1], slurm=table)
    await eventually(lambda: "set slurm.bin_dir" in str(rig.integrations.problems))
    (script := rig.folder / "draft").write_text(
        f"#!/bin/sh\necho $$ >> {rig.folder}/pids\nexec sleep 600\n"
    )
    script.chmod(0o755)
    script.rename(rig.folder / "scontrol")
    (rig.folder / "squeue").symlink_to("scontrol")
    await eventually(lambda: "gave no answer in 0.2 s" in str(rig.integrations.problems))

    await rig.stop()
    (pids := rig.folder / "pids").write_text("")
    await rig.start(slurm=table | {"timeout_seconds": 3600})
    await eventually(lambda: pids.read_text().count("\n") == 2)
    hung = [*map(int, pids.read_text().split())]
    await rig.submit("train", 1)
    await rig.fail(NODE)
    assert rig.told("member_swapped")
    assert all(map(is_running, hung))
    await rig.stop()
    await eventually(lambda: not any(map(is_running, hung)))
