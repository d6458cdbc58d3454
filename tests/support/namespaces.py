"""Running one test in network and mount namespaces of its own."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support import depth
from tests.support.programs import missing, need

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
#: For root. Other users exist there, and every process ends when the first one does.
UNSHARE_AS_ROOT = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
# The shell stays, to reap the orphans.
UNSHARE_AS_ROOT += ["bash", "-c", '"$@"; exit', "-"]
_INSIDE = "NVL_TEST_IS_ISOLATED"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def raise_loopback():
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def need_namespaces():
    depth.skip_if_fast()
    need("unshare")
    # Some systems let a user make a namespace, and then do nothing in it.
    trial = [*UNSHARE, need("mount"), "-t", "tmpfs", "tmpfs", "/tmp"]
    if subprocess.run(trial, capture_output=True).returncode:
        missing("this machine does not let us make namespaces")


def ran_isolated(request, unshare=UNSHARE):
    """Outside, runs the calling test again inside and returns True. Inside, returns False.

    A test that is skipped inside is skipped outside too.
    """
    if _INSIDE in os.environ:
        raise_loopback()
        return False
    need_namespaces()
    folder = request.getfixturevalue("tmp_path")
    report = folder / "inside.xml"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += [f"--basetemp={folder / 'inside'}", f"--junit-xml={report}", request.node.nodeid]
    done = subprocess.run(
        [*unshare, *command],
        cwd=request.config.rootpath,
        env=os.environ | {_INSIDE: "1", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (case,) = ElementTree.parse(report).iter("testcase")
    if (skipped := case.find("skipped")) is not None:
        pytest.skip(skipped.get("message"))
    return True
