"""Checkpoints written by released versions. These files must never be regenerated."""

import pytest
import torch
from helpers import ROOT, assert_same, train, twins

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
    optimizer = build(twins(case["params"]), state_dtype=case["state_dtype"], engine=engine)
    optimizer.load_state_dict(case["checkpoint"])
    assert_same(optimizer.state_dict()["state"], case["checkpoint"]["state"])
    torch.testing.assert_close(train(optimizer, 1, start=3), case["one step later"])
