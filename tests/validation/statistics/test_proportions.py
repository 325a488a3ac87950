import numpy as np
import pytest
from scipy.stats import binomtest

from dpxfin.spec import verifies
from dpxfin.validation.statistics.proportions import estimate_proportion


@verifies("EVA-2")
@pytest.mark.parametrize("success_count", [0, 900, 2000])
def test_independent_trials_give_clopper_pearson_interval(success_count):
    actual = estimate_proportion((np.arange(2000) < success_count).astype(float), np.ones(2000))
    assert (actual.low, actual.high) == pytest.approx(binomtest(success_count, 2000).proportion_ci(), abs=1e-4)


@verifies("EVA-2")
def test_interval_covers_clustered_rate_where_binomial_interval_does_not():
    """The draws are seeded. At a true coverage of 95%, fewer than 92% of 600 intervals cover with probability 0.001."""
    rng, covered_counts = np.random.default_rng(0), np.zeros(2)
    for _ in range(600):
        trials = rng.geometric(0.1, 200).astype(float)
        successes = trials * (rng.random(200) < 0.1)
        rows = (np.arange(trials.sum()) < successes.sum()).astype(float)
        covered_counts += [
            estimate_proportion(*counts).covers(0.1) for counts in ((successes, trials), (rows, rows * 0 + 1))
        ]
    assert covered_counts[0] >= 0.92 * 600
    assert covered_counts[1] < 0.6 * 600


def test_interval_without_variance_counts_dependent_trials_once():
    assert estimate_proportion(np.array([50.0]), np.array([50.0])).low == pytest.approx(0.025)
    actual = estimate_proportion(np.zeros(10), np.full(10, 100.0), design_effect=20)
    assert actual.high == pytest.approx(binomtest(0, 50).proportion_ci().high)
