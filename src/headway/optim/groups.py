"""Parameter groups, in any of the forms that torch takes."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from headway.optim.step.groups import BY_PARAMETER, Group


def combine_groups(first: ParamsT, second: ParamsT) -> list[Group]:
    """Groups in which each parameter has the settings that both give it.

    Where the two disagree, `first` wins. A parameter that either leaves out is left out.

    Examples:
        >>> weight, bias = torch.nn.Linear(2, 2).parameters()
        >>> decay = [{"params": [weight]}, {"params": [bias], "weight_decay": 0.0}]
        >>> groups = headway.lab.combine_groups(decay, [{"params": [weight, bias], "eps": 0.1}])
        >>> [sorted(group) for group in groups]
        [['eps', 'params'], ['eps', 'params', 'weight_decay']]
    """
    combined, others = [], as_groups(second)
    for group in as_groups(first):
        for other in others:
            members = set(map(param_of, other["params"]))
            if shared := [x for x in map(param_of, group["params"]) if x in members]:
                combined.append(_narrowed(other, shared) | _narrowed(group, shared))
    return combined


def _narrowed(group: Group, params: list[Tensor]) -> Group:
    """To these of its parameters, in their order, and to their names and the like."""
    places = {param_of(item): at for at, item in enumerate(group["params"])}
    listed = (key for key in BY_PARAMETER if key in group)
    return group | {key: [group[key][places[param]] for param in params] for key in listed}


def as_groups(params: ParamsT) -> list[Group]:
    items: list[Any] = list(params)
    groups = items if items and isinstance(items[0], dict) else [{"params": items}]
    listed = ([x] if isinstance(x := group["params"], Tensor) else list(x) for group in groups)
    return [group | {"params": members} for group, members in zip(groups, listed, strict=True)]


def param_of(item: Tensor | tuple[str, Tensor]) -> Tensor:
    return item[1] if isinstance(item, tuple) else item
