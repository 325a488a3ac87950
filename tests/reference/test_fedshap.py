import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from dpxfin import reference
from dpxfin.mechanisms import clip_l2
from dpxfin.spec import verifies

SCALE = 0.8 / 1.2


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_cosines(first, second):
    return np.vecdot(first, second) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)


@verifies("SHP-1")
@pytest.mark.parametrize(("positives", "class_size"), [(6_636, 5_000), (70, 70)])
def test_undersample_balances_classes_up_to_cap(rng, positives, class_size):
    labels = rng.permutation(30_000) < positives
    rows = reference.undersample_rows(labels, rng)
    assert len(set(rows)) == 2 * class_size
    assert labels[rows].sum() == class_size


@verifies("SHP-2")
def test_column_filters_apply_printed_limits(rng):
    x, other = rng.normal(size=(2, 100))
    gaps = [np.where(np.arange(100) < count, np.nan, x) for count in (70, 71)]
    assert reference.find_mostly_missing_columns(np.column_stack(gaps)).tolist() == [False, True]
    flat = np.column_stack([np.ones(100), gaps[0] * 0, np.full(100, np.nan), x > 0])
    assert reference.find_constant_columns(flat).tolist() == [True, True, True, False]
    related = np.column_stack([x, other, -np.exp(5 * x), x + other])
    assert reference.find_collinear_columns(related).tolist() == [False, False, True, False]


@verifies("SHP-3")
def test_calibration_loss_penalizes_each_missed_target():
    assert reference.compute_calibration_loss(train_auc=1.0, test_auc=0.7) == pytest.approx(0.1)
    assert reference.compute_calibration_loss(train_auc=0.95, test_auc=0.9) == pytest.approx(0.15 + 0.1)


@verifies("SHP-6")
def test_clip_and_noise_clips_in_l2_with_scale_c_over_epsilon(rng):
    """A correct release fails with chance 1e-6."""
    noise = (reference.clip_and_noise(np.tile([3.0, -4.0], (20_000, 1)), rng) - [0.48, -0.64]).ravel()
    assert stats.kstest(noise, stats.laplace(scale=SCALE).cdf).pvalue > 1e-6
    assert stats.kstest(noise, stats.laplace(scale=1.2 * SCALE).cdf).pvalue < 1e-6


@verifies("SHP-7")
def test_attribution_epsilon_equals_max_privacy_loss(rng):
    true = reference.compute_attribution_epsilon(nominal_epsilon=1.2, features=40)
    corner = clip_l2(np.ones(40), clip_norm=0.8)
    loss = stats.laplace.logpdf(corner, corner, SCALE).sum() - stats.laplace.logpdf(corner, -corner, SCALE).sum()
    assert loss == pytest.approx(true) == pytest.approx(15.18, abs=0.005)
    first, second = clip_l2(rng.normal(size=(2, 1_000, 40)), clip_norm=0.8)
    assert np.abs(first - second).sum(axis=1).max() / SCALE < true
    assert SCALE * true / 1.2 == pytest.approx(8.43, abs=0.005)


@verifies("SHP-9")
def test_fidelity_metrics_match_scipy(rng):
    first, second = rng.integers(8, size=(2, 5, 40)).astype(float)
    assert_allclose(
        reference.compute_spearman(first, second),
        [stats.spearmanr(*pair)[0] for pair in zip(first, second, strict=True)],
    )
    assert reference.compute_spearman(first[0], np.ones(40)) == 0
    assert reference.compute_top_overlap(np.arange(40.0), np.roll(np.arange(40.0), -2)) == 0.8
    assert_array_equal(reference.compute_global_importance(np.array([[1.0, -4.0], [-3.0, 0.0]])), [2, 2])


@verifies("SHP-10")
def test_attack_features_add_three_columns_and_leakage_is_symmetric():
    assert_allclose(reference.build_attack_features(np.array([[3.0, -4.0]])), [[3, -4, 5, 12.25, 4]])
    assert [reference.compute_leakage(0.6167), reference.compute_leakage(0.4975)] == pytest.approx([0.1167, 0.0025])


@verifies("SHP-11")
def test_global_ranking_survives_printed_noise_only(rng):
    exact = rng.normal(size=(2_000, 40)) * 0.9 ** np.arange(40)

    def compute_mean_spearman(epsilon):
        draws = (reference.clip_and_noise(exact, rng, epsilon=epsilon) for _ in range(100))
        return reference.compute_spearman(
            reference.compute_global_importance(exact), [*map(reference.compute_global_importance, draws)]
        ).mean()

    # Each tolerance is over four standard errors.
    assert compute_mean_spearman(1.2) == pytest.approx(0.54, abs=0.05)
    assert compute_mean_spearman(1.2 * 1.2 / 15.18) == pytest.approx(0.04, abs=0.07)
    assert reference.compute_spearman(exact, reference.clip_and_noise(exact, rng)).mean() == pytest.approx(
        0.13, abs=0.02
    )
    assert np.abs(0.3 + rng.laplace(scale=SCALE, size=10**6)).mean() == pytest.approx(
        0.3 + SCALE * np.exp(-0.3 / SCALE), abs=0.005
    )


@verifies("SHP-12")
def test_averaged_responses_recover_vector(rng):
    exact = rng.normal(size=(200, 40))
    responses = reference.clip_and_noise(np.broadcast_to(exact, (100, 200, 40)), rng)
    assert compute_cosines(responses[0], exact).mean() < 0.2
    assert compute_cosines(np.median(responses, axis=0), exact).mean() == pytest.approx(0.87, abs=0.015)
    for mean in (responses.mean(axis=0), reference.sample_mean_response(exact, rng, queries=100)):
        assert compute_cosines(mean, exact).mean() == pytest.approx(0.80, abs=0.02)


@verifies("SHP-13")
def test_known_seed_allows_noise_subtraction(rng):
    exact = rng.normal(size=(5, 40))
    released = reference.clip_and_noise(exact, np.random.default_rng(42))
    guesses = [released - reference.clip_and_noise(0 * exact, np.random.default_rng(seed)) for seed in (42, 43)]
    assert [np.allclose(guess, clip_l2(exact, clip_norm=0.8)) for guess in guesses] == [True, False]


@verifies("SHP-13")
def test_data_dependent_threshold_leaks_through_noise_scale(rng):
    others = clip_l2(rng.normal(size=(500, 40)), clip_norm=0.8)

    def compute_spread(vectors):
        return reference.clip_and_noise(vectors, rng, clip_norm=np.linalg.norm(vectors, axis=1).max())[:500].std()

    assert compute_spread(np.vstack([others, 2 * others[0]])) / compute_spread(others) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("epsilon", [0, -1, float("nan")])
def test_clip_and_noise_rejects_invalid_epsilon(rng, epsilon):
    with pytest.raises(ValueError, match="epsilon"):
        reference.clip_and_noise(np.ones((1, 2)), rng, epsilon=epsilon)
