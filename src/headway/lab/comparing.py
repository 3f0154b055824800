"""`compare`: plans a study, does the runs that its folder lacks, and reports."""

import hashlib
import io
import os
import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
from tqdm import tqdm

from headway.lab.define.contenders import Contender
from headway.lab.define.space import Range, Trial, knobs
from headway.lab.define.workload import Workload
from headway.lab.errors import LabError, check_count, check_ray, look_up
from headway.lab.results.comparison import Comparison, load
from headway.lab.study import protocol
from headway.lab.study import workers as pools
from headway.lab.study.plan import Entry, Plan
from headway.lab.study.search import SEARCHES
from headway.lab.study.store import Store
from headway.lab.train.loop import Setup
from headway.lab.train.preflight import preflight
from headway.lab.train.records import Run, RunSpec, without_addresses
from headway.lab.zoo import workloads

MAX_RUNS = 100_000


def compare(
    workload: Workload | str,
    optimizers: Sequence[str | Contender] | str = ("adam", "sgd", "adamt", "acutum"),
    *,
    trials: int = 16,
    seeds: int = 8,
    steps: int | None = None,
    search: Literal["quasi-random", "grid"] = "quasi-random",
    budgets: Sequence[float] = (),
    evaluations: int = 20,
    seed: int = 0,
    device: str | torch.device | None = None,
    bfloat16: bool = False,
    threads: int | None = None,
    workers: int = 1,
    ray: str | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Comparison:
    """Tune each optimizer equally, rerun the winners on fresh paired seeds, and judge them.

    The same call resumes a study that was stopped, and just reopens one that has finished.

    Args:
        workload: A `Workload`, or the name of a built-in one.
        optimizers: Names or `Contender`s. The first is the baseline.
        trials: The settings tried for each optimizer.
        seeds: The fresh seeds that each winner is rerun on.
        steps: The length of a run; by default, the workload's.
        search: How trials are spread over each search space.
        budgets: Fractions of `steps` at which the winners are rerun as well, each with its whole
            schedule, to find out fairly how soon they reach the baseline's result.
        evaluations: The points on each curve.
        seed: Decides the search and, by counting up from it, every run's seed.
        device: By default, a CUDA GPU if there is one.
        bfloat16: Run the model under bfloat16 autocast.
        threads: For each run. By default, the cores divided among the workers, or one on Ray.
        workers: Runs at a time on this machine, up to its cores or GPUs.
        ray: The address of a Ray cluster to run on.
        out: The study's folder; by default, one under `studies/` that is named for its settings.
        progress: Show a progress bar.
    """
    if isinstance(workload, str):
        workload = workloads.workload(workload)
    steps = workload.steps if steps is None else steps
    check_count("trials", trials, 1, 10_000)
    check_count("seeds", seeds, 2, 10_000)
    check_count("steps", steps, 1, 10**9)
    check_count("evaluations", evaluations, 1, 10_000)
    check_count("seed", seed, 0, 2**31)
    check_count("workers", workers, 1, 10_000)
    if threads is not None:
        check_count("threads", threads, 1, 1024)
    if isinstance(budgets, int | float) or not all(0 < budget < 1 for budget in budgets):
        raise LabError(f"budgets must be a list of fractions between 0 and 1, got {budgets}")
    if ray and workers > 1:
        raise LabError("give workers or ray, not both: Ray uses all that its cluster has")
    if ray:
        check_ray()
    draw = look_up("search", search, SEARCHES)
    target = choose_device(device, must_be_here=not ray)
    here = torch.device("cpu") if ray else target

    fingerprint, copies_batches, contenders = preflight(workload, optimizers, here)
    found = {each.name: each for each in contenders}
    if (total := len(found) * (trials + seeds * (1 + len(budgets)))) > MAX_RUNS:
        raise LabError(f"a study can have {MAX_RUNS:,} runs, and this one would have {total:,}")
    drawn = {name: draw(knobs(entry.space), trials, seed) for name, entry in found.items()}
    plan_with = partial(
        Plan,
        workload=workload.name,
        optimizers=list(found),
        trials=trials,
        search=search,
        steps=steps,
        budgets=sorted({max(1, round(budget * steps)) for budget in budgets} - {steps}),
        evaluations=evaluations,
        tuning_seed=seed,
        final_seeds=list(range(seed + 1, seed + 1 + seeds)),
        objective=workload.objective,
        judged_on="validation" if workload.test is None else "test",
        device=target.type,
        bfloat16=bfloat16,
        schedule=[round(float(workload.multiplier((i + 0.5) / 20)), 9) for i in range(20)],
        fingerprint=fingerprint,
        entries=[_entry(contender, drawn[name], workload) for name, contender in found.items()],
    )

    # A resumed study keeps its threads, so the folder is found without regard to them.
    store = Store(out or _default_folder(plan_with(threads=0)))
    saved = store.read_plan()
    share = 1 if ray else max(1, min(pools.cores() // workers, torch.get_num_threads()))
    plan = plan_with(threads=threads or (saved.threads if saved else share))
    snapshots = partial(store.snapshot_path, plan)
    setup = Setup(
        workload, found, drawn, evaluations, bfloat16, plan.threads, snapshots, copies_batches
    )
    worker = pools.Worker(setup, here)
    if not saved:  # meet a broken contender now, and leave no folder that refuses its repair
        for spec in protocol.tuning_specs(plan)[: len(found)]:
            worker.warm_up(spec)

    runner: AbstractContextManager[pools.Runner] = nullcontext(worker.run_all)
    devices = pools.devices_for(workers, target, plan.threads)
    if ray:
        runner = pools.ray_cluster(setup, target, ray)
    elif len(devices) > 1:
        runner = pools.local_processes(setup, devices)
    if progress and len(devices) < workers:
        print(
            f"Using {len(devices)} of {workers} workers: there is no room for more.",
            file=sys.stderr,
        )
    with store.locked():
        store.claim(plan)
        if progress and saved:
            print(f"Reusing the runs that are already in {store.folder}.", file=sys.stderr)
        with runner as run_all:
            _complete(plan, store, run_all, progress)
        comparison = load(store.folder)
        comparison.save()
    return comparison


def _complete(plan: Plan, store: Store, run_all: pools.Runner, progress: bool) -> None:
    final_steps = len(plan.final_seeds) * (plan.steps + sum(plan.budgets))
    total = len(plan.optimizers) * (plan.trials * plan.steps + final_steps)
    bar = tqdm(
        total=total,
        unit="step",
        file=sys.stderr if progress else io.StringIO(),
        mininterval=0.2 if sys.stderr.isatty() else 5,
        bar_format="{desc} {percentage:3.0f}% |{bar}| {elapsed} gone, {remaining} left",
        smoothing=0,
    )

    def phase(label: str, specs: list[RunSpec]) -> list[Run]:
        runs = {spec: run for spec in specs if (run := store.read_run(plan, spec))}
        bar.initial += (resumed := sum(spec.steps for spec in runs))  # not part of the rate
        bar.n += resumed
        counted = bar.n
        bar.set_description_str(f"{label} {len(runs)}/{len(specs)}", refresh=False)
        for run in run_all([spec for spec in specs if spec not in runs], bar.update):
            store.write_run(plan, run)
            runs[run.spec] = run
            counted += run.spec.steps
            bar.set_description_str(f"{label} {len(runs)}/{len(specs)}", refresh=False)
            bar.update(counted - bar.n)
        return list(runs.values())

    with bar:
        tuning = phase("Tuning", protocol.tuning_specs(plan))
        phase("Fresh seeds", protocol.final_specs(plan, tuning))


def choose_device(name: str | torch.device | None, must_be_here: bool) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise LabError(f"{name!r} is not a device; try 'cpu' or 'cuda'") from None
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = (
        torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    )
    if must_be_here and device.type != "cpu" and (device.index or 0) >= count:
        raise LabError(f"this machine has no device {device}")
    return device


def _entry(contender: Contender, trials: list[Trial], workload: Workload) -> Entry:
    def written(value: Any) -> Any:
        is_plain = value is None or type(value) in (bool, int, float, str)
        return value if is_plain else without_addresses(repr(value))

    tuned = knobs(contender.space)
    params = "workload.groups(model)" if workload.groups else None
    return Entry(
        name=contender.name,
        scales={
            name: knob.scale if isinstance(knob, Range) else "choice"
            for name, knob in tuned.items()
        },
        trials=[{name: written(value) for name, value in trial.items()} for trial in trials],
        sources=[without_addresses(contender.source(trial, params)) for trial in trials],
    )


def _default_folder(plan: Plan) -> Path:
    """Named for what is exact in the plan, and numbered if only its measurements differ."""
    exact = {
        name: value for name, value in plan.fingerprint.items() if not isinstance(value, float)
    }
    digest = hashlib.sha256(msgspec.json.encode(replace(plan, fingerprint=exact))).hexdigest()
    words = re.findall(r"\w+", plan.workload[:40])
    name = "-".join([*words, digest[:8]])
    folders = (Path("studies", f"{name}-{n}" if n > 1 else name) for n in count(1))
    return next(folder for folder in folders if Store(folder).has_room_for(plan))
