"""The paper's working sample and feature selection. Only the sampled rows of a table are held in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpxfin import reference
from dpxfin.datasets.features.extraction import MISSING, TEXT_BUCKETS, list_inputs
from dpxfin.datasets.readers import cells, ieee_cis
from dpxfin.datasets.readers.sources import DataError, Source
from dpxfin.datasets.schema import Header, infer_schema
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import Table, read_table
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.fedshap.forests import FeatureMatrix, train_booster
from dpxfin.validation.studies.fedshap.settings import FEATURE_COUNT, PREVALENCE

MIN_ROWS_PER_CLASS = 150  # with fewer, even a perfect attack cannot be shown to exceed a bound
MIN_NATURAL_ROWS_PER_CLASS = 50
_GAIN_PARAMETERS = {"n_estimators": 100, "max_depth": 6}  # XGBoost's defaults, since the paper states none


@dataclass(frozen=True)
class WorkingSamples:
    """The two samples that the study draws from a table.

    Attributes:
        balanced: Equally many rows of each class.
        natural: A uniform sample, or None if it has fewer than `MIN_NATURAL_ROWS_PER_CLASS` rows of a class.
        rows: Number of rows in the whole table.
        positives: Number of positive rows in the whole table.
    """

    balanced: Table
    natural: Table | None
    rows: int
    positives: int


@dataclass(frozen=True)
class FeatureSelection:
    """The result of the paper's feature selection.

    Attributes:
        missing: Names of the features dropped as mostly missing.
        constant: Names of those dropped as constant.
        collinear: Names of those dropped as collinear with an earlier feature.
        low_gain: Names of those that passed the filters but are not among the top features by gain.
        columns: Indices of the selected features, by descending gain.
        names: Their names.
    """

    missing: list[str]
    constant: list[str]
    collinear: list[str]
    low_gain: list[str]
    columns: list[int]
    names: list[str]


def open_data(context: StudyContext, per_class: int) -> tuple[Source, DataSettings]:
    """Open the user's table, or the simulator at IEEE-CIS's prevalence if there is none.

    Args:
        context: The study's data and options.
        per_class: Number of positive rows that a simulated table must supply.

    Returns:
        The source and the settings that read it. IEEE-CIS transactions are joined to their identities.

    Raises:
        DataError: If another table has a companion file, or the table is IEEE-CIS's identity file.
    """
    source = context.get_source(round(1.05 * per_class / PREVALENCE), prevalence=PREVALENCE)
    if ieee_cis.is_transactions(source):
        joined = ieee_cis.open_ieee_cis(context.path or source, context.companion)
        return joined, ieee_cis.build_data_settings(joined, context.data_settings)
    if context.companion is not None:
        raise DataError(
            f"--companion {context.companion} requires an IEEE-CIS transaction file, and {source.name} is not one. "
            "Omit --companion."
        )
    if ieee_cis.is_identities(source) and context.data_settings.label is None:
        raise DataError(f"{source.name} is IEEE-CIS's identity file. Pass the transaction file as DATA.")
    return source, context.data_settings


@implements("SHP-1")
def draw_samples(source: Source, settings: DataSettings, per_class: int, rng: np.random.Generator) -> WorkingSamples:
    """Draw the paper's balanced sample, and a uniform sample of up to `2 * per_class` rows.

    Args:
        source: The table, which is read in batches.
        settings: The settings that read it.
        per_class: Maximum number of rows of each class in the balanced sample.
        rng: Source of randomness.

    Returns:
        Both samples, and the table's row counts.

    Raises:
        DataError: If the table has fewer than `MIN_ROWS_PER_CLASS` rows of a class.
    """
    schema = infer_schema(source, settings)
    label_column = Header(source, settings.rename).find_column(schema.label)
    labels = np.concatenate([cells.read_labels(batch, label_column, settings.positive) for batch in source.batches()])
    positive_count = int(labels.sum())
    if min(positive_count, len(labels) - positive_count) < MIN_ROWS_PER_CLASS:
        raise DataError(
            f"{source.name}, column {schema.label!r}: {positive_count:,} of {len(labels):,} rows are positive. This "
            f"study requires at least {MIN_ROWS_PER_CLASS} rows of each class. Use a larger table."
        )
    balanced_indices = reference.undersample_rows(labels, rng, cap=per_class)
    natural_indices = np.sort(rng.choice(len(labels), min(len(labels), 2 * per_class), replace=False))
    sampled_indices = np.union1d(balanced_indices, natural_indices)
    table = read_table(_select_rows(source, sampled_indices), schema=schema)
    balanced, natural = (
        table.select(np.searchsorted(sampled_indices, indices)) for indices in (balanced_indices, natural_indices)
    )
    is_usable = np.bincount(labels[natural_indices], minlength=2).min() >= MIN_NATURAL_ROWS_PER_CLASS
    return WorkingSamples(balanced, natural if is_usable else None, len(labels), positive_count)


def build_feature_matrix(table: Table) -> FeatureMatrix:
    """Return the raw features of `table` with NaN for missing values. Text is encoded as its hash bucket."""
    is_hashed = [column.kind == "text" and not column.categories for column in list_inputs(table.schema)]
    missing_codes = np.where(is_hashed, cells.hash_text("") % TEXT_BUCKETS, MISSING).astype(np.float32)
    return np.where(table.values == missing_codes, np.float32("nan"), table.values)


@implements("SHP-2")
def select_features(table: Table) -> FeatureSelection:
    """Apply the paper's three filters in order, then keep the top `FEATURE_COUNT` features by XGBoost gain.

    Args:
        table: The working sample. As in the paper, it includes the test rows.

    Returns:
        The selected features, and those that each stage dropped.

    Raises:
        DataError: If fewer than two columns pass the filters.
    """
    values, names = build_feature_matrix(table), [column.name for column in list_inputs(table.schema)]
    candidates, dropped_names = np.arange(len(names)), []
    for column_filter in (
        reference.find_mostly_missing_columns,
        reference.find_constant_columns,
        reference.find_collinear_columns,
    ):
        is_dropped = column_filter(values[:, candidates].astype(np.float64))
        dropped_names.append([names[column] for column in candidates[is_dropped]])
        candidates = candidates[~is_dropped]
        if len(candidates) < 2:
            raise DataError(
                f"{table.name}: fewer than two columns pass the paper's filters (at most 70% missing, not constant, "
                "not collinear), so features cannot be ranked. Use a table with more columns."
            )
    gain_by_name = train_booster(_GAIN_PARAMETERS, values[:, candidates], table.labels).get_score(
        importance_type="gain"
    )
    gains = np.array([gain_by_name.get(f"f{index}", 0.0) for index in range(len(candidates))])
    selected = candidates[reference.select_top_indices(gains, FEATURE_COUNT)]
    missing, constant, collinear = dropped_names
    low_gain = [names[column] for column in np.setdiff1d(candidates, selected)]
    selected_names = [names[column] for column in selected]
    return FeatureSelection(missing, constant, collinear, low_gain, selected.tolist(), selected_names)


def _select_rows(source: Source, indices: Indices) -> Source:
    """Return a source of the rows at the sorted `indices`, which keep their row numbers for error messages."""

    def read_batches() -> Iterator[tuple[pa.RecordBatch, NDArray[np.int64]]]:
        offset = 0
        for batch in source.batches():
            start, stop = np.searchsorted(indices, [offset, offset + len(batch.rows)])
            local_indices = indices[start:stop] - offset
            offset += len(batch.rows)
            records = pa.record_batch(list(batch.cells), names=source.columns)
            yield records.take(local_indices), batch.rows[local_indices]

    return Source(source.name, source.columns, read_batches)
