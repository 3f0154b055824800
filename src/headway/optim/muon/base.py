"""What Muon and MuonT share: taking a model, checking its groups, and saying what went where."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from headway.optim.base import Options, RuleOptimizer
from headway.optim.checkpoint import program_for
from headway.optim.muon import format1, keys
from headway.optim.muon.groups import muon_groups
from headway.optim.step.groups import BY_PARAMETER, Group, name_of, names_in
from headway.rules.trace.settings import NON_NEGATIVE

_ONE_MATRIX = {"stacked": False, "blocks": 1, "transposed": False, "decay_vectors": True}


class MuonOptions(Options, total=False):
    """Those of every optimizer, and defaults for the keys that describe a group's tensors."""

    stacked: bool
    blocks: int | Sequence[int]
    transposed: bool
    decay_vectors: bool


class MuonBase(RuleOptimizer):
    """Orthogonalizes the matrices of hidden layers, and gives the rest a form of AdamW."""

    adamw_lr: float | Tensor | None = None

    def __init__(
        self,
        params: nn.Module | ParamsT,
        settings: dict[str, Any],
        adamw_lr: float | Tensor | None,
        **options: Unpack[MuonOptions],
    ) -> None:
        if adamw_lr is not None:
            NON_NEGATIVE.read("adamw_lr", adamw_lr, [])
        self.adamw_lr = adamw_lr
        if isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList):
            if settings["orthogonalize"] is not None:
                raise ValueError(
                    "orthogonalize is for bare parameters; to change what a model's get, pass "
                    "headway.muon_groups(model, exclude=..., include=...)"
                )
            params = muon_groups(params)
        rest: dict[str, Any] = dict(options)
        layout = {key: rest.pop(key, default) for key, default in _ONE_MATRIX.items()}
        super().__init__(params, settings | layout, **rest)

    def explain(self) -> str:
        """A table of which parameters get which update, and why. Like layers share a line."""
        rows = Counter(row for group in self.param_groups for row in self._rows(group))
        table = [("Parameter", "Count", "Shape", "Update", "Why")]
        table += [(name, str(count), *rest) for (name, *rest), count in rows.items()]  # type: ignore[misc]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, or raise ValueError if a setting is out of range or would be ignored."""
        if not isinstance(param_group, dict):
            return super().add_param_group(param_group)  # which has torch's error
        keys.translate(param_group, self.defaults)
        keys.check(param_group, self.rule.settings, self.rule.name)
        is_adamw = (self.defaults | param_group)["orthogonalize"] is False
        if is_adamw and self.adamw_lr is not None:
            param_group.setdefault("lr", self.adamw_lr)
        self._name_like_the_others(param_group)
        super().add_param_group(param_group)
        try:
            self._check_shapes(param_group)
        except ValueError:
            self.param_groups.pop()
            raise
        return None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As for `RuleOptimizer`, but named parameters move to the checkpoint's groups."""
        before = self.param_groups

        def regroup(_: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
            saved: Any = checkpoint.get("param_groups")
            if not _are_groups(saved):
                return checkpoint  # which the base class refuses
            if format1.is_format_1(saved) and self.rule.name == "MuonT":
                saved = format1.migrated(saved, before)
            self.param_groups = _grouped_like(saved, before)
            return checkpoint | {"param_groups": saved}

        try:
            with self.register_load_state_dict_pre_hook(regroup):
                super().load_state_dict(state_dict)
        except ValueError:
            self.param_groups = before
            raise

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"adamw_lr": self.adamw_lr}

    def _update(self) -> None:
        for group in self.param_groups:  # a loop that warms the momentum up adds its key later
            keys.check(group, self.rule.settings, self.rule.name)
        super()._update()

    def _refusal(self, param: Tensor) -> str | None:
        """Why a parameter cannot be taken from a group that has no word on `orthogonalize`."""
        raise NotImplementedError

    def _check_shapes(self, group: Group) -> None:
        for param in group["params"]:
            try:
                if group["orthogonalize"] is None and (reason := self._refusal(param)):
                    name = self.rule.name
                    raise ValueError(
                        f"{reason}; pass the model itself, as in {name}(model), or else say "
                        "orthogonalize=True or False, for all the parameters or in each group"
                    )
                if not is_lazy(param) and (stages := program_for(param, self.rule, group).stages):
                    stages.recipe.pieces_of(param.shape)
            except ValueError as error:
                raise ValueError(f"{name_of(param, self.param_groups)} {error}") from None

    def _name_like_the_others(self, group: Group) -> None:
        """Torch wants names in all groups or in none, and `muon_groups` gives them unasked."""
        if not self.param_groups or isinstance(params := group.get("params", set()), set):
            return
        group["params"] = params = [params] if isinstance(params, Tensor) else list(params)
        if "param_names" not in self.param_groups[0]:
            group.pop("param_names", None)
        elif not any(isinstance(item, tuple) for item in params):
            index = len(self.param_groups)
            group.setdefault("param_names", [f"group{index}.{at}" for at in range(len(params))])

    def _rows(self, group: Group) -> Iterator[tuple[str, ...]]:
        params, reasons = group["params"], group.get("reasons", ())
        for at, param in enumerate(params):
            name = names[at] if (names := names_in(group)) else "(unnamed)"
            update, reason = self.rule.name.replace("Muon", "AdamW"), "its group says so"
            if is_lazy(param):
                update, reason = "none yet", "it is lazy"
            elif not param.requires_grad:
                update, reason = "none", "it is frozen"
            else:
                if stages := program_for(param, self.rule, group).stages:
                    update = self.rule.name + f", in blocks={group['blocks']}" * (
                        stages.recipe.blocks != 1
                    )
                elif group["orthogonalize"] is not False:
                    reason = "it is no matrix"
                reason = reasons[at] if len(reasons) == len(params) else reason
            shape = "?" if is_lazy(param) else " × ".join(map(str, param.shape))
            yield re.sub(r"(?<=\.)\d+(?=\.)", "*", name), shape, update, reason


def _are_groups(saved: Any) -> Any:
    return isinstance(saved, Sequence) and all(
        isinstance(x, Mapping) and isinstance(x.get("params"), Sequence) for x in saved
    )


def _grouped_like(saved: Sequence[Group], groups: list[Group]) -> list[Group]:
    """The optimizer's parameters in the saved groups, if both name the same ones."""
    ours, theirs = ([names_in(group) for group in each] for each in (groups, saved))
    places = {name: (x, at) for x in groups for at, name in enumerate(names_in(x))}
    is_named = len(places) == sum(len(group["params"]) for group in groups)
    if ours == theirs or not is_named or sorted(places) != sorted(x for y in theirs for x in y):
        return groups
    shared = [key for key in BY_PARAMETER if all(key in group for group in groups)]
    return [
        {key: [places[name][0][key][places[name][1]] for name in names] for key in shared}
        for names in theirs
    ]
