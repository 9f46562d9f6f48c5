"""Compiled objects on disk. The cache only ever saves time: any doubt about an entry is a miss."""

import hashlib
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from .. import system

MAX_BYTES = 128 << 20
_unchecked = [MAX_BYTES]  # bytes that this process has written since it looked


def folder() -> Path:
    if chosen := os.environ.get("TILEMUL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    with system.NO_FORK:
        import platformdirs

    return platformdirs.user_cache_path("tilemul", appauthor=False)


def fetch(key: str) -> bytes | None:
    with suppress(OSError):
        path = _path(key)
        if not system.is_private(path.parent.stat()):
            return None
        with path.open("rb") as file:
            if system.is_private(os.fstat(file.fileno())):
                seal, code = file.read(hashlib.sha256().digest_size), file.read()
                return code if seal == _seal(key, code) else None
    return None


def keep(key: str, code: bytes) -> None:
    with suppress(OSError):
        path = _path(key)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not system.is_private(path.parent.stat()):
            return
        _make_room(path.parent, len(code))
        # On Windows, mkstemp would try names for hours in a folder that this user may not write.
        draft = path.with_name(os.urandom(8).hex())
        try:
            with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.write(_seal(key, code) + code)
            os.replace(draft, path)  # so that a reader sees all of an entry or none
        finally:
            draft.unlink(missing_ok=True)


def _make_room(cache: Path, size: int) -> None:
    """Looks at the folder at first, and after each eighth of the limit. The oldest entries go."""
    _unchecked[0] += max(size, 4096)
    if _unchecked[0] < MAX_BYTES // 8:
        return
    _unchecked[0] = total = 0
    found = []
    for path in cache.glob("?" * 40 + ".kernel"):
        with suppress(OSError):  # another process may be doing the same
            found.append((path.stat().st_mtime, max(path.stat().st_size, 4096), path))
    for _, length, path in sorted(found, reverse=True):
        if (total := total + length) > MAX_BYTES * 3 // 4:
            with suppress(OSError):  # nor will Windows remove what is being read
                path.unlink()


def _path(key: str) -> Path:
    return folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.kernel"


def _seal(key: str, code: bytes) -> bytes:
    """Covers the key too, so that a sound entry under another's name is refused."""
    return hashlib.sha256(key.encode() + code).digest()
