import numpy as np
import pytest
from scipy import stats

from dpxfin.spec import verifies
from dpxfin.validation.statistics import drift, psi


@verifies("STA-12", "STA-13")
def test_point_estimates_equal_scipy():
    before, after = np.array([40, 30, 0, 30]), np.array([5, 20, 15, 10])
    result = drift(before, after, rng=0)
    divergence = stats.entropy(before + 0.5, after + 0.5) + stats.entropy(after + 0.5, before + 0.5)
    assert result.psi.value == pytest.approx(divergence)
    assert psi([*before, 0], [*after, 0]) == pytest.approx(divergence)
    assert result.ks.value == pytest.approx(stats.ks_2samp(np.arange(4).repeat(before), np.arange(4).repeat(after))[0])


@verifies("STA-12", "STA-13")
@pytest.mark.parametrize("tilt", [0, 0.1])
def test_intervals_cover_true_drift_and_exclude_wrong_drift(tilt):
    """At 95% coverage, fewer than 178 of 200 trials cover with probability 2e-4."""
    rng, p = np.random.default_rng(0), np.full(10, 0.1)
    q = np.exp(tilt * np.arange(10)) / np.exp(tilt * np.arange(10)).sum()
    result = [drift(rng.multinomial(5000, p), rng.multinomial(2000, q), resamples=200, rng=rng) for _ in range(200)]
    for name, truth, wrong in (("psi", (q - p) @ np.log(q / p), 0.15), ("ks", np.abs(np.cumsum(q - p)).max(), 0.1)):
        assert sum(getattr(item, name).covers(truth) for item in result) >= 178
        assert sum(getattr(item, name).covers(truth + wrong) for item in result) < 20


@pytest.mark.parametrize("current", [[0, 0], [-1, 5], [1, 2, 3], [np.nan, 1]])
def test_drift_names_invalid_histogram(current):
    with pytest.raises(ValueError, match="current"):
        drift([5, 5], current)
