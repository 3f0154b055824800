"""Names parameters in messages."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

type Group = dict[str, Any]


def name_of(param: Tensor, groups: Sequence[Group]) -> str:
    """By its name, if the optimizer was given names, and otherwise by its place."""
    for index, group in enumerate(groups):
        for position, candidate in enumerate(group["params"]):
            if candidate is param:
                names = group.get("param_names", ())
                if len(names) == len(group["params"]):
                    return f"parameter {names[position]!r}"
                return f"parameter {position} of group {index}"
    return "a parameter"
