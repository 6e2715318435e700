"""Runs a `paceline` command in a pseudo-terminal, and reads its screen with a terminal emulator."""

import contextlib
import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time

import pyte

_PROMPT_IS_OPEN = b"\x1b[6n"  # prompt_toolkit asks where the cursor is


class Terminal:
    """A terminal of 60 columns, with the command's history under the folder `state`."""

    def __init__(self, arguments, state, *, rows=24, program=("-m", "paceline"), **variables):
        self._terminal, child_side = pty.openpty()
        fcntl.ioctl(child_side, termios.TIOCSWINSZ, struct.pack("4H", rows, 60, 0, 0))
        self.screen = pyte.HistoryScreen(60, rows, history=100_000)
        self.screen.write_process_input = self.type
        self._emulator = pyte.ByteStream(self.screen)
        self.received = b""
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")
        }
        self.process = subprocess.Popen(
            [sys.executable, *program, *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), child_side),
            env=inherited | {"TERM": "xterm", "XDG_STATE_HOME": str(state)} | variables,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
        )
        os.close(child_side)
        self._prompts_seen = 0

    def __enter__(self):
        self.wait_for_prompt()
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._terminal)

    @property
    def rows(self):
        """The cells of each row that has scrolled off the screen or is on it."""
        on_screen = [self.screen.buffer[y] for y in range(self.screen.lines)]
        return [[row[x] for x in range(60)] for row in [*self.screen.history.top, *on_screen]]

    @property
    def text(self):
        lines = ("".join(cell.data for cell in row).rstrip() for row in self.rows)
        return "\n".join(lines).rstrip()

    def type(self, keys):
        os.write(self._terminal, keys.encode())

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline and self._read(), self.text

    def wait_for_prompt(self):
        self._prompts_seen += 1
        self.wait_until(lambda: self.received.count(_PROMPT_IS_OPEN) >= self._prompts_seen)

    def wait_for_exit(self):
        while self._read():
            pass
        return self.process.wait(60)

    def enter(self, keys):
        """Type `keys` and Enter, and return what is printed before the next prompt, in one line."""
        start = len(self.received)
        self.type(keys + "\r")
        self.wait_for_prompt()
        printed = self.received[start:].partition(b"\x1b[?2004l")[2].decode()
        return " ".join(re.sub(r"\x1b\[[\d;?]*\w", "", printed).split())

    def _read(self):
        """Take in what the command has printed. Return False once it has closed the terminal."""
        with contextlib.suppress(OSError):
            if not select.select([self._terminal], [], [], 0.05)[0]:
                return True
            if data := os.read(self._terminal, 65536):
                self.received += data
                self._emulator.feed(data)
                return True
        return False
