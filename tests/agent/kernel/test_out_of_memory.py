"""What the kernel says of a job that has run into its limits is no fault of the node."""

import pytest

from nvl.agent.kernel import xid

LINES = (
    "{} invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0",
    "CPU: 0 PID: 412 Comm: {} Not tainted 6.1.0-50-cloud-amd64 #1",
    "memory: usage 65536kB, limit 65536kB, failcnt 31",
    "[    412]  1000   412    17052    16300   172032        0             0 {}",
    "oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=/,task={},pid=412,uid=1000",
    "Memory cgroup out of memory: Killed process 412 ({}) total-vm:68208kB, anon-rss:64900kB",
    "Out of memory: Killed process 412 ({}) total-vm:68208kB, anon-rss:64900kB",
    "oom_reaper: reaped process 412 ({}), now anon-rss:0kB, file-rss:0kB, shmem-rss:0kB",
    "cgroup: fork rejected by pids controller in /system.slice/nvl-runs-1.scope/{}",
)


@pytest.mark.parametrize("name", ["python3", "EDAC MC0: UE", "EDAC MC0: CE x", "NVRM: GPU at"])
def test_no_name_of_a_process_makes_a_finding(name):
    scanner = xid.Scanner()
    assert not any(scanner.take(f"4,9,100,-;{line.format(name)}") for line in LINES)
