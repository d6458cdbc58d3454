"""Checking that rank 0 can listen on a generation's port, and finding another if it cannot."""

import errno
import socket

from nvl.proto.v1 import control_pb2 as pb

_MOST_TRIES = 1000


def check(assignment: pb.Assignment, member: pb.Member) -> pb.PortTaken | None:
    """Call before rank 0 learns of the generation, since afterwards it has the port itself."""
    job, first = member.job, assignment.master_port_first
    count = assignment.master_port_count
    # A replica serves on the next port, which must be in the range too.
    width = 2 if job.HasField("service") else 1

    def are_free(port: int) -> bool:
        return port + width <= first + count and all(map(_is_free, range(port, port + width)))

    if (
        member.rank
        or not count
        or all(map(_is_free, range(job.master_port, job.master_port + width)))
    ):
        return None
    steps = range(1, min(count, _MOST_TRIES))
    others = (first + (job.master_port - first + step) % count for step in steps)
    if free := next(filter(are_free, others), None):
        return pb.PortTaken(job_id=job.id, generation=job.generation, free_port=free)
    return None


def _is_free(port: int) -> bool:
    """It is bound and never listened on, so no rank that is already waiting connects to it."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(("", port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
    return True
