"""`nvl-prolog` and `nvl-epilog`, for slurm.conf. They fail only on an unfit node."""

import sys

from nvl.agent.outside import local_socket

_PATIENCE_SECONDS = 20


def main() -> int:
    if sys.argv[1:]:
        print("Name this program as Prolog or Epilog in slurm.conf. It takes no arguments.")
        return 0 if sys.argv[1] in ("-h", "--help") else 2
    try:
        unfit = local_socket.ask({"ask": "fitness"}, _PATIENCE_SECONDS).get("unfit")
    except OSError as error:
        print(f"nvlctl: the agent did not answer, so the node passes: {error}", file=sys.stderr)
        return 0
    if unfit:
        print(f"nvlctl: {local_socket.own_node()} is unfit: {unfit!a}", file=sys.stderr)
    return int(bool(unfit))
