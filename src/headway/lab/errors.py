"""Mistakes in what the lab was asked to do, as opposed to errors inside the user's own code."""

import sys
from collections.abc import Mapping
from difflib import get_close_matches
from importlib.util import find_spec

from headway.rules import Number


class LabError(ValueError):
    """One line that names the cause. The command line prints it with no traceback."""


def look_up[T](kind: str, name: str, known: Mapping[str, T]) -> T:
    """`known[name]`, or an error that suggests what was meant."""
    if name in known:
        return known[name]
    close = get_close_matches(name.lower(), known, n=1)
    hint = f"did you mean {close[0]!r}? " if close else ""
    raise LabError(f"unknown {kind} {name!r}; {hint}Known: {', '.join(known) or 'none'}")


def check_count(name: str, value: object, low: int, high: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not low <= value <= high:
        raise LabError(f"{name} must be a whole number from {low} to {high:,}, got {value!r}")


def check_number(name: str, value: object, interval: str) -> None:
    try:
        Number(interval).read(name, value, [])
    except ValueError as error:
        raise LabError(str(error)) from None


def check_extra() -> None:
    modules = (
        "cloudpickle", "huggingface_hub", "loky", "matplotlib", "msgspec", "PIL",
        "platformdirs", "pyarrow", "rich", "scipy", "sklearn", "tqdm",
    )  # fmt: skip
    if missing := [name for name in modules if not find_spec(name)]:
        raise LabError(f"{missing[0]} is missing; run: pip install 'headway[lab]'")


def check_ray() -> None:
    if find_spec("ray"):
        return
    if sys.version_info >= (3, 15):
        raise LabError("Ray has no build for Python 3.15; use Python 3.14, or --workers")
    raise LabError("running on Ray needs its extra: pip install 'headway[ray]'")
