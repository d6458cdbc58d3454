"""Inference services, on a simulated cluster."""

import json
import sys

from tests.support import inference
from tests.support.waiting import until

#: Only the path that it is started with succeeds.
SMALL_SERVER = """
import http.server, os, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(200 if self.path == "/" + sys.argv[1] else 503)
http.server.HTTPServer(("127.0.0.1", int(os.environ["NVL_SERVICE_PORT"])), Handler).serve_forever()
"""


def ready(lab, name):
    return [
        replica for replica in lab.json("service", "show", name)["replicas"] if replica["ready"]
    ]


def test_a_real_server_loses_only_the_requests_of_the_replica_that_fails(start_lab):
    lab = start_lab(2)
    flags = "--name=chat", "--replicas=3", "--nodes=3", "--ready-path=/health", "--wait"
    lab.nvlctl(
        "service", "submit", *flags, *inference.flags(lab.folder), "--", *inference.command("one")
    )
    first, second, _ = replicas = ready(lab, "chat")
    assert len({replica["rack"] for replica in replicas}) == 2

    with inference.Caller(lab.config, "chat") as caller:

        def await_answers():
            """From each of three replicas."""
            since = len(caller.requests)
            until(lambda: len({at for _, at, alias in caller.requests[since:] if alias}) >= 3)

        await_answers()
        # The server still passes its probe when a worker is gone.
        lab.inject(first["nodes"][2], "--power-off")
        until(lambda: first["endpoint"] not in caller.endpoints)
        lab.nvlctl("node", "down", first["nodes"][2], "--reason=no power")
        until(lambda: len(ready(lab, "chat")) == 3)
        await_answers()
        recovered = len(caller.requests)

        lab.nvlctl("node", "drain", second["nodes"][1], "--reason=fan", "--evict")
        assert second["job"] not in [replica["job"] for replica in ready(lab, "chat")]
        lab.nvlctl("service", "update", "chat", "--wait", "--", *inference.command("two"))
        updated = len(caller.requests)
        await_answers()
        lab.nvlctl("service", "stop", "chat")

    lost = [(number, at) for number, (_, at, alias) in enumerate(caller.requests) if not alias]
    print(f"{len(lost)} of {len(caller.requests)} requests were lost")
    assert all(number < recovered and at == first["endpoint"] for number, at in lost)
    assert {alias for *_, alias in caller.requests[updated:]} == {"two"}


def test_a_service_is_its_users_and_an_update_that_is_never_ready_stops(start_lab):
    lab = start_lab(1)
    ben = lab.config_for("user", "ben")
    flags = "--name=echo", "--nodes=1", "--ready-path=/good", "--linger=0s"
    command = "--", sys.executable, "-c", SMALL_SERVER
    dry_run = lab.nvlctl("service", "submit", *flags, "--dry-run", "-o", "json", *command, "good")
    preview = json.loads(dry_run.stdout)
    assert [replica["job"] for replica in preview["replicas"]] == ["echo.1"]
    assert lab.json("service", "list") == []
    lab.nvlctl("service", "submit", *flags, *command, "good")
    lab.nvlctl("service", "scale", "echo", "2", "--wait")
    before = lab.json("service", "endpoints", "echo")
    assert len(before) == 2

    assert lab.json("service", "show", "echo", config=ben)["command"] == []
    for change in (["stop", "echo"], ["scale", "echo", "0"], ["update", "echo", "--", "true"]):
        assert "belongs to" in lab.nvlctl("service", *change, config=ben, expect=1).stderr
    sam = lab.config_for("operator", "sam")
    assert "only they" in lab.nvlctl("service", "update", "echo", config=sam, expect=1).stderr

    update = "service", "update", "echo", "--ready-timeout=2s", "--wait", *command, "bad"
    assert "echo.3" in lab.nvlctl(*update, expect=1).stderr
    assert ("ServiceUnready", "echo") in lab.firing()
    lab.nvlctl("sim", "restart", "controller")
    lab.nvlctl("sim", "restart", "agents")
    assert lab.json("service", "endpoints", "echo") == before
    lab.nvlctl("service", "update", "echo", "--ready-timeout=1h", *command, "worse")
    until(lambda: "HTTP status 503" in lab.nvlctl("service", "show", "echo").stdout)
    assert lab.json("service", "stop", "echo", "--wait", config=sam)["replicas"] == []
