"""A seeded sample of benchmarks/verdicts.py: real training, with `compare`'s defaults."""

import runpy
from itertools import cycle, islice

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow
BENCHMARK = runpy.run_path(ROOT / "benchmarks" / "verdicts.py")
WORKLOADS, duel = BENCHMARK["QUIET"] + BENCHMARK["NOISY"], BENCHMARK["duel"]


@pytest.mark.parametrize("sizes", [(), (4, 3), (16, 4)], ids=str)
def test_adamw_is_seldom_told_from_itself(sizes):
    """At 5%, three false verdicts in eight would come once in 170 tries."""
    pairs = list(islice(zip(cycle(WORKLOADS), cycle(BENCHMARK["TWINS"])), 8))
    results = [duel(name, twin, seed, *sizes) for seed, (name, twin) in enumerate(pairs)]
    assert sum(result["excludes zero"] for result in results) <= 2


def test_losing_a_fifth_of_the_steps_is_found_within_the_budget():
    results = [duel(name, "a fifth", seed) for name in BENCHMARK["QUIET"] for seed in range(2)]
    assert sum(result["outcome"] == "worse" for result in results) >= 4
    assert max(result["cost"] for result in results) <= 60
