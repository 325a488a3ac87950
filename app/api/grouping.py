"""The columns by which evaluations and alerts group a table's rows."""

import numpy as np
from numpy.typing import NDArray

from dpxfin.api.config import Config, load_settings
from dpxfin.api.scored_batches import Model
from dpxfin.datasets.accounts import Hashes
from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.features.extraction import FeatureExtractor
from dpxfin.datasets.readers.cells import read_labels
from dpxfin.datasets.readers.sources import Batch, Source
from dpxfin.datasets.row_keys import convert_to_days, hash_units
from dpxfin.datasets.schema import AMLWORLD_COLUMNS
from dpxfin.models.personalization.context import ColumnRoles
from dpxfin.models.personalization.model import PersonalizedModel


class RowGrouping:
    """Finds and reads a table's unit, time and label columns.

    A role that `config` declares must exist. Any other is taken from the model, if the table has that column. Without
    a declared time, the model's only time input serves.

    Args:
        model: The model.
        source: The table.
        config: A TOML file or a mapping, whose `[data]` keys `bank`, `customer`, `account` and `time` are read.

    Attributes:
        extractor: Finds columns, and applies the `values` setting, which every `batch` argument must already have.
        unit: "customer", "account" or "row".
        unit_columns: For each side of a row, the indices of the columns that identify its unit, with the bank first.
        time_column: The index of the time column, or None.
        time_inputs: The names of the model's time inputs.

    Raises:
        ValueError: `config` is invalid, or names a column that the table lacks.
    """

    def __init__(self, model: Model, source: Source, config: Config) -> None:
        schema, declared = model.schema, load_settings(config)[1]
        self.extractor = FeatureExtractor(source, schema)
        header = self.extractor.header
        roles = model.roles if isinstance(model, PersonalizedModel) else ColumnRoles.from_schema(schema, declared)

        def find_columns(declared_name: str | None, *model_names: str | None) -> list[int]:
            if declared_name is not None and declared_name not in model_names:
                return [header.find_column(declared_name)]
            if declared_name is None and not all(name and header.match_columns(name) for name in model_names):
                return []
            return [header.find_column(name) for name in model_names if name]

        customers, accounts = find_columns(declared.customer, *roles.customer), []
        if not customers:
            accounts = find_columns(declared.account, *roles.account)
        self.unit = "customer" if customers else "account" if accounts else "row"
        columns = customers or accounts
        if len(columns) == 1:  # the same id at another bank is another unit
            columns[:0] = find_columns(
                declared.bank, "From Bank" if schema.layout == "amlworld" else schema.settings.bank
            )
        self.unit_columns = [columns] * count_sides(schema)
        if count_sides(schema) > 1 and columns == find_columns(None, *AMLWORLD_COLUMNS[1:3]):
            self.unit_columns[1] = find_columns(None, *AMLWORLD_COLUMNS[3:5])
        self.time_inputs = [column.name for column in schema.columns if column.kind == "time"]
        time_name = roles.time or (self.time_inputs[0] if len(self.time_inputs) == 1 else None)
        self.time_column = next(iter(find_columns(declared.time, time_name)), None)

    def read_units(self, batch: Batch, row_offset: int) -> Hashes:
        """Hash the units in `batch`, which follows `row_offset` rows. The shape is [row_count, side_count]."""
        return np.column_stack([hash_units(batch, columns, row_offset) for columns in self.unit_columns])

    def read_days(self, batch: Batch) -> NDArray[np.int32] | None:
        """Return each row's day number in `batch`, in local time, or None without a time column."""
        return None if self.time_column is None else convert_to_days(self.extractor.read_times(batch, self.time_column))

    def read_labels(self, batch: Batch) -> NDArray[np.bool_]:
        """Return whether each row of `batch` is positive. Raises `DataError` if a label or its column is missing."""
        schema = self.extractor.schema
        return read_labels(batch, self.extractor.header.find_column(schema.label), schema.settings.positive)
