import json
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow
# docs/frameworks.md gives the reason for each.
KNOWN = [
    "Acutum rescales its momentum, so it has no dampening or nesterov",
    "allowed: betas must be either both floats or both Tensors",
    r"allowed: betas\[0\] as a Tensor is not supported for capturable=False and foreach=True",
    "allowed: lr as Tensor doesn't work with foreach & not capturable",
    "differentiable must be False, got True",
]


def test_torchs_own_test_inputs_differ_only_where_documented():
    script = ROOT / "tests" / "support" / "torchs_helpers.py"
    assert json.loads(subprocess.check_output([sys.executable, script])) == KNOWN
