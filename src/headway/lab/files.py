"""Writes a file so that it appears whole or not at all, and reads one that may be damaged."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from headway.lab.errors import LabError


@contextmanager
def writing_whole(path: Path) -> Iterator[BinaryIO]:
    """A kill can leave a hidden file beside `path`, but never a part of `path` itself."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_json[T](path: Path, kind: type[T], remedy: str) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except OSError as error:
        raise LabError(f"cannot read {path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise LabError(f"{path} is damaged ({error}); {remedy}") from None
