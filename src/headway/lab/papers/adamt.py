"""The experiments of "AdamT: A Stochastic Optimization with Trend Correction Scheme"."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import nn

import headway
from headway.lab.define.contenders import Contender
from headway.lab.define.space import Range
from headway.lab.define.workload import TRAINING_LOSS, Workload
from headway.lab.papers import regret
from headway.lab.papers.claims import Lower
from headway.lab.papers.design import SMOKE, Budget, Experiment, around, difference
from headway.lab.zoo import generative, models
from headway.lab.zoo.datasets import CIFAR_10, FASHION_MNIST, SVHN, ImageSet, Source
from headway.lab.zoo.images import image_workload

_BETA = Range(0.5, 0.98, "momentum", 0.9, (0.0, 0.999))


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


def _for_training_loss(
    build: Callable[[Source, Budget], Workload], source: Source, budget: Budget
) -> Workload:
    return replace(build(source, budget), objective=TRAINING_LOSS, metrics={})


def _experiment(
    title: str,
    parts: Mapping[str, Callable[[Source, Budget], Workload]],
    usual_lr: float,
    cpu: Budget,
    margin: float = 0.01,
    better_on_test: tuple[str, ...] | None = None,
) -> Experiment:
    """The paper tunes lr and φ, at constant lr and default betas. It names no number of epochs."""
    lr, phi = around(usual_lr), Range(0.1, 0.9, "linear", default=0.5)
    adam = Contender("adam", torch.optim.Adam, {"lr": lr, "fused": True})
    adamt = Contender(
        "adamt-paper", headway.AdamT, {"lr": lr, "phis": (phi, phi), "trend_floor": False}
    )
    with_beta = [
        Contender(name, each.factory, {"lr": lr, "betas": (_BETA, 0.999), **each.space})
        for name, each in (("adam-beta", adam), ("adamt-beta", adamt))
    ]
    lower = partial(Lower, margin=margin)
    paper = partial(lower, contender="adamt-paper", rivals=("adam",))
    ours = partial(lower, contender="adamt-beta", rivals=("adam-beta",), is_papers=False)
    return Experiment(
        title,
        {part: partial(_for_training_loss, build) for part, build in parts.items()},
        contenders=lambda _: [adam, adamt, *with_beta],
        budgets={"smoke": SMOKE, "cpu": cpu, "full": Budget(100, 63, 5, "grid", evaluations=100)},
        claims=[
            paper("Lower training loss early on", key=TRAINING_LOSS, at=0.25),
            paper("Lower training loss at the end", key=TRAINING_LOSS),
            paper("Lower test loss", key="test/loss", parts=better_on_test),
            ours("Lower training loss with β₁ tuned for both", key=TRAINING_LOSS),
        ],
        panels=[difference(key) for key in (TRAINING_LOSS, "test/loss")],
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
        1e-3,
        Budget(10, trials=32, seeds=15),
    ),
    "adamt-mlp": _experiment(
        "§4.2: a 1400-1400 network on grey SVHN, with and without dropout",
        {"plain": partial(_svhn, 0.0), "dropout": partial(_svhn, 0.5)},
        3e-4,
        Budget(3, trials=24, seeds=10),
        better_on_test=("dropout",),
    ),
    "adamt-cnn": _experiment(
        "§4.3: c64-c64-fc600 on CIFAR-10",
        {"cnn": partial(_classify, CIFAR_10, models.small_cnn)},
        1e-3,
        Budget(3, trials=24, seeds=10),
    ),
    "adamt-vae": _experiment(
        "§4.4: a variational autoencoder on MNIST, whose loss is −ELBO",
        {"vae": lambda source, budget: generative.vae(source, budget.length, budget.images)},
        2e-3,
        Budget(3, trials=24, seeds=10),
        margin=0.005,
    ),
    "adamt-regret": Experiment(
        "Theorem 3.1: regret with steps of η/√t",
        {"coin-flips": regret.coin_flips, "counter-example": regret.counter_example},
        contenders=lambda _: [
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
