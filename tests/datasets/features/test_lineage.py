import numpy as np
import pandas as pd
import pytest

from dpxfin.datasets.features.lineage import list_input_sources, list_unit_columns
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.simulator import simulate
from dpxfin.datasets.simulator.exports import EXPORT_ROLES
from dpxfin.datasets.table import read_table

ACCOUNT_ROLES = {role: EXPORT_ROLES[role] for role in ("label", "bank", "account", "counterparty", "time", "amount")}


@pytest.mark.parametrize(
    ("layout", "unit", "unit_column_count"),
    [
        ("amlworld", "transaction", 0),
        ("amlworld", "account", 2),
        ("amlworld", "customer", 4),
        ("table", "transaction", 0),
        ("table", "account", 2),
        ("table", "customer", 2),
    ],
)
def test_shuffling_a_column_changes_only_inputs_that_list_it(layout, unit, unit_column_count):
    simulation = simulate(1500, seed=0, prevalence=0.2)
    frame, settings = simulation.to_frame(), DataSettings()
    if layout == "table":
        frame = simulation.to_exports(3)
        frame["opened"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(len(frame)) * 7 % 999, unit="h")
        settings = DataSettings(**(EXPORT_ROLES if unit == "customer" else ACCOUNT_ROLES))
    table = read_table(frame, settings, unit=unit)
    sources = list_input_sources(table.schema)
    assert len(list_unit_columns(table.schema)) == unit_column_count
    assert {column for _, columns in sources for column in columns} <= set(frame.columns)
    for column in frame.columns:
        shuffled = frame.assign(**{column: frame[column].sample(frac=1, random_state=0).array})
        is_changed = (read_table(shuffled, settings, unit=unit).values != table.values).any(axis=0)
        changed_sources = [source for source, changed in zip(sources, is_changed, strict=True) if changed]
        assert [name for name, columns in changed_sources if column not in columns] == [], column
        assert not any(name == column for name, _ in sources) or changed_sources, column
