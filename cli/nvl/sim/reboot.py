"""The maintenance action of a simulated node: `python -m nvl.sim.reboot FOLDER NODE`."""

import json
import socket
import sys
from pathlib import Path

from nvl.sim.layout import SimDir


def main() -> None:
    """As `systemctl reboot` does, it asks and does not wait."""
    folder, node = sys.argv[1:]
    with socket.socket(socket.AF_UNIX) as host, SimDir(Path(folder)).socket_path() as path:
        host.connect(path)
        host.sendall(json.dumps({"nodes": [node], "fault": {"reboot": True}}).encode())


if __name__ == "__main__":
    main()
