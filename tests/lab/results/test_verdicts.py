"""From runs to intervals, outcomes, the optimizer to use, and notes."""

import math

import numpy as np
import pytest
from made_up import noise, plan_for, study
from scipy import stats

from headway.lab import Range
from headway.lab.results import verdict

LISTED, LR = {"lr": [1.0, 2.0, 3.0]}, {"lr": Range(1e-3, 1.0)}


def analyse(curve_of, names=("base", "new"), knobs=None, seeds=4, **changes):
    return study(plan_for(names, knobs, seeds=seeds, **changes), curve_of)


def at_levels(levels, size=0.0, **changes):
    return analyse(lambda s: [9.0, levels[s.contender] + noise(s, size)], list(levels), **changes)


def test_fixed_settings_get_scipys_paired_interval_with_bonferronis_correction():
    analysis = at_levels(dict.fromkeys("abc", 1.0), 0.1, seeds=6, stop_early=False)
    expected = stats.ttest_rel(analysis.scores("b"), analysis.scores("a"))
    assert analysis.standings[1].interval == pytest.approx(
        expected.confidence_interval(1 - 0.04 / 2)
    )


def test_searched_settings_get_one_sample_from_each_search():
    analysis = at_levels(dict.fromkeys("ab", 1.0), 0.1, knobs=LR, seeds=10, trials=20)
    ours, theirs = (analysis.values(analysis.replicates(x), "validation/loss") for x in "ba")
    by_search = (ours - theirs).reshape(2, 5).mean(axis=0)
    low, high = stats.ttest_1samp(by_search, 0).confidence_interval(1 - 0.04)
    shift = (analysis.scores("b") - analysis.scores("a")).mean() - by_search.mean()
    assert analysis.standings[1].interval == pytest.approx(
        (low + min(shift, 0), high + max(shift, 0))
    )
    assert [run.spec.point for run in analysis.replicates("b")] == 2 * analysis.tunings["b"].winners
    assert all(run.spec.point == analysis.standings[1].settings for run in analysis.finals("b"))


@pytest.mark.parametrize("phase", ["final", "replicate"])
def test_a_verdict_needs_the_best_settings_and_the_searches_to_agree(phase):
    def curve_of(spec):
        return [9.0, 1.0 + ((spec.contender, spec.phase) == ("new", phase))]

    standing = analyse(curve_of, knobs=LR, trials=20).standings[1]
    assert (standing.interval, standing.outcome) == ((0, 1), "undecided")


def test_the_verdict_names_each_outcome():
    analysis = at_levels({"base": 2.0, "good": 1.5, "best": 1.0, "bad": 3.0, "same": 2.01})
    assert verdict.sentence(analysis) == (
        "Against base, validation loss is clearly better for good and best, "
        "clearly worse for bad, and equivalent within ±0.02 for same."
    )
    best, reason = verdict.choice(analysis)
    assert (best.name, reason) == (
        "best",
        "it has the lowest validation loss of those that beat base",
    )


@pytest.mark.parametrize(
    ("margin", "outcome"), [(None, "worse"), (0.0, "worse"), (0.3, "equivalent")]
)
def test_the_margin_can_be_set(margin, outcome):
    assert at_levels({"a": 2.0, "b": 2.2}, 0.01, margin=margin).standings[1].outcome == outcome


def test_the_default_margin_does_not_grow_with_an_offset_in_the_loss():
    assert analyse(lambda s: [1e6 + 9, 1e6 + 4]).margin == pytest.approx(0.05)


def test_the_star_goes_to_the_lowest_loss_unless_it_gains_nothing():
    def curve_of(spec):
        return [9.0, 2.0 + (spec.contender == "new") * (-0.1 + (-1) ** spec.seed)]

    best, reason = verdict.choice(analyse(curve_of))
    assert (best.name, best.outcome) == ("new", "undecided")
    assert "may be chance" in reason
    assert verdict.choice(at_levels({"base": 2.0, "new": 1.999}))[0].name == "base"


def test_an_undecided_contender_is_told_a_size_that_decides_it():
    def curve_of(spec):
        return [9.0, 2.0 + (spec.contender == "new") * (0.5 + (-1) ** spec.seed)]

    first = analyse(curve_of, seeds=8)
    growth = first.standings[1].to_decide
    assert growth.runs == 2 * (growth.seeds - 8)
    for seeds, outcome in (growth.seeds, "worse"), (growth.seeds // 2, "undecided"):
        plan = plan_for(["base", "new"], seeds=seeds)
        assert study(plan, curve_of, first.conclusion).standings[1].outcome == outcome


def test_a_result_that_is_worse_than_no_training_is_noted():
    assert "worse than the untrained" in verdict.notes(at_levels({"a": 10.0, "b": 11.0}))[0]
    assert "untrained" not in " ".join(verdict.notes(at_levels({"a": 8.0, "b": 11.0})))


def test_a_diverged_seed_counts_as_a_loss_and_rules_out_a_win():
    def curve_of(spec):
        if spec.contender == "base":
            return [9.0, 8.0]
        return None if spec.seed == 1 else [9.0, 1.0]

    analysis = analyse(curve_of, seeds=30)
    new = analysis.standings[1]
    assert new.scores[0] >= 9
    assert (new.diverged_seeds, new.outcome, new.to_baseline) == (1, "undecided", None)
    assert verdict.choice(analysis)[0].name == "base"


def test_diverged_trials_lose_and_a_winner_at_the_edge_is_noted():
    analysis = analyse(
        lambda s: [9.0, 5.0 - s.point["lr"]] if s.point["lr"] else None, knobs=LISTED
    )
    assert [standing.settings for standing in analysis.standings] == [{"lr": 3.0}] * 2
    assert verdict.notes(analysis)[0].startswith("base's best lr, 3.0, is among the highest")
    assert analysis.standings[0].diverged_trials == 1
    assert not analyse(lambda s: [9.0, abs(s.point["lr"] - 1.0)], knobs=LISTED).standings[0].edges


def test_steps_and_seconds_to_the_baseline_from_one_curve():
    analysis = analyse(lambda s: [9.0, 6.0, 4.0] if s.contender == "base" else [9.0, 5.0, 1.0])
    cost = analysis.standings[1].to_baseline
    assert (cost.steps, cost.seconds, cost.steps_interval) == (62.5, 6.25, (62.5, 62.5))


@pytest.mark.parametrize("size", [0.2, 3.0])
def test_their_interval_is_where_a_t_test_cannot_tell_the_two_apart(size):
    def curve_of(spec):
        shift = size * (-1) ** spec.seed
        return [9.0, 4.0] if spec.contender == "base" else [9.0 + shift, 1.0 + shift]

    cost = analyse(curve_of).standings[1].to_baseline
    reach = stats.ttest_1samp([size, -size] * 2, 0).confidence_interval(0.96).high / 0.08
    expected = max(0, 62.5 - reach), 62.5 + reach if reach < 37.5 else math.inf
    assert cost.steps_interval == pytest.approx(expected)
    assert cost.seconds_interval == pytest.approx(np.array(expected) / 10)


def test_steps_to_the_baseline_from_shorter_runs_when_there_are_some():
    def curve_of(spec):
        return [9.0, 8.9, (8.0 if spec.contender == "base" else 7.0) - spec.steps / 25]

    decaying = {"schedule": [1.0, 0.1]}
    assert any("understate" in note for note in verdict.notes(analyse(curve_of, **decaying)))
    assert analyse(curve_of, budgets=[50], **decaying).standings[1].to_baseline.steps == 75
