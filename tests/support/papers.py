"""Each paper's Algorithm 1, to the letter, in float64 NumPy. Shares no code with the rules."""

from collections import defaultdict
from types import SimpleNamespace
from typing import ClassVar

import numpy as np

from headway.rules.matrices.polynomials import fitted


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


class PaperElementwise:
    """The remaining rules, each as a method that returns the change in x."""

    DEFAULTS: ClassVar = {
        "RMSpropT": {"lr": 1e-2, "alpha": 0.99, "momentum": 0.0, "centered": False, "gamma": 0.99},
        "AdamaxT": {"lr": 2e-3},
        "AdadeltaT": {"lr": 1.0, "rho": 0.9, "eps": 1e-6},
        "Padam": {"lr": 0.1, "partial": 0.125},
        "AdaBound": {"lr": 1e-3, "final_ratio": 100, "gamma": 1e-3},
    }

    def __init__(self, name, xs, **settings):
        self.xs, self.change = xs, getattr(self, name.lower())
        shared = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "maximize": False}
        trend = {"gamma": 0.9, "phi": 0.5, "trend_floor": True}
        self.settings = shared | trend | self.DEFAULTS[name] | settings
        self.memory = [defaultdict(int) for _ in xs]

    def step(self, grads):
        h = SimpleNamespace(**self.settings)
        for x, g, s in zip(self.xs, grads, self.memory, strict=True):
            if g is not None:
                s["t"] += 1
                x += self.change((-g if h.maximize else g) + h.weight_decay * x, s, h)

    def holt(self, s, name, y, beta, h, floor):
        """The paper's estimate of a series, before dividing by 1 − βᵗ."""
        old, b, t, damping = s[name], s[name, "trend"], s["t"], h.gamma * h.phi
        level = beta * (old + h.phi * b) + (1 - beta) * y
        b = damping * b + (1 - h.gamma) * (level - old)
        b = np.maximum(b, -(1 - beta) * level) if floor else b
        s[name], s[name, "trend"] = level, b
        estimate = level + (1 - beta**t) * (1 - damping) * b / ((1 - h.gamma) * (1 - damping**t))
        return np.maximum(estimate, level / 2) if floor else estimate

    def rmspropt(self, g, s, h):
        square = g * g
        if h.centered:
            square = h.alpha * (g - s["m"] - h.phi * s["m", "trend"]) ** 2
            self.holt(s, "m", g, h.alpha, h, False)
        v = self.holt(s, "v", square, h.alpha, h, h.trend_floor)
        s["buffer"] = h.momentum * s["buffer"] + g / (np.sqrt(abs(v)) + h.eps)
        return -h.lr * s["buffer"]

    def adamaxt(self, g, s, h):
        m = self.holt(s, "m", g, h.betas[0], h, False) / (1 - h.betas[0] ** s["t"])
        s["u"] = np.maximum(h.betas[1] * s["u"], abs(g) + h.eps)
        return -h.lr * m / s["u"]

    def adadeltat(self, g, s, h):
        v = self.holt(s, "v", g * g, h.rho, h, h.trend_floor)
        delta = np.sqrt(abs(s["d"] + h.phi * s["d", "trend"]) + h.eps) / np.sqrt(abs(v) + h.eps) * g
        self.holt(s, "d", delta * delta, h.rho, h, h.trend_floor)
        return -h.lr * delta

    def adam(self, g, s, h):
        """Update m and v, and return Adam's step size with its bias corrections."""
        (b1, b2), t = h.betas, s["t"]
        s["m"], s["v"] = b1 * s["m"] + (1 - b1) * g, b2 * s["v"] + (1 - b2) * g * g
        return h.lr * np.sqrt(1 - b2**t) / (1 - b1**t)

    def padam(self, g, s, h):
        size = self.adam(g, s, h)
        s["top"] = np.maximum(s["top"], s["v"])
        return -size * s["m"] / (np.sqrt(s["top"]) + h.eps) ** (2 * h.partial)

    def adabound(self, g, s, h):
        size, final, t = self.adam(g, s, h), h.final_ratio * h.lr, s["t"]
        bounds = final - final / (h.gamma * t + 1), final + final / (h.gamma * t)
        return -np.clip(size / (np.sqrt(s["v"]) + h.eps), *bounds) * s["m"]


class PaperMuonT(PaperAdamT):
    """The manual's definition, on singular values instead of by matrix products.

    Only the fitted coefficients are headway's. They have a test of their own.
    """

    def __init__(
        self,
        xs,
        shapes=None,
        orthogonalize=True,
        precision=None,
        whiten=True,
        ns_coefficients=None,
        **settings,
    ):
        super().__init__(xs, decoupled=True, **settings)
        self.whiten, self.repeated = whiten, ns_coefficients
        for memory, shape in zip(self.memory, shapes or [x.shape for x in xs], strict=True):
            is_matrix = len(shape) > 1 and min(shape[0], np.prod(shape[1:])) > 1
            memory["is_matrix"] = orthogonalize and is_matrix

    def _step(self, x, g, s, **settings):
        if not s["is_matrix"]:
            return super()._step(x, g, s, **settings)
        h = SimpleNamespace(**settings)
        b, c, f, t = h.betas[0], h.gammas[0], h.phis[0], s["t"] + 1
        level = b * (s["lm"] + f * s["bm"]) + (1 - b) * (-g if h.maximize else g)
        trend = c * f * s["bm"] + (1 - c) * (level - s["lm"]) if h.trend else 0
        s.update(t=t, lm=level, bm=trend)
        m = level / (1 - b**t) + (1 - c * f) * trend / ((1 - c) * (1 - (c * f) ** t))
        m = m.reshape(len(x), -1) / (abs(m).max() or 1)

        if not self.whiten:
            direction = self._orthogonalized(m)
        else:
            left, right = s.get("factors") or (self._identity(x, m.shape) for x in m.shape)
            inner = self._orthogonalized(self._between(left.mT, m, right.mT))
            direction = self._between(left, inner, right)
            direction *= np.linalg.norm(inner) / (np.linalg.norm(direction) or 1)
            if t % 4 == 1:
                m = m / (np.sqrt(np.mean(m * m)) or 1)
                s["factors"] = self._learned(m, left, right), self._learned(m.T, right, left)
        x -= h.lr * (0.2 * np.sqrt(max(m.shape)) * direction.reshape(x.shape) + h.weight_decay * x)
        return None

    def _orthogonalized(self, m):
        u, sizes, v = np.linalg.svd(m, full_matrices=False)
        sizes = sizes / (np.linalg.norm(sizes, 2 if self.repeated else 8) or 1)
        for a, b, c in [self.repeated] * 5 if self.repeated else fitted(3 if self.whiten else 5):
            sizes = a * sizes + b * sizes**3 + c * sizes**5
        return (u * sizes) @ v

    @staticmethod
    def _identity(side, shape):
        """Like every factor here, as the blocks on its diagonal."""
        size = next(x for x in range(min(256, 4 * min(shape)), 0, -1) if side % x == 0)
        return np.array([np.eye(size)] * (side // size))

    @staticmethod
    def _between(left, m, right):
        """left m rightᵀ"""
        tiles = m.reshape(*left.shape[:2], *right.shape[:2])
        return np.einsum("aij,ajbl,bkl->aibk", left, tiles, right, optimize=True).reshape(m.shape)

    def _learned(self, m, own, other):
        p, q = own @ own.mT, other @ other.mT
        white = self._between(p, m, q).reshape(*own.shape[:2], -1)
        spread = white @ white.mT + 1e-3 * np.einsum("aii", q @ q).sum() * p @ p
        spread /= np.einsum("aii->ai", spread).mean()
        own = own - 0.04 / (1 + 0.04 * np.linalg.norm(spread)) * spread @ own
        return own * np.sqrt(len(m)) / np.linalg.norm(own)


def paper_for(name, xs, shapes=None, **settings):
    """`shapes` are the parameters' own, which differ from the arrays' if they are complex."""
    if name == "MuonT":
        return PaperMuonT(xs, shapes, **settings)
    if name == "Acutum":
        return PaperAcutum(xs, **settings)
    if name in PaperElementwise.DEFAULTS:
        return PaperElementwise(name, xs, **settings)
    return PaperAdamT(xs, decoupled=name == "AdamWT", **settings)
