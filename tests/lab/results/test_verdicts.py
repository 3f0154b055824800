import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from simulation import false_winners, found, plan_for, study

from headway.lab.results import summary
from headway.lab.results.analysis import Analysis
from headway.lab.study import statistics


def analyse(curve_of, names=("base", "new"), trials=3, seeds=4, **changes):
    plan = plan_for(names, trials, seeds, **changes)
    return Analysis(plan, study(plan, curve_of))


@pytest.mark.parametrize(
    "shape",
    [
        {"spread": 0},
        {"spread": 10},
        {"spread": 100},
        {"spread": 30, "seeds": 30},
        {"spread": 30, "contenders": 4},
    ],
    ids=str,
)
@pytest.mark.slow
def test_equal_contenders_seldom_produce_a_winner(shape):
    assert false_winners(800, **shape) <= 0.05


def test_a_planted_gain_is_found():
    assert found(200, gain=5) >= 0.9


def test_the_interval_is_scipys_paired_one_with_bonferronis_correction():
    noise = np.random.default_rng(0).standard_normal((3, 7))
    names = ["a", "b", "c"]
    analysis = analyse(
        lambda s: [9.0, noise[names.index(s.contender), s.seed]], names, trials=1, seeds=6
    )
    expected = stats.ttest_rel(noise[1, 1:], noise[0, 1:]).confidence_interval(1 - 0.05 / 2)
    assert analysis.standings[1].interval == pytest.approx(tuple(expected))


def test_the_verdict_names_each_outcome():
    level = {"base": 2.0, "good": 1.5, "best": 1.0, "bad": 3.0, "same": 2.0}
    analysis = analyse(lambda s: [9.0, level[s.contender]], list(level))
    assert analysis.verdict == (
        "Against base, validation loss is clearly better for good and best, "
        "and clearly worse for bad, and shows no clear difference for same."
    )
    assert analysis.best.name == "best"


def test_a_diverged_seed_counts_as_a_loss_and_rules_out_a_win():
    def curve_of(spec):
        if spec.contender == "base":
            return [9.0, 8.0]
        return None if spec.seed == 1 else [9.0, 1.0]

    new = analyse(curve_of, seeds=30).standings[1]
    assert new.scores[0] >= 9
    assert (new.diverged_seeds, new.outcome, new.to_baseline) == (1, "no clear difference", None)


def test_diverged_trials_lose_and_a_winner_at_the_edge_is_noted():
    analysis = analyse(lambda s: None if s.index == 0 else [9.0, 5.0 - s.index])
    assert [standing.settings for standing in analysis.standings] == [{"lr": 2.0}] * 2
    assert summary.notes(analysis)[0].startswith("base's best lr, 2.0, is the highest tried")
    assert analysis.standings[0].diverged_trials == 1
    assert not analyse(lambda s: [9.0, abs(s.index - 1.0)]).standings[0].edges


def test_steps_and_seconds_to_the_baseline_from_one_curve():
    analysis = analyse(lambda s: [9.0, 6.0, 4.0] if s.contender == "base" else [9.0, 5.0, 1.0])
    cost = analysis.standings[1].to_baseline
    assert (cost.steps, cost.seconds) == (62.5, 6.25)


def test_steps_to_the_baseline_from_shorter_runs_when_there_are_some():
    def curve_of(spec):
        return [9.0, 8.9, (8.0 if spec.contender == "base" else 7.0) - spec.steps / 25]

    decaying = {"schedule": [1.0, 0.1]}
    assert any("understate" in note for note in summary.notes(analyse(curve_of, **decaying)))
    assert analyse(curve_of, budgets=[50], **decaying).standings[1].to_baseline.steps == 75


@given(st.lists(st.floats(-10, 10), min_size=1, max_size=7))
def test_expected_best_is_the_mean_over_all_subsets(scores):
    sizes = range(1, len(scores) + 1)
    expected = [np.mean([min(x) for x in itertools.combinations(scores, k)]) for k in sizes]
    assert statistics.expected_best(np.array(scores)) == pytest.approx(expected, abs=1e-9)
