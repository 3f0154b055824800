"""Checkpoints written by released versions. These files must never be regenerated."""

import pytest
import torch
from helpers import ROOT, assert_same, noise, snapshot, through_a_file, train, twins
from torch import nn

import headway

STORED = ROOT / "tests" / "stored"
CHECKPOINTS = {
    f"{path.parent.name} {label}": case
    for path in STORED.glob("*/*.pt")
    for label, case in torch.load(path, weights_only=True).items()
}


@pytest.mark.parametrize("label", CHECKPOINTS)
@pytest.mark.host
def test_a_checkpoint_opens_whole_and_continues(label, engine):
    case = CHECKPOINTS[label]
    build = getattr(headway, case["optimizer"])
    groups = [{"params": twins(case["params"]), "orthogonalize": True}]  # which the Muons need
    optimizer = build(groups, state_dtype=case["state_dtype"], engine=engine)
    optimizer.load_state_dict(case["checkpoint"])
    assert_same(optimizer.state_dict()["state"], case["checkpoint"]["state"])
    torch.testing.assert_close(train(optimizer, 1, start=3), case["one step later"])


@pytest.mark.parametrize("label", ["groups", "excluded", "bare"])
def test_a_models_muont_resumes_with_the_groups_and_the_rule_of_format_1(label):
    case = torch.load(STORED / "format-1" / "models" / "muont.pt", weights_only=True)[label]
    layers = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 3)
    model, checkpoint = nn.Sequential(nn.Embedding(5, 4), *layers), case["checkpoint"]
    model.load_state_dict(case["weights"])
    for _ in range(2):  # what it saves from then on loads in the same way
        optimizer = headway.MuonT(headway.muon_groups(model, ["3"] * (label == "excluded")))
        before, damaged = snapshot(optimizer), through_a_file(checkpoint)
        del damaged["state"][1]["exp_avg"]
        with pytest.raises(ValueError, match="no 'exp_avg'"):
            optimizer.load_state_dict(damaged)
        assert_same(snapshot(optimizer), before)

        optimizer.load_state_dict(checkpoint)
        checkpoint = through_a_file(optimizer.state_dict())
        assert_same(checkpoint["state"], case["checkpoint"]["state"])
    params = list(model.parameters())
    for param, grad in zip(params, noise([x.shape for x in params], 3), strict=True):
        param.grad = grad
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), case["one step later"])
