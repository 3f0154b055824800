"""Torch's groups and state, and how a message names a parameter in them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

type Group = dict[str, Any]
type State = dict[Tensor, dict[str, Any]]


def name_of(param: Tensor | None, groups: Sequence[Group]) -> str:
    """By its name, if the optimizer was given names, and otherwise by its place."""
    for index, group in enumerate(groups):
        for at, candidate in enumerate(group["params"]):
            if candidate is param:
                names = group.get("param_names", ())
                if len(names) == len(group["params"]):
                    return f"parameter {names[at]!r}"
                return f"parameter {at} of group {index}"
    return "a parameter"
