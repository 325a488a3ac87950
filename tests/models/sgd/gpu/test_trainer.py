import math
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dpxfin.datasets.accounts import AccountIndex
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.mechanisms import NoiseSource, new_key
from dpxfin.models.sgd.batches import Batch, TrainingRows
from dpxfin.models.sgd.gpu import trainer, workspace
from dpxfin.models.sgd.gpu.trainer import TrainingJob, train_on_device
from dpxfin.models.sgd.model import Clipping, Execution
from dpxfin.models.sgd.network import Network
from dpxfin.models.sgd.training import SgdSettings, choose_training_grid, train_locally, train_stepwise
from dpxfin.spec import verifies

NETWORK = Network(6, (16, 3))


def create_job(index, row_count=500, has_accounts=False, precision="float32", rows=None, **changes):
    rng = np.random.default_rng(index)
    values, labels = rng.random((row_count, 3), dtype=np.float32), np.arange(row_count) % 3 == 2
    encoding = Encoding(rng.integers(3, size=6), rng.random((5, 6), dtype=np.float32))
    hashes = np.arange(row_count, dtype=np.uint64) // 3
    accounts = AccountIndex.from_sorted_rows(hashes, labels) if has_accounts else None
    options = {"step_count": 5, "sample_rates": (0.3, 0.8), "expected_batch_size": 50 + index, "learning_rate": 0.1}
    settings = SgdSettings(**options | {"clip_norm": 0.2, "noise_multiplier": 1 + index} | changes)
    rows = rows or TrainingRows(values, labels, encoding, accounts)
    stream = NoiseSource(new_key(index)).open_stream()
    return TrainingJob(NETWORK, rows, rng.normal(0, 0.5, NETWORK.size), settings, stream, precision)


def run_job(job, train):
    return train(
        job.network, job.rows, job.initial_parameters, job.settings, job.stream, Execution("cuda", job.precision)
    )


@verifies("TRN-15", "TRN-18")
@pytest.mark.parametrize("hidden", [(), (16,), (33, 7, 20)])
@pytest.mark.parametrize(("rows_per_unit", "noise_multiplier"), [(1, 3.0), (4, 3.0), (1, 1e-9)])
def test_integer_sums_equal_cpu_kernel_bit_for_bit(runtime, hidden, rows_per_unit, noise_multiplier):
    network, rng = Network(31, hidden), np.random.default_rng(0)
    features = (rng.normal(size=(1000, 31)) * 10.0 ** rng.integers(-3, 3, (1000, 1))).astype(np.float32)
    features[::97, 3], features[5] = np.inf, 0
    batch = Batch(features, rng.random(1000) < 0.5, rng.random(700), rng.integers(1000, size=700))
    grid = choose_training_grid(network, SgdSettings(1, (1, 1), 1, 1, 0.7, noise_multiplier), "float32", rows_per_unit)
    parameters, clipping = rng.normal(0, 0.3, network.size), Clipping(0.7, rows_per_unit, grid)
    actual, expected = (
        network.create_summer(clipping, Execution(device)).sum_gradients(parameters, batch)
        for device in ("cuda", "cpu")
    )
    assert expected.any()
    assert_array_equal(actual, expected)


@verifies("TRN-18")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": "adam", "precision": "float64"},
        {"has_accounts": True},
        {"noise_multiplier": 0.0},
        {"noise_multiplier": 0.0, "clip_norm": math.inf, "has_accounts": True, "optimizer": "adam"},
        {"sample_rates": (0.0, 0.0)},
    ],
    ids=str,
)
@pytest.mark.parametrize("has_little_memory", [False, True])
def test_device_loop_equals_host_loop_bit_for_bit(runtime, monkeypatch, options, has_little_memory):
    def create_jobs():
        return [create_job(index, row_count, **options) for index, row_count in enumerate([900, 0, 3, 200])]

    monkeypatch.setattr(workspace, "_MAX_PARTIAL_COUNT", 2)
    expected = [run_job(job, train_stepwise) for job in create_jobs()]
    if has_little_memory:  # several groups, several chunks of steps, and several passes over a batch
        monkeypatch.setattr(trainer, "_MAX_GROUP_ENTRY_COUNT", 3 * workspace.count_bank_entries(NETWORK))
        monkeypatch.setattr(trainer, "_MAX_CHUNK_STEP_COUNT", 3)
        monkeypatch.setattr(workspace, "_MAX_RECORD_FLOAT_COUNT", 1)
    assert_array_equal(train_on_device(create_jobs()), expected)
    assert np.isfinite(expected).all() and (expected[0] != create_jobs()[0].initial_parameters).any()


@verifies("TRN-18")
def test_steps_after_first_are_replayed_for_all_banks_at_once(install_emulator):
    driver = install_emulator()._driver
    driver.replay_count = 0
    train_on_device([create_job(index, step_count=7) for index in range(3)])
    assert driver.replay_count == 6


@pytest.mark.parametrize("has_accounts", [False, True])
def test_cached_rows_follow_new_rates_and_precision(runtime, has_accounts):
    rows = create_job(0, has_accounts=has_accounts).rows
    for options in ({}, {"sample_rates": (0.01, 0.9)}, {"precision": "float64"}):
        expected = run_job(create_job(0, has_accounts=has_accounts, **options), train_stepwise)
        assert_array_equal(run_job(create_job(0, rows=rows, **options), train_locally), expected)


@verifies("MEC-15")
def test_second_training_on_one_stream_gets_new_noise(runtime):
    job = create_job(0, row_count=0)
    assert (run_job(job, train_locally) != run_job(job, train_locally)).all()


def submit_while_device_is_busy(runtime, pool, jobs):
    with runtime.activate():
        futures, deadline = [pool.submit(run_job, job, train_locally) for job in jobs], time.monotonic() + 60
        while len(trainer._waiting_banks) < len(jobs) and time.monotonic() < deadline:
            time.sleep(0.001)
    return futures


@verifies("TRN-18")
def test_waiting_threads_train_together_and_get_their_own_results(runtime, monkeypatch):
    def create_jobs():
        return [create_job(0), create_job(1), create_job(2, step_count=2), create_job(3)]

    expected = [run_job(job, train_locally) for job in create_jobs()]
    monkeypatch.setattr(trainer, "_train_group", spy := Mock(wraps=trainer._train_group))
    with ThreadPoolExecutor(4) as pool:
        actual = [future.result() for future in submit_while_device_is_busy(runtime, pool, create_jobs())]
    assert_array_equal(actual, expected)
    assert sorted(len(call.args[1]) for call in spy.call_args_list) == [1, 3]


def test_error_reaches_every_waiting_thread(runtime, monkeypatch):
    monkeypatch.setattr(trainer, "_train_group", Mock(side_effect=MemoryError))
    with ThreadPoolExecutor(2) as pool:
        for future in submit_while_device_is_busy(runtime, pool, [create_job(0), create_job(1)]):
            assert isinstance(future.exception(timeout=60), MemoryError)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (TrainingRows(np.zeros((2, 5)), np.zeros(2, bool)), "6 columns"),
        (TrainingRows(np.zeros((2, 6)), np.zeros(3, bool)), "labels must have shape"),
        (TrainingRows(np.zeros((2, 5)), np.zeros(2, bool), Encoding(np.arange(6), np.ones((5, 6), "f4"))), "below 5"),
    ],
)
def test_rows_that_kernels_would_overrun_are_rejected(runtime, rows, message):
    with pytest.raises(ValueError, match=message):
        run_job(create_job(0, rows=rows), train_locally)
