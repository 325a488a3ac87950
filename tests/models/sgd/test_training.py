import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin import reference
from dpxfin.mechanisms import NoiseSource, NoiseStream, new_key
from dpxfin.models.sgd.batches import TrainingRows
from dpxfin.models.sgd.model import Execution
from dpxfin.models.sgd.network import Network
from dpxfin.models.sgd.training import (
    ParameterUpdater,
    SgdSettings,
    choose_training_grid,
    select_samplers,
    train_locally,
)
from dpxfin.spec import verifies


def open_stream():
    return NoiseSource(new_key(0)).open_stream()


def generate_rows(row_count):
    features = np.random.default_rng(row_count).normal(size=(row_count, 5))
    return TrainingRows(features, features[:, 0] > 0.5)


@verifies("TRN-4", "TRN-5", "TRN-8")
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("hidden", [(), (1,), (6, 4)])
@pytest.mark.parametrize("row_count", [3, 1500])
def test_training_equals_reference_on_same_batches_and_noise(device, optimizer, hidden, row_count):
    model, rows = Network(5, hidden), generate_rows(row_count)
    settings = SgdSettings(4, (0.3, 0.9), 40.0, 0.2, clip_norm=0.7, noise_multiplier=1.5, optimizer=optimizer)
    initial = np.random.default_rng(9).normal(0, 0.5, model.size)
    actual = train_locally(model, rows, initial, settings, open_stream(), Execution(device, "float64"))

    stream, grid = open_stream(), choose_training_grid(model, settings, "float64", 1)
    select_samplers(stream, Execution(device))
    expected = reference.run_local_training(
        initial,
        rows.values,
        rows.labels,
        hidden=hidden,
        batches=[batch.rows for batch in rows.sample_batches(settings.sample_rates, 4, stream)],
        noise=np.array([stream.add_grid_noise(np.zeros(model.size, np.int64), grid) for _ in range(4)])
        / 2**grid.log2_std,
        noise_multiplier=1.5,
        clip_norm=0.7,
        expected_batch_size=40.0,
        learning_rate=0.2,
        optimizer=optimizer,
    )
    assert_allclose(actual, expected, atol=1e-9, rtol=0)


@verifies("TRN-4")
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_parameters_depend_on_rows_only_through_noised_integers(device, optimizer):
    class FixedOutputStream(NoiseStream):
        def add_grid_noise(self, sums, grid):
            return super().add_grid_noise(np.zeros_like(sums), grid)

    model, settings = Network(5, (4,)), SgdSettings(3, (0.5, 0.5), 1.0, 2.0**-60, 2.5, 19.2, optimizer)
    first, second = (
        train_locally(
            model,
            rows,
            np.zeros(model.size),
            settings,
            FixedOutputStream((), np.random.default_rng(0)),
            Execution(device),
        )
        for rows in (generate_rows(0), generate_rows(300))
    )
    assert_array_equal(first, second)
    assert first.all()


@verifies("TRN-7")
def test_each_class_is_sampled_at_its_rate():
    labels = np.arange(1000) < 100
    rows = TrainingRows(np.zeros((1000, 1)), labels)
    batches = [batch.rows for batch in rows.sample_batches((0.02, 0.3), 2000, open_stream())]
    rates = np.bincount(np.concatenate(batches), minlength=1000) / 2000
    assert rates[labels].mean() == pytest.approx(0.3, rel=0.02)  # each over five standard errors
    assert rates[~labels].mean() == pytest.approx(0.02, rel=0.03)
    assert np.var([len(batch) for batch in batches]) == pytest.approx(21 + 17.64, rel=0.17)  # no fixed size


def test_updater_rejects_sums_that_kernel_would_overrun():
    with pytest.raises(ValueError, match=r"sums must have shape \(3,\)"):
        ParameterUpdater(np.zeros(3), SgdSettings(1, (1, 1), 1, 1), None).apply_sums(np.zeros(2))
