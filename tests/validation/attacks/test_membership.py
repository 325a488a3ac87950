import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from dpxfin.accounting import Gaussian
from dpxfin.spec import verifies
from dpxfin.validation.attacks import membership
from dpxfin.validation.statistics import auc


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def simulate_game(rng, gain, models=4, rows=2_000):
    """Rows differ far more in difficulty than membership moves them."""
    is_member = np.vstack([rng.random(rows) < 0.5, membership.reference_design(models, rows, rng)])
    confidences = rng.normal(scale=2, size=rows) + gain * is_member + rng.normal(scale=0.2, size=is_member.shape)
    return (confidences[0], confidences[1:], is_member[1:]), is_member[0]


@verifies("SHP-17", "SHP-18")
@pytest.mark.parametrize("models", [2, 4])
@pytest.mark.parametrize("attack", [membership.lira, membership.rmia])
def test_reference_attacks_beat_loss_attack_only_when_membership_leaks(rng, attack, models):
    observations, members = simulate_game(rng, gain=0.7, models=models)
    assert auc(observations[0], members) < 0.65 < 0.9 < auc(attack(*observations), members)
    observations, members = simulate_game(rng, gain=0.0, models=models)
    assert auc(attack(*observations), members) == pytest.approx(0.5, abs=0.06)  # over four standard errors


@verifies("SHP-17", "SHP-18")
def test_scores_match_published_formulas():
    is_member = np.array([[1, 0], [1, 0], [0, 1], [0, 1]], dtype=bool)
    references, target = np.array([[3.0, -2], [5, 2], [-1, 1], [3, 3]]), np.array([1.0, 2.5])
    expected = stats.norm.logpdf(target, [4, 2], 3**0.5) - stats.norm.logpdf(target, [1, 0], 12**0.5)
    assert_allclose(membership.lira(target, references, is_member), expected)
    ratios = special.expit(target) / special.expit(references).mean(axis=0)
    assert_allclose(membership.rmia(target, references, is_member), (ratios[:, None] > ratios).mean(axis=1))


@verifies("SHP-19")
def test_tpr_interval_covers_where_binomial_interval_does_not(rng):
    """Intervals that cover 95% of the time miss over 25 of 200 with chance 1e-5."""
    members, true_rate = np.arange(1_000) < 500, stats.norm.sf(stats.norm.isf(0.01) - 2)
    results = [membership.tpr_at(rng.normal(2.0 * members), members, false_positive_rate=0.01) for _ in range(200)]
    assert sum(not item.covers(true_rate) for item in results) <= 25
    assert sum(abs(item.value - true_rate) > 1.96 * np.sqrt(true_rate * (1 - true_rate) / 500) for item in results) > 25
    assert np.mean([item.high - item.low for item in results]) < 0.7


@verifies("SHP-19")
def test_tied_scores_are_flagged_fractionally(rng):
    power = membership.power(np.zeros(200), np.arange(200) < 100, rng)
    assert power.auc.value == 0.5
    assert all(item.value == pytest.approx(rate) and item.low == 0 for rate, item in power.tpr.items())
    members = np.arange(200) < 100
    flagged = np.arange(200) % 100 < np.where(members, 80, 20)  # the ROC curve runs straight to (0.2, 0.8)
    results = membership.tpr_at(flagged.astype(float), members, false_positive_rate=0.1)
    assert results.value == pytest.approx(0.4) and results.covers(0.4)


@verifies("SHP-20")
@pytest.mark.parametrize(("noise", "broken"), [(1.0, False), (0.7, True)])
def test_optimal_attack_attains_bound_and_exceeds_it_with_less_noise(rng, noise, broken):
    members = rng.random(20_000) < 0.5
    scores = [rng.normal(size=20_000), rng.normal(members, noise)]
    results = membership.ceilings(scores, members, [Gaussian(noise_multiplier=1.0)], false_alarm_rate=1e-4)
    assert any(item.broken for item in results) == broken
    assert results[-1].reached.high > results[-1].allowed == pytest.approx(0.389, abs=0.001)


@verifies("SHP-10")
def test_explanation_attack_needs_labels_to_detect_signed_leak(rng):
    pytest.importorskip("xgboost")
    members, labels, vectors = np.arange(1_000) < 500, rng.random(1_000) < 0.5, rng.normal(size=(1_000, 4))
    scaled = membership.explanation_attack(vectors * (1 + 2 * members[:, None]), members, rng)
    assert scaled.tested == 300
    assert scaled.accuracy.low > 0.75
    assert scaled.leakage == pytest.approx(scaled.accuracy.value - 0.5)
    # Members are classed rightly and the others wrongly, which a vector alone does not show.
    signed = vectors + np.where(labels == members, 2, -2)[:, None]
    assert membership.explanation_attack(signed, members, rng).leakage < 0.12  # four standard errors
    assert membership.explanation_attack(signed, members, rng, labels=labels).accuracy.low > 0.9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: membership.reference_design(3, 10, np.random.default_rng(0)), "even number"),
        (lambda: membership.lira([0, 1], np.zeros((2, 2)), [[1, 1], [0, 1]]), "row 1 needs a reference model"),
        (lambda: membership.rmia([0, 1], np.zeros((2, 3)), np.ones((2, 3))), r"shape \[models, 2\]"),
        (lambda: membership.power([0, np.nan], [0, 1]), "finite"),
        (lambda: membership.power([0, 1], [1, 1]), "at least 1 of each"),
        (lambda: membership.tpr_at([0, 1], [0, 1], false_positive_rate=1), "between 0 and 1"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
