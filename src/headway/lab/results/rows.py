"""A study's runs as a plain table."""

import csv
import io
import math
from collections.abc import Sequence
from typing import Any

from headway.lab.define.space import Range, values_at
from headway.lab.study.plan import Plan
from headway.lab.train.records import Run

type Row = dict[str, Any]


def row_of(plan: Plan, run: Run) -> Row:
    """A study's rows have the same keys, each of one type: a gap is NaN or empty text."""
    spec, status = run.spec, "stopped" if run.was_stopped else "finished"
    row: Row = {
        "optimizer": spec.contender,
        "phase": spec.phase,
        "search": spec.search,
        "seed": spec.seed,
        "planned_steps": spec.steps,
        "steps": run.diverged_at or run.steps[-1],
        "status": "diverged" if run.diverged_at else status,
        "seconds": run.seconds[-1],
    }
    values = values_at(plan.knobs_of(spec.contender), spec.point)
    for name, is_numeric in _settings(plan).items():
        value = float(values.get(name, math.nan)) if is_numeric else str(values.get(name, ""))
        row[f"setting/{name}" if name in row else name] = value
    measures = [
        key.removeprefix("validation/") for key in run.curves if key.startswith("validation/")
    ]
    roles = dict.fromkeys(["validation", plan.judged_on])
    for key in "train/loss", *(f"{role}/{name}" for role in roles for name in measures):
        last = None if run.diverged_at else run.curves.get(key, [None])[-1]
        row[key] = math.nan if last is None else float(last)
    return row


def as_csv(rows: Sequence[Row]) -> bytes:
    """With the mark at its start by which spreadsheets know UTF-8."""
    writer = csv.writer(text := io.StringIO())
    writer.writerows(map(_cell, line) for line in [rows[0], *(row.values() for row in rows)])
    return text.getvalue().encode("utf-8-sig")


def _settings(plan: Plan) -> dict[str, bool]:
    """Every knob that any contender has, and whether all of its values are numbers."""
    found: dict[str, bool] = {}
    for name, knob in (item for entry in plan.entries for item in entry.knobs.items()):
        is_numeric = isinstance(knob, Range) or all(type(x) in (int, float) for x in knob)
        found[name] = found.get(name, True) and is_numeric
    return found


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from taking text for a formula, a number or a date."""
    if isinstance(value, str):
        return f"'{value}" if value and not value[0].isalpha() else value
    return "" if math.isnan(value) else value
