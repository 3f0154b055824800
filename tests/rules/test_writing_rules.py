"""Rules as users write them: those that are right run everywhere, and slips get a clear error."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_same, parameters, train, twins
from own_rules import PAIRS, expected, lion, optimizer_of, start

import headway
from headway.rules import Number, Rule, l2_norm, minimum, sign, where
from headway.rules.matrices.recipe import Recipe
from headway.rules.trace.symbols import orthogonalized

RECIPE = Recipe(5, None, None, None, False, 1, False)


@pytest.mark.parametrize(("update", "by_hand"), PAIRS)
def test_signs_and_conditions_on_every_engine(engine, update, by_hand):
    params = train(optimizer_of(update, [x.requires_grad_() for x in start()], engine=engine), 4)
    for param, x in zip(params, expected(by_hand), strict=True):
        np.testing.assert_allclose(param.detach().cpu(), x, rtol=1e-12, atol=1e-15)


def test_a_rules_scalars_overflow_as_its_elements_do(engine):
    def steep(param, grad, state, t, *, lr):
        return minimum(1 / (t - 1), 2) * minimum(lr**-400, 3) * grad

    class Steep(headway.RuleOptimizer):
        rule = Rule("Steep", steep, lr=Number("[0, inf)"))

    (param,) = train(Steep(parameters([(5,)]), {"lr": 0.1}, engine=engine), 1)
    assert_same(param.detach(), 6 * param.grad)


def test_engines_run_a_rule_that_they_have_never_seen(engine):
    def odd(param, grad, state, t, *, lr):
        state["a"], state["b"] = state["b"] + grad, state["a"]  # each ends in the other's memory
        return param - lr * minimum(1 - 2 / (1 + abs(state["b"]) ** 1.5), 0.5 / t) / l2_norm(
            grad - param
        )

    class Odd(headway.RuleOptimizer):
        rule = Rule("Odd", odd, lr=Number("[0, inf)"))

    (param,) = parameters([(37,)], torch.float64)
    x, a, b = twins([param])[0].detach(), torch.zeros_like(param), torch.zeros_like(param)
    optimizer = Odd([param], {"lr": 0.1}, engine=engine)
    for t in range(1, 6):
        train(optimizer, 1, t)
        a, b = b + param.grad, a
        x = x - 0.1 * (1 - 2 / (1 + b.abs() ** 1.5)).clamp(max=0.5 / t) / (param.grad - x).norm()
    torch.testing.assert_close(param.detach(), x, rtol=1e-12, atol=0)


def test_a_sign_keeps_zero_and_nan(engine):
    (param,) = parameters([(4,)])
    param.grad = torch.tensor([-1e-30, 0.0, math.inf, math.nan])
    optimizer_of(lambda param, grad, state, t, **_: sign(grad), [param], engine=engine).step()
    assert_same(param.detach(), torch.tensor([-1.0, 0.0, 1.0, math.nan]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda p, g, state, t, decay: p - g if t == 1 else p, "cannot branch"),
        (lambda p, g, state, t, decay: p - g if t != l2_norm(g) else p, "cannot branch"),
        (lambda p, g, state, t, decay: p - g if t > 5 else p, "cannot branch"),
        (lambda p, g, state, t, decay: where(t >= 5, p, g), "where with < or >"),
        (lambda p, g, state, t, decay: where(True, p, g), "must compare a symbol"),
        (lambda p, g, state, t, decay: p if "m" in state else g, "starts at zero"),
        (lambda p, g, state, t, decay: p if state else g, "starts at zero"),
        (lambda p, g, state, t, decay: p - state.get("m", 0.1), "starts at zero"),
        (lambda p, g, state, t, decay: p - state["m"], "'m'] is read but never assigned"),
        (lambda p, g, state, t, decay: p - state["step"], "cannot be called 'step'"),
        (lambda p, g, state, t, decay: state.__setitem__("n", t), "must be element-wise"),
        (lambda p, g, state, t, decay: None, "must return the new parameter"),
        (lambda p, g, state, t, decay: p - decay * p, "WEIGHT_DECAY, is at zero"),
        (lambda p, g, state, t, decay: p - torch.sign(g), "symbols, not tensors"),
        (lambda p, g, state, t, decay: p - g.sign(), "symbols, not tensors"),
        (lambda p, g, state, t, decay: p - g / math.sqrt(t), "symbols, not tensors"),
        (lambda p, g, state, t, decay: p / l2_norm(g, "Global"), "'tensor' or 'global'"),
        (lambda p, g, state, t, decay: p - orthogonalized(g + p, RECIPE), "parameter only after"),
        (lambda p, g, state, t, decay: p - orthogonalized(g, RECIPE) - g, "all else only before"),
    ],
)
def test_slips_are_named_before_anything_changes(body, message):
    def update(param, grad, state, t, *, lr, weight_decay):
        return body(param, grad, state, t, weight_decay)

    params = parameters([(3, 3)])
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        train(optimizer_of(update, params, weight_decay=0))
    assert_same(params, parameters([(3, 3)]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Rule("Lion", lion, lr=0.1), "lr needs a kind"),
        (lambda: Number("0, 1"), "an interval is a string"),
        (lambda: Number((0, 1)), "an interval is a string"),
    ],
)
def test_so_are_slips_in_declaring_one(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
