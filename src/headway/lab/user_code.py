"""Finds the workload or contender that `train.py:name` stands for."""

import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle

from headway.lab.errors import LabError, look_up

T = TypeVar("T")


def is_reference(text: str) -> bool:
    return ":" in text or text.endswith(".py")


def find(reference: str, kind: type[T]) -> T:
    """The `kind` that the file defines or a function there returns. One alone needs no name."""
    file, _, name = (reference, "", "") if reference.endswith(".py") else reference.rpartition(":")
    names = _run(Path(file).expanduser().resolve())
    candidates = {key: value for key, value in names.items() if isinstance(value, kind)}
    if not name and len(candidates) != 1:
        raise LabError(
            f"{file} has {len(candidates)} {kind.__name__}s; name one, as in {file}:NAME"
        )
    name = name or next(iter(candidates))
    found = (
        names[name] if name in names else look_up(f"{kind.__name__} in {file}", name, candidates)
    )
    found = found() if callable(found) and not isinstance(found, type) else found
    if not isinstance(found, kind):
        given = "class" if isinstance(found, type) else type(found).__name__
        raise LabError(f"{reference} gives a {given}, not a headway.lab.{kind.__name__}")
    return found


@cache
def _run(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise LabError(f"there is no file {path}")
    sys.path.insert(0, str(path.parent))  # as `python train.py` does, for its neighbours
    # A DataLoader's workers can send back a class only if its module can be found by name.
    name = re.sub(r"\W", "_", f"_user_{path.stem}")
    while name in sys.modules:
        name += "_"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    cloudpickle.register_pickle_by_value(module)  # so that other machines need no such file
    return vars(module)
