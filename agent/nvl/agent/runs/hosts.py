"""The hosts of `nvlctl run` that are connected to this agent, and handing a run to one.

A host is its user's own process, inside the outside scheduler's job. It gets two descriptors and
a few variables, and is trusted with nothing else.
"""

import contextlib
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from nvl.agent.runs.supervisor import EXIT_FILE_BYTES
from nvl.agent.runs.supervisor_spec import SupervisorSpec

#: In the folder of a run that a host supervises.
HOSTED_FILE = "hosted"


@dataclass(frozen=True)
class Host:
    job_id: str
    uid: int
    connection: socket.socket
    #: It is no child of the agent.
    process = None

    def start_run(self, spec: SupervisorSpec, control: int) -> None:
        folder, main = Path(spec["folder"]), spec["main"]
        (folder / HOSTED_FILE).touch()
        for path in main.get("chown_paths", ()):
            with contextlib.suppress(OSError):
                os.chown(path, self.uid, -1)
        order = {"environment": main["environment"], "grace_seconds": main["grace_seconds"]}
        with open(folder / "exit", "wb", buffering=0) as exit_file:
            exit_file.write(b" " * EXIT_FILE_BYTES)
            # Whatever the host writes there counts against its user's quota.
            with contextlib.suppress(OSError):
                os.fchown(exit_file.fileno(), self.uid, -1)
            # If the host has just gone, the run ends as one whose supervisor was killed.
            with contextlib.suppress(OSError):
                message = json.dumps(order).encode()
                socket.send_fds(self.connection, [message], [control, exit_file.fileno()])
