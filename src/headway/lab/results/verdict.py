"""What a study says in words: its verdict, the optimizer to use, and what to bear in mind."""

import math
from collections.abc import Iterator, Sequence

from headway.lab.results.analysis import Analysis, Standing
from headway.lab.train.records import key_of


def sentence(analysis: Analysis) -> str:
    plan, (baseline, *others) = analysis.plan, analysis.standings
    if all(x.diverged_seeds == len(x.scores) for x in analysis.standings):
        return "Every optimizer diverged, so there is no verdict."
    phrases = {
        "better": "clearly better",
        "worse": "clearly worse",
        "equivalent": f"equivalent within ±{analysis.margin:.2g}",
        "undecided": "undecided",
    }
    clauses = [
        f"{phrase} for {_listed(names)}"
        for outcome, phrase in phrases.items()
        if (names := [x.name for x in others if x.outcome == outcome])
    ]
    return f"Against {baseline.name}, {plan.measure} is {_listed(clauses, ', and ')}."


def choice(analysis: Analysis) -> tuple[Standing, str]:
    """The optimizer to use, and why."""
    plan, (baseline, *others) = analysis.plan, analysis.standings
    lowest = f"has the lowest {plan.measure}"
    if better := [x for x in others if x.outcome == "better"]:
        reason = f"{lowest} of those that beat" if len(better) > 1 else "clearly beat"
        return min(better, key=lambda x: x.difference), f"it {reason} {baseline.name}"
    sound = [x for x in others if x.diverged_seeds <= baseline.diverged_seeds]
    ahead = [x for x in sound if x.outcome == "undecided" and x.difference < 0]
    if ahead:
        reason = f"it {lowest}, though its lead over {baseline.name} may be chance"
        return min(ahead, key=lambda x: x.difference), reason
    if any(x.difference < 0 for x in others):
        return baseline, "nothing that came out lower gains enough, or trains steadily enough"
    return baseline, f"it {lowest}"


def notes(analysis: Analysis) -> list[str]:
    """What a careful reader must know before trusting the table."""
    found = list(_about_the_study(analysis))
    for standing in analysis.standings:
        found += _about(standing, analysis)
    return found


def _about_the_study(analysis: Analysis) -> Iterator[str]:
    plan = analysis.plan
    if plan.format == 1:
        yield (
            "This study is in format 1. Its intervals leave out how far each search fell short of "
            "the best settings, so its verdicts can be false. Run it again in a new folder."
        )
    if _objective_rose(analysis):
        yield (
            f"Training mostly raised {plan.objective}, yet the lowest was chosen. If more is "
            "better, these results are backwards: make its negative the objective."
        )
    lowest = min(analysis.standings, key=lambda standing: standing.mean)
    if lowest.mean > (untrained := analysis.untrained(lowest.name)):
        yield (
            f"Even the best result, {lowest.mean:#.4g}, is worse than the untrained model's "
            f"{untrained:#.4g}. Look for overfitting, or for rates that are too high."
        )
    if plan.budgets:
        lengths = ", ".join(f"{steps:,}" for steps in plan.budgets)
        yield (
            f"Steps to reach the baseline come from reruns of {lengths} steps with the same "
            "settings; the shortest stands for anything less."
        )
    elif plan.schedule[-1] < max(plan.schedule):
        yield (
            "The learning rate decays, so steps to reach the baseline, read off one curve, "
            "understate any gain. Shorter reruns (budgets) measure it fairly."
        )


def _about(standing: Standing, analysis: Analysis) -> Iterator[str]:
    name, tuning = standing.name, analysis.tunings[standing.name]
    if not analysis.plan.knobs_of(name):
        yield f"{name} was not tuned: it ran with the settings that it was given."
    if tuning.shortfall is None:
        yield f"{name} had too few trials to tell how far it is from its best settings."
    if tuning.was_cut_short:
        yield f"{name} was so far behind after {standing.trials} trials that it got no more."
    for knob, side in standing.edges.items():
        yield (
            f"{name}'s best {knob}, {standing.settings[knob]}, is among the {side} allowed, "
            "so a better one may lie beyond it."
        )
    if standing.diverged_seeds or 2 * standing.diverged_trials > standing.trials:
        yield (
            f"{name} diverged in {standing.diverged_trials} of {standing.trials} trials and on "
            f"{standing.diverged_seeds} of {len(standing.scores)} seeds, which count as losses."
        )
    if growth := standing.to_decide:
        bounded = math.isfinite(standing.interval[1] - standing.interval[0])
        yield (
            f"{'Deciding' if bounded else 'Judging'} {name} would take about {growth.runs:,} more "
            f"runs: run this again with {growth.trials} trials and {growth.seeds} seeds."
        )
    elif standing.outcome == "undecided":
        yield (
            f"Deciding {name} would take over 64 times as many runs. It takes fewer with a wider "
            "margin, or with less noise, as from a decaying schedule."
        )


def _objective_rose(analysis: Analysis) -> bool:
    """In most of the trials whose loss fell."""
    key = key_of(analysis.plan.objective)
    runs = (run for name in analysis.plan.optimizers for run in analysis.trials(name))
    learnt = [x for x in runs if x.curves["validation/loss"][-1] < x.start("validation/loss")]
    return 2 * sum(run.curves[key][-1] > run.start(key) for run in learnt) > len(learnt)


def _listed(items: Sequence[str], last: str = " and ") -> str:
    return last.join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
