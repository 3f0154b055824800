"""Each example, stopped and resumed, ends where its unbroken run does."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_same, run_python

from headway import lab

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
RUNS = [
    ["--steps", "8", "--out", "unbroken"],
    ["--steps", "8", "--out", "resumed", "--stop-at", "4"],
    ["--steps", "8", "--out", "resumed"],
]

# One process does all three runs, since importing the frameworks takes longer than they do.
IN_TURN = f"""
    import runpy, shutil, sys, torch, headway
    script, *fixed = sys.argv[1:]
    steps, step = [], headway.RuleOptimizer._update
    headway.RuleOptimizer._update = lambda self: (steps.append(0), step(self))[1]
    for index, options in enumerate({RUNS}):
        torch.manual_seed(index)
        sys.argv = [script, *fixed, *options]
        runpy.run_path(script)
        if "--stop-at" in options:
            shutil.copy("resumed/model.pt", "stopped.pt")
    assert len(steps) == 16, len(steps)
"""
AS_MAIN = """
    import runpy, sys
    del sys.argv[0]
    runpy.run_path(sys.argv[0])
"""
TINY_MODEL = """
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer
    letters = {letter: index for index, letter in enumerate("abcdefghijklmnopqrstuvwxyz")}
    GPT2Tokenizer(letters, merges=[]).save_pretrained("tiny")
    config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained("tiny")
"""


def assert_resumed(folder):
    unbroken, stopped, resumed = (
        torch.load(folder / name)
        for name in ("unbroken/model.pt", "stopped.pt", "resumed/model.pt")
    )
    assert_same(resumed, unbroken)
    assert not any(map(torch.equal, stopped.values(), unbroken.values()))


@pytest.mark.parametrize("example", ["accelerate_loop.py", "lightning_module.py"])
def test_a_loop_under_a_framework(example, tmp_path):
    run_python(IN_TURN, EXAMPLES / example, cwd=tmp_path, env=OFFLINE, timeout=300)
    assert_resumed(tmp_path)


def test_transformers_trainer(tmp_path):
    (tmp_path / "text").write_text("".join(chr(97 + i * i % 251 % 26) for i in range(3000)))
    arguments = EXAMPLES / "transformers_trainer.py", "text", "--model", "tiny"
    run_python(TINY_MODEL + IN_TURN, *arguments, cwd=tmp_path, env=OFFLINE, timeout=300)
    assert_resumed(tmp_path)


def test_comparing_optimizers_on_a_lora_fine_tune(tmp_path):
    (tmp_path / "text").write_text("".join(chr(97 + i * i % 251 % 26) for i in range(3000)))
    arguments = EXAMPLES / "compare_lora.py", "text", "--model=tiny", "--steps=3", "--trials=2"
    output = run_python(TINY_MODEL + AS_MAIN, *arguments, cwd=tmp_path, env=OFFLINE, timeout=300)
    assert "mine was not tuned" in output
    (folder,) = tmp_path.glob("studies/*")
    finals = [run for run in lab.load(folder).runs if run.spec.phase == "final"]
    assert all(run.curves["test/loss"][-1] != run.curves["test/loss"][0] for run in finals)


def test_comparing_optimizers_on_a_lightning_module(tmp_path):
    output = run_python(AS_MAIN, EXAMPLES / "compare_lightning.py", cwd=tmp_path, timeout=300)
    assert "validation loss is clearly better for adamwt" in output


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_torchrun_with_fsdp2(tmp_path):
    for options in RUNS:
        with socket.create_server(("127.0.0.1", 0)) as server:
            meeting = ["--master-addr", "127.0.0.1", "--master-port", str(server.getsockname()[1])]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        command = [*torchrun, *meeting, EXAMPLES / "fsdp2.py", *options]
        subprocess.run(command, cwd=tmp_path, env=OFFLINE, check=True, timeout=300)
        if "--stop-at" in options:
            (tmp_path / "resumed/model.pt").rename(tmp_path / "stopped.pt")
    assert_resumed(tmp_path)
