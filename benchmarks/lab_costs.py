"""What `compare` itself costs: on each step, on start-up, and on studies of ten times the size."""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from headway import lab
from headway.lab.define import contenders
from headway.lab.train import loop as training
from headway.lab.train.records import RunSpec
from headway.lab.zoo import models


def seconds(action, *args, **keywords):
    start = perf_counter()
    action(*args, **keywords)
    return perf_counter() - start


def headway(*arguments):
    subprocess.run([sys.executable, "-m", "headway", *arguments], check=True, capture_output=True)


def loop_overhead(steps=200, evaluations=20):
    """One run of `compare` over the same training and evaluation written by hand."""
    train = DataLoader(TensorDataset(torch.randn(6400, 784), torch.randint(10, (6400,))), 128, True)
    validation = [next(iter(train))]
    workload = lab.Workload(
        lambda: models.mlp(784, 1400, 1400, 10), cross_entropy, train, validation
    )
    adamw, trial = contenders.BUILT_IN["adamw"], {"lr": 1e-4, "betas[0]": 0.9, "weight_decay": 0.01}
    setup = training.Setup(
        workload, {"": adamw}, {"": [trial]}, evaluations, False, torch.get_num_threads()
    )

    def by_hand():
        model = workload.model()
        optimizer = adamw.build(model.parameters(), trial)
        batches = (batch for _ in range(steps // len(train)) for batch in train)
        for step, (inputs, targets) in enumerate(batches, 1):
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            if step % (steps // evaluations) == 0:
                with torch.no_grad():
                    cross_entropy(model(validation[0][0]), validation[0][1]).item()

    spec = RunSpec("final", "", 0, 0, steps)
    pairs = [
        (seconds(training.run, setup, spec, torch.device("cpu")), seconds(by_hand))
        for _ in range(9)
    ]
    return median(ours / hand for ours, hand in pairs), median(hand for _, hand in pairs) / steps


def whole_studies():
    print("| Runs | Steps | Evaluations | compare, s | Over training | report, s | Page, MB |")
    print("|--:" * 7 + "|")
    for more_runs, longer in (1, 1), (10, 1), (1, 10):
        sizes = {"trials": 16 * more_runs, "seeds": 8 * more_runs}
        sizes |= {"steps": 400 * longer, "evaluations": 20 * longer}
        with tempfile.TemporaryDirectory() as folder:
            options = (f"--{name}={size}" for name, size in sizes.items())
            whole = seconds(headway, "compare", "digits", *options, "--out", folder)
            runs, page = lab.load(folder).runs, Path(folder, "report.html").stat().st_size
            print(
                f"| {len(runs)} | {sizes['steps']} | {sizes['evaluations']} | {whole:.0f} "
                f"| {whole / sum(run.seconds[-1] for run in runs):.2f} "
                f"| {seconds(headway, 'report', folder):.1f} | {page / 1e6:.1f} |"
            )


if __name__ == "__main__":
    ratio, step = loop_overhead()
    print(f"A run over a hand-written loop with a {1e3 * step:.1f} ms step: {ratio:.3f}")
    print(f"headway --help: {median(seconds(headway, '--help') for _ in range(9)):.3f} s")
    whole_studies()
