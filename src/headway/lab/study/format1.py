"""Reads a finished study in format 1 as one of today's.

Its trials were fixed beforehand and ran on one seed, and each contender had one winner.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from headway.lab.define.space import Knob, Point, Range
from headway.lab.errors import LabError
from headway.lab.files import read_json
from headway.lab.study.plan import Conclusion, Entry, Judgement, Plan, Tuning
from headway.lab.study.statistics import RISK
from headway.lab.train.records import Run, RunSpec, check_run

_RESTORE = "restore it from a copy"


@dataclass
class _Entry:
    name: str
    scales: dict[str, Literal["linear", "log", "momentum", "choice"]]
    trials: list[dict[str, Any]]
    sources: list[str]

    def knobs(self) -> dict[str, Knob]:
        """The ranges were not kept, so each is as wide as what was tried."""
        knobs: dict[str, Knob] = {}
        for name, scale in self.scales.items():
            tried = list(dict.fromkeys(trial[name] for trial in self.trials))
            if all(type(x) in (int, float) for x in tried):
                tried.sort()
            knobs[name] = tried
            if scale != "choice" and len(tried) > 1:
                low = next(x for x in tried if x or scale != "log")  # a grid's default may be zero
                knobs[name] = Range(low, tried[-1], scale) if low < tried[-1] else tried
        return knobs

    def point(self, knobs: dict[str, Knob], index: int) -> Point:
        values = self.trials[index].items()
        return {
            name: x if isinstance(y := knobs[name], Range) else y.index(x) for name, x in values
        }


@dataclass
class _Study:
    entries: list[_Entry]
    tuning_seed: int
    final_seeds: list[int]


def load(folder: Path) -> tuple[Conclusion, list[Run]]:
    fields = read_json(folder / "study.json", dict, _RESTORE)
    old = _convert(fields, _Study, folder / "study.json")
    entries = [Entry(entry.name, entry.knobs(), entry.sources[0], {}) for entry in old.entries]
    changed = {
        "entries": msgspec.to_builtins(entries),
        "seed": old.tuning_seed,
        "seeds": len(old.final_seeds),
    }
    plan = _convert(fields | changed, Plan, folder / "study.json")

    def read(place: int, phase: Any, index: int, seed: int, steps: int) -> Run:
        path = folder / "runs" / f"{phase}-{place}-trial{index}-seed{seed}-steps{steps}.json"
        if not path.exists():
            raise LabError(f"the study in {folder} is unfinished, and format 1 cannot be resumed")
        record, entry = read_json(path, dict, _RESTORE), old.entries[place]
        point = entry.point(entries[place].knobs, index)
        spec = RunSpec(phase, entry.name, point, seed, steps, plan.evaluations, index=index)
        run = _convert(record | {"spec": msgspec.to_builtins(spec)}, Run, path)
        named = {"phase": phase, "contender": entry.name, "index": index, "seed": seed}
        check_run(
            run,
            path,
            record.get("spec") == named | {"steps": steps},
            plan.objective,
            plan.judged_on,
        )
        return run

    places = range(len(entries))
    runs = [read(x, "tuning", i, plan.seed, plan.steps) for i in range(plan.trials) for x in places]
    winners = [
        min(runs[x :: len(places)], key=lambda run: run.rank(plan.objective)).spec for x in places
    ]
    for steps in plan.steps, *plan.budgets:
        runs += (
            read(x, "final", winners[x].index, y, steps) for y in old.final_seeds for x in places
        )
    tunings = {spec.contender: Tuning(spec.point, [], {}) for spec in winners}
    sources = {x.name: x.sources[spec.index] for x, spec in zip(old.entries, winners, strict=True)}
    return Conclusion(plan, tunings, dict.fromkeys(tunings, Judgement(RISK)), sources, []), runs


def _convert[T](fields: dict[str, Any], kind: type[T], path: Path) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise LabError(f"{path} is damaged ({error}); {_RESTORE}") from None
