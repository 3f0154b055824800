"""Takes a study through the protocol, doing only the runs that its folder lacks."""

import io
import sys
from collections.abc import Callable
from functools import partial

from tqdm import tqdm

from headway.lab.study import protocol
from headway.lab.study.plan import Conclusion, Plan
from headway.lab.study.rounds import drive
from headway.lab.study.store import Store, run_name
from headway.lab.train.loop import Setup
from headway.lab.train.records import Run, RunSpec
from headway.lab.workers.worker import Runner


def complete(
    plan: Plan,
    store: Store,
    before: Conclusion | None,
    runner: Runner,
    setup: Setup,
    on_run: Callable[[Run], object],
    progress: bool,
) -> Conclusion:
    with _bar(plan, progress) as bar:
        ledger = _Ledger(plan, store, bar)
        get = partial(ledger.get, runner, on_run)
        findings = drive(protocol.conclude(plan, ledger.find, before), get)
        bar.total = bar.n  # it was for a study that stops nothing early
    return Conclusion(
        plan,
        {name: finding.tuning for name, finding in findings.items()},
        {name: finding.judgement for name, finding in findings.items()},
        {
            x: setup.contenders[x].line_for(setup.workload, y.tuning.best)
            for x, y in findings.items()
        },
        [run_name(run.spec) for finding in findings.values() for run in finding.runs],
    )


class _Ledger:
    """The runs that this study has used so far."""

    def __init__(self, plan: Plan, store: Store, bar: tqdm) -> None:
        self._plan, self._store, self._bar = plan, store, bar
        self._runs: dict[str, Run] = {}

    def find(self, spec: RunSpec) -> Run | None:
        if (name := run_name(spec)) not in self._runs and (
            run := self._store.find(self._plan, spec)
        ):
            self._runs[name] = run
            self._bar.initial += spec.steps  # not part of the rate
            self._bar.n += spec.steps
        return self._runs.get(name)

    def get(
        self, runner: Runner, on_run: Callable[[Run], object], specs: list[RunSpec]
    ) -> list[Run]:
        missing = {run_name(spec): spec for spec in specs if not self.find(spec)}
        bar, counted = self._bar, self._bar.n
        for run in runner(list(missing.values()), bar.update):
            self._store.write_run(run)
            self._runs[run_name(run.spec)] = run
            on_run(run)
            label = "Tuning" if run.spec.phase == "tuning" else "Fresh seeds"
            bar.set_description_str(f"{label}, run {len(self._runs)}", refresh=False)
            counted += run.spec.steps
            bar.update(counted - bar.n)
        return [self._runs[run_name(spec)] for spec in specs]


def _bar(plan: Plan, is_shown: bool) -> tqdm:
    finals = plan.seeds * (plan.steps + sum(plan.budgets))
    tuning = plan.trials + plan.seeds * (plan.search == "adaptive")  # with the replicates
    trials = (tuning * plan.steps for entry in plan.entries if entry.knobs)
    return tqdm(
        total=sum(trials) + len(plan.entries) * finals,
        file=sys.stderr if is_shown else io.StringIO(),
        mininterval=0.2 if sys.stderr.isatty() else 5,
        bar_format="{desc} {percentage:3.0f}% |{bar}| {elapsed} gone, at most {remaining} left",
        smoothing=0,
    )
