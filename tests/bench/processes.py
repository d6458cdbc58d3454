"""What a command costs, from its start to its exit."""

import os
import subprocess
import time

import psutil


def run_measured(command, stdout=subprocess.DEVNULL):
    """Returns its seconds of CPU, its peak resident bytes and its exit status."""
    with subprocess.Popen(command, stdout=stdout) as process:
        # The kernel's own peak would count this process's memory, from before the exec.
        peak, watched = 0, psutil.Process(process.pid)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, watched.memory_info().rss)
            time.sleep(0.02)
    return ended[2].ru_utime + ended[2].ru_stime, peak, os.waitstatus_to_exitcode(ended[1])
