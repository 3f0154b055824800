"""Three rules as a user would write them, each beside a plain NumPy version."""

import numpy as np
import torch
from helpers import noise

import headway
from headway.rules import WEIGHT_DECAY, Number, Rule, add_decay, l2_norm, sign, sqrt, where


def lion(param, grad, state, t, *, lr, weight_decay):
    direction = sign(0.9 * state["m"] + 0.1 * grad)
    state["m"] = 0.99 * state["m"] + 0.01 * grad
    return param - lr * add_decay(direction, param, weight_decay)


def lion_by_hand(x, g, m, t):
    return x - 0.1 * (np.sign(0.9 * m + 0.1 * g) + 0.3 * x), 0.99 * m + 0.01 * g


def lars(param, grad, state, t, *, lr, weight_decay):
    grad, size = add_decay(grad, param, weight_decay), l2_norm(param)
    state["m"] = 0.5 * state["m"] + where(size > 0, size / l2_norm(grad), 1) * grad
    return (1 - lr) * param + lr * (param - state["m"])


def lars_by_hand(x, g, m, t):
    g, size = g + 0.3 * x, np.linalg.norm(x)
    m = 0.5 * m + (size / np.linalg.norm(g) if size else 1) * g
    return x - 0.1 * m, m


def adagrad(param, grad, state, t, *, lr, weight_decay):
    state["m"] = where(t < 2, 0.7, state["m"]) + grad**2
    return param - lr * where(t > 2, 1, 0.3) * where(grad > param, 0.1, 0.2) / sqrt(state["m"])


def adagrad_by_hand(x, g, m, t):
    m = (0.7 if t == 1 else m) + g**2
    return x - 0.1 * (1 if t > 2 else 0.3) * np.where(g > x, 0.1, 0.2) / np.sqrt(m), m


def rule_of(update):
    return Rule(update.__name__, update, lr=Number("[0, inf)"), weight_decay=WEIGHT_DECAY)


def optimizer_of(update, params, weight_decay=0.3, **options):
    kind = type("Mine", (headway.RuleOptimizer,), {"rule": rule_of(update)})
    return kind(params, {"lr": 0.1, "weight_decay": weight_decay}, **options)


SHAPES = [(7, 5), (33,)]
PAIRS = [(lion, lion_by_hand), (lars, lars_by_hand), (adagrad, adagrad_by_hand)]


def start():
    return [noise(SHAPES, 9, torch.float64)[0], torch.zeros(SHAPES[1], dtype=torch.float64)]


def expected(by_hand):
    xs, ms = [x.cpu().numpy() for x in start()], [0, 0]
    for t in range(1, 5):
        for i, grad in enumerate(noise(SHAPES, t - 1)):
            xs[i], ms[i] = by_hand(xs[i], grad.double().cpu().numpy(), ms[i], t)
    return xs
