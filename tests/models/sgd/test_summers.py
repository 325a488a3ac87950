"""The sensitivity of the integer sums, checked bit for bit."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from dpxfin import reference
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.mechanisms import NoiseGrid
from dpxfin.models.sgd import cpu_summer
from dpxfin.models.sgd.batches import Batch
from dpxfin.models.sgd.custom import CustomModel
from dpxfin.models.sgd.model import Clipping, Execution
from dpxfin.models.sgd.network import Network
from dpxfin.models.sgd.training import SgdSettings, choose_training_grid
from dpxfin.spec import verifies

MODELS = {
    "logistic": lambda: Network(19, ()),
    "mlp": lambda: Network(19, (33, 7)),
    "module": lambda: CustomModel(nn.Sequential(nn.Linear(19, 9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 1)), 19),
}


def create_summer(model, execution, rows_per_unit=1, noise_multiplier=3.0, clip_norm=0.7):
    sgd_settings = SgdSettings(1, (1, 1), 1, 1, clip_norm, noise_multiplier)
    grid = choose_training_grid(model, sgd_settings, execution.precision, rows_per_unit)
    return model.create_summer(Clipping(clip_norm, rows_per_unit, grid), execution), grid


def sum_rows(summer, parameters, features, labels, rows):
    return summer.sum_gradients(parameters, Batch(features, labels, np.empty(0), np.asarray(rows, np.intp))).copy()


def generate_hostile_case(kind, model, rng, row_count):
    features, parameters = rng.normal(size=(row_count, model.inputs)), rng.normal(size=model.size)
    if kind == "cancellation":  # pre-activations are rounding error, so any other order of addition flips ReLUs
        features = np.repeat(features[:, :1], model.inputs, axis=1)
        parameters = rng.choice([-1e6, 1e6], model.size) * (1 + 1e-7 * parameters)
    elif kind == "magnitudes":
        features *= 10.0 ** rng.integers(-40, 38, (row_count, 1))
        parameters *= 10.0 ** rng.integers(-20, 20, model.size)
    elif kind == "non-finite":
        features[rng.random(features.shape) < 0.02] = rng.choice([np.nan, np.inf, 1e38])
    elif kind == "ties":  # products of small dyadic numbers
        features, parameters = rng.integers(-4, 5, features.shape) / 4, np.zeros(model.size)
    return features.astype(np.float32), rng.random(row_count) < 0.5, parameters


@verifies("TRN-4", "TRN-15", "UNI-4")
@pytest.mark.parametrize("model_name", MODELS)
@pytest.mark.parametrize("rows_per_unit", [1, 4])
@pytest.mark.parametrize("kind", ["ordinary", "cancellation", "magnitudes", "non-finite", "ties"])
def test_sum_is_exact_total_of_independent_bounded_contributions(device, model_name, rows_per_unit, kind):
    model, rng = MODELS[model_name](), np.random.default_rng(0)
    summer, grid = create_summer(model, Execution(device), rows_per_unit)
    unit_count = 20 if model_name == "module" else 211
    features, labels, parameters = generate_hostile_case(kind, model, rng, unit_count * rows_per_unit)
    units = np.arange(len(labels)).reshape(unit_count, rows_per_unit)
    contributions = np.array([sum_rows(summer, parameters, features, labels, unit) for unit in units])
    assert contributions.dtype == np.int64
    assert np.linalg.norm(contributions, axis=1).max() <= grid.sensitivity
    assert contributions.any() or kind in ("magnitudes", "ties")
    sample = rng.integers(unit_count, size=1000)
    assert_array_equal(
        sum_rows(summer, parameters, features, labels, units[sample].ravel()), contributions[sample].sum(0)
    )


@verifies("TRN-15")
@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("noise_multiplier", [2**16 * 97 / 2**22, 1.0, 1e-9])
def test_identical_rows_at_clip_norm_sum_exactly(device, precision, noise_multiplier):
    """The whole gradient is in one coordinate, which is the largest load that an accumulator can get."""
    summer, grid = create_summer(Network(1, ()), Execution(device, precision), noise_multiplier=noise_multiplier)
    for label in (False, True):
        arguments = summer, np.zeros(2), np.array([[1e9]], dtype=precision), np.array([label])
        contribution = sum_rows(*arguments, [0])
        assert 0.999 * grid.sensitivity < abs(contribution[0]) <= grid.sensitivity
        assert_array_equal(sum_rows(*arguments, [0] * 5000), 5000 * contribution)


@verifies("TRN-15")
def test_products_at_half_a_grid_step_do_not_depend_on_running_sum(device):
    """Round-to-even would send a tie up or down by the parity of the rows before it."""
    summer = Network(1, ()).create_summer(Clipping(1e4, 1, NoiseGrid(1.0, 1e4, 2e4, 0)), Execution(device))
    arguments = summer, np.zeros(2), np.array([[1], [2], [3]], dtype=np.float32), np.zeros(3, dtype=bool)
    contributions = [sum_rows(*arguments, [row]) for row in range(3)]
    assert_array_equal(sum_rows(*arguments, [1, 0]), contributions[0] + contributions[1])
    assert_array_equal(sum_rows(*arguments, [1, 2]), contributions[2] + contributions[1])


@verifies("TRN-4", "TRN-5", "UNI-4")
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 40), st.lists(st.integers(1, 50), max_size=3), st.integers(0, 60), st.sampled_from([1, 4]))
def test_sum_matches_explicit_gradients_for_any_shape(device, input_count, hidden, unit_count, rows_per_unit):
    model, rng, row_count = Network(input_count, tuple(hidden)), np.random.default_rng(0), unit_count * rows_per_unit
    features, labels = rng.normal(size=(row_count, input_count)), rng.random(row_count) < 0.5
    parameters, weights = rng.normal(0, 0.3, model.size), rng.random(row_count)
    summer, grid = create_summer(model, Execution(device, "float64"), rows_per_unit)
    gradients = reference.compute_row_gradients(parameters, features, labels, hidden=hidden) * weights[:, None]
    unit_gradients = gradients.reshape(unit_count, rows_per_unit, model.size).sum(axis=1)
    actual = summer.sum_gradients(parameters, Batch(features, labels, weights, np.arange(row_count))) * grid.step
    assert_allclose(actual, reference.clip_update(unit_gradients, clip_norm=0.7).sum(axis=0), atol=1e-9)


@verifies("TRN-15")
def test_large_model_keeps_exact_sums_and_small_noise_overhead():
    model, rng = Network(600, (500,)), np.random.default_rng(0)
    summer, grid = create_summer(model, Execution())
    features = np.zeros((1, 600), dtype=np.float32)
    features[0, 0], parameters = 1e6, np.zeros(model.size)
    parameters[[0, 601 * 500]] = 1e-9, rng.random()
    contribution = sum_rows(summer, parameters, features, np.array([True]), [0])
    assert_array_equal(sum_rows(summer, parameters, features, np.array([True]), [0] * 200), 200 * contribution)
    assert 0.99 * grid.sensitivity < np.abs(contribution).max() <= grid.sensitivity


@pytest.mark.parametrize("rows_per_unit", [1, 4])
def test_threads_and_lazy_encoding_change_no_bit(monkeypatch, rows_per_unit):
    monkeypatch.setattr(cpu_summer, "_MIN_PRODUCTS_PER_THREAD", 1)
    monkeypatch.setattr(cpu_summer, "_GATHER_CHUNK_SIZE", 1)
    model, rng = Network(7, (5,)), np.random.default_rng(0)
    encoding = Encoding(rng.integers(3, size=7), rng.random((5, 7), dtype=np.float32))
    values, labels, rows = rng.random((50, 3), dtype=np.float32), rng.random(50) < 0.5, rng.integers(50, size=700)
    parameters, weights = rng.normal(size=model.size), rng.random(700)
    encoded, raw = (
        Batch(encoding.compute_features(values), labels, weights, rows),
        Batch(values, labels, weights, rows, encoding),
    )
    expected = create_summer(model, Execution(), rows_per_unit)[0].sum_gradients(parameters, encoded)
    for batch in encoded, raw:
        summer, _ = create_summer(model, Execution(thread_count=3), rows_per_unit)
        assert_array_equal(summer.sum_gradients(parameters, batch), expected)


def test_summer_rejects_shapes_that_kernel_would_overrun(device):
    summer, _ = create_summer(Network(3, ()), Execution(device))
    with pytest.raises(ValueError, match="parameters must have shape"):
        sum_rows(summer, np.zeros(3), np.zeros((1, 3), np.float32), np.zeros(1, bool), [0])
    with pytest.raises(ValueError, match="3 columns"):
        sum_rows(summer, np.zeros(4), np.zeros((1, 2), np.float32), np.zeros(1, bool), [0])
