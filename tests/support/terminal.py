"""A program in a real pseudo-terminal, with a test at the keyboard."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios

from tests.support.waiting import PATIENCE_SECONDS


class Terminal:
    def __init__(self, command, env):
        self._keyboard, self._device = os.openpty()
        self.resize(24, 80)
        self.usual_modes, self._unread = self.modes(), b""
        self.process = subprocess.Popen(
            command, env=env, preexec_fn=lambda: os.login_tty(self._device)
        )

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)
        os.close(self._device)

    def modes(self):
        return termios.tcgetattr(self._device)

    def resize(self, rows, columns):
        fcntl.ioctl(self._keyboard, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def expect(self, pattern):
        """Reads up to the end of the first match, and returns it."""
        while not (found := re.search(pattern.encode(), self._unread)):
            assert select.select([self._keyboard], [], [], PATIENCE_SECONDS)[0], self._unread
            self._unread += os.read(self._keyboard, 65536)
        self._unread = self._unread[found.end() :]
        return found

    def status(self):
        return self.process.wait(PATIENCE_SECONDS)
