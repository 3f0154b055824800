"""Training as people really do it: clipping, accumulation, warm-up, groups and frozen weights."""

import threading
from functools import partial

import pytest
import torch
import toy
from studies import compare
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR

import headway
from headway import lab
from headway.lab import Contender, LabError, Range
from headway.lab.train import frozen
from headway.lab.train.randomness import seed_everything

pytestmark = pytest.mark.usefixtures("quick_reports")

BATCHES = list(zip(toy.inputs.split(40), toy.targets.split(40), strict=True))
FIXED = [Contender(name, torch.optim.SGD, {"lr": lr}) for name, lr in [("a", 0.5), ("b", 0.1)]]


@pytest.mark.parametrize("warmup", [4, 0.5])
def test_clipping_accumulation_and_warm_up_equal_a_hand_written_loop(tmp_path, warmup):
    recipe = {"max_grad_norm": 0.3, "accumulate": 3, "warmup": warmup, "schedule": "linear"}
    data = {"train": BATCHES, "validation": BATCHES[:1], "model": partial(nn.Linear, 6, 3)}
    result = compare(tmp_path, FIXED, recipe | data, steps=8)

    seed_everything(1)
    model, batches = nn.Linear(6, 3), iter(BATCHES * 5)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    schedule = LambdaLR(optimizer, lambda step: min(step + 0.5, 7.5 - step) / 4)
    for _ in range(8):
        optimizer.zero_grad()
        for inputs, targets in (next(batches) for _ in range(3)):
            (cross_entropy(model(inputs), targets) / 3).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.3) > 0.3
        optimizer.step()
        schedule.step()
    expected = cross_entropy(model(BATCHES[0][0]), BATCHES[0][1]).item()
    assert result.standings["a"].scores[0] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"accumulate": 0}, "accumulate must be"),
        ({"max_grad_norm": 0}, "max_grad_norm must be"),
        ({"warmup": -1}, "warmup must be"),
        ({"warmup": 13}, "longer than the run's 12"),
    ],
)
def test_a_bad_recipe_is_named(tmp_path, changes, message):
    with pytest.raises(LabError, match=message):
        compare(tmp_path, workload=changes)


def test_a_fixed_baseline_has_no_trials_and_the_report_says_so(tmp_path):
    result = compare(tmp_path, [FIXED[0], "adam"])
    assert [standing.trials for standing in result.standings.values()] == [0, 2]
    assert "a was not tuned" in repr(result)


def test_a_built_in_contender_takes_other_ranges_and_fixed_settings():
    mine = lab.built_in("AdamWT", "mine", lr=Range(1e-5, 1e-4), beta2=0.95, gamma1=0.5, eps=1e-6)
    assert (mine.name, mine.space["lr"].high, mine.space["eps"]) == ("mine", 1e-4, 1e-6)
    assert (mine.space["betas"][1], mine.space["gammas"]) == (0.95, (0.5, 0.999))
    assert isinstance(mine.space["betas"][0], Range)
    assert lab.built_in("adamwt", state_dtype=torch.int8).space["state_dtype"] == torch.int8
    with pytest.raises(LabError, match="did you mean 'weight_decay'"):
        lab.built_in("adamw", weightdecay=0.1)


def test_a_workloads_groups_and_a_contenders_compose_and_can_be_pasted(tmp_path):
    def by_decay(model):
        named = list(model.named_parameters())
        undecayed = {"params": [x for x in named if x[1].ndim < 2], "weight_decay": 0.0}
        return [{"params": [x for x in named if x[1].ndim > 1]}, undecayed]

    def build():
        return nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4), nn.Linear(4, 3, bias=False))

    def by_hand(model):
        groups = (
            {"params": [model[1].weight], "orthogonalize": True},
            {"params": [model[0].weight, model[2].weight], "orthogonalize": False},
        )
        return [*groups, {"params": [model[1].bias], "weight_decay": 0.0}]

    data = [(toy.targets, toy.targets)]
    changes = {"model": build, "train": data, "validation": data}
    muont = lab.built_in("muont", weight_decay=0.5)
    composed = compare(tmp_path / "1", ["adam", muont], changes | {"groups": by_decay})
    plain = Contender("muont", muont.factory, muont.space)
    explicit = compare(tmp_path / "2", ["adam", plain], changes | {"groups": by_hand})
    assert composed.standings["muont"].scores == explicit.standings["muont"].scores

    names = {
        "headway": headway,
        "model": build(),
        "workload": lab.Workload(**vars(toy.workload) | {"groups": by_decay}),
    }
    groups = eval(composed.standings["muont"].source, names).param_groups
    assert {x["param_names"][0]: (x["orthogonalize"], x["weight_decay"]) for x in groups} == {
        "0.weight": (False, 0.5),
        "1.weight": (True, 0.5),
        "1.bias": (False, 0.0),
    }


class Adapted(nn.Module):
    """A large frozen part that is always the same, and a small trained one."""

    loads = 0

    def __init__(self, quirk=None):
        super().__init__()
        Adapted.loads += 1
        self.base, self.head, self.quirk = nn.Linear(6, 600), nn.Linear(6, 3), quirk
        self.base.requires_grad_(False)
        if quirk != "random base":
            self.base.load_state_dict({"weight": torch.eye(600, 6), "bias": torch.zeros(600)})
        self.lock = threading.Lock() if quirk == "lock" else None
        self.finish = (lambda x: self.head(x)) if quirk == "closure" else self.head

    def forward(self, x):
        if self.quirk == "teacher" and self.training:
            self.base.weight.data *= 0.9
        return self.finish(self.base(x)[:, :6])


@pytest.mark.parametrize("quirk", [None, "random base", "lock", "closure", "teacher"])
def test_frozen_weights_are_loaded_once_a_seed_where_that_changes_nothing(
    tmp_path, monkeypatch, quirk
):
    def study(name):
        Adapted.loads = 0
        result = compare(tmp_path / name, workload={"model": partial(Adapted, quirk)}, trials=5)
        return [run.curves for run in result.runs], Adapted.loads

    curves, loads = study("kept")
    monkeypatch.setattr(frozen.ModelCache, "_share_frozen", lambda *_: False)
    assert curves == study("loaded")[0]
    if not quirk:
        assert loads == 2 + 1 + 2  # the preflight, the trials' seed and the fresh ones


def gaussian(model, batch):
    mean, log_scale = model(batch[0])[:, :2].T
    return -torch.distributions.Normal(mean, log_scale.exp()).log_prob(batch[0][:, 0]).mean()


def factored(model, batch):
    outputs = model(batch[0])
    return (
        outputs.square().mean()
        + torch.linalg.cholesky(9 * torch.eye(3) - outputs.T.cov()).sum() * 0
    )


def asserting(model, batch):
    loss = model(batch[0]).exp().mean()
    assert loss.isfinite(), "the loss is not finite"
    return loss


@pytest.mark.parametrize("loss", [gaussian, factored, asserting])
def test_a_blow_up_that_raises_is_divergence(tmp_path, loss):
    wild = Contender("wild", torch.optim.SGD, {"lr": 1e6})
    calm = Contender("calm", torch.optim.SGD, {"lr": 0.01})
    result = compare(tmp_path, [calm, wild], {"loss": loss, "model": partial(nn.Linear, 6, 3)})
    assert [standing.diverged_seeds for standing in result.standings.values()] == [0, 2]


@pytest.mark.parametrize(
    "bad", [torch.ones(40, 5), torch.full((40, 6), torch.nan)], ids=["shape", "nan"]
)
def test_a_bug_stops_the_study_and_says_where(tmp_path, bad):
    train = [*BATCHES[:3], (bad, BATCHES[0][1])]
    with pytest.raises((RuntimeError, ValueError), match=r"At step 4 of a, seed 1: .*SGD.*lr=0\.5"):
        compare(tmp_path, FIXED[::-1], {"loss": gaussian, "train": train})
