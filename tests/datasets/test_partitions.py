import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dpxfin.datasets.partitions import assign_banks, group_training_rows, select_held_out_rows
from dpxfin.datasets.readers.sources import DataError
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import read_table
from dpxfin.spec import verifies


@pytest.fixture(scope="module")
def table(payments):
    return read_table(payments)


def create_rng():
    return np.random.default_rng(0)


@verifies("TRN-3")
@pytest.mark.parametrize("partition", ["bank", "iid", "dirichlet"])
def test_removing_row_preserves_other_assignments(table, partition):
    reduced_table = table.select(np.arange(len(table) - 1))
    banks = [assign_banks(rows, create_rng(), partition=partition).bank_indices for rows in (table, reduced_table)]
    assert_array_equal(banks[0][:-1], banks[1])
    assert_array_equal(
        select_held_out_rows(table, create_rng())[:-1], select_held_out_rows(reduced_table, create_rng())
    )


@verifies("TRN-3")
def test_split_holds_out_30_percent(table):
    assert select_held_out_rows(table, create_rng()).mean() == pytest.approx(0.3, abs=0.03)  # five standard errors


@verifies("UNI-1")
@pytest.mark.parametrize("partition", ["bank", "iid", "dirichlet"])
def test_partition_assigns_each_account_to_one_group_independently(payments, partition):
    table = read_table(payments, unit="account")

    def assign_groups(rows):
        banks = assign_banks(rows, np.random.default_rng(0), partition=partition).bank_indices
        return 2 * banks + select_held_out_rows(rows, np.random.default_rng(1))

    assert pd.Series(assign_groups(table)).groupby(table.accounts).nunique().max() == 1
    assert len(set(assign_groups(table))) == 10
    is_retained = table.accounts != pd.Series(table.accounts).mode()[0]
    reduced_table = read_table(payments[is_retained], unit="account")
    assert_array_equal(assign_groups(reduced_table), assign_groups(table)[is_retained])
    assert_array_equal(reduced_table.values, table.values[is_retained])


def test_partition_groups_senders_and_dirichlet_skews_classes(table):
    assert pd.Series(assign_banks(table, create_rng()).bank_indices).groupby(table.senders).nunique().max() == 1

    def compute_prevalence_range(partition):
        return np.ptp(
            pd.Series(table.labels).groupby(assign_banks(table, create_rng(), partition=partition).bank_indices).mean()
        )

    assert compute_prevalence_range("iid") < 0.08 < compute_prevalence_range("dirichlet")


def test_split_date_holds_out_later_rows(table, payments):
    assert_array_equal(
        select_held_out_rows(table, create_rng(), split_date="2022-09-07"), payments["Timestamp"] >= "2022-09-07"
    )
    with pytest.raises(DataError, match="year first"):
        select_held_out_rows(table, create_rng(), split_date="07/09/2022")


def test_bank_names_come_from_settings_and_never_from_cells():
    frame = pd.DataFrame({"x": range(4), "at": ["North", "south", "north ", "John Smith"], "y": [0, 1, 0, 1]})
    settings = DataSettings(label="y", bank="at", bank_names=("South", "North"))
    assignment = assign_banks(read_table(frame[:3], settings), create_rng())
    assert [assignment.names[bank] for bank in assignment.bank_indices] == ["North", "South", "North"]
    with pytest.raises(DataError, match="row 4, column 'at': 'John Smith' is not among bank_names"):
        read_table(frame, settings)
    assert assign_banks(read_table(frame, DataSettings(label="y", bank="at")), create_rng(), banks=1).names == (
        "bank-1",
    )


def test_grouping_rejects_bank_without_training_rows(table):
    small_table = table.select(np.arange(6))
    with pytest.raises(DataError, match="20 banks are more than the data allows"):
        group_training_rows(small_table, assign_banks(small_table, create_rng(), banks=20), np.ones(6, dtype=bool))
