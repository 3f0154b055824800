"""`compare`: plans a study, does the runs that its folder lacks, and reports."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, get_args

import msgspec
import torch

from headway.lab.define.contenders import Contender, written
from headway.lab.define.space import Range, knobs, middle
from headway.lab.define.workload import Workload
from headway.lab.errors import LabError, check_count, check_number, check_ray, look_up
from headway.lab.results.comparison import Comparison, load
from headway.lab.results.rows import Row, row_of
from headway.lab.study import designs, growth
from headway.lab.study.execution import complete
from headway.lab.study.plan import DEFAULT_SEEDS, DEFAULT_TRIALS, Entry, Plan, Search
from headway.lab.study.store import Store
from headway.lab.train.loop import Setup
from headway.lab.train.preflight import preflight
from headway.lab.train.records import Run, RunSpec
from headway.lab.workers import cluster, local
from headway.lab.workers.worker import Runner, Worker
from headway.lab.zoo import workloads

DEFAULT_OPTIMIZERS = "adam", "sgd", "adamt", "acutum"
MAX_RUNS = 100_000


def compare(
    workload: Workload | str,
    optimizers: Sequence[str | Contender] | str = DEFAULT_OPTIMIZERS,
    *,
    trials: int = DEFAULT_TRIALS,
    seeds: int = DEFAULT_SEEDS,
    steps: int | None = None,
    search: Search = "adaptive",
    margin: float | None = None,
    stop_early: bool = True,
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
    on_run: Callable[[Row], object] | None = None,
) -> Comparison:
    """Tune each optimizer equally, rerun the winners on fresh paired seeds, and judge them.

    The same call resumes a study that was stopped, and just reopens one that has finished. With
    more trials, seeds, optimizers or budgets, it does only the runs that are missing.

    Args:
        workload: A `Workload`, or the name of a built-in one.
        optimizers: Names or `Contender`s. The first is the baseline.
        trials: The most settings that are tried for each optimizer.
        seeds: The most fresh seeds that each optimizer is then run on.
        steps: The length of a run; by default, the workload's.
        search: "adaptive" chooses each trial from the results so far. "quasi-random" and "grid" fix
            them all beforehand, and so leave wider intervals.
        margin: The difference in the objective that is too small to matter. By default, 1% of the
            baseline's result, or of what training gained if that is less.
        stop_early: Stop trials that are hopeless, and optimizers whose outcome is already clear.
        budgets: Fractions of `steps` at which the winners are rerun as well, each with its whole
            schedule, to find out fairly how soon they reach the baseline's result.
        evaluations: The points on each curve. An adaptive search's trials have four.
        seed: Decides the search and, by counting up from it, every run's seed.
        device: By default, a CUDA GPU if this machine has one, or on Ray, if the cluster has.
        bfloat16: Run the model under bfloat16 autocast.
        threads: For each run. By default, the cores divided among the workers, or one on Ray.
        workers: Runs at a time on this machine, up to its cores or GPUs.
        ray: The address of a Ray cluster to run on.
        out: The study's folder; by default, one under `studies/` that is named for its settings.
        progress: Show a progress bar.
        on_run: Called in this process as each run finishes, with its row of `Comparison.rows`.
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
    if not (on_run is None or callable(on_run)):
        raise LabError(f"on_run must be a function of one row, got {on_run!r}")
    if ray and workers > 1:
        raise LabError("give workers or ray, not both: Ray uses all that its cluster has")
    if ray:
        check_ray()
    if margin is not None:
        check_number("margin", margin, "[0, inf)")
    if (workload.warmup or 0) > steps:
        raise LabError(f"a warm-up of {workload.warmup} steps is longer than the run's {steps}")
    look_up("search", search, dict.fromkeys(get_args(Search.__value__)))
    here = torch.device("cpu") if ray else choose_device(device, must_be_here=True)

    fingerprint, copies_batches, contenders, marks = preflight(workload, optimizers, steps, here)
    if (total := len(contenders) * (trials + seeds * (2 + len(budgets)))) > MAX_RUNS:
        raise LabError(f"a study can have {MAX_RUNS:,} runs, and this one would have {total:,}")
    entries = [_entry(each, workload, marks[each.name]) for each in contenders]
    for entry in entries if search == "grid" else ():
        designs.check_grid(entry.knobs, trials)
    plan_with = partial(
        Plan,
        workload=workload.name,
        entries=entries,
        trials=trials,
        seeds=seeds,
        search=search,
        steps=steps,
        budgets=sorted({max(1, round(budget * steps)) for budget in budgets} - {steps}),
        evaluations=evaluations,
        seed=seed,
        objective=workload.objective,
        judged_on="validation" if workload.test is None else "test",
        bfloat16=bfloat16,
        schedule=[round(workload.multiplier(1 + i * steps // 20, steps), 9) for i in range(20)],
        fingerprint=fingerprint,
        margin=None if margin is None else float(margin),
        stop_early=stop_early,
    )

    with cluster.connected(ray) if ray else nullcontext(here) as available:
        target = choose_device(device, must_be_here=False) if ray and device else available
        # A resumed study keeps its threads, so the folder is found without regard to them.
        store = Store(out or _default_folder(plan_with(device=target.type, threads=0)))
        saved = store.read()
        share = 1 if ray else max(1, min(local.cores() // workers, torch.get_num_threads()))
        threads = threads or (saved.plan.threads if saved else share)
        plan = plan_with(device=target.type, threads=threads)
        if saved and saved.has_concluded(plan) and store.has_all(saved):
            return load(store.folder)

        by_name = {each.name: each for each in contenders}
        setup = Setup(workload, by_name, bfloat16, threads, store.snapshot_path, copies_batches)
        worker = Worker(setup, here)
        for each in contenders:  # meet a broken one now, and leave no folder to refuse its repair
            if not saved or each.name not in saved.plan.optimizers:
                worker.warm_up(RunSpec("tuning", each.name, middle(each.space), seed, steps, 1))
        runner = (
            cluster.ray_tasks(setup, target)
            if ray
            else _on_this_machine(worker, setup, workers, here, progress)
        )
        del worker  # whose models would take up room beside another worker's
        if progress and saved:
            print(f"Reusing the runs that are already in {store.folder}.", file=sys.stderr)
        return _carry_out(plan, store, setup, runner, on_run, progress)


def _on_this_machine(
    worker: Worker, setup: Setup, workers: int, device: torch.device, progress: bool
) -> AbstractContextManager[Runner]:
    devices = local.devices_for(workers, device, setup.threads)
    if progress and len(devices) < workers:
        print(f"There is room for only {len(devices)} of {workers} workers.", file=sys.stderr)
    return (
        local.local_processes(setup, devices) if len(devices) > 1 else nullcontext(worker.run_all)
    )


def _carry_out(
    plan: Plan,
    store: Store,
    setup: Setup,
    runner: AbstractContextManager[Runner],
    on_run: Callable[[Row], object] | None,
    progress: bool,
) -> Comparison:
    def tell(run: Run) -> None:
        if on_run:
            on_run(row_of(plan, run))

    with store.locked():
        claimed = store.claim(plan)
        with runner as run_all:
            conclusion = complete(plan, store, claimed.conclusion, run_all, setup, tell, progress)
        store.conclude(claimed, conclusion)
        comparison = load(store.folder)
        comparison.save()
    return comparison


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


def _entry(contender: Contender, workload: Workload, fingerprint: dict[str, Any]) -> Entry:
    tuned = {
        name: knob if isinstance(knob, Range) else list(map(written, knob))
        for name, knob in knobs(contender.space).items()
    }
    source = contender.line_for(workload, middle(contender.space))
    return Entry(contender.name, tuned, source, fingerprint)


def _default_folder(plan: Plan) -> Path:
    """Named for what is exact in the plan and cannot grow, and numbered if that is taken."""
    exact = {name: x for name, x in plan.fingerprint.items() if not isinstance(x, float)}
    fixed = {name: x for name, x in vars(plan).items() if name not in growth.GROWABLE}
    facts = msgspec.json.encode([fixed | {"fingerprint": exact}, plan.optimizers[0]])
    name = "-".join(
        [*re.findall(r"\w+", plan.workload[:40]), hashlib.sha256(facts).hexdigest()[:8]]
    )
    for folder in (Path("studies", f"{name}-{n}" if n > 1 else name) for n in count(1)):
        saved = Store(folder).read()
        if not saved or not saved.obstacle_to(replace(plan, threads=saved.plan.threads)):
            break
    return folder
