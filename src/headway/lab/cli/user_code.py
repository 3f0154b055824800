"""Finds the workload or contender that `train.py:name` stands for."""

import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from headway.lab.errors import LabError, look_up


def is_reference(text: str) -> bool:
    return ":" in text or text.endswith(".py")


def find[T](reference: str, kind: type[T]) -> T:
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
    name = _module_name(path)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    cloudpickle.register_pickle_by_value(module)  # so that other machines need no such file
    return vars(module)


def _module_name(path: Path) -> str:
    """The file's own, by which a DataLoader's workers can import it, unless that is taken."""
    name = re.sub(r"\W", "_", path.stem)
    while name in sys.modules or name in sys.stdlib_module_names or _is_another(name, path):
        name += "_"
    return name


def _is_another(name: str, path: Path) -> bool:
    return (spec := find_spec(name)) is not None and spec.origin != str(path)
