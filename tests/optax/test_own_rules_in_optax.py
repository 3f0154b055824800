"""`scale_by_rule` on rules that are not ours."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import noise
from own_rules import PAIRS, SHAPES, expected, lion, rule_of, start

import headway
from headway.optax import scale_by_rule
from headway.rules import Rule


@pytest.mark.parametrize(("update", "by_hand"), PAIRS)
def test_rules_that_read_the_parameters(update, by_hand):
    transformation = scale_by_rule(rule_of(update), weight_decay=0.3)
    params = [jnp.asarray(x.float().numpy()) for x in start()]
    state = transformation.init(params)
    for seed in range(4):
        grads = [jnp.asarray(x.numpy()) for x in noise(SHAPES, seed)]
        directions, state = transformation.update(grads, state, params)
        params = [x - 0.1 * direction for x, direction in zip(params, directions, strict=True)]
    for param, x in zip(params, expected(by_hand), strict=True):
        np.testing.assert_allclose(param, x, atol=1e-6)
    with pytest.raises(ValueError, match="depends on the parameters"):
        transformation.update(grads, state)


@pytest.mark.parametrize(
    "update",
    [
        lambda param, grad, state, t: param + -grad,
        lambda param, grad, state, t: -grad + param,
        lambda param, grad, state, t: param - grad / 2 - grad / 2,
        lambda param, grad, state, t: (1 - 0 * t) * param - grad,
    ],
)
def test_a_small_step_is_not_lost_beside_a_large_parameter(update):
    transformation, param, grad = scale_by_rule(Rule("SGD", update)), *jnp.array([100.0, 1e-6])
    assert transformation.update(grad, transformation.init(param), param)[0] == grad


def test_it_clips_and_maximizes():
    rule = Rule("SGD", lambda param, grad, state, t: param - grad)
    transformation = scale_by_rule(rule, max_grad_norm=1.0, maximize=True)
    grads = [jnp.array([3.0]), jnp.array([4.0])]
    directions, _ = transformation.update(grads, transformation.init(grads))
    np.testing.assert_allclose(directions, [[-0.6], [-0.8]], rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: scale_by_rule(headway.Acutum), "takes a Rule"),
        (lambda: scale_by_rule(rule_of(lion), wieght_decay=1), "no setting 'wieght_decay'"),
    ],
)
def test_what_it_cannot_run_is_refused(build, message):
    with pytest.raises(TypeError, match=message):
        build()
