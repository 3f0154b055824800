import copy
import io
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from papers import paper_for

import headway

ROOT = Path(__file__).parents[2]

# Add a line here, and a transcription to papers.py, to put a new rule through the whole suite.
OPTIMIZERS = {
    "adamt": ("AdamT", {"lr": 0.01, "weight_decay": 0.1}),
    "adamwt": ("AdamWT", {"lr": 0.01, "amsgrad": True}),
    "acutum": ("Acutum", {}),
    "acutum-global": ("Acutum", {"norm": "global", "weight_decay": 0.1, "momentum_decay": 0.99}),
    "rmspropt": ("RMSpropT", {"lr": 1e-3, "momentum": 0.5, "centered": True}),
    "adamaxt": ("AdamaxT", {}),
    "adadeltat": ("AdadeltaT", {"weight_decay": 0.1}),
    "muont": ("MuonT", {"weight_decay": 0.1, "precision": "float32", "orthogonalize": True}),
    "padam": ("Padam", {}),
    "adabound": ("AdaBound", {"gamma": 0.5, "final_ratio": 10}),
}
SHAPES = [(7, 5), (33,), (2, 3, 4, 5)]
TOLERANCE = {
    torch.float32: 1e-5,
    torch.float64: 1e-12,
    torch.complex64: 1e-5,
    torch.complex128: 1e-12,
}


@dataclass
class Subject:
    """One optimizer, with some settings, on one engine. Calling it builds the optimizer."""

    name: str
    settings: dict
    engine: str

    def __call__(self, params, **overrides):
        return getattr(headway, self.name)(
            params, **{"engine": self.engine, **self.settings, **overrides}
        )

    def paper(self, params, **overrides):
        params = list(params)
        xs, shapes = list(map(to_numpy, params)), [p.shape for p in params]
        return paper_for(self.name, xs, shapes, **self.settings | overrides)


def to_numpy(tensor):
    if tensor is None:
        return None
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().numpy().copy()


def noise(shapes=SHAPES, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    values = (torch.randn(x, generator=generator, dtype=dtype, device="cpu") for x in shapes)
    return [x.to(torch.get_default_device()) for x in values]


def parameters(shapes=SHAPES, dtype=torch.float32):
    return [torch.nn.Parameter(x) for x in noise(shapes, seed=999, dtype=dtype)]


def twins(params):
    return [
        torch.nn.Parameter(p.detach().clone(memory_format=torch.contiguous_format)) for p in params
    ]


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def set_grads(params, seed):
    """Gradients that depend on the seed and the shapes alone."""
    for p, grad in zip(params, noise([p.shape for p in params], seed), strict=True):
        p.grad = (torch.complex(grad, grad.square() - 1) if p.is_complex() else grad).to(p)


def train(optimizer, steps=3, start=0, paper=None):
    params = params_of(optimizer)
    for seed in range(start, start + steps):
        set_grads(params, seed)
        if paper:
            paper.step([to_numpy(p.grad) for p in params])
        optimizer.step()
    return params


def snapshot(optimizer):
    return [p.detach().clone() for p in params_of(optimizer)], copy.deepcopy(optimizer.state_dict())


def through_a_file(checkpoint):
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def assert_same(actual, expected):
    """Bit for bit, dtypes included, through any nesting."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list | tuple):
        for a, b in zip(actual, expected, strict=True):
            assert_same(a, b)
    else:
        assert actual == expected


def assert_follows(params, paper):
    """For runs that start away from zero, where rounding scales with the parameters."""
    for param, x in zip(params, paper.xs, strict=True):
        assert np.linalg.norm(to_numpy(param) - x) <= TOLERANCE[param.dtype] / 10 * np.linalg.norm(
            x
        )


def run_python(code, *args, timeout=120, **options):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
