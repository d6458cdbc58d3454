"""Jobs that wait for each other, and commands on many jobs, on a simulated cluster."""

from datetime import UTC, datetime

from tests.support.lab import USER


def test_a_pipeline_runs_in_order_and_a_failure_cancels_the_rest(lab):
    lab.submit("prepare", 1, script="until [ -e go ]; do sleep 0.05; done; echo a >> order")
    lab.submit("train", 2, "--after=prepare", script='echo "$NVL_NODES $NVL_HOSTS" >> order')
    lab.submit("test", 1, "--after=train,prepare", script="echo broken; exit 3")
    lab.submit("publish", 1, "--after=test", script="echo d >> order")
    assert lab.job("train")["phase"] == "dependent"
    assert "nobody" in lab.submit("lost", 1, "--after=nobody", expect=1).stderr
    lab.submit("empty", 1, "--after=", expect=2)
    (lab.folder / "go").touch()

    lab.nvlctl("job", "wait", "prepare", "train")
    assert "test, which failed" in lab.nvlctl("job", "wait", "publish", expect=1).stdout
    hosts = ",".join(lab.job("train")["slices"][0]["nodes"]) + " 127.0.0.1,127.0.0.1"
    assert (lab.folder / "order").read_text().splitlines() == ["a", hosts, hosts]
    assert (
        "[1] hello from 1"
        in lab.submit("talk", 2, "--wait", script="echo hello from $NODE_RANK").stdout
    )


def test_the_queue_gives_places_and_times_and_filters_choose_what_to_cancel(lab):
    ben = lab.config_for("user", "ben")
    lab.submit("all", 18, "--time=1h")
    assert "first in the queue" in lab.submit("sweep-1", 18, "--time=2h").stdout
    lab.submit("sweep-2", 9)
    lab.submit("sweep-3", 1, config=ben)
    job = lab.json("job", "show", "sweep-2")
    hours = (
        datetime.fromisoformat(job["expected_start"]) - datetime.now(UTC)
    ).total_seconds() / 3600
    assert (job["queue_position"], round(hours)) == (2, 3)

    def names(*flags):
        return [job["name"] for job in lab.json("job", *flags)]

    assert names("list", "--user=ben") == ["sweep-3"]
    assert names("list", f"--user={USER}", "--state=Pending") == ["sweep-1", "sweep-2"]
    lab.nvlctl("job", "cancel", "--name=", expect=2)
    lab.nvlctl("job", "cancel", expect=2)
    assert names("cancel", "--name=sweep-*", "--dry-run") == ["sweep-1", "sweep-2"]
    assert names("cancel", "--state=running,pending") == ["all", "sweep-1", "sweep-2"]
    assert [lab.job(name)["generation"] for name in ("sweep-1", "sweep-2")] == [0, 0]
    lab.nvlctl("job", "cancel", "all", "sweep-3", config=ben, expect=1)
    assert lab.job("sweep-3")["state"] == "cancelled"
    assert names("list", "--since=1h", "--name=sweep-*", "--user=ben") == ["sweep-3"]
