"""How many steps and seconds Muon and MuonT need to reach a tuned AdamW's loss, and each other's.

python benchmarks/suite.py DATA OUT [WORKLOAD ...]

The studies resume. Seconds are timed afresh at the end, so only that part needs a quiet machine.
"""

import math
import sys
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure

import headway
from headway import lab
from headway.lab.bench.timing import race
from headway.lab.study import statistics
from headway.lab.train.data import endless
from headway.lab.zoo import workloads

NAMES = "final-gated", "final-strips", "suite-transformer", "suite-mlp", "suite-vae", "suite-cnn"
PAIRS = ("muon", "adamw"), ("muont", "adamw"), ("muont", "muon")
OPTIONS = {"trials": 24, "seeds": 5, "seed": 100, "budgets": (0.3, 0.5, 0.75), "evaluations": 1}


def sparing_vectors(model):
    """From decay, as the Muons do."""
    matrices, vectors = (
        [x for x in model.parameters() if (x.ndim > 1) == y] for y in (True, False)
    )
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


# Each tunes four settings. The last is AdamW's β₂, or a Muon's rate for what gets Adam.
RATE = partial(lab.Range, 1e-3, 0.1, "log", limits=(1e-5, 1.0))
BETA1 = lab.Range(0.5, 0.98, "momentum", 0.85, (0.0, 0.999))
BETA2 = lab.Range(0.9, 0.999, "momentum", 0.99, (0.5, 0.9999))
DECAY = {"weight_decay": lab.Range(1e-3, 1.0, "log", 0.03, (1e-6, 10.0))}
MUONS = DECAY | {"adamw_lr": RATE(0.01)}
AS_IN_MUONT = {"adjust_lr_fn": "match_rms_adamw", "adamw_betas": (0.85, 0.99)}
CONTENDERS = [
    lab.Contender(
        "adamw",
        torch.optim.AdamW,
        {"lr": RATE(0.01), "betas": (BETA1, BETA2), **DECAY, "fused": True},
        sparing_vectors,
    ),
    lab.Contender(
        "muon",
        headway.Muon,
        {"lr": RATE(0.02), "momentum": BETA1} | MUONS | AS_IN_MUONT,
        headway.muon_groups,
    ),
    lab.Contender(
        "muont",
        headway.MuonT,
        {"lr": RATE(0.02), "betas": (BETA1, 0.99)} | MUONS,
        headway.muon_groups,
    ),
]


def seconds_per_step(workload, study):
    """Of whole training steps, taking turns. Four make up one cycle of MuonT's whitening."""

    def training(contender):
        model, batches = workload.model(), endless(workload.train, 0, torch.device("cpu"))
        best = study.analysis.tunings[contender.name].best
        optimizer = contender.build(contender.params_of(model, workload), best | {"lr": 1e-3})

        def steps():
            for _ in range(4):
                model.zero_grad()
                workload.compute_loss(model, next(batches)).backward()
                if workload.max_grad_norm:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), workload.max_grad_norm)
                optimizer.step()

        return steps

    times = race({each.name: training(each) for each in CONTENDERS}, rounds=12)
    return {name: seconds / 4 for name, seconds in times.items()}


def gain(study, name, peer):
    """How many times fewer steps `name` needs to reach its peer's result, and an interval."""
    contrast = study.analysis.contrast(name, peer, "test/loss", statistics.RISK)
    if (cost := study.analysis.cost_to_reach(name, peer, contrast)) is None:
        return math.nan, math.nan, math.nan
    least, most = cost.steps_interval
    return tuple(study.plan.steps / steps for steps in (cost.steps, most, least))


def written(value, low, high):
    if math.isnan(value):
        return "not reached"
    ceiling = 0.999 / min(OPTIONS["budgets"])  # no shorter run was made
    value, high = (f"{'≥ ' * (x > ceiling)}{x:.2f}" for x in (value, high))
    return f"{value} ({f'{low:.2f}' if low else 'under 1'} to {high})"


def plain(value):
    return "not reached" if math.isnan(value) else f"{value:.2f}"


def print_table(header, rows):
    print(f"\n| {' | '.join(header)} |\n|---{'|--:' * (len(header) - 1)}|")
    for name, cells in rows.items():
        print(f"| `{name}` | {' | '.join(cells)} |")


def draw(steps, seconds, path):
    figure = Figure((8, 2.8), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, unit, gains in zip(panels, ("steps", "seconds"), (steps, seconds), strict=True):
        for offset, pair, label in zip((-0.19, 0.19), PAIRS, ("Muon", "MuonT"), strict=False):
            places = [at + offset for at in range(len(gains))]
            values = [each[pair] for each in gains.values()]
            axes.barh(places, values, 0.36, label=label * (unit == "steps"))
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xlabel(f"Times fewer {unit}")
        axes.set_yticks(range(len(gains)), list(gains))
    axes.invert_yaxis()
    figure.suptitle("To reach a tuned AdamW's loss, in small and short runs", fontsize="medium")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main(data, out, *names):
    torch.set_num_threads(1)
    loaded = {name: workloads.workload(name, data) for name in names or NAMES}
    studies = {
        name: lab.compare(workload, CONTENDERS, out=Path(out, name), threads=1, **OPTIONS)
        for name, workload in loaded.items()
    }
    losses, gains, steps, seconds = {}, {}, {}, {}
    for name, study in studies.items():
        each = seconds_per_step(loaded[name], study)
        gains[name] = {pair: gain(study, *pair) for pair in PAIRS}
        steps[name] = {pair: gains[name][pair][0] for pair in PAIRS}
        seconds[name] = {(a, b): steps[name][a, b] * each[b] / each[a] for a, b in PAIRS}
        gap = study.analysis.contrast("muont", "muon", "test/loss", statistics.RISK)
        losses[name] = [f"{x.mean:#.4g}" for x in study.standings.values()]
        losses[name].append(f"{gap.difference:+.3f} ({gap.low:+.3f} to {gap.high:+.3f})")
        losses[name].append(" / ".join(f"{1e3 * x:.1f}" for x in each.values()))

    labels = [f"{a} over {b}" for a, b in PAIRS]
    print_table(["Steps", *labels], {x: [written(*y) for y in gains[x].values()] for x in gains})
    print_table(["Seconds", *labels], {x: [*map(plain, seconds[x].values())] for x in gains})
    print_table(["Test loss", "adamw", "muon", "muont", "muont − muon", "ms a step"], losses)
    draw(steps, seconds, Path(out, "suite.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
