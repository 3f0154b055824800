"""Puts any of our optimizers in Transformers' `Trainer`, which is never imported here."""

from functools import partial
from typing import Any

from torch import nn

from headway.optim.base import RuleOptimizer
from headway.optim.groups import combine_groups
from headway.optim.muon.base import MuonBase
from headway.optim.muon.groups import muon_groups
from headway.optim.step.groups import Group


def use_in_trainer(
    trainer: Any, kind: type[RuleOptimizer], *, groups: Any = None, **settings: Any
) -> None:
    """Make a Transformers `Trainer` build this optimizer, from its `TrainingArguments`.

    It gets `learning_rate`, and `weight_decay` for the parameters that the trainer would decay. If
    it has Adam's settings, it also gets `adam_beta1`, `adam_beta2` and `adam_epsilon`.

    Args:
        trainer: One that has not built its optimizer yet.
        kind: The class, such as `headway.MuonT`.
        groups: A function from the model to parameter groups, such as
            `partial(headway.muon_groups, exclude="gate")`. Their own settings come first.
        **settings: Any of the optimizer's arguments that `TrainingArguments` lacks.
    """
    if not (isinstance(kind, type) and issubclass(kind, RuleOptimizer)):
        raise TypeError(f"use_in_trainer takes a class such as headway.MuonT, got {kind!r}")
    if trainer.optimizer is not None:
        raise ValueError(
            "this trainer has an optimizer already; call use_in_trainer before train()"
        )
    if trainer.args.optim_args:
        raise ValueError("optim_args would be ignored; give those settings to use_in_trainer")
    if twice := settings.keys() & _settings_from(trainer.args, kind).keys():
        raise ValueError(f"{min(twice)} comes from TrainingArguments, so set it there")
    groups = groups or (muon_groups if issubclass(kind, MuonBase) else nn.Module.named_parameters)
    build = partial(_build, trainer, kind, groups)
    # The trainer takes what is no optimizer's class for a factory's, and hands that the model.
    trainer.optimizer_cls_and_kwargs = lambda: build, settings


def _settings_from(arguments: Any, kind: type[RuleOptimizer]) -> dict[str, Any]:
    settings = {"lr": arguments.learning_rate, "weight_decay": arguments.weight_decay}
    for prefix in "", "adamw_":
        if f"{prefix}betas" in kind.rule.settings:
            settings[f"{prefix}betas"] = arguments.adam_beta1, arguments.adam_beta2
            settings[f"{prefix}eps"] = arguments.adam_epsilon
    return {name: x for name, x in settings.items() if name in kind.rule.settings}


def _build(trainer: Any, kind: Any, groups: Any, model: nn.Module, **settings: Any) -> Any:
    decayed = set(trainer.get_decay_parameter_names(model))
    trained = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    by_decay: list[Group] = [
        {"params": [item for item in trained if item[0] in decayed]},
        {"params": [item for item in trained if item[0] not in decayed], "weight_decay": 0.0},
    ]
    combined = combine_groups(groups(model), by_decay)
    for group in combined:
        group.pop("decay_vectors", None)  # the trainer has the say on what decays
    return kind(combined, **_settings_from(trainer.args, kind), **settings)
