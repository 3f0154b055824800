"""Keeps compiled code in the user's cache folder. Whatever goes wrong there only costs time."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

LIMIT = 32 << 20  # bytes in all; a kernel takes about 10 kB
_DIGEST = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    with suppress(OSError):
        if (folder := _folder()) and _is_private(path := folder / key):
            content = path.read_bytes()
            if content[:_DIGEST] == _digest(key, content[_DIGEST:]):
                return content[_DIGEST:]
    return None


def write(key: str, code: bytes) -> None:
    """The file appears whole, so that other processes can write and read it at the same time."""
    with suppress(OSError):
        if folder := _folder():
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(_digest(key, code) + code)
            Path(file.name).replace(folder / key)
            _trim(folder)


def _folder() -> Path | None:
    """Its files are run as code, so it serves only if nobody else can write there."""
    if os.environ.get("HEADWAY_KERNEL_CACHE", "").lower() in ("0", "off", "false", "no"):
        return None
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    if not root.is_absolute():  # as for a user with no home
        return None
    (folder := root / "headway" / "kernels").mkdir(0o700, parents=True, exist_ok=True)
    return folder if _is_private(folder) else None


def _is_private(path: Path) -> bool:
    """Windows has no owners of this kind, and keeps a home folder private by itself."""
    status = path.lstat()
    return os.name == "nt" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _trim(folder: Path) -> None:
    """The oldest files go first."""
    files, total = {path: path.lstat() for path in folder.iterdir()}, 0
    for path in sorted(files, key=lambda x: -files[x].st_mtime_ns):
        if (total := total + files[path].st_size) > LIMIT:
            path.unlink(missing_ok=True)
