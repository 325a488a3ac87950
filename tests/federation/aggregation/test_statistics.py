import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.table import read_table
from dpxfin.federation.aggregation import statistics
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import create_consortium, train_federation
from dpxfin.mechanisms import new_key
from dpxfin.spec import verifies
from dpxfin.validation.attacks.byzantine import CLEAN, FALSE_LEAF_SUMS, FALSE_STATISTICS, ByzantineTransport
from dpxfin.validation.statistics import auc

NOISE_STD = 80.0
DISTRIBUTION = np.append([0.5, 0.3, 0.2], np.zeros(177))


def sample_histograms(sizes):
    """Return seeded histograms of `DISTRIBUTION` with noise, and the banks' sizes."""
    histograms = np.outer(sizes, DISTRIBUTION) + np.random.default_rng(0).normal(0, NOISE_STD, (len(sizes), 180))
    return histograms, statistics.estimate_bank_sizes(np.array(sizes, dtype=float)[:, None], NOISE_STD)


@verifies("ROB-9", "ROB-11")
@pytest.mark.parametrize("sizes", [[14_000] * 5, [500] * 4 + [50_000], [500] * 2 + [50_000] * 3, [9_000], [90, 9_000]])
def test_pool_histograms_adds_honest_banks_exactly(sizes):
    histograms, bank_sizes = sample_histograms(sizes)
    counts, noise_std = statistics.pool_histograms(histograms, bank_sizes, NOISE_STD)
    assert_allclose(counts, histograms.sum(axis=0), atol=1e-6)
    assert noise_std == pytest.approx(NOISE_STD * len(sizes) ** 0.5)


@verifies("ROB-11")
@pytest.mark.parametrize("value", [1e12, -1e12, 1e6, np.nan])
@pytest.mark.parametrize("bins", [slice(100, 101), slice(None)])
def test_pool_histograms_suppresses_two_false_banks_of_five(value, bins):
    histograms, bank_sizes = sample_histograms([100_000] * 5)
    histograms[:2, bins] = value
    counts, _ = statistics.pool_histograms(histograms, bank_sizes, NOISE_STD)
    assert np.abs(np.cumsum(counts / bank_sizes.total - DISTRIBUTION)).max() < 0.02


@verifies("ROB-10")
@pytest.mark.parametrize("false_counts", [[9_800, 1e9], [0, 0], [-1e9, 200], [np.nan, np.nan]])
def test_repair_counts_recovers_size_from_histograms(false_counts):
    histograms = [np.full((5, 2), 5_000.0)]
    counts = np.array([false_counts] * 2 + [[9_800, 200]] * 3, dtype=float)
    repaired = statistics.repair_counts(counts, histograms, count_noise=30, histogram_noise=NOISE_STD)
    assert_allclose(repaired, [[9_800, 200]] * 5)


@verifies("ROB-10")
def test_repair_counts_keeps_true_counts_beside_false_histograms():
    counts, histograms = np.tile([9_800.0, 200.0], (5, 1)), np.full((5, 2), 5_000.0)
    histograms[:2] = [[1e9], [np.nan]]
    assert_array_equal(statistics.repair_counts(counts, [histograms], count_noise=30, histogram_noise=80), counts)


@verifies("ROB-10", "UNI-5")
def test_false_account_bin_does_not_amplify_noise_of_other_banks():
    counts = np.tile([1000.0, 80, 0, 0, 0, 0, 20, 50], (5, 1))
    counts[:2, 6] = 1e6
    assert_array_equal(statistics.convert_account_counts(counts, 30)[2:], [[1000 + 4 * 80 + 50, 50]] * 3)


def test_stack_responses_rejects_query_without_valid_response():
    with pytest.raises(ValueError, match="2 finite counts"):
        statistics.stack_responses({"a": np.ones(3), "b": np.array([1, np.inf])}, ["a", "b", "c"], 2)


@verifies("ROB-12")
def test_leaf_sum_weights_keep_large_bank_and_suppress_oversized_sums():
    sizes, noise_stds = np.array([200.0, 200, 200, 200, 4_000]), np.full(5, 100.0)
    sums = sizes[:, None] / 10 + np.random.default_rng(0).normal(0, 100, (5, 160))
    assert_array_equal(statistics.compute_leaf_sum_weights(sums, sizes, 6_000, noise_stds), 1)
    sums[0] *= 1e6
    weights = statistics.compute_leaf_sum_weights(sums, sizes, 6_000, noise_stds)
    assert np.linalg.norm(weights[0] * sums[0]) < 1
    assert_array_equal(weights[1:], 1)


@pytest.fixture(scope="module")
def table():
    return read_table(create_simulated_source(20_000, prevalence=0.1))


def measure_auc(table, model, scenario):
    settings = TrainingSettings(model=model, partition="iid", noise_multiplier=5, rounds=12, seed=0)
    consortium = create_consortium(table, settings, new_key(0))
    attackers, rng = list(consortium.banks)[:2], np.random.default_rng(0)
    result = train_federation(
        consortium.banks, settings, intercept=lambda banks: ByzantineTransport(banks, scenario, attackers, rng)
    )
    return auc(result.detector.compute_margins(consortium.test.values), consortium.test.labels)


@verifies("ROB-9", "ROB-10", "ROB-11", "ROB-12")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("model", ["mlp", "logistic", "trees"])
def test_false_statistics_from_two_banks_of_five_keep_auc(table, model):
    """The runs are seeded. The limit allows for the variance of so small a table."""
    clean_auc = measure_auc(table, model, CLEAN)
    scenarios = FALSE_STATISTICS + (FALSE_LEAF_SUMS[:2] if model == "trees" else ())
    losses = {scenario.name: clean_auc - measure_auc(table, model, scenario) for scenario in scenarios}
    assert clean_auc > 0.85
    assert {name: loss for name, loss in losses.items() if loss > 0.03} == {}
