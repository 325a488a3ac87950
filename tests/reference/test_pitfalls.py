"""Recompute every figure that the specification quotes against the sources."""

import numpy as np
import pytest
from pytest import approx

from dpxfin import accounting, reference
from dpxfin.accounting import Laplace, Pure, dpsgd_epsilon, gaussian_epsilon
from dpxfin.reference import Recipe, RStream, generate_smote_rows, reputation_step, sample_laplace_noise
from dpxfin.spec import verifies

DELTA = 1e-5
# The paper gives no plan. Ours is 600,000 rows a bank, batches of 1,024, and 20 rounds of one epoch at σ = 1.
RATE, EPOCH, ROUNDS = 1024 / 600_000, 586, 20


def compute_epsilon(*, factor=1.0, sample_rate=RATE):
    schedule = [(1.0, EPOCH), (reference.adapt_noise_multiplier(factor, 1.0), (ROUNDS - 1) * EPOCH)]
    return dpsgd_epsilon(sample_rate=sample_rate, schedule=schedule, delta=DELTA)


def run_one_step(features, labels, **changes):
    """The sum of the logistic model's gradients at zero, each clipped to norm 1."""
    start = np.zeros(features.shape[1] + 1)
    settings = {"hidden": (), "batches": [np.arange(len(labels))], "noise": [start], "noise_multiplier": 0.0}
    settings |= {"clip_norm": 1.0, "expected_batch_size": 1.0, "learning_rate": 1.0}
    return -reference.run_local_training(start, features, labels, **settings | changes)


@verifies("DPX-17")
def test_added_row_moves_clipped_update_by_twice_clip_norm():
    def compute_update(features, labels):
        bank, plan = (
            (np.array(features), np.array(labels)),
            {"noise_factor": 1, "expected_batch_size": 1, "learning_rate": 1},
        )
        recipe = Recipe(reading="update", noise_multiplier=0)
        batches = [np.arange(len(labels))]
        return reference.train_client(np.zeros(2), bank, recipe, batches=batches, normals=np.zeros(2), **plan)

    assert np.linalg.norm(compute_update([[1e3]], [1.0]) - compute_update([[1e3], [2e3]], [1.0, 0.0])) == approx(2)


@verifies("DPX-17", "DPX-18")
@pytest.mark.parametrize(("factor", "by_dpsgd", "by_update"), [(1.0, 0.93, 77), (0.5, 8.1, 228), (0.2, 282, 1137)])
def test_higher_reputation_increases_epsilon(factor, by_dpsgd, by_update):
    assert compute_epsilon(factor=factor) == approx(by_dpsgd, rel=0.01)
    mu = reference.compute_update_noise_mu([1.0] + [factor] * (ROUNDS - 1), noise_multiplier=1.0)
    assert gaussian_epsilon(mu=mu, delta=DELTA) == approx(by_update, abs=0.5)


@verifies("DPX-19")
def test_adaptive_noise_exceeds_epsilon_of_every_path():
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    def steps(noise_multiplier, count):
        step = from_gaussian_mechanism(noise_multiplier, sampling_prob=0.01, value_discretization_interval=1e-3)
        return step.self_compose(count)

    start, endings = steps(1.0, 1000), [(0.5, 1), (1.0, 2106)]
    for ending in endings:
        path = dpsgd_epsilon(sample_rate=0.01, schedule=[(1.0, 1000), ending], delta=DELTA)
        assert path == approx(3.25, abs=0.01)
    # The server sees the privacy loss so far, and takes the ending with the larger δ on what is left of ε.
    so_far = start._pmf_remove.to_dense_pmf()
    losses, choices = (so_far._lower_loss + np.arange(so_far.size)) * 1e-3, [steps(*ending) for ending in endings]

    def compute_adaptive_delta(target):
        deltas = [choice._pmf_remove.get_delta_for_epsilon(target - losses[::-1])[::-1] for choice in choices]
        return so_far._probs @ np.maximum(*deltas)

    assert compute_adaptive_delta(3.40) > DELTA > compute_adaptive_delta(3.42)


def run_tier_trial(rng, *, parameters, equalise=False):
    """Ten banks send a shared signal plus their assigned noise. Returns each round's factors and aggregate error."""
    signal, factors, seen, errors = 0.1 * rng.normal(size=parameters), np.ones(10), [], []
    for _ in range(51):
        updates = signal + factors[:, None] * rng.normal(size=(10, parameters))
        top_up = np.sqrt(1 - factors[:, None] ** 2) * rng.normal(size=updates.shape) if equalise else 0
        step = reputation_step(updates + top_up)
        errors.append(np.mean((step.weights @ updates - signal) ** 2))
        seen.append(factors := step.noise_factors)
    return np.array(seen), np.array(errors[1:])


@verifies("DPX-20")
def test_tiers_stay_fixed_because_distance_measures_noise():
    rng = np.random.default_rng(0)

    def measure(**settings):
        seen, errors = map(np.array, zip(*(run_tier_trial(rng, **settings) for _ in range(20)), strict=True))
        return (seen[:, 1:] == seen[:, :1]).all(axis=2).mean(), errors.mean() / (0.2**2 / 10)

    frozen, variance = measure(parameters=200)
    assert frozen > 0.99 and variance == approx(4.4, abs=0.2)
    frozen, variance = measure(parameters=200, equalise=True)
    assert frozen < 0.01 and variance == approx(19, abs=1)


@verifies("DPX-20")
def test_sign_flip_keeps_top_reputation():
    rng = np.random.default_rng(1)
    signal, factors = 0.1 * rng.normal(size=1000), np.array([0.2] * 3 + [0.5] * 2 + [1.0] * 5)
    for _ in range(50):
        updates = np.outer([-1] + [1] * 9, signal) + factors[:, None] * rng.normal(size=(10, 1000))
        factors = reputation_step(updates).noise_factors
        assert factors[0] == 0.2


@verifies("DPX-20")
def test_squared_distance_has_stated_mean():
    """With a million parameters, 1% is over six deviations of each ratio."""
    factors = np.array([0.2, 0.5, 1.0, 1.0])
    squares = (
        reference.compute_distances_to_mean(factors[:, None] * np.random.default_rng(7).normal(size=(4, 10**6))) ** 2
    )
    assert squares / 10**6 == approx((1 - 2 / 4) * factors**2 + (factors**2).sum() / 16, rel=0.01)
    assert squares / 10**6 != approx(factors**2, rel=0.01)


@verifies("DPX-21")
def test_free_riders_gain_weight_and_large_updates_lose_it():
    rng = np.random.default_rng(2)
    signal = 0.1 * rng.normal(size=1000)
    updates = signal + rng.normal(size=(10, 1000))
    updates[:3] = 0
    assert reputation_step(updates).weights[:3].sum() == approx(0.89, abs=0.005)
    updates = signal + 0.1 * rng.normal(size=(10, 1000))
    updates[:3] *= -3
    assert reputation_step(updates).weights[:3].sum() < 0.02
    assert updates.mean(axis=0) @ signal < 0 < reputation_step(updates).aggregate @ signal


@verifies("DPX-15")
def test_printed_weights_are_degenerate_for_two_banks():
    pairs = np.random.default_rng(3).normal(size=(2000, 2, 100))
    with np.errstate(invalid="ignore"):
        scores = [reference.compute_consistency_scores(reference.compute_distances_to_mean(pair)) for pair in pairs]
        largest = np.array([reference.normalize_reputations(row).max() for row in scores])
    assert np.isnan(largest).mean() == approx(0.84, abs=0.03)
    assert (largest[~np.isnan(largest)] == 1).all()


@verifies("DPX-9")
def test_tiers_depend_on_ties_and_percentile_method():
    step = reputation_step([[1, 0], [-1, 0], [0, 1], [0, -1], [0, 0]])
    assert list(step.weights) == [0, 0, 0, 0, 1] and list(step.noise_factors) == [0.2] * 5
    ranks = np.arange(10.0)
    assert (reference.assign_noise_factors(ranks) == 0.2).sum() == 3
    assert (ranks >= np.percentile(ranks, 70, method="lower")).sum() == 4


@verifies("DPX-22")
def test_smote_before_split_learns_random_labels():
    rng = np.random.default_rng(4)
    negatives, positives, fresh = (rng.normal(size=(rows, 10)) for rows in (2000, 20, 1000))
    made, _ = generate_smote_rows(positives, 2000, rng)

    def scores(rows):  # how much nearer the nearest training positive is than the nearest negative
        distances = [
            np.min((side**2).sum(axis=1) - 2 * rows @ side.T, axis=1) for side in (negatives[:1500], made[:1500])
        ]
        return distances[0] - distances[1]

    assert reference.compute_mann_whitney_auc(scores(made[1500:]), scores(negatives[1500:])) > 0.99
    assert reference.compute_mann_whitney_auc(scores(fresh), scores(negatives[1500:])) == approx(0.5, abs=0.05)


@verifies("DPX-22")
def test_smote_spreads_one_row_over_two_thousand():
    rng = np.random.default_rng(5)
    _, parents = generate_smote_rows(rng.normal(size=(100, 5)), 99_800, rng)  # balances 100 positives in 100,000 rows
    assert np.median(np.bincount(parents.ravel())) == approx(2000, rel=0.1)


@verifies("DPX-23")
def test_balanced_batches_increase_epsilon_of_positives():
    assert compute_epsilon(sample_rate=512 / 600) == approx(4700, rel=0.02)


@verifies("DPX-23")
def test_class_weight_is_clipped_or_divides_noise():
    gradient = reference.compute_row_gradients(np.zeros(3), np.array([[3.0, 4.0]]), np.ones(1), hidden=())
    clipped = reference.clip_update(gradient, clip_norm=1.0)
    assert reference.clip_update(1000 * gradient, clip_norm=1.0) == approx(clipped)
    weight = np.linalg.norm(2 * clipped)
    assert dpsgd_epsilon(sample_rate=RATE, schedule=[(1 / weight, ROUNDS * EPOCH)], delta=DELTA) == approx(8.3, abs=0.1)


@verifies("DPX-24")
def test_fitted_scaler_lets_one_row_move_every_gradient():
    amounts = np.random.default_rng(6).lognormal(7, 1, size=(10_000, 1))
    labels = (amounts[:, 0] > np.exp(7)).astype(float)

    def shift(scale):
        return np.linalg.norm(
            run_one_step(scale(np.r_[amounts, [[1e10]]]), np.r_[labels, 0]) - run_one_step(scale(amounts), labels)
        )

    assert shift(reference.standardize_columns) == approx(2400, rel=0.1)
    assert shift(np.arcsinh) <= 1 + 1e-9


@verifies("DPX-25")
def test_accuracy_reveals_exact_count():
    for wrong in 1234, 1235:
        accuracy = reference.compute_accuracy(tp=100, tn=119_900 - wrong, fp=wrong, fn=0)
        assert round(accuracy * 120_000) == 120_000 - wrong


@verifies("DPX-26")
def test_balanced_score_hides_low_minority_f1():
    def f1(prevalence):
        precision = reference.compute_precision_at_prevalence(
            prevalence, true_positive_rate=0.91, false_positive_rate=0.09
        )
        return reference.compute_f1_score(precision=precision, recall=0.91)

    assert f1(0.5) == approx(0.91)
    assert f1(0.001) == approx(0.02, abs=0.0005)


@verifies("DPX-27")
@pytest.mark.parametrize(("rows", "expected"), [(10, 13.4), (100, 380)])
def test_account_epsilon_grows_with_row_count(rows, expected):
    plan = {"sample_rate": RATE, "noise_multiplier": 1.0, "steps": ROUNDS * EPOCH, "delta": DELTA}
    assert reference.estimate_account_epsilon(rows=rows, **plan) == approx(expected, rel=0.03)


@verifies("RPR-3")
def test_l2_clipping_multiplies_laplace_epsilon_by_root_dimension():
    gradient = reference.clip_update(np.ones(5), clip_norm=1.0)
    scale = reference.compute_mean_sensitivity(clip_norm=1.0, rows=200) / 0.8
    assert np.abs(2 * gradient / 200).sum() / scale == approx(1.79, abs=0.005)


@verifies("RPR-8")
def test_composition_theorems_give_stated_epsilons():
    theorems = accounting.basic_epsilon, accounting.zcdp_epsilon, accounting.advanced_epsilon
    bounds = [theorem([Pure(epsilon=0.8, count=10)], delta=DELTA) for theorem in theorems]
    assert bounds == approx([8.0, 15.3, 21.9], abs=0.05)
    assert accounting.rdp_epsilon([Laplace(noise_multiplier=1.25, count=10)], delta=DELTA) == approx(7.99, abs=0.01)


@verifies("RPR-7")
def test_repeated_seed_makes_noise_copy_scores():
    printed = reference.snippet_3()
    assert np.corrcoef(printed.scores[100:], (printed.noisy_scores - printed.scores)[100:])[0, 1] == approx(1)
    assert (printed.auc, printed.noisy_auc) == approx((0.947, 0.853), abs=0.0005)
    fresh = [reference.snippet_3(noise_seed=seed).noisy_auc for seed in range(100, 300)]
    assert np.mean(fresh) == approx(0.917, abs=0.002)


@verifies("RPR-2")
def test_floating_point_sampler_reveals_input():
    outputs = sample_laplace_noise(RStream(1), scale=1.0, n=10_000)

    def compute_reachable_fraction(value):  # invert the sampler, and try the nearest of R's 2³² uniforms
        noise = outputs - value
        u = np.rint(np.sign(noise) * -np.expm1(-np.abs(noise)) / 2 * 2**32) / 2**32
        return np.mean(value - np.sign(u) * np.log(1 - 2 * np.abs(u)) == outputs)

    assert compute_reachable_fraction(0.0) == 1 and compute_reachable_fraction(1.0) < 0.001


@verifies("RPR-1")
def test_624_uniforms_predict_stream():
    stream = RStream(11)
    words = (stream.runif(624) * 2**32).astype(np.uint32)
    # Undo the twister's four tempering steps, last first.
    for shift, mask in (-18, 0xFFFFFFFF), (15, 0xEFC60000), (7, 0x9D2C5680), (-11, 0xFFFFFFFF):
        tempered = words
        for _ in range(5):
            words = tempered ^ ((words << shift if shift > 0 else words >> -shift) & mask)
    clone = np.random.MT19937()
    clone.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    assert list(clone.random_raw(1000) / 2**32) == list(stream.runif(1000))
