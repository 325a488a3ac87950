"""Stored rows against rows in memory, and the subsample that DP-SGD keeps."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.datasets.readers.sources import DataError
from dpxfin.datasets.schema import open_table
from dpxfin.datasets.table import read_table, read_table_chunks
from dpxfin.federation import bank_rows
from dpxfin.federation.bank_rows import BankRows, choose_keep_rates, create_bank_rows, subsample_rows
from dpxfin.federation.consortium import create_consortium, store_consortium
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import train_federation
from dpxfin.mechanisms import NoiseSource, NoiseStream, new_key
from dpxfin.runtime.batch_spool import BatchSpool
from dpxfin.spec import verifies

KEY = new_key(0)


def open_stream():
    return NoiseSource(KEY).open_stream()


def store_frame(frame, schema, settings):
    return store_consortium(read_table_chunks(open_table(frame, schema.settings), schema), settings, KEY, BatchSpool())


@verifies("SCL-1")
@pytest.mark.parametrize(
    "options",
    [
        {"partition": "dirichlet"},
        {"model": "trees", "split_date": "2022-09-07"},
        {"unit": "account", "partition": "dirichlet"},
        {"unit": "customer", "min_honest_banks": 2},
        {"unit": "customer", "model": "trees", "partition": "iid"},
    ],
    ids=str,
)
def test_chunks_change_no_bit_of_a_seeded_model(payments, use_small_chunks, options):
    settings = TrainingSettings(noise_multiplier=1, seed=0, rounds=2, banks=2, **options)
    table = read_table(payments, unit=settings.unit)
    consortium = create_consortium(table, settings, KEY)
    use_small_chunks()
    stored = store_frame(payments, table.schema, settings)
    assert all(len(list(rows.read_chunks())) > 1 for rows in stored.banks.values())
    assert len(stored.test) == len(consortium.test)
    expected, actual = (train_federation(banks, settings).detector for banks in (consortium.banks, stored.banks))
    assert actual.to_bytes() == expected.to_bytes()


@pytest.mark.parametrize(
    ("options", "label", "message"),
    [
        ({"split_date": "2030-01-01"}, None, "runs from 2022-09-01"),
        ({}, 0, "all 6,000 rows are negative"),
        ({"banks": 250, "partition": "dirichlet", "concentration": 0.01}, None, "250 banks are more than"),
    ],
)
def test_split_is_validated_over_all_chunks(payments, use_small_chunks, options, label, message):
    use_small_chunks()
    frame = payments if label is None else payments.assign(**{"Is Laundering": label})
    with pytest.raises(DataError, match=message):
        store_frame(frame, read_table(frame).schema, TrainingSettings(**options))


@verifies("SCL-2")
@given(st.floats(0, 1), st.floats(0, 1), st.floats(1e-6, 1e12), st.floats(1e-6, 1), st.integers(1, 4000))
def test_step_rates_never_exceed_the_plan(negative, positive, batch_size, max_rate, input_count):
    sample_rates = negative * max_rate, positive * max_rate
    keep_rates, step_rates = choose_keep_rates(sample_rates, batch_size, max_rate, input_count)
    assert max(step_rates) <= max_rate and max(keep_rates) <= 1
    assert_allclose(np.multiply(keep_rates, step_rates), sample_rates, rtol=1e-12, atol=1e-300)


@verifies("SCL-2")
@pytest.mark.parametrize("row_count", [10**7, 10**9])
def test_subsample_size_does_not_grow_with_the_bank(row_count):
    (keep_rate, _), _ = choose_keep_rates((8000 / row_count, 0.2), 8800, 0.2, 9)
    assert keep_rate * row_count == pytest.approx(2**20 * 8000 / 8800)


@verifies("SCL-2")
def test_subsample_keeps_each_class_at_its_rate_in_canonical_order(payments, use_small_chunks):
    settings = TrainingSettings(unit="customer", banks=1)
    use_small_chunks()
    (table,) = store_frame(payments, read_table(payments, unit="customer").schema, settings).banks.values()
    rows = subsample_rows(create_bank_rows(table), (0.25, 1.0), open_stream())  # `BankRows` validates the order
    assert rows.labels.sum() == table.positive_count
    assert (~rows.labels).sum() / (len(table) - table.positive_count) == pytest.approx(0.25, abs=0.03)  # 5 errors


@verifies("SCL-2")
def test_appending_a_row_changes_no_other_row_of_the_subsample():
    values, labels = np.arange(1001, dtype=np.float32)[:, None], np.arange(1001) % 4 == 0
    before, after = (
        subsample_rows(BankRows(values[:size], labels[:size]), (0.3, 1.0), open_stream()) for size in (1000, 1001)
    )
    assert_array_equal(after.values, [*before.values, [1000]])


@verifies("SCL-2")
@pytest.mark.parametrize("options", [{}, {"min_honest_banks": 2}, {"noise_on": "update"}], ids=str)
def test_steps_sample_one_subsample_at_no_more_than_the_accounted_rate(payments, monkeypatch, options):
    monkeypatch.setattr(bank_rows, "SUBSAMPLE_ROWS", 1)
    monkeypatch.setattr(bank_rows, "MIN_SUBSAMPLE_BATCHES", 1)
    calls, sample_batches = [], NoiseStream.sample_batches

    def record_strata(stream, strata, step_count):
        calls.append((stream.labels[1], *((len(rows), rate) for rows, rate in strata)))
        return sample_batches(stream, strata, step_count)

    monkeypatch.setattr(NoiseStream, "sample_batches", record_strata)
    frame = payments[(payments["Is Laundering"] == 0) | (np.arange(len(payments)) % 10 == 0)]
    settings = TrainingSettings(noise_multiplier=1, epsilon=None, seed=0, rounds=3, banks=2, **options)
    banks = create_consortium(read_table(frame), settings, KEY).banks
    negative_rate = train_federation(banks, settings).hyperparameters.sample_rates[0]
    assert len(set(calls)) == 2 < len(calls)
    for name, (kept_count, rate), (_, positive_rate) in set(calls):
        negative_count = len(banks[name]) - banks[name].positive_count
        assert max(rate, positive_rate) <= settings.sample_rate and kept_count < 0.8 * negative_count
        assert kept_count * rate == pytest.approx(negative_count * negative_rate, rel=0.25)
