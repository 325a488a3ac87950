import numpy as np
import pytest
from scipy import stats

from dpxfin.spec import verifies
from dpxfin.validation.statistics import auc, bootstrap, mean_interval, paired_bootstrap


def get_interval(estimate):
    return estimate.low, estimate.high


def record_resamples(rows, **design):
    seen = []
    bootstrap(lambda drawn: seen.append(drawn) or 0, rows, method="percentile", resamples=50, rng=0, **design)
    return seen[1:]


@verifies("STA-6")
def test_percentile_and_bca_intervals_equal_scipy():
    sample = np.random.default_rng(0).lognormal(size=30)
    actual = {
        method: get_interval(bootstrap(np.mean, sample, method=method, rng=1)) for method in ("percentile", "bca")
    }
    for method, interval in actual.items():
        expected = stats.bootstrap([sample], np.mean, n_resamples=2000, method=method, rng=1).confidence_interval
        assert interval == pytest.approx(expected, rel=1e-9)
    assert actual["bca"] != pytest.approx(actual["percentile"], rel=0.01)


@verifies("STA-5")
def test_strata_keep_their_sizes():
    rows = np.arange(20)
    assert {np.sum(drawn < 3) for drawn in record_resamples(rows, strata=rows < 3)} == {3}
    assert len({np.sum(drawn < 3) for drawn in record_resamples(rows)}) > 1


@verifies("STA-5")
@pytest.mark.parametrize("hierarchical", [False, True])
def test_clusters_are_drawn_whole_unless_hierarchical(hierarchical):
    clusters = np.array([0, 1, 2, 0, 1, 0])
    drawn = record_resamples(np.arange(6), clusters=clusters, hierarchical=hierarchical)
    for rows in drawn:
        times = np.bincount(clusters[rows], minlength=3) / [3, 2, 1]
        assert times.sum() == 3
        assert np.all(times % 1 == 0)
    assert any(np.sum(rows == 0) != np.sum(rows == 3) for rows in drawn) == hierarchical


def test_weights_are_resampled_with_their_rows():
    values = np.arange(1.0, 30.0)
    result = bootstrap(lambda rows, weights: np.mean(rows * weights), values, weights=1 / values, resamples=50)
    assert get_interval(result) == pytest.approx((1, 1))


def test_paired_bootstrap_cancels_shared_variance():
    rng = np.random.default_rng(0)
    labels, scores = np.arange(300) < 30, rng.random(300)
    assert get_interval(paired_bootstrap(auc, scores, scores**2, labels, strata=labels, resamples=50)) == (0, 0)
    assert paired_bootstrap(auc, scores + labels, scores, labels, strata=labels, resamples=50, rng=0).low > 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "basic"}, "percentile"),
        ({"hierarchical": True}, "Give clusters"),
        ({"clusters": [0, 0, 0, 0]}, "nothing to resample"),
        ({"clusters": [0, 0, 1, 1], "strata": [0, 1, 1, 1]}, "spans several strata"),
    ],
)
def test_bootstrap_rejects_invalid_design(options, message):
    with pytest.raises(ValueError, match=message):
        bootstrap(np.mean, [1.0, 2.0, 3.0, 4.0], **options)


@verifies("STA-9")
def test_mean_interval_equals_student_interval():
    runs = [0.91, 0.95, 0.92, 0.9]
    assert get_interval(mean_interval(runs, confidence=0.9)) == pytest.approx(
        stats.ttest_1samp(runs, 0).confidence_interval(0.9)
    )
    assert get_interval(mean_interval([0.9])) == (-np.inf, np.inf)
