"""From the leader's death, with a fault at the same moment, to the replacement's process."""

import random
import statistics
import time

from nvl.sim.hardware import Fault
from tests.bench.printing import row, scratch, verdict
from tests.support.etcd import Loopback, Quorum, etcd_cluster
from tests.support.lab import XID_79, members
from tests.support.waiting import until

_LEASE_SECONDS = 5


def report(kills=8):
    print(
        f"{kills} leaders killed, of three on three etcd members, with a {_LEASE_SECONDS} s lease"
    )
    times = []
    with (
        scratch() as folder,
        etcd_cluster(folder, [Loopback] * 3) as (_, etcd),
        Quorum(folder / "lab", [Loopback] * 3, etcd | {"lease_seconds": _LEASE_SECONDS}) as lab,
    ):
        lab.run_job("run", 8, "--spares", str(kills), "--recovery", "in-place")
        for generation in range(2, kills + 2):
            leader, victim = until(lab.leaders)[0], members(lab.job("run"))[0]
            time.sleep(3 + random.random())
            began = time.monotonic()
            leader.kill()
            lab.cluster.inject([victim], Fault(kmsg=(XID_79,)))
            lab.await_starts("run", generation, 1)
            times.append(time.monotonic() - began)
            leader.start()
            lab.await_calm()
    median = statistics.median(times)
    row("to the next swap done", f"{median:.1f} s ({min(times):.1f} to {max(times):.1f})")
    row("the slowest, in leases", verdict(max(times) / _LEASE_SECONDS, 2, "x"))
