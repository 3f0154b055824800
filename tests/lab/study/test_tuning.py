"""What the trials are spent on, and when a study stops."""

import math
from dataclasses import replace

import pytest
from made_up import noise, plan_for, study

from headway.lab import Range
from headway.lab.define.presets import BUILT_IN
from headway.lab.define.space import knobs
from headway.lab.results import verdict

LR = {"lr": Range(1e-3, 1.0)}


def bowl(best_lr=0.02, handicap=0.0, size=0.0):
    def curve_of(spec):
        loss = 1 + 0.1 * math.log(spec.point["lr"] / best_lr) ** 2 + noise(spec, size)
        return [99.0, loss + handicap * (spec.contender == "b")]

    return curve_of


@pytest.mark.parametrize("best_lr", [3e-8, 1e-6, 5e-3, 40.0])
def test_a_built_in_range_widens_to_reach_its_best_value(best_lr):
    plan = plan_for("ab", knobs(BUILT_IN["adamw"].space), seeds=2)
    plan = replace(plan, entries=[plan.entries[0], replace(plan.entries[1], knobs={"lr": [0.0]})])
    standing = study(plan, lambda s: bowl(best_lr)(s) if s.point["lr"] else [99.0, 99.0]).standings[
        0
    ]
    assert standing.settings["lr"] == pytest.approx(best_lr, rel=0.35)
    assert not standing.edges


def test_a_range_other_than_the_rates_widens_too_but_only_up_to_its_limits():
    space = LR | {"x": Range(0.0, 1.0, "linear", limits=(0.0, 1.2))}
    analysis = study(plan_for("ab", space, seeds=2), lambda s: [99.0, bowl()(s)[1] - s.point["x"]])
    assert analysis.standings[0].settings["x"] == 1.2


def test_a_users_range_is_kept_and_its_edge_is_noted():
    analysis = study(plan_for("ab", LR, trials=20, seeds=2), bowl(50.0))
    assert max(run.spec.point["lr"] for run in analysis.trials("a")) == 1.0
    assert analysis.standings[0].edges == {"lr": "highest"}


def test_a_search_that_starts_in_divergence_walks_down_out_of_it():
    plan = plan_for("ab", {"lr": Range(1e-8, 1e4)}, trials=20, seeds=2)
    analysis = study(plan, lambda s: bowl(1e-6)(s) if s.point["lr"] < 3e-5 else None)
    assert analysis.standings[0].settings["lr"] == pytest.approx(1e-6, rel=0.5)


@pytest.mark.parametrize("search", ["adaptive", "quasi-random", "grid"])
def test_listed_settings_are_each_tried_once(search):
    plan = plan_for("ab", {"lr": [0.01, 0.1, 1.0], "flag": [False, True]}, 7, 2, search=search)
    trials = study(plan, lambda spec: [9.0, 1.0]).trials("a")
    assert sorted(tuple(run.spec.point.values()) for run in trials) == [
        (i, j) for i in range(3) for j in range(2)
    ]


def test_lists_and_ranges_are_searched_together():
    plan = plan_for("ab", LR | {"kind": ["x", "y", "z"]}, seeds=2)
    analysis = study(plan, lambda s: [99.0, bowl()(s)[1] + (s.point["kind"] != 2)])
    assert analysis.standings[0].settings["kind"] == "z"


@pytest.mark.parametrize("search", ["adaptive", "quasi-random"])
def test_too_few_trials_give_no_verdict_however_large_the_gap(search):
    analysis = study(plan_for("ab", LR, 2, 4, search=search), bowl(handicap=50))
    standing = analysis.standings[1]
    assert (standing.interval, standing.outcome) == ((-math.inf, math.inf), "undecided")
    assert standing.to_decide.trials == 40
    assert "too few trials" in verdict.notes(analysis)[0]


@pytest.mark.parametrize("search", ["adaptive", "quasi-random", "grid"])
def test_a_few_trials_give_an_interval_that_holds_the_gap_between_the_best_settings(search):
    def curve_of(spec):
        return bowl(0.02 if spec.contender == "a" else 0.05, handicap=5)(spec)

    standing = study(plan_for("ab", LR, 6, 4, search=search), curve_of).standings[1]
    assert 0 < standing.interval[0] < 5 < standing.interval[1]


def test_a_clear_loser_stops_at_half_its_trials_and_a_clear_winner_at_five_seeds():
    for handicap, outcome, trials in (1.0, "worse", 20), (-0.5, "better", 40):
        analysis = study(plan_for("ab", LR), bowl(handicap=handicap, size=0.01))
        baseline, standing = analysis.standings
        assert (standing.outcome, standing.trials, len(standing.scores)) == (outcome, trials, 5)
        assert standing.interval[0] < handicap < standing.interval[1]
        assert baseline.trials == 40
    whole = study(plan_for("ab", LR, stop_early=False), bowl(handicap=1.0, size=0.01)).standings[1]
    assert (whole.trials, len(whole.scores)) == (40, 10)


def test_a_contender_that_trails_only_in_its_trials_gets_the_rest_of_them():
    analysis = study(plan_for("ab", LR), lambda s: bowl(0.02, s.phase == "tuning", 0.05)(s))
    assert (analysis.standings[1].trials, analysis.tunings["b"].was_cut_short) == (40, False)


def test_looks_share_out_the_risk_however_often_a_study_grows():
    before, risks = None, []
    for seeds in range(6, 16):
        plan = plan_for("ab", seeds=seeds)
        before = study(
            plan, lambda s: [9.0, 2 + (s.contender == "b") * (-1) ** s.seed], before
        ).conclusion
        risks.append(before.judgements["b"].risk)
    assert len(set(risks)) == 10
    assert sum(risks) * (1 + 2 / 40) < 0.05  # with each one's two early looks


def test_growing_does_not_undo_a_decision_that_the_new_runs_agree_with():
    def curve_of(spec):
        return [9.0, 2 + (spec.contender == "b") * (1 + (-1) ** spec.seed)]

    first = study(plan_for("ab", seeds=8), curve_of)
    grown = study(plan_for("ab", seeds=10), curve_of, first.conclusion)
    assert first.standings[1].outcome == grown.standings[1].outcome == "worse"
