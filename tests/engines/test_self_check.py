"""The self-check raises no false alarm. `test_launcher.py` shows it catching real faults."""

import pytest
import torch
from helpers import parameters

from headway.engines.dispatch import choice
from headway.engines.dispatch.self_check import find_fault
from headway.engines.fused.variants import KINDS, Form, variants_of
from headway.lab.bench import check, devices
from headway.lab.cli.parser import main

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(torch.float32, None), (torch.bfloat16, torch.int8), (torch.complex128, None)],
    ids=str,
)
def test_sound_kernels_pass_in_any_mode(make, dtype, state_dtype):
    optimizer = make(params := parameters(dtype=dtype))
    program = optimizer.rule.read(optimizer.defaults | {"max_grad_norm": 1.0})[0]
    if make.engine == "torch" or program.stages:
        pytest.skip("has no kernel of its own")
    variants = variants_of(program, state_dtype if program.ratios else None)
    form = Form(variants, KINDS.index((dtype, dtype)), params[0].device)
    with torch.inference_mode(), torch.device("meta"):
        assert find_fault(choice.load(make.engine), form) is None


@pytest.fixture
def briefly(monkeypatch):
    monkeypatch.setattr(check, "_MODELS", {"tiny": lambda: torch.nn.Linear(3, 2)})
    monkeypatch.setattr(devices, "copy_bandwidth", lambda *_: 1e10)


@pytest.mark.usefixtures("briefly")
@pytest.mark.parametrize("automatic", ["numba", "torch"])
def test_the_check_command_prints_a_block_to_paste(capsys, monkeypatch, automatic):
    monkeypatch.setitem(choice._AUTOMATIC, "cpu", automatic)
    assert main(["check", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == lines[-1] == "```"
    assert torch.__version__ in lines[1]
    assert sum(f"({automatic}): passed" in line for line in lines) == 6
    assert sum(line.startswith("| tiny |") for line in lines) == 4


def test_the_check_command_fails_with_the_reason(capsys, monkeypatch):
    monkeypatch.setitem(choice._LOADED, "numba", "the Numba engine cannot be loaded (gone)")
    assert main(["check", "--device", "cpu"]) == 1
    assert "AdamWT (numba): FAILED: the Numba engine cannot be loaded" in capsys.readouterr().out
    assert main(["check", "--device", "cuda:99"]) == 2
    assert capsys.readouterr().err == "headway: this machine has no device cuda:99\n"
