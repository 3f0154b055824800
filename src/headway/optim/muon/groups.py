"""Sorts a model's parameters into the groups that Muon and MuonT take."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from headway.optim.muon.format1 import places_in
from headway.optim.muon.roles import Role, is_convolution, roles_of
from headway.optim.step.groups import Group

type Part = nn.Module | Tensor | str

_MATRICES, _REST = {"orthogonalize": True}, {"orthogonalize": False, "decay_vectors": False}


def muon_groups(
    model: nn.Module,
    exclude: Iterable[Part] | Part = (),
    *,
    include: Iterable[Part] | Part = (),
    split: Mapping[Part, int | Sequence[int]] | None = None,
) -> list[Group]:
    """The groups that `Muon(model)` and `MuonT(model)` make, for you to adjust.

    The first holds the hidden layers' matrices, and the second everything that gets Adam. Stacks of
    experts and split matrices follow in groups of their own, and an empty group is left out.

    Examples:
        >>> sizes = {"qkv": (8, 24), "out": (8, 8), "head": (8, 2)}
        >>> model = torch.nn.ModuleDict({x: torch.nn.Linear(*sizes[x], bias=False) for x in sizes})
        >>> [group["param_names"] for group in headway.muon_groups(model, split={"qkv": 3})]
        [['out.weight'], ['head.weight'], ['qkv.weight']]

    Args:
        model: It can be sharded, or on the meta device.
        exclude: What must get Adam: modules, parameters, or the names of either. A name can leave
            out its first parts, as "mlp.gate" does for every layer's, and can have wildcards.
        include: Likewise, matrices that must be orthogonalized.
        split: For fused matrices, the number of equal blocks among their outputs, or the sizes of
            the blocks. Each is orthogonalized by itself.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups takes the model itself, not a {type(model).__name__}")
    if any(getattr(param, "_fsdp_flattened", False) for param in model.parameters()):
        raise RuntimeError(
            "FSDP1 gives each rank only flat slices, and a slice cannot be orthogonalized; use "
            "AdamWT, or shard with torch.distributed.fsdp.fully_shard"
        )
    roles, excluded = roles_of(model), _find(model, exclude, "exclude")
    owners: dict[Tensor, nn.Module] = {
        x: module for module in model.modules() for x in module.parameters(recurse=False)
    }
    for param in _find(model, include, "include"):
        if roles[param] is not Role.VECTOR and not roles[param].is_orthogonalized:
            is_stack = param.ndim == 3 and not is_convolution(owners[param])
            roles[param] = Role.STACK if is_stack else Role.INCLUDED
    roles |= dict.fromkeys(excluded, Role.EXCLUDED)
    blocks = _blocks(model, split or {}, roles)

    groups: dict[Any, Group] = {(*x.items(),): {} for x in (_MATRICES, _REST)}
    places = places_in(model, excluded)
    for name, param in model.named_parameters():
        settings: Group = dict(_MATRICES if roles[param].is_orthogonalized else _REST)
        if roles[param] is Role.STACK:
            settings["stacked"] = True
        if param in blocks:
            settings |= {
                "blocks": blocks[param],
                "transposed": _is_transposed(owners[param], param),
            }
        (group := groups.setdefault((*settings.items(),), {})).update(settings)
        own = {"params": param, "param_names": name, "reasons": roles[param].value}
        for key, value in (own | {"format_1_places": places[param]}).items():
            group.setdefault(key, []).append(value)
    return [group for group in groups.values() if group]


def _blocks(
    model: nn.Module, split: Mapping[Part, int | Sequence[int]], roles: Mapping[Tensor, Role]
) -> dict[Tensor, Any]:
    blocks: dict[Tensor, Any] = {}
    for part, sizes in split.items():
        if not (found := [x for x in _find(model, part, "split") if roles[x].is_orthogonalized]):
            raise ValueError(f"cannot split {_label(part)}: nothing in it is orthogonalized")
        blocks |= dict.fromkeys(found, tuple(sizes) if isinstance(sizes, Sequence) else sizes)
    return blocks


def _is_transposed(owner: nn.Module, fused: Tensor) -> bool:
    """Whether its outputs are its last dimension, as in GPT-2's layers and in some experts."""
    if is_convolution(owner):
        return False
    if isinstance(owner, nn.Linear | nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase):
        return False
    rows, columns = fused.shape[-2:]
    # Where one matrix fuses what another reads, only its inputs are a width of both.
    shared = {
        x
        for other in owner.parameters()
        if other is not fused and other.ndim == fused.ndim
        for x in other.shape[-2:]
    }
    return rows in shared if (rows in shared) != (columns in shared) else columns > rows


def _find(model: nn.Module, parts: Iterable[Part] | Part, verb: str) -> list[Tensor]:
    """The parameters in them. A whole name is taken as it is, and any other as a pattern."""
    known: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    known |= dict(model.named_parameters(remove_duplicate=False))
    params: list[Tensor] = []
    for part in [parts] if isinstance(parts, nn.Module | Tensor | str) else parts:
        if not isinstance(part, str):
            found = [x for x in known.values() if x is part]
        elif part in known:
            found = [known[part]]
        else:
            found = [x for name, x in known.items() if fnmatchcase(f".{name}", f"*.{part}")]
        if not found:
            raise ValueError(
                f"cannot {verb} {_label(part)}: it is no module or parameter of the model"
            )
        for x in found:
            params += x.parameters() if isinstance(x, nn.Module) else [x]
    return params


def _label(part: Part) -> str:
    return repr(part) if isinstance(part, str) else f"this {type(part).__name__}"
