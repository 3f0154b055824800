"""The experiments of "Acutum: When Generalization Meets Adaptability", and its future work."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

import headway
from headway.lab.define.contenders import Contender
from headway.lab.define.presets import BUILT_IN
from headway.lab.define.space import Range
from headway.lab.define.workload import Workload, error_rate
from headway.lab.papers import regret
from headway.lab.papers.claims import Lower
from headway.lab.papers.design import SMOKE, Budget, Experiment, curve
from headway.lab.zoo import generative, models
from headway.lab.zoo.datasets import CIFAR_10, CIFAR_100, ImageSet, Source
from headway.lab.zoo.images import image_workload

type _Network = Callable[..., nn.Module]
# The paper names no depths. The full ones are in its authors' code.
_FAMILIES: dict[str, tuple[_Network, _Network]] = {
    "vgg": (models.vgg, partial(models.vgg, (1, 1, 2), width=16)),
    "resnet": (
        partial(models.resnet, small_images=True),
        partial(models.resnet, (1, 1, 1), width=8, small_images=True),
    ),
    "densenet": (
        partial(models.densenet, (6, 12, 24, 16), growth=32),
        partial(models.densenet, (1, 2, 2), growth=8),
    ),
}


def _cifar(kind: ImageSet, family: str, source: Source, budget: Budget) -> Workload:
    model = partial(_FAMILIES[family][budget.small_model], classes=kind.classes)
    return replace(
        image_workload(source, kind, model, budget.length, budget.images, augment=True),
        metrics={"error": error_rate},
        objective="error",
        schedule=lambda progress: 0.1 ** int(4 * progress),  # the paper's every 50 of 200 epochs
    )


def _cifar_experiment(
    title: str, kind: ImageSet, decay: Range | float, cpu: Budget, claims: list[Lower]
) -> Experiment:
    """The paper tunes lr for all, and β₂ for the adaptive ones."""
    adam: dict[str, Any] = {
        "lr": Range(3e-4, 3e-2),
        "weight_decay": decay,
        "betas": (0.9, [0.99, 0.999]),
    }
    sgd: dict[str, Any] = {"lr": Range(1e-2, 1.0), "weight_decay": decay}
    is_tuned, fused = isinstance(decay, Range), {"fused": True}
    decoupled = {"weight_decay": Range(1e-3, 1.0)} if is_tuned else {}
    baseline = Contender("sgd", torch.optim.SGD, sgd | {"momentum": 0.9} | fused)
    return Experiment(
        title,
        {family: partial(_cifar, kind, family) for family in _FAMILIES},
        contenders=[
            baseline,
            Contender("adam", torch.optim.Adam, adam | fused),
            Contender("amsgrad", torch.optim.Adam, adam | {"amsgrad": True} | fused),
            Contender("adamw", torch.optim.AdamW, adam | decoupled | fused),
            Contender("padam", headway.Padam, adam | {"lr": Range(3e-2, 3.0)}),
            Contender("adabound", headway.AdaBound, adam | {"lr": Range(1e-4, 1e-2)}),
            Contender(
                "acutum-paper", headway.Acutum, sgd | {"lr": Range(3e-2, 3.0), "norm": "global"}
            ),
            Contender("acutum", headway.Acutum, sgd | {"lr": Range(3e-2, 3.0)}),
        ],
        budgets={"smoke": SMOKE, "cpu": cpu, "full": Budget(200, 16, 3, evaluations=200)},
        claims=claims,
        panels=[curve("train/loss"), curve("test/error")],
        weight_decay_from=[
            replace(
                baseline, name=f"sgd-{value:g}", space={**baseline.space, "weight_decay": value}
            )
            for value in ([] if is_tuned else [1e-4, 5e-4, 2.5e-3])
        ],
    )


def _future_work(
    title: str,
    part: str,
    workload: Callable[[Source, Budget], Workload],
    key: str,
    cpu: Budget,
    full: Budget,
    plain_lr: Range | None = None,
) -> Experiment:
    """The paper has no protocol for these, so every optimizer gets `compare`'s whole space."""
    sgd, acutum = (
        replace(each, space={**each.space, "lr": plain_lr or each.space["lr"]})
        for each in (BUILT_IN["sgd"], BUILT_IN["acutum"])
    )
    paper = replace(acutum, name="acutum-paper", space={**acutum.space, "norm": "global"})
    return Experiment(
        title,
        {part: workload},
        contenders=[BUILT_IN["adamw"], sgd, paper, acutum],
        budgets={"smoke": SMOKE, "cpu": cpu, "full": full},
        claims=[_ahead(f"Not the paper's: lower {key.replace('/', ' ')}", ("sgd", "adamw"), key)],
        panels=[curve("train/loss"), curve(key)],
    )


def _ahead(text: str, rivals: tuple[str, ...], key: str, **details: Any) -> Lower:
    return Lower(text, "acutum-paper", rivals, key, **details)


def _online(name: str, momentum: float, decay: float | str, norm: str = "global") -> Contender:
    space = {
        "lr": [regret.ACUTUM["alpha"]],
        "momentum": momentum,
        "momentum_decay": decay,
        "norm": norm,
    }
    return Contender(name, headway.Acutum, space | {"projection": headway.Box(-1, 1)})


_ADAMS = ("adam", "amsgrad", "adamw")
_THEOREM = regret.Theorem(regret.acutum_bound, ("acutum-geometric", "acutum-harmonic"))

EXPERIMENTS = {
    "acutum-cifar100": _cifar_experiment(
        "§5.1: CIFAR-100, with SGD's best weight decay for all",
        CIFAR_100,
        0.0,
        Budget(8, trials=4, seeds=3, images=8_000, small_model=True, evaluations=8),
        [
            _ahead("Lower training loss than Adam", ("adam",), "train/loss"),
            _ahead("Training loss falls faster than SGD's", ("sgd",), "train/loss", at=0.25),
            _ahead(
                "Lower test error than all but SGD", (*_ADAMS, "padam", "adabound"), "test/error"
            ),
        ],
    ),
    "acutum-cifar10": _cifar_experiment(
        "§5.2: CIFAR-10, with each optimizer's best weight decay",
        CIFAR_10,
        Range(1e-5, 1e-2),
        Budget(8, trials=6, seeds=3, images=4_000, small_model=True, evaluations=8),
        [
            _ahead("Lower test error than Adam, AMSGrad and AdamW", _ADAMS, "test/error"),
            _ahead("Test error over 2 points below Adam's", ("adam",), "test/error", by=0.02),
            _ahead("Lower test error than SGD on VGG", ("sgd",), "test/error", parts=("vgg",)),
        ],
    ),
    "acutum-text": _future_work(
        "Future work: a character transformer on Tiny Shakespeare",
        "text",
        lambda source, budget: generative.text(source, budget.length, budget.small_model),
        "test/loss",
        Budget(1000, trials=8, seeds=4, small_model=True, evaluations=5),
        Budget(5000, trials=32, seeds=5),
    ),
    "acutum-gan": _future_work(
        "Future work: a GAN on MNIST, judged by sliced Wasserstein distance",
        "gan",
        lambda source, budget: generative.gan(source, budget.length, budget.images),
        "test/distance",
        Budget(5, trials=8, seeds=4, evaluations=5),
        Budget(100, trials=32, seeds=5),
        plain_lr=Range(3e-4, 0.3),  # with more, the game diverges
    ),
    "acutum-regret": Experiment(
        "Theorem 4.2: regret with steps of α√(d/t) and a decaying β",
        {
            "coin-flips": partial(regret.coin_flips, root_d=True),
            "counter-example": regret.counter_example,
        },
        contenders=[
            _online("sgd", 0.0, 1.0),
            _online("acutum-geometric", regret.ACUTUM["beta"], regret.ACUTUM["decay"]),
            _online("acutum-harmonic", regret.ACUTUM["beta"], "1/t"),
            _online("acutum", 1.0, 1.0, "tensor"),
        ],
        budgets=regret.BUDGETS,
        claims=[_THEOREM],
        panels=[_THEOREM.draw],
    ),
}
