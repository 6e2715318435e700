"""Noticing that the files of a loaded model have been written to."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p
from pathlib import Path
from typing import BinaryIO

from paceline.errors import ModelError
from paceline.native.kernels import kernel_library
from paceline.native.library import bind_brief

_MAPS = Path("/proc/self/maps")  # only Linux has it


class OpenFiles:
    """A model's files, which stay the same whatever takes their names. Open them before loading."""

    def __init__(self, paths: Sequence[Path]) -> None:
        try:
            self.files = [path.open("rb") for path in paths]
        except OSError as error:
            raise ModelError(f"Cannot load {error.filename}: {error.strerror}.") from error
        self._versions = list(map(_version, self.files))
        self._earlier_mappings = self._mappings()
        self._read_has_failed = ctypes.c_bool()

    def guard_mappings(self) -> None:
        """Have `check` report a failed read of what libllama has mapped, in place of SIGBUS."""
        arguments = c_void_p, c_size_t, c_void_p
        guard = bind_brief("paceline_guard_mapping", None, *arguments, library=kernel_library().c)
        for begin, end in self._mappings() - self._earlier_mappings:
            guard(begin, end - begin, ctypes.byref(self._read_has_failed))

    def check(self) -> None:
        """Raise if what is read from the files may no longer be the model that was loaded."""
        for file, version in zip(self.files, self._versions, strict=True):
            if _version(file) != version:
                raise ModelError(f"{file.name} was changed while it was in use; load it again.")
        if self._read_has_failed:
            raise ModelError(f"{self.files[0].name} could not be read; load it again.")

    def close(self) -> None:
        """Call it before libllama unmaps the files."""
        release = bind_brief(
            "paceline_release_mappings", None, c_void_p, library=kernel_library().c
        )
        release(ctypes.byref(self._read_has_failed))
        for file in self.files:
            file.close()

    def _mappings(self) -> set[tuple[int, int]]:
        """The ranges of addresses at which this process has the files mapped."""
        inodes = {os.fstat(file.fileno()).st_ino for file in self.files}
        ranges = set()
        for line in _MAPS.read_bytes().splitlines() if _MAPS.exists() else ():
            addresses, _, _, _, inode, *_ = line.split()
            if int(inode) in inodes:
                begin, end = addresses.split(b"-")
                ranges.add((int(begin, 16), int(end, 16)))
        return ranges


def _version(file: BinaryIO) -> tuple[int, int]:
    """What writing to a file changes. Its ctime also follows a rename, which does no harm."""
    stat = os.fstat(file.fileno())
    return stat.st_size, stat.st_mtime_ns
