import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headway
from headway.lab import Contender, LabError, Range
from headway.lab.define.presets import BUILT_IN, resolve
from headway.lab.define.space import knobs
from headway.lab.study.designs import check_grid, grid, quasi_random


@given(st.sampled_from([grid, quasi_random]), st.sampled_from(list(BUILT_IN)), st.integers(1, 24))
def test_every_contender_gets_as_many_distinct_trials_as_asked(draw, name, count):
    trials = draw(knobs(BUILT_IN[name].space), count, 0)
    assert len({tuple(trial.values()) for trial in trials}) == len(trials) == count


def test_quasi_random_trials_cover_each_range_evenly():
    trials = quasi_random(
        {"a": Range(1e-8, 1.0), "b": Range(0.0, 1.0, "linear"), "c": ["x", "y"]}, 16, 0
    )
    for shares in [1 + np.log10(t["a"]) / 8 for t in trials], [t["b"] for t in trials]:
        off_centre = np.sort(shares) - (np.arange(16) + 0.5) / 16
        assert abs(off_centre).max() <= 1 / 32 + 1 / 500  # one in each sixteenth, then rounded
    assert sum(t["c"] == 0 for t in trials) == 8


def test_relatives_try_the_same_settings():
    adamw, adamwt = (
        quasi_random(knobs(BUILT_IN[name].space), 8, 0) for name in ("adamw", "adamwt")
    )
    assert all(a.items() < b.items() for a, b in zip(adamw, adamwt, strict=True))


def test_a_small_grid_varies_lr_and_holds_the_rest_at_their_defaults():
    trials = grid(knobs(BUILT_IN["adamt"].space), 6, 0)
    rest = {"betas[0]": 0.9, "betas[1]": 0.999, "weight_decay": 0.0, "phis[0]": 0.5}
    assert trials == [{"lr": lr, **rest} for lr in (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)]


def test_a_grid_takes_lists_whole():
    space = {"lr": Range(0.1, 10), "nesterov": [False, True]}
    assert [tuple(t.values()) for t in grid(space, 4, 0)] == [
        (0.1, False),
        (0.1, True),
        (10, False),
        (10, True),
    ]
    with pytest.raises(LabError, match="a multiple of 2, got 5"):
        check_grid(space, 5)


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_line_to_paste_builds_the_optimizer_that_ran(name):
    contender, model = BUILT_IN[name], torch.nn.Linear(2, 2)
    (trial,) = quasi_random(knobs(contender.space), 1, 0)
    pasted = eval(contender.source(trial), {"torch": torch, "headway": headway, "model": model})
    built = contender.build((contender.groups or torch.nn.Module.parameters)(model), trial)
    assert (type(pasted), pasted.defaults) == (type(built), built.defaults)


def test_baselines_are_fused_unless_that_would_be_wrong():
    assert resolve("adam, SGD", [torch.zeros(3)])[1].space["fused"]
    assert resolve("adam,sgd", [torch.zeros(3, 2)[:, 0]])[0].space["foreach"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Range(0, 1), "a log range needs 0 < low"),
        (lambda: Range(0.5, 1.0, "momentum"), "high < 1"),
        (lambda: Range(1, 2, "logs"), "did you mean 'log'"),
        (lambda: Range(0.1, 1, limits=(0.5, 2)), "limits must enclose"),
        (lambda: Contender("x", torch.optim.SGD, {"lr": []}), "no choices for lr"),
    ],
)
def test_bad_spaces(build, message):
    with pytest.raises(LabError, match=message):
        build()
