"""The experiments of "AdamT: A Stochastic Optimization with Trend Correction Scheme"."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import nn

import headway
from headway.lab.define.contenders import Contender
from headway.lab.define.space import Range
from headway.lab.define.workload import Workload
from headway.lab.papers import regret
from headway.lab.papers.claims import Lower
from headway.lab.papers.design import SMOKE, Budget, Experiment, curve, difference
from headway.lab.zoo import generative, models
from headway.lab.zoo.datasets import CIFAR_10, FASHION_MNIST, SVHN, ImageSet, Source
from headway.lab.zoo.images import image_workload


def _classify(
    kind: ImageSet, model: Callable[[], nn.Module], source: Source, budget: Budget
) -> Workload:
    return image_workload(source, kind, model, budget.length, budget.images)


def _svhn(dropout: float, source: Source, budget: Budget) -> Workload:
    model = partial(models.mlp, 1024, 1400, 1400, 10, dropout=dropout)
    kind = CIFAR_10 if source.stand_in else SVHN
    workload = image_workload(source, kind, model, budget.length, budget.images, grey=True)
    return (
        replace(workload, name=f"(grey CIFAR-10 standing in for SVHN) {workload.name}")
        if source.stand_in
        else workload
    )


def _experiment(
    title: str,
    parts: Mapping[str, Callable[[Source, Budget], Workload]],
    lr: Range,
    cpu: Budget,
    shows_difference: bool = False,
    better_on_test: tuple[str, ...] | None = None,
) -> Experiment:
    """The paper tunes lr and φ, at constant lr and default betas. It names no number of epochs."""
    phi = Range(0.1, 0.9, "linear", default=0.5)
    paper = partial(Lower, contender="adamt-paper", rivals=("adam",))
    ours = partial(Lower, contender="adamt", rivals=("adam", "nadam"))
    return Experiment(
        title,
        parts,
        contenders=[
            Contender("adam", torch.optim.Adam, {"lr": lr, "fused": True}),
            Contender("nadam", torch.optim.NAdam, {"lr": lr, "foreach": True}),
            Contender(
                "adamt-paper", headway.AdamT, {"lr": lr, "phis": (phi, phi), "trend_floor": False}
            ),
            Contender("adamt", headway.AdamT, {"lr": lr}),
        ],
        budgets={"smoke": SMOKE, "cpu": cpu, "full": Budget(100, 63, 5, "grid", evaluations=100)},
        claims=[
            paper("Lower training loss early on", key="train/loss", at=0.2),
            paper("Lower training loss at the end", key="train/loss"),
            paper("Lower test loss", key="test/loss", parts=better_on_test),
            ours("Not the paper's: lower training loss with our defaults", key="train/loss"),
        ],
        panels=[
            (difference if shows_difference else curve)(key) for key in ("train/loss", "test/loss")
        ],
    )


def _online(name: str, **settings: bool) -> Contender:
    beta1, gamma1, phi1, beta2 = regret.ADAMT.values()
    rates = {"betas": (beta1, beta2), "gammas": (gamma1, beta2), "phis": (phi1, 0.5)}
    return Contender(
        name,
        headway.AdamT,
        {"lr": [regret.RATE], **rates, "projection": headway.Box(-1, 1), **settings},
    )


_THEOREM = regret.Theorem(regret.adamt_bound, ("adamt-paper", "adamt", "adamt-amsgrad"))

EXPERIMENTS = {
    "adamt-logreg": _experiment(
        "§4.1: logistic regression on Fashion-MNIST",
        {"logreg": partial(_classify, FASHION_MNIST, partial(models.mlp, 784, 10))},
        Range(1e-4, 1e-2),
        Budget(20, trials=16, seeds=8),
        shows_difference=True,
    ),
    "adamt-mlp": _experiment(
        "§4.2: a 1400-1400 network on grey SVHN, with and without dropout",
        {"plain": partial(_svhn, 0.0), "dropout": partial(_svhn, 0.5)},
        Range(3e-5, 3e-3),
        Budget(2, trials=4, seeds=4, evaluations=5),
        better_on_test=("dropout",),
    ),
    "adamt-cnn": _experiment(
        "§4.3: c64-c64-fc600 on CIFAR-10",
        {"cnn": partial(_classify, CIFAR_10, models.small_cnn)},
        Range(1e-4, 1e-2),
        Budget(3, trials=4, seeds=4, images=20_000, evaluations=5),
    ),
    "adamt-vae": _experiment(
        "§4.4: a variational autoencoder on MNIST, whose loss is −ELBO",
        {"vae": lambda source, budget: generative.vae(source, budget.length, budget.images)},
        Range(3e-4, 1e-2),
        Budget(4, trials=8, seeds=5, evaluations=10),
        shows_difference=True,
    ),
    "adamt-regret": Experiment(
        "Theorem 3.1: regret with steps of η/√t",
        {"coin-flips": regret.coin_flips, "counter-example": regret.counter_example},
        contenders=[
            _online("adam", trend=False),
            _online("adamt-paper", trend_floor=False),
            _online("adamt"),
            _online("adamt-amsgrad", amsgrad=True),
        ],
        budgets=regret.BUDGETS,
        claims=[_THEOREM],
        panels=[_THEOREM.draw],
    ),
}
