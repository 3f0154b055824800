"""What `compare` itself costs: on each step, on start-up, and on studies of ten times the size."""

import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from headway import lab
from headway.lab.bench.timing import race, seconds
from headway.lab.train import loop
from headway.lab.train.records import RunSpec
from headway.lab.zoo import models


def headway(*arguments):
    subprocess.run([sys.executable, "-m", "headway", *arguments], check=True, capture_output=True)


def loop_costs(steps=200, evaluations=20):
    """Seconds for one run of `compare`, for the same written by hand, and for reopening a study."""
    train = DataLoader(TensorDataset(torch.randn(6400, 784), torch.randint(10, (6400,))), 64, True)
    validation, build = [next(iter(train))], partial(models.mlp, 784, 700, 700, 10)
    recipe = {"steps": steps, "max_grad_norm": 1.0, "accumulate": 2}
    workload = lab.Workload(build, cross_entropy, train, validation, **recipe)
    adamw = lab.Contender("adamw", torch.optim.AdamW, {"lr": 1e-4, "fused": True})
    setup = loop.Setup(workload, {"adamw": adamw}, False, torch.get_num_threads())
    spec = RunSpec("final", "adamw", {}, 0, steps, evaluations)

    def by_hand():
        model = build()
        optimizer = adamw.build(model.parameters(), {})
        batches = (batch for loader in cycle([train]) for batch in loader)
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            for inputs, targets in islice(batches, 2):
                (cross_entropy(model(inputs), targets) / 2).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if step % (steps // evaluations) == 0:
                with torch.no_grad():
                    cross_entropy(model(validation[0][0]), validation[0][1]).item()

    with tempfile.TemporaryDirectory() as folder:
        study = partial(lab.compare, workload, [adamw, "sgd"], trials=2, seeds=2, out=folder)
        run = partial(loop.run, setup, spec, torch.device("cpu"))
        times = race({"run": run, "by hand": by_hand, "reopen": partial(study, progress=False)}, 9)
    print(
        f"A run over a hand-written loop with a {1e3 * times['by hand'] / steps:.1f} ms step: "
        f"{times['run'] / times['by hand']:.3f}\n"
        f"Reopening a finished study over one of its runs: {times['reopen'] / times['run']:.2f}"
    )


def whole_studies():
    print("| Runs | Steps | Evaluations | compare, s | Over training | report, s | Page, MB |")
    print("|--:" * 7 + "|")
    for more_runs, longer in (1, 1), (10, 1), (1, 10):
        sizes = {"trials": 40 * more_runs, "seeds": 10 * more_runs}
        sizes |= {"steps": 60 * longer, "evaluations": 20 * longer}
        with tempfile.TemporaryDirectory() as folder:
            options = [f"--{name}={size}" for name, size in sizes.items()]
            whole = seconds(partial(headway, "compare", "digits", *options, "--out", folder))
            runs, page = lab.load(folder).runs, Path(folder, "report.html").stat().st_size
            print(
                f"| {len(runs)} | {sizes['steps']} | {sizes['evaluations']} | {whole:.0f} "
                f"| {whole / sum(run.seconds[-1] for run in runs):.2f} "
                f"| {seconds(partial(headway, 'report', folder)):.1f} | {page / 1e6:.1f} |"
            )


if __name__ == "__main__":
    loop_costs()
    print(f"headway --help: {race({0: partial(headway, '--help')}, 9, turn=0)[0]:.3f} s")
    whole_studies()
