"""Checks a checkpoint against an optimizer, and copies its state bit for bit."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from headway.engines.shards.wrappers import local, local_like, wrap
from headway.engines.state.creation import copy_slot, in_dtypes, step_count, whitening_for
from headway.engines.tensors.checks import MisfitError, check_slot
from headway.engines.tensors.dtypes import slot_dtypes
from headway.optim.step.config import Config
from headway.optim.step.groups import Group, State, name_of
from headway.rules.matrices.recipe import WHITENING
from headway.rules.muon import FOR_ADAM
from headway.rules.trace.program import Program
from headway.rules.trace.rule import Rule
from headway.rules.trace.settings import FLAG

_FORMATS = {"MuonT": 2}  # and 1 for the others


def stamp(rule: Rule, is_8_bit: bool = False) -> dict[str, Any]:
    """Kept in every group, since distributed checkpoints drop any other place for it."""
    version = _FORMATS.get(rule.name, 1)
    return {"algorithm": rule.name, "format_version": version, "has_8_bit_state": is_8_bit}


def check_settings(rule: Rule, group: Mapping[str, Any]) -> None:
    """Raise ValueError for a bad one, even on an accelerator, where steps take it on trust."""
    FLAG.read("capturable", group.get("capturable", False), [])
    values = {name: group.get(name) for name in rule.settings}
    rule.read(values | {name: x.cpu() for name, x in values.items() if isinstance(x, Tensor)})


def program_for(param: Tensor, rule: Rule, group: Mapping[str, Any]) -> Program:
    """The group's own, unless that orthogonalizes and the parameter is no matrix."""
    program = rule.read(group)[0]
    if program.stages and not program.stages.recipe.suits(param.shape):
        return rule.read({**group, **FOR_ADAM})[0]
    return program


def has_8_bit_state(group: Mapping[str, Any], state: Mapping[Any, Any]) -> bool:
    """Saved too, because a distributed checkpoint casts what it reads without a word."""
    values = (x for key in group["params"] for x in state.get(key, {}).values())
    return any(getattr(x, "dtype", None) == torch.int8 for x in values)


def read_state(
    checkpoint: Mapping[str, Any], config: Config, groups: Sequence[Group], current: State
) -> dict[Any, Any]:
    """Each parameter's saved state, sharing nothing with `checkpoint`; ValueError on a mismatch."""
    rule = config.rule
    saved_groups, saved_state = checkpoint.get("param_groups"), checkpoint.get("state")
    if not isinstance(saved_groups, Sequence) or not isinstance(saved_state, Mapping):
        raise ValueError("not an optimizer's checkpoint: it needs 'state' and 'param_groups'")
    if len(saved_groups) != len(groups):
        raise ValueError(
            f"the checkpoint has {len(saved_groups)} parameter groups, "
            f"but the optimizer has {len(groups)}"
        )

    for index, (saved, group) in enumerate(zip(saved_groups, groups, strict=True)):
        _check_group(saved, group, index, rule)
    claimed = {key for saved in saved_groups for key in saved["params"]}
    state: dict[Any, Any] = {}
    is_numbered = any(type(key) is int for key in saved_state)
    for key, values in saved_state.items():
        if is_numbered and isinstance(key, str) and not key.isdigit():
            state[key] = copy.deepcopy(values)  # the user's own entry, which torch keeps too
        elif not isinstance(values, Mapping):
            raise ValueError(f"the checkpoint's state for {key!r} is not a dictionary")
        elif values and key not in claimed:
            raise ValueError(f"the checkpoint has state for {key!r}, which is in no group")

    for saved, group in zip(saved_groups, groups, strict=True):
        _check_nothing_was_cast(saved, saved_state)
        for key, param in zip(saved["params"], group["params"], strict=True):
            try:
                if values := saved_state.get(key):
                    program = program_for(param, rule, saved)
                    state[param] = _copy_state(values, param, program, config.state_dtype)
            except MisfitError as misfit:
                raise ValueError(f"in the checkpoint, {name_of(param, groups)} {misfit}") from None
    _check_nothing_was_left_out(saved_groups, groups, state, current)
    return state


def _check_nothing_was_left_out(
    saved_groups: Sequence[Group], groups: Sequence[Group], read: State, current: State
) -> None:
    """For distributed checkpoints, which list parameters by name.

    Torch reads only the state that the optimizer has already, and makes none for it while any
    parameter holds a gradient.
    """
    for saved, group in zip(saved_groups, groups, strict=True):
        for key, param in zip(saved["params"], group["params"], strict=True):
            is_lacking = isinstance(key, str) and param.requires_grad and param not in read
            if is_lacking and not (current.get(param) and any(read.values())):
                raise ValueError(
                    f"the distributed checkpoint gave no state for {key!r}, as happens when the "
                    "optimizer has none to read it into; load into a new optimizer, and call "
                    "zero_grad() before get_optimizer_state_dict"
                )


def _check_group(saved: Any, group: Group, index: int, rule: Rule) -> None:
    if not isinstance(saved, Mapping) or not isinstance(saved.get("params"), Sequence):
        raise ValueError(f"group {index} of the checkpoint has no list of 'params'")
    if not all(isinstance(key, int | str) for key in saved["params"]):
        raise ValueError(
            f"the 'params' of group {index} of the checkpoint are not numbers or names"
        )
    for name, own in stamp(rule).items():
        if type(saved.get(name, own)) is not type(own):
            raise ValueError(f"group {index} of the checkpoint has {saved[name]!r} as its {name!r}")
    missing = ", ".join(name for name in (*rule.settings, "algorithm") if name not in saved)
    if "algorithm" not in saved:
        raise ValueError(
            f"the checkpoint is not from headway.{rule.name}: it lacks {missing}; "
            "load one of torch's into its own optimizer, and switch with from_torch"
        )
    if saved["algorithm"] != rule.name:
        raise ValueError(f"the checkpoint is from {saved['algorithm']}, not {rule.name}")
    if saved.get("format_version") != (version := stamp(rule)["format_version"]):
        raise ValueError(
            f"the checkpoint has format {saved.get('format_version')!r}, "
            f"but this version of headway reads format {version}; upgrade headway"
        )
    if missing:
        raise ValueError(f"group {index} of the checkpoint lacks {missing}")
    if len(saved["params"]) != len(group["params"]):
        raise ValueError(
            f"group {index} has {len(saved['params'])} parameters in the checkpoint, "
            f"but {len(group['params'])} in the optimizer"
        )
    try:
        check_settings(rule, saved)
    except ValueError as error:
        raise ValueError(f"in group {index} of the checkpoint, {error}") from None


def _check_nothing_was_cast(group: Mapping[str, Any], state: Mapping[Any, Any]) -> None:
    is_8_bit = has_8_bit_state(group, state)
    if any(map(state.get, group["params"])) and group.get("has_8_bit_state", is_8_bit) != is_8_bit:
        was, now = ("without", "with") if is_8_bit else ("with", "without")
        raise ValueError(
            f"the checkpoint was saved {was} 8-bit state, but was read into tensors {now} it; "
            "build the optimizer with the state_dtype that it was saved with"
        )


def _copy_state(
    values: Any, param: Tensor, program: Program, state_dtype: torch.dtype | None
) -> dict[str, Any]:
    recipe = program.stages.recipe if program.stages and program.stages.recipe.whiten else None
    for name in ("step", *program.slots, *[WHITENING] * bool(recipe)):
        if name not in values:
            raise MisfitError(f"has state with no {name!r}")
    for name in program.slots:
        check_slot(name, values[name], param, name in program.ratios)
    state = {"step": step_count(values["step"])}
    slots: Sequence[Tensor] = [
        copy_slot(local_like(values[name], param), local(param)) for name in program.slots
    ]
    if state_dtype:
        slots = in_dtypes(slots, program, slot_dtypes(program, param.dtype, state_dtype))
    state |= {name: wrap(slot, param) for name, slot in zip(program.slots, slots, strict=True)}
    if recipe:
        saved = values[WHITENING]
        state[WHITENING] = whitening_for(param, recipe, saved, getattr(saved, "dtype", None))
    return state | {name: copy.deepcopy(x) for name, x in values.items() if name not in state}
