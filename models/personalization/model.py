"""A personalized model: what it reads, how it scores, and how it is fitted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.coverage import require_coverage
from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.readers.joining import History, extract_batches
from dpxfin.datasets.readers.sources import Data
from dpxfin.datasets.schema import Column, Schema
from dpxfin.models.detector import Detector
from dpxfin.models.personalization.context import DAY, UNKNOWN_LABEL, ColumnRoles, ContextRows, read_context_rows
from dpxfin.models.personalization.features import (
    MAX_WINDOW_DAYS,
    compute_activity_features,
    compute_label_features,
    stack_features,
)
from dpxfin.models.personalization.party_index import PartyIndex
from dpxfin.models.personalization.selection import SHARED, Combination, TrainingRows
from dpxfin.spec.arrays import Vector

DEFAULT_LABEL_DELAY_DAYS = 7.0
_MIN_WEEKDAY_SPAN_DAYS = 28  # in a shorter table, a weekday mostly identifies a date
_MIN_LABEL_COVERAGE = 0.5  # the fraction of rows that must be later than the first known label
_LAGGED_FRACTION = 0.15  # of the training rows, whose label features are made out of date
_MAX_INDEXED_ROWS = 1_000  # up to this size, a table reads only the stored rows of its own parties
_MAX_LAG_DAYS = 1.5 * MAX_WINDOW_DAYS


@dataclass(frozen=True)
class PersonalizedModel:
    """A released model combined with trees that are fitted to one bank's rows. It must not leave the bank.

    Its raw features are the shared model's, followed by `local_inputs`.

    Attributes:
        shared: The released model.
        combination: The trees and their weights.
        tree_inputs: The indices of the raw features that the trees read.
        local_inputs: The names of the local features.
        roles: The columns from which local features are computed.
        label_delay_days: The time from a row until its label is known.
        context: The bank's latest rows and their labels, which the local features of later rows read.
    """

    shared: Detector
    combination: Combination
    tree_inputs: tuple[int, ...]
    local_inputs: tuple[str, ...]
    roles: ColumnRoles
    label_delay_days: float
    context: ContextRows

    @property
    def schema(self) -> Schema:
        """The columns that the shared model reads."""
        return self.shared.schema

    @property
    def inputs(self) -> tuple[Column, ...]:
        """The raw features, in order."""
        return (*self.shared.inputs, *(Column(name=name, kind="number") for name in self.local_inputs))

    def split_values(self, values: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the shared model's and the trees' columns of the raw features `values`."""
        shared_values = np.ascontiguousarray(values[:, : values.shape[1] - len(self.local_inputs)])
        return shared_values, values.take(np.array(self.tree_inputs, dtype=np.intp), axis=1)

    def compute_margins(self, values: NDArray[np.float32]) -> Vector:
        """Return each row's log-odds from the raw features `values`, shape [row_count, input_count]."""
        shared_values, tree_values = self.split_values(values)
        return self.combination.compute_margins(tree_values, self.shared.compute_margins(shared_values))

    def compute_scores(self, values: NDArray[np.float32]) -> Vector:
        """Return the probability that each row is positive, from raw features `values`, [row_count, input_count]."""
        return np.exp(-np.logaddexp(0, -self.compute_margins(values)))

    def read_raw_features(self, data: Data, history: History = None) -> Iterator[NDArray[np.float32]]:
        """Yield the raw features of a table in input order, `count_sides` rows for each row. No label of it is read.

        Args:
            data: The rows to score.
            history: Earlier payments, or False if there are none. If they have labels, label features read them.

        Raises:
            ValueError: A table does not match the model's schema, or the shared model requires `history`.
        """
        batches = extract_batches(data, self.schema, history if self.schema.history else None)
        if not self.local_inputs:
            yield from batches
            return
        rows = read_context_rows(data, self.schema, self.roles, has_labels=False)
        earlier = self._context_index.select_related(rows) if len(rows) <= _MAX_INDEXED_ROWS else self.context
        if history is not None and history is not False:
            earlier = _merge_history(earlier, read_context_rows(history, self.schema, self.roles, has_labels=None))
        columns = dict(compute_activity_features(rows, earlier, self.roles))
        if not columns.keys() >= set(self.local_inputs):
            columns.update(compute_label_features(rows, earlier, self.roles, self.label_delay_days))
        local_values = stack_features([columns.pop(name) for name in self.local_inputs], len(rows))
        local_values, start = local_values.repeat(count_sides(self.schema), axis=0), 0
        for values in batches:
            yield np.hstack([values, local_values[start : start + len(values)]])
            start += len(values)

    @cached_property
    def _context_index(self) -> PartyIndex:
        return PartyIndex(self.context)

    def with_combination(self, combination: Combination) -> Self:
        """Return this model with `combination`. The shared model alone keeps no local features or rows."""
        if combination.candidate != SHARED:
            return replace(self, combination=combination)
        return replace(
            self, combination=combination, tree_inputs=(), local_inputs=(), context=self.context.select(slice(0))
        )


def prepare_training(
    shared: Detector, data: Data, history: "Data | None", roles: ColumnRoles, label_delay_days: float
) -> tuple[PersonalizedModel, TrainingRows, NDArray[np.float32]]:
    """Read a bank's labelled rows, and compute the features that they support.

    Args:
        shared: The released model.
        data: The labelled rows.
        history: Earlier payments, with or without labels. Only features read them.
        roles: The columns from which local features are computed.
        label_delay_days: The time from a row until its label is known.

    Returns:
        A model that has no trees yet, the training rows, and that model's raw features of those rows.

    Raises:
        ValueError: A table does not match the release's schema, or `data` has no label column.
    """
    schema, rng = shared.schema, np.random.default_rng(0)
    rows = context = read_context_rows(data, schema, roles, has_labels=True)
    batches = extract_batches(data, schema, history if schema.history and history is not None else False)
    shared_values = np.concatenate(list(require_coverage(schema, shared.encoding, batches, data)))
    if history is not None:
        context = rows.merge(read_context_rows(history, schema, roles, has_labels=None))

    columns, lagged_columns = dict(compute_activity_features(rows, context, roles)), {}
    if history is not None and not columns and not schema.history:
        raise ValueError(
            "history is unused, because the release has no history features, and no time column with an account or "
            "counterparty column is declared. Declare those under [data], or omit history."
        )
    first_label_time = context.times[context.labels != UNKNOWN_LABEL].min()
    if np.mean(rows.times - label_delay_days * DAY > first_label_time) >= _MIN_LABEL_COVERAGE:
        lag_days = np.where(rng.random(len(rows)) < _LAGGED_FRACTION, rng.uniform(0, _MAX_LAG_DAYS, len(rows)), 0)
        columns.update(compute_label_features(rows, context, roles, label_delay_days))
        lagged_columns = dict(compute_label_features(rows, context, roles, label_delay_days, lag_days))
    row_indices = np.arange(len(rows)).repeat(count_sides(schema))
    values = np.hstack([shared_values, stack_features(list(columns.values()), len(rows))[row_indices]])

    has_weekdays = not roles.time or np.ptp(rows.times) >= _MIN_WEEKDAY_SPAN_DAYS * DAY
    names = [*(column.name for column in list_inputs(schema)), *columns]
    tree_inputs = tuple(index for index, name in enumerate(names) if has_weekdays or not name.endswith("(weekday)"))
    tree_values = training_values = values.take(tree_inputs, axis=1)
    if lagged_columns:
        lagged_values = stack_features(list(lagged_columns.values()), len(rows))[row_indices]
        training_values = np.hstack([tree_values[:, : -len(lagged_columns)], lagged_values])

    clusters = rows.compute_cluster_codes()
    sort_keys = rows.times if roles.time else rng.random(clusters.max() + 1)[clusters]
    labels, margins = rows.labels[row_indices] == 1, shared.compute_margins(shared_values)
    training_rows = TrainingRows(
        tree_values, training_values, labels, margins, clusters[row_indices], sort_keys[row_indices]
    )
    # Whether a row in a window is a first payment depends on one more window before it.
    retained_days = MAX_WINDOW_DAYS + max(label_delay_days, MAX_WINDOW_DAYS)
    context = context.select((context.times >= rows.times.max() - retained_days * DAY) & bool(columns))
    model = PersonalizedModel(
        shared, Combination(SHARED), tree_inputs, tuple(columns), roles, label_delay_days, context
    )
    return model, training_rows, values


def _merge_history(stored: ContextRows, history: ContextRows) -> ContextRows:
    """Count a row that both have once, with the label in `history` if it has one, which may be a correction."""
    is_labelled = history.labels != UNKNOWN_LABEL
    return history.select(is_labelled).merge(stored).merge(history.select(~is_labelled))
