"""Each paper's Algorithm 1, to the letter, in float64 NumPy. Shares nothing with the rules."""

import numpy as np


class PaperAdamT:
    """Steps a list of arrays in place. A gradient of None skips its array."""

    def __init__(self, xs, decoupled=False, **settings):
        self.xs, self.decoupled = xs, decoupled
        self.settings = {
            "lr": 1e-3,
            "betas": (0.9, 0.999),
            "gammas": (0.9, 0.999),
            "phis": (0.5, 0.5),
            "eps": 1e-8,
            "weight_decay": 0.01 if decoupled else 0.0,
            "amsgrad": False,
            "trend": True,
            "trend_floor": True,
            "maximize": False,
        } | settings
        self.memory = [dict.fromkeys(["t", "lm", "bm", "lv", "bv", "top"], 0) for _ in xs]

    def step(self, grads):
        for x, g, memory in zip(self.xs, grads, self.memory, strict=True):
            if g is not None:
                self._step(x, g, memory, **self.settings)

    def _step(
        self,
        x,
        g,
        s,
        lr,
        betas,
        gammas,
        phis,
        eps,
        weight_decay,
        amsgrad,
        trend,
        trend_floor,
        maximize,
    ):
        (b1, b2), (c1, c2), (f1, f2) = betas, gammas, phis
        t = s["t"] = s["t"] + 1
        g = -g if maximize else g
        if self.decoupled:
            x *= 1 - lr * weight_decay
        else:
            g = g + weight_decay * x

        lm = b1 * (s["lm"] + f1 * s["bm"]) + (1 - b1) * g
        bm = c1 * f1 * s["bm"] + (1 - c1) * (lm - s["lm"]) if trend else 0
        lv = b2 * (s["lv"] + f2 * s["bv"]) + (1 - b2) * g * g
        bv = c2 * f2 * s["bv"] + (1 - c2) * (lv - s["lv"]) if trend else 0
        if trend_floor:
            bv = np.maximum(bv, -(1 - b2) * lv)
        s.update(lm=lm, bm=bm, lv=lv, bv=bv)

        m = lm / (1 - b1**t) + (1 - c1 * f1) * bm / ((1 - c1) * (1 - (c1 * f1) ** t))
        v = lv / (1 - b2**t) + (1 - c2 * f2) * bv / ((1 - c2) * (1 - (c2 * f2) ** t))
        if trend_floor:
            v = np.maximum(v, 0.5 * lv / (1 - b2**t))
        if amsgrad:
            s["top"] = np.maximum(s["top"], (1 - b2**t) * abs(v))
            v = s["top"] / (1 - b2**t)
        x -= lr * m / (np.sqrt(abs(v)) + eps)


class PaperAcutum:
    def __init__(self, xs, **settings):
        self.xs = xs
        self.settings = {
            "lr": 0.1,
            "momentum": 1.0,
            "eps": 1e-8,
            "weight_decay": 0.0,
            "norm": "tensor",
            "momentum_decay": 1.0,
            "maximize": False,
        } | settings
        self.ms, self.ts = [np.zeros_like(x) for x in xs], [0] * len(xs)

    def step(self, grads):
        self._step(grads, **self.settings)

    def _step(self, grads, lr, momentum, eps, weight_decay, norm, momentum_decay, maximize):
        gs = {
            i: (-g if maximize else g) + weight_decay * self.xs[i]
            for i, g in enumerate(grads)
            if g is not None
        }
        for together in [list(gs)] if norm == "global" else [[i] for i in gs]:
            g_norm = np.sqrt(sum(np.sum(gs[i] ** 2) for i in together))
            m_norm = np.sqrt(sum(np.sum(self.ms[i] ** 2) for i in together))
            for i in together:
                t = self.ts[i] = self.ts[i] + 1
                beta = (
                    momentum / t
                    if momentum_decay == "1/t"
                    else momentum * momentum_decay ** (t - 1)
                )
                self.ms[i] = gs[i] + beta * g_norm / (m_norm + eps) * self.ms[i]
                self.xs[i] -= lr * self.ms[i]


def paper_for(name, xs, **settings):
    if name == "Acutum":
        return PaperAcutum(xs, **settings)
    return PaperAdamT(xs, decoupled=name == "AdamWT", **settings)
