"""Norms are exact at any scale, however the elements lie in memory."""

import math

import pytest
import torch
from helpers import noise, to_numpy

import headway


def norm_of(grad, engine):
    param = torch.zeros_like(grad)
    param.grad = grad
    optimizer = headway.Padam([param], engine=engine, max_grad_norm=1.0)
    optimizer.step()
    return optimizer.grad_norm.item()


@pytest.mark.parametrize("scale", [1e-37, 1e-22, 1.0, 1e19, 5e37])
def test_norms_are_within_a_millionth(engine, scale):
    (normal,) = noise([(20_011,)])
    one_stands_out = torch.cat([normal[:1].sign(), torch.full_like(normal, 3e-4)])
    for grad in normal * scale, torch.full_like(normal, 0.7 * scale), one_stands_out * scale:
        exact = math.sqrt(math.fsum(to_numpy(grad) ** 2))
        assert norm_of(grad, engine) == pytest.approx(exact, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("values", "norm"),
    [([0.0], 0.0), ([1, -math.inf], math.inf), ([math.inf, math.nan, 1], math.nan)],
)
def test_zeros_and_what_is_not_finite(engine, values, norm):
    assert norm_of(torch.tensor(values), engine) == pytest.approx(norm, abs=0, nan_ok=True)


def test_alignment_changes_no_bit_of_a_fused_norm(engine):
    if engine == "torch":
        pytest.skip("is about the fused engines")
    unaligned = noise([(40_001,)])[0][1:]
    assert norm_of(unaligned, engine) == norm_of(unaligned.clone(), engine)
