"""The suite's workloads, and torch's Muon as a contender."""

import pytest
import torch
from helpers import parameters, set_grads, train

import headway
from headway import lab
from headway.lab.zoo import suite
from headway.lab.zoo.datasets import Source


@pytest.mark.usefixtures("quick_reports")
@pytest.mark.parametrize("name", suite.WORKLOADS)
@pytest.mark.slow
def test_both_muons_train_every_workload(name, tmp_path):
    workload = suite.WORKLOADS[name](Source(generated=True))
    options = {"trials": 1, "seeds": 2, "steps": 3, "evaluations": 1, "progress": False}
    result = lab.compare(workload, ["muon", "muont"], out=tmp_path, threads=1, **options)
    assert all(len(set(run.curves["validation/loss"])) == len(run.steps) > 1 for run in result.runs)


def test_the_contender_is_torchs_muon_and_adamw_under_one_schedule():
    kernel, head, bias = ours = parameters([(8, 3, 2, 2), (4, 8), (4,)])
    kernel.data = kernel.data.contiguous(memory_format=torch.channels_last)
    flat, *rest = theirs = [
        x.detach().clone().requires_grad_() for x in (kernel.flatten(1), head, bias)
    ]
    groups = [{"params": [kernel, bias]}, {"params": [head], "orthogonalize": False}]
    whole = lab.MuonWithAdamW(groups, 1.0, (0.8, 0.99), 0.1)
    parts = (
        torch.optim.Muon([flat], 0.01, 0.1, 0.8, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, (0.8, 0.99), weight_decay=0.1),
    )
    for group in whole.param_groups:
        group["lr"] = 0.01
    for seed in range(3):
        set_grads(ours, seed)
        kernel.grad = kernel.grad.contiguous(memory_format=torch.channels_last)
        for mine, twin in zip(ours, theirs, strict=True):
            twin.grad = mine.grad.reshape(twin.shape).clone()
        for optimizer in whole, *parts:
            optimizer.step()
        whole.load_state_dict(whole.state_dict())
    torch.testing.assert_close([head, bias], rest)
    torch.testing.assert_close(kernel.flatten(1), flat, rtol=0, atol=5e-4)  # of steps near 2e-3


def test_the_contender_takes_stacks_and_blocks_as_our_muon_does():
    ours, theirs = (parameters([(2, 6, 12)]) for _ in range(2))
    start, layout = ours[0].detach().clone(), {"stacked": True, "blocks": 2, "transposed": True}
    train(headway.Muon(ours, 0.1, adjust_lr_fn="match_rms_adamw", orthogonalize=True, **layout))
    train(lab.MuonWithAdamW([{"params": theirs, **layout}], 0.1, (0.95, 0.99), 0.1))
    assert (ours[0] - theirs[0]).norm() < 0.03 * (ours[0] - start).norm()  # torch's are bfloat16
