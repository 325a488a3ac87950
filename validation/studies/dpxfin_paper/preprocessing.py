"""Preprocessing of the printed protocol: Table 1's features, SMOTE, then the split. No step is private."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpxfin.datasets import partitions
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.features.extraction import LARGEST, FeatureExtractor
from dpxfin.datasets.readers import cells
from dpxfin.datasets.readers.sources import Batch, DataError, Source
from dpxfin.datasets.schema import Schema
from dpxfin.datasets.table import Table
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices
from dpxfin.validation.studies.dpxfin_paper.settings import (
    DIRICHLET_CONCENTRATION,
    HELD_OUT_FRACTION,
    LOCAL_TEST_FRACTION,
    MAX_ROWS,
    POSITIVES_PER_NEGATIVE,
    SMOTE_NEIGHBOUR_COUNT,
    PaperSetting,
)

_FILE_COLUMNS = (
    *("From Bank", "To Bank", "Amount Received", "Receiving Currency"),
    *("Amount Paid", "Payment Currency", "Payment Format"),
)
_AMOUNT_COLUMNS = ("Amount Received", "Amount Paid")
CATEGORICAL_COLUMNS = ("Receiving Currency", "Payment Currency", "Payment Format")
TABLE_1_FEATURES = (*_FILE_COLUMNS, "Year", "Month", "Day", "Hour")
FEATURES = (*TABLE_1_FEATURES, "Day of week")
_ENCODING_CHUNK_SIZE = 1 << 14


@dataclass(frozen=True)
class PreparedTable:
    """The oversampled and standardized table.

    Attributes:
        table: The real rows, followed by the synthetic rows.
        encoding: The standardization that was applied to `table`.
        held_out: Mask of the held-out rows.
    """

    table: Table
    encoding: Encoding
    held_out: NDArray[np.bool_]


@dataclass(frozen=True)
class BankSplit:
    """The indices of one bank's `training` rows and `local_test` rows."""

    training: Indices
    local_test: Indices


def validate_row_count(name: str, row_count: int) -> None:
    """Raise a DataError that names the table or option `name` if `row_count` exceeds MAX_ROWS."""
    if row_count > MAX_ROWS:
        raise DataError(
            f"{name}: this study holds its table in memory and accepts at most {MAX_ROWS:,} rows, "
            f"got at least {row_count:,}. Use a smaller table."
        )


@implements("REP-4")
def read_features(source: Source, schema: Schema) -> NDArray[np.float32]:
    """Read the paper's features. Categories are coded in alphabetical order, as by scikit-learn's LabelEncoder.

    Args:
        source: A table in AMLworld's layout.
        schema: The schema of `source`.

    Returns:
        The values of FEATURES, shape [row_count, 12].

    Raises:
        DataError: `source` has more than MAX_ROWS rows, or a cell cannot be parsed.
    """
    extractor = FeatureExtractor(source, schema)
    category_codes: dict[str, dict[str, int]] = {name: {} for name in CATEGORICAL_COLUMNS}
    chunks = []
    for batch in source.batches():
        validate_row_count(source.name, int(batch.rows[-1]))
        chunks.append(np.stack(list(_extract_columns(extractor, batch, category_codes)), axis=1, dtype=np.float32))
    values = np.concatenate(chunks)
    for name, codes in category_codes.items():
        alphabetical_ranks = np.argsort(np.argsort(list(codes)))
        column = values[:, FEATURES.index(name)]
        column[:] = alphabetical_ranks[column.astype(np.intp)]
    return values


def _extract_columns(
    extractor: FeatureExtractor, batch: Batch, category_codes: dict[str, dict[str, int]]
) -> Iterator[NDArray[np.generic]]:
    """Yield the columns of FEATURES, adding new categories to `category_codes` in order of appearance."""
    for name in _FILE_COLUMNS:
        column_index = extractor.header.find_column(name)
        if name in _AMOUNT_COLUMNS:
            yield extractor.read_numbers(batch, column_index).clip(-LARGEST, LARGEST)
        elif name in CATEGORICAL_COLUMNS:
            yield cells.map_distinct(batch.cells[column_index], partial(_encode_category, category_codes[name]))
        else:
            yield cells.map_distinct(cells.read_identifiers(batch, column_index), _parse_bank_id)
    seconds = extractor.read_times(batch, extractor.header.find_column("Timestamp"))
    timestamps = pa.array(seconds.astype("datetime64[s]"))
    for extract_component in (pc.year, pc.month, pc.day, pc.hour, pc.day_of_week):
        yield np.asarray(extract_component(timestamps))


def _encode_category(codes: dict[str, int], category: str) -> int:
    return codes.setdefault(category, len(codes))


def _parse_bank_id(text: str) -> int:
    """Return the id as an integer, as Table 1 does, or its hash if it is not numeric."""
    return int(text or 0) if len(text) < 16 and (text or "0").isdecimal() else cells.hash_text(text)


def count_synthetic_rows(table: Table) -> int:
    """Count the positives that SMOTE adds to reach POSITIVES_PER_NEGATIVE.

    Args:
        table: The real rows.

    Returns:
        The number of synthetic rows, which is 0 if `table` already has that ratio.

    Raises:
        DataError: `table` has too few positives for SMOTE.
    """
    positive_count = int(table.labels.sum())
    if positive_count <= SMOTE_NEIGHBOUR_COUNT:
        raise DataError(
            f"{table.name} has {positive_count} laundering rows. SMOTE interpolates between each and one of its "
            f"{SMOTE_NEIGHBOUR_COUNT} nearest neighbours, so it needs at least {SMOTE_NEIGHBOUR_COUNT + 1}. "
            "Use a larger table."
        )
    return max(0, int((len(table) - positive_count) * POSITIVES_PER_NEGATIVE - positive_count))


@implements("REP-4")
def oversample_positives(table: Table, seed: int) -> Table:
    """Append SMOTE's synthetic positives, with their integer columns truncated.

    Args:
        table: Rows whose columns are FEATURES.
        seed: SMOTE's random state.

    Returns:
        The real rows followed by the synthetic rows, or `table` itself if none are needed.
    """
    from imblearn.over_sampling import SMOTE

    if not count_synthetic_rows(table):
        return table
    smote = SMOTE(sampling_strategy=POSITIVES_PER_NEGATIVE, k_neighbors=SMOTE_NEIGHBOUR_COUNT, random_state=seed)
    values, labels = smote.fit_resample(table.values, table.labels)
    synthetic_values = values[len(table) :]
    np.trunc(synthetic_values, out=synthetic_values, where=~np.isin(FEATURES, _AMOUNT_COLUMNS))
    return replace(table, values=values, labels=labels)


@implements("REP-4")
def prepare_table(table: Table, rng: np.random.Generator) -> PreparedTable:
    """Oversample, standardize and split a table, in the paper's order.

    Args:
        table: Rows whose columns are FEATURES.
        rng: The generator for SMOTE's seed and for the split.

    Returns:
        The transformed rows, of which HELD_OUT_FRACTION are held out.
    """
    oversampled = oversample_positives(table, int(rng.integers(2**32)))
    encoding, values = fit_standardization(oversampled.values), np.empty_like(oversampled.values)
    for start in range(0, len(values), _ENCODING_CHUNK_SIZE):
        chunk = slice(start, start + _ENCODING_CHUNK_SIZE)
        values[chunk] = encoding.compute_features(oversampled.values[chunk])
    held_out = rng.permutation(len(values)) < round(HELD_OUT_FRACTION * len(values))
    return PreparedTable(replace(oversampled, values=values), encoding, held_out)


def fit_standardization(values: NDArray[np.float32]) -> Encoding:
    """Return the encoding that gives each column of `values` mean 0 and, unless it is constant, variance 1."""
    column_parameters = []
    for column_index in range(values.shape[1]):
        column = values[:, column_index].astype(np.float64)
        minimum, value_range = column.min(), np.ptp(column) or 1.0
        centre, scale = (column.mean() - minimum) / value_range, value_range / (column.std() or 1.0)
        column_parameters.append((minimum, 1 / value_range, 10 * LARGEST, centre, scale))
    return Encoding(np.arange(values.shape[1], dtype=np.int64), np.array(column_parameters, dtype=np.float32).T.copy())


def partition_rows(prepared: PreparedTable, setting: PaperSetting, rng: np.random.Generator) -> dict[str, BankSplit]:
    """Assign the rows that are not held out to banks, and split each bank's rows into training and local test rows.

    Args:
        prepared: The preprocessed table.
        setting: The partition and the number of banks.
        rng: The generator for the assignment and for the local split.

    Returns:
        The row indices of each bank, by bank name.

    Raises:
        DataError: A bank gets no training rows, or no bank gets a local test row.
    """
    table = prepared.table
    assignment = partitions.assign_banks(
        table, rng, partition=setting.partition, banks=setting.banks, concentration=DIRICHLET_CONCENTRATION
    )
    is_local_test = ~prepared.held_out & (rng.random(len(table)) < LOCAL_TEST_FRACTION)
    with translate_empty_bank_error(table, setting):
        training_indices = partitions.group_training_rows(table, assignment, ~prepared.held_out & ~is_local_test)
    test_indices = np.flatnonzero(is_local_test)
    if not len(test_indices):
        raise DataError(f"{table.name} is too small to give any bank a local test row. Use a larger table.")
    return {
        name: BankSplit(indices, test_indices[assignment.bank_indices[test_indices] == bank_index])
        for bank_index, (name, indices) in enumerate(training_indices.items())
    }


@contextmanager
def translate_empty_bank_error(table: Table, setting: PaperSetting) -> Iterator[None]:
    """Replace the DataError for an empty bank of `table`, whose remedy names options that `setting` fixes."""
    try:
        yield
    except DataError:
        raise DataError(
            f"{table.name} is too small for the paper's partition ({setting}), which leaves a bank with no training "
            "rows. Use a larger table, or another --seed."
        ) from None
