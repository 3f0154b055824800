"""How often `compare` gives a false verdict, finds a true one, and tunes well, on real training.

python benchmarks/verdicts.py OUT [SEEDS]

Every study is a call of `compare` with its defaults, on scikit-learn's digits. OUT keeps each one's
result, so the same command resumes.
"""

import json
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.optim import AdamW

from headway import lab
from headway.lab import Contender, Range
from headway.lab.zoo import workloads

QUIET = "classifier", "autoencoder", "linear"
NOISY = "small batches", "constant rate"
FIRST_SEED = 1000  # the protocol was designed on lower ones


@cache
def workload(name):
    digits = workloads.workload("digits")
    hidden, outputs, batch, schedule = {
        "classifier": (nn.Tanh, 10, 128, "cosine"),
        "autoencoder": (nn.Tanh, 64, 64, "linear"),
        "linear": (None, 64, 256, "constant"),
        "small batches": (nn.ReLU, 10, 16, "cosine"),
        "constant rate": (nn.ReLU, 10, 32, "constant"),
    }[name]

    def model():
        if not hidden:
            return nn.Linear(64, outputs)
        return nn.Sequential(nn.Linear(64, 32), hidden(), nn.Linear(32, outputs))

    loss = digits.loss if outputs == 10 else _reconstruction
    train = replace(digits.train, size=batch)
    return replace(
        digits, model=model, loss=loss, train=train, metrics={}, schedule=schedule, steps=30
    )


def _reconstruction(model, batch):
    return functional.mse_loss(model(batch[0]), batch[0])


class Skipping(AdamW):
    """Loses one step in every `period`."""

    def __init__(self, params, period, **settings):
        super().__init__(params, **settings)
        self.period, self.calls = period, 0

    def step(self):
        self.calls += 1
        if self.calls % self.period != self.period // 2:
            super().step()


SPACE = {
    "lr": Range(1e-3, 1.0),
    "betas": (Range(0.0, 0.98, "momentum"), Range(0.9, 0.999, "momentum")),
    "weight_decay": Range(1e-4, 1.0),
    "fused": True,
}
WIDER = {
    "lr": Range(1e-7, 10.0),
    "betas": (Range(0.0, 0.998, "momentum"), Range(0.9, 0.9999, "momentum")),
    "weight_decay": Range(1e-7, 1.0),
}
BASELINE = Contender("adamw", AdamW, SPACE)
# Each is AdamW, with its best settings inside its space.
TWINS = {
    "lr relabelled": (lambda params, lr, **rest: AdamW(params, 3 * lr, **rest), SPACE),
    "momentum relabelled": (
        lambda params, betas, **rest: AdamW(params, betas=(betas[0] ** 2.5, betas[1]), **rest),
        SPACE,
    ),
    "wider ranges": (AdamW, SPACE | WIDER),
    "an idle knob": (
        lambda params, idle, **rest: AdamW(params, **rest),
        SPACE | {"idle": Range(0.0, 1.0, "linear")},
    ),
}
HANDICAPPED = {
    "a fifth": (Skipping, SPACE | {"period": 5}),
    "a tenth": (Skipping, SPACE | {"period": 10}),
    "half": (Skipping, SPACE | {"period": 2}),
}
SMALL = (4, 3), (8, 4), (16, 8)  # trials and seeds


def compare(name, rival, seed, validation_only=False, **options):
    problem = replace(workload(name), test=None) if validation_only else workload(name)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(lab.Comparison, "save"):
        fixed = {"threads": 1, "evaluations": 1, "progress": False, "out": folder}
        return lab.compare(problem, rival, seed=100 * seed, **fixed | options)


def duel(name, label, seed, trials=None, seeds=None):
    """The outcome, whether the interval leaves out zero, and the cost in whole runs for each."""
    sizes = {"trials": trials, "seeds": seeds} if trials else {}
    rival = Contender(label, *(TWINS | HANDICAPPED)[label])
    result = compare(name, [BASELINE, rival], seed, **sizes)
    low, high = (standing := result.standings[label]).interval
    steps = sum(run.diverged_at or run.steps[-1] for run in result.runs)
    return {
        "outcome": standing.outcome,
        "excludes zero": not low <= 0 <= high,
        "cost": steps / result.plan.steps / 2,
        "settings": result.standings["adamw"].settings,
    }


def long_search(name, seed):
    idle = Contender("idle", AdamW, {"lr": 0.0})
    return compare(name, [BASELINE, idle], seed, trials=400, seeds=2).standings["adamw"].settings


def quality(name, settings):
    """The validation loss that these settings give, on 24 seeds that no search has had."""
    betas = settings["betas[0]"], settings["betas[1]"]
    own = {"lr": settings["lr"], "betas": betas, "weight_decay": settings["weight_decay"]}
    pair = [Contender("pasted", AdamW, SPACE | own), Contender("idle", AdamW, {"lr": 0.0})]
    return compare(name, pair, 10**6, True, seeds=24).standings["pasted"].mean


def do(task):
    function, *arguments = task
    return globals()[function](*arguments)


def results_of(tasks, path):
    """In order, from the file where it has them."""
    lines = path.read_text().splitlines() if path.exists() else []
    known = {json.dumps(task): result for task, result in map(json.loads, lines)}
    missing = [task for task in tasks if json.dumps(task) not in known]
    with ProcessPoolExecutor() as pool, path.open("a", buffering=1) as file:
        for task, result in zip(missing, pool.map(do, missing), strict=True):
            known[json.dumps(task)] = result
            print(json.dumps([task, result]), file=file)
    return [known[json.dumps(task)] for task in tasks]


def print_table(title, cells, describe):
    columns = list(dict.fromkeys(column for _, column in cells))
    print(f"\n| {title} | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
    for row in dict.fromkeys(row for row, _ in cells):
        print(f"| {row} | {' | '.join(describe(cells[row, x]) for x in columns)} |")


def count(key, value=True):
    return lambda results: f"{sum(x[key] == value for x in results)} of {len(results)}"


def main(out, seeds="15"):
    Path(out).mkdir(exist_ok=True)
    run, seeds = partial(results_of, path=Path(out, "results.jsonl")), int(seeds)

    def table(labels, names, repeats, sizes=((),)):
        """No two studies share a seed."""
        cases = list(product(sizes, labels, names))
        tasks = [
            ("duel", name, label, FIRST_SEED + len(cases) * repeat + index, *size)
            for repeat in range(repeats)
            for index, (size, label, name) in enumerate(cases)
        ]
        cells = defaultdict(list)
        for (_, name, label, _, *size), result in zip(tasks, run(tasks), strict=True):
            cells["{} trials, {} seeds".format(*size) if size else label, name].append(result)
        return cells

    found = table(HANDICAPPED, QUIET, seeds)
    print_table("Found worse, if it loses", found, count("outcome", "worse"))
    print_table("Whole runs for each", found, lambda x: f"{fmean(y['cost'] for y in x):.0f}")
    print_table("False verdicts", table(TWINS, QUIET + NOISY, seeds), count("excludes zero"))
    small = table(TWINS, QUIET + NOISY, max(1, seeds // 3), SMALL)
    print_table("False verdicts", small, count("excludes zero"))

    for name in QUIET:
        references = run([("long_search", name, FIRST_SEED + seed) for seed in range(2)])
        pasted = [result["settings"] for result in found["a fifth", name]]
        losses = run([("quality", name, settings) for settings in references + pasted])
        excess = torch.tensor(losses[2:]) / fmean(losses[:2]) - 1
        print(
            f"\n{name}: the line to paste is {excess.mean():+.1%} from a search ten times as long, "
            f"and {excess.min():+.1%} to {excess.max():+.1%} in single studies"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
