"""Whether a folder's study can become the one that is asked for, by doing more runs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from headway.lab.study.plan import Entry, Plan
from headway.lab.train.records import are_close

GROWABLE = "trials", "seeds", "budgets", "margin", "entries"


def conflict(saved: Plan, entries: Sequence[Entry], asked: Plan) -> str | None:
    """What would make runs of the `saved` plan, and of these contenders, wrong for `asked`."""
    known = {entry.name: entry for entry in entries}
    same = [entry for entry in asked.entries if entry.name in known]
    return _difference(_facts(saved, [known[x.name] for x in same]), _facts(asked, same))


def shrinkage(concluded: Plan, asked: Plan) -> str | None:
    """A study that has been judged cannot shrink, or one could choose among its verdicts."""
    for name in "trials", "seeds":
        if (now := getattr(asked, name)) < (was := getattr(concluded, name)):
            return f"{name} was {was} and is now {now}"
    for name in "optimizers", "budgets":
        was, now = getattr(concluded, name), getattr(asked, name)
        if not set(was) <= set(now) or (name == "optimizers" and was[0] != now[0]):
            return f"{name} was {json.dumps(was)} and is now {json.dumps(now)}"
    return None


def is_unchanged(concluded: Plan, asked: Plan) -> bool:
    """For plans with no conflict."""
    names = "trials", "seeds", "budgets", "margin", "optimizers"
    return all(getattr(concluded, name) == getattr(asked, name) for name in names)


def _facts(plan: Plan, entries: Sequence[Entry]) -> dict[str, Any]:
    facts = {name: x for name, x in vars(plan).items() if name not in (*GROWABLE, "fingerprint")}
    facts |= {f"the workload's {name}": x for name, x in plan.fingerprint.items()}
    for entry in entries:
        own = {"optimizer": entry.source, **entry.knobs, **entry.fingerprint}
        facts |= {f"{entry.name}'s {name}": x for name, x in own.items()}
    return facts


def _difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    for name in {**old, **new}:
        was, now = old.get(name), new.get(name)
        if not (are_close(was, now) if type(was) is float and type(now) is float else was == now):
            was, now = (json.dumps(msgspec.to_builtins(x)) for x in (was, now))
            return f"{name} was {was} and is now {now}"
    return None
