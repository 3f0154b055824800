"""Torch's groups and state, and how a message names a parameter in them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

type Group = dict[str, Any]
type State = dict[Tensor, dict[str, Any]]

# The keys of a group that hold a list with an entry for each parameter.
BY_PARAMETER = "params", "param_names", "reasons", "format_1_places"


def names_in(group: Group) -> Sequence[str]:
    """Its parameters' names, or none if a wrapper has left them out of step with the parameters."""
    names: Sequence[str] = group.get("param_names", ())
    return names if len(names) == len(group["params"]) else ()


def is_vector(param: Tensor) -> bool:
    """Such as a gain or a bias, even if it is shaped for broadcasting."""
    return param.ndim < 2 or param.numel() in param.shape


def name_of(param: Tensor | None, groups: Sequence[Group]) -> str:
    """By its name, if the optimizer was given names, and otherwise by its place."""
    for index, group in enumerate(groups):
        for at, candidate in enumerate(group["params"]):
            if candidate is param:
                if names := names_in(group):
                    return f"parameter {names[at]!r}"
                return f"parameter {at} of group {index}"
    return "a parameter"
