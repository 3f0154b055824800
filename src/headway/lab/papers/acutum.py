"""The experiments of "Acutum: When Generalization Meets Adaptability", and its future work."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

import headway
from headway.lab.define.contenders import Contender
from headway.lab.define.presets import built_in
from headway.lab.define.space import Range
from headway.lab.define.workload import Workload, error_rate
from headway.lab.papers import regret
from headway.lab.papers.claims import Lower
from headway.lab.papers.design import SMOKE, Budget, Experiment, around, curve
from headway.lab.zoo import generative, models, quick_cifar
from headway.lab.zoo.datasets import CIFAR_10, CIFAR_100, ImageSet, Source
from headway.lab.zoo.images import image_workload

type _Network = Callable[..., nn.Module]
# The paper names no depths. The full ones are in its authors' code.
_FAMILIES: dict[str, tuple[_Network, _Network]] = {
    "vgg": (models.vgg, quick_cifar.vgg),
    "resnet": (partial(models.resnet, small_images=True), quick_cifar.resnet),
    "densenet": (partial(models.densenet, (6, 12, 24, 16), growth=32), quick_cifar.densenet),
}


def _papers_schedule(progress: float) -> float:
    return float(0.1 ** int(4 * progress))  # every 50 of 200 epochs


def _cifar(kind: ImageSet, family: str, source: Source, budget: Budget) -> Workload:
    """In a run of a few epochs, the paper's schedule would stand still for the second half."""
    model = partial(_FAMILIES[family][budget.small_model], classes=kind.classes)
    batch = 256 if budget.small_model else 128
    return replace(
        image_workload(
            source, kind, model, budget.length, budget.images, batch=batch, augment=True
        ),
        metrics={"error": error_rate},
        objective="error",
        schedule="linear" if budget.small_model else _papers_schedule,
    )


def _cifar_experiment(
    title: str, kind: ImageSet, decay: Range | float, cpu: Budget, claims: list[Lower]
) -> Experiment:
    """The paper tunes lr for all, and β₂ for the adaptive ones."""
    adam: dict[str, Any] = {
        "lr": around(5e-3),
        "weight_decay": decay,
        "betas": (0.9, [0.999, 0.99]),
    }
    sgd: dict[str, Any] = {"lr": around(0.2), "weight_decay": decay}
    is_tuned, fused = isinstance(decay, Range), {"fused": True}
    decoupled = {"weight_decay": around(0.05)} if is_tuned else {}
    baseline = Contender("sgd", torch.optim.SGD, sgd | {"momentum": 0.9} | fused)
    everyone = [
        Contender("adam", torch.optim.Adam, adam | fused),
        Contender("amsgrad", torch.optim.Adam, adam | {"amsgrad": True} | fused),
        Contender("adamw", torch.optim.AdamW, adam | decoupled | fused),
        Contender("padam", headway.Padam, adam | {"lr": around(0.3)}),
        Contender("adabound", headway.AdaBound, adam),
        Contender("acutum-paper", headway.Acutum, sgd | {"lr": around(0.5), "norm": "global"}),
        baseline,
    ]

    def needed(part: str) -> list[Contender]:
        about_it = [x for x in claims if x.parts is None or part in x.parts]
        names = {name for claim in about_it for name in (claim.contender, *claim.rivals)}
        return [each for each in everyone if each.name in names]

    return Experiment(
        title,
        {family: partial(_cifar, kind, family) for family in _FAMILIES},
        contenders=needed,
        budgets={"smoke": SMOKE, "cpu": cpu, "full": Budget(200, 24, 5, evaluations=200)},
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
    margin: float,
    cpu: Budget,
    full: Budget,
) -> Experiment:
    """The paper has no protocol for these, so every optimizer gets `compare`'s whole space."""
    acutum = built_in("acutum", "acutum-paper", norm="global")
    text = f"Lower {key.replace('/', ' ')}"
    return Experiment(
        title,
        {part: workload},
        contenders=lambda _: [built_in("adamw"), built_in("sgd"), acutum],
        budgets={"smoke": SMOKE, "cpu": cpu, "full": full},
        claims=[_ahead(text, ("sgd", "adamw"), key, margin=margin, is_papers=False)],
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
        Budget(6, trials=18, seeds=10, small_model=True),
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
        around(2e-4),
        Budget(6, trials=24, seeds=10, small_model=True),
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
        0.01,
        Budget(600, trials=30, seeds=5, small_model=True),
        Budget(5000, trials=40, seeds=10, evaluations=20),
    ),
    "acutum-gan": _future_work(
        "Future work: a GAN on MNIST, judged by sliced Wasserstein distance",
        "gan",
        lambda source, budget: generative.gan(source, budget.length, budget.images),
        "test/distance",
        0.05,
        Budget(3, trials=30, seeds=10),
        Budget(100, trials=40, seeds=10, evaluations=20),
    ),
    "acutum-regret": Experiment(
        "Theorem 4.2: regret with steps of α√(d/t) and a decaying β",
        {
            "coin-flips": partial(regret.coin_flips, root_d=True),
            "counter-example": regret.counter_example,
        },
        contenders=lambda _: [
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
