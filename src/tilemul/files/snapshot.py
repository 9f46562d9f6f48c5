"""Reading one version of files that another program may replace or rewrite meanwhile."""

import math
import os
import time
import zlib
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..core.formats import Array
from .common import BadFileError

_TICK = 2.0  # seconds: the coarsest clock that file systems stamp a write with
_PAUSES = 0.02, 0.2  # seconds that a writer may rest within a file, and between two files
_BLOCK = 1 << 24


class Snapshot:
    """Leaving the `with` block raises ValueError unless all that was read is of one version.

    The file that was read last stays open, so a lone file may be replaced without harm. Nothing
    is mapped, since reading the map of a file that has been cut short kills the process.
    """

    def __init__(self) -> None:
        self._file: FileIO | None = None
        self._stamps: dict[Path, os.stat_result] = {}
        # A second write within one tick leaves the same stamp, so fresh files are read twice.
        self._checksums: dict[Path, list[tuple[int, int, int]]] = {}
        self._is_vouched = False

    def vouch(self) -> None:
        """What is read from here on has checksums of its own, which show any mixture."""
        self._is_vouched = True

    def open(self, path: Path) -> FileIO:
        """It is valid until another file is read."""
        if self._file and self._file.name == str(path):
            return self._file
        self._close()
        self._file = FileIO(str(path))
        if path not in self._stamps:
            stamp = self._stamps[path] = os.fstat(self._file.fileno())
            if _age(stamp) < _TICK:
                self._checksums[path] = []
        self._check_stamp(path)
        return self._file

    def size(self, path: Path) -> int:
        self.open(path)
        return self._stamps[path].st_size

    def bytes(self, path: Path, offset: int, count: int) -> bytes:
        """Fewer, if the file ends before."""
        count = max(0, min(count, self.size(path) - offset))
        return self.array(path, offset, np.uint8, (count,)).tobytes()

    def blocks(self, path: Path) -> Iterator[Array]:
        for start in range(0, size := self.size(path), _BLOCK):
            yield self.array(path, start, np.uint8, (min(_BLOCK, size - start),))

    def array(self, path: Path, offset: int, dtype: Any, shape: tuple[int, ...]) -> Array:
        data = self._read(path, offset, math.prod(shape) * np.dtype(dtype).itemsize)
        if path in self._checksums and not self._is_vouched:
            self._checksums[path].append((offset, len(data), zlib.crc32(data.data)))
        return np.ndarray(shape, dtype, data)

    def _read(self, path: Path, offset: int, count: int) -> Array:
        file, data = self.open(path), np.empty(count, np.uint8)
        file.seek(offset)
        rest = data.data
        while len(rest):
            if not (done := file.readinto(rest)):
                raise _changed(path)
            rest = rest[done:]
        return data

    def _check_stamp(self, path: Path) -> None:
        then, now = self._stamps[path], os.fstat(self.open(path).fileno())
        if len({(x.st_ino, x.st_size, x.st_mtime_ns) for x in (then, now)}) > 1:
            raise _changed(path)
        # A writer may put the time of its write back, but not this one. Renaming moves it too.
        touched = path not in self._checksums and then.st_ctime_ns != now.st_ctime_ns
        if touched and then.st_nlink == now.st_nlink and _is_at(path, now):
            raise _changed(path)

    def _check(self, path: Path) -> None:
        for offset, count, checksum in self._checksums.get(path, ()):
            if zlib.crc32(self._read(path, offset, count).data) != checksum:
                raise _changed(path)
        self._check_stamp(path)

    def _wait_for_writer(self) -> None:
        """What was written a moment ago may be only half of the new version."""
        youngest = min(map(_age, self._stamps.values()), default=math.inf)
        time.sleep(max(0, _PAUSES[len(self._stamps) > 1] - max(0, youngest)))

    def _close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """A file that is being written also looks damaged, and the change is the better reason."""
        try:
            if error is None and not self._is_vouched:
                self._wait_for_writer()
            if error is None or isinstance(error, ValueError):
                for path in self._stamps:
                    self._check(path)
        finally:
            self._close()


def _age(stamp: os.stat_result) -> float:
    return (time.time_ns() - max(stamp.st_mtime_ns, stamp.st_ctime_ns)) / 1e9


def _is_at(path: Path, stamp: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), stamp)
    except FileNotFoundError:
        return False


def _changed(path: Path) -> BadFileError:
    return BadFileError(f"{str(path)!r} changed while it was read; try again once it is written")
