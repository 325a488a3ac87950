import numpy as np
import pytest
from numpy.testing import assert_allclose

from dpxfin.federation.hyperparameters import choose_network_hyperparameters, should_align_hidden_units
from dpxfin.federation.plan import make_plan
from dpxfin.federation.settings import TrainingSettings
from dpxfin.spec import verifies


def create_plan(noise_multiplier=75):
    return make_plan(TrainingSettings(noise_multiplier=noise_multiplier), (1,))


@verifies("TRN-7", "TRN-13")
def test_sample_rates_favour_rare_class_within_plan():
    hyperparameters = choose_network_hyperparameters(create_plan(), np.array([[1e6, 1e3], [1e6, 1e3]]))
    assert hyperparameters.sample_rates == pytest.approx((0.002, 0.2))
    assert hyperparameters.expected_batch_sizes == pytest.approx([2200, 2200])
    for counts in [[-50, -80]], [[1e9, 1e9]], [[3, 1e5], [0, -2]]:
        hyperparameters = choose_network_hyperparameters(create_plan(), np.array(counts, dtype=float))
        assert 0 < min(hyperparameters.sample_rates) <= max(hyperparameters.sample_rates) <= 0.2
        assert (
            1
            <= hyperparameters.expected_batch_sizes.min()
            <= hyperparameters.expected_batch_sizes.mean()
            <= 2 * 200 * 15 * 2**0.5
        )


@verifies("TRN-13")
def test_learning_rate_is_inverse_to_noise():
    rates = [
        choose_network_hyperparameters(create_plan(noise), np.full((5, 2), 500.0)).learning_rates
        for noise in (500, 1000)
    ]
    assert rates[0] == pytest.approx(2 * rates[1])


@verifies("ROB-9")
@pytest.mark.parametrize("class_index", [0, 1])
def test_false_count_has_bounded_effect_on_other_banks(class_index):
    honest_counts = np.tile([14_000.0, 280.0], (5, 1))
    false_counts = honest_counts.copy()
    false_counts[:2, class_index] = 1e12
    expected, actual = (
        choose_network_hyperparameters(create_plan(), honest_counts),
        choose_network_hyperparameters(create_plan(), false_counts),
    )
    # The negatives' rate is proportional to the pooled class ratio, which two banks of five can roughly triple.
    assert np.abs(np.log(np.divide(actual.sample_rates, expected.sample_rates))).max() < np.log(3.1)
    assert actual.size_limit == pytest.approx(3 * actual.expected_batch_sizes[2])
    assert actual.expected_batch_sizes[2] < 2.6 * expected.expected_batch_sizes[2]


@verifies("ROB-9")
def test_false_count_does_not_shrink_updates_of_banks_with_sufficient_batches():
    counts = np.tile([1e6, 2e4], (5, 1))
    counts[0] *= 100
    hyperparameters = choose_network_hyperparameters(create_plan(), counts)
    assert_allclose(hyperparameters.expected_batch_sizes, counts @ hyperparameters.sample_rates)
    assert hyperparameters.size_limit == pytest.approx(3 * hyperparameters.expected_batch_sizes[1])


@verifies("TRN-7")
def test_one_bank_samples_positives_at_rate_of_five():
    plan, totals = create_plan(), np.array([450_000.0, 16_000.0])
    one, five = (choose_network_hyperparameters(plan, np.tile(totals / count, (count, 1))) for count in (1, 5))
    assert one.sample_rates == pytest.approx(five.sample_rates)
    assert one.sample_rates[1] == pytest.approx(0.2)
    assert one.prevalence == pytest.approx(3200 / (3200 + 24_576))


@verifies("TRN-13")
def test_customer_unit_has_lower_learning_rate_under_noise():
    plans = (make_plan(TrainingSettings(noise_multiplier=75, unit=unit), (1,)) for unit in ("customer", "account"))
    customer, account = (choose_network_hyperparameters(plan, np.tile([2e5, 200], (10, 1))) for plan in plans)
    assert customer.learning_rates == pytest.approx(0.4 * account.learning_rates)


@verifies("TRN-17")
@pytest.mark.parametrize(
    ("unit", "counts", "expected"),
    [
        ("customer", [2e5, 200], True),
        ("customer", [2e7, 2e4], False),
        ("customer", [200, 200], False),
        ("account", [2e5, 200], False),
    ],
)
def test_hidden_units_align_only_for_rare_positives_under_heavy_noise(unit, counts, expected):
    plan = make_plan(TrainingSettings(noise_multiplier=75, unit=unit), (1,))
    assert should_align_hidden_units(plan, choose_network_hyperparameters(plan, np.tile(counts, (10, 1)))) == expected
