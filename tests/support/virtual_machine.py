"""A machine with a kernel and a systemd of its own, under QEMU's emulation and with no network."""

import base64
import contextlib
import subprocess

from tests.support.programs import need

_SHELL = """
stty raw -echo
echo ready
while read -r script; do
  bash -ec "$(echo "$script" | base64 -d)" < /dev/null > /run/said 2>&1
  echo "$? $(base64 -w0 /run/said)"
done
"""
_UNIT = """
[Service]
Environment=HOME=/root
ExecStart=/bin/sh /test-shell
StandardInput=tty
StandardOutput=tty
TTYPath=/dev/ttyS1
"""


class VirtualMachine:
    def __init__(self, qemu):
        self._qemu = qemu
        while b"ready" not in (line := qemu.stdout.readline()):
            assert line, "the machine did not boot"

    def run(self, script):
        self._qemu.stdin.write(base64.b64encode(script.encode()) + b"\n")
        self._qemu.stdin.flush()
        status, _, said = self._qemu.stdout.readline().partition(b" ")
        text = base64.b64decode(said).decode().strip()
        assert status == b"0", text
        return text

    def show(self, unit, name):
        return self.run(f"systemctl show --value --property={name} {unit}")


@contextlib.contextmanager
def booted(root, *kernel_words):
    """`root` is a Debian system with a kernel. The disk and the console's log are put beside it."""
    (root / "test-shell").write_text(_SHELL)
    (root / "etc/systemd/system/test-shell.service").write_text(_UNIT)
    disk = root.with_name("disk")
    subprocess.run([need("mke2fs"), "-qFt", "ext4", "-d", root, disk, "2G"], check=True)
    words = ["root=/dev/vda", "rw", "console=ttyS0", "systemd.wants=test-shell.service"]
    # An emulated processor is slow.
    words += ["mitigations=off", "systemd.default_timeout_start_sec=900"]
    command = [need("qemu-system-x86_64"), "-accel", "tcg", "-cpu", "Nehalem", "-m", "2G"]
    command += ["-nodefaults", "-display", "none", "-nic", "none", "-no-reboot"]
    command += ["-kernel", root / "vmlinuz", "-initrd", root / "initrd.img"]
    command += ["-append", " ".join([*words, *kernel_words])]
    command += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
    command += ["-serial", f"file:{root.with_name('console')}", "-serial", "stdio"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as qemu:
        try:
            yield VirtualMachine(qemu)
        finally:
            qemu.kill()
