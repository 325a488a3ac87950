"""Time budgets for a bank's work, from public values and noised counts. Nothing in this module sees a row.

The costs are in seconds on one CPU core, and are several times what the work takes.
"""

import math
import timeit
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.deployment.configuration import ConsortiumConfig
from dpxfin.federation.bank_rows import choose_keep_rates
from dpxfin.federation.messages import CalibrationRequest, CountRequest, HistogramRequest, Request, TrainRequest
from dpxfin.models.sgd.account_batches import ROWS_PER_ACCOUNT
from dpxfin.models.sgd.batches import MAX_ENCODED_FLOAT_COUNT
from dpxfin.models.trees.forest import TREE_SIZE, get_fitted_trees
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

TAIL_STD_COUNT = 10.0  # each tail bound below fails with probability at most exp(-10² / 2)
MAX_MEAN_ROWS_PER_ACCOUNT = 64  # noised counts bound the number of accounts, but not the rows of each
BASE_SECONDS = 0.25  # storing, charging and syncing one response
UNKNOWN_SIZE_SECONDS = 60.0  # the budget of a failure that occurs before any counts are charged

_SECONDS_PER_LOADED_VALUE = 500e-9
_SECONDS_PER_STORED_VALUE = 25e-9
_SECONDS_PER_SCANNED_ROW = 50e-9
_SECONDS_PER_SCANNED_ACCOUNT = 1e-6
_SECONDS_PER_BINNED_VALUE = 150e-9
_SECONDS_PER_ENCODED_FEATURE = 20e-9
_SECONDS_PER_SAMPLED_ROW = 1e-6
_SECONDS_PER_ROW_PARAMETER = 1e-9
_SECONDS_PER_STEP = 1e-3
_SECONDS_PER_NOISE_SAMPLE = 200e-9
_SECONDS_PER_TREE = 5e-3
_SECONDS_PER_ROW_TREE = 150e-9
_PRODUCTS_PER_ROW_PARAMETER = 3  # the forward pass, the backward pass and the gradient sum


@dataclass(frozen=True)
class TimeBudgets:
    """The time budgets of one bank in one run.

    Attributes:
        config: The consortium's configuration.
        noised_counts: The bank's charged response to the run's count query.
        count_noise_std: The standard deviation of the noise in `noised_counts`.
    """

    config: ConsortiumConfig
    noised_counts: Vector
    count_noise_std: float

    @property
    @implements("DEP-8")
    def count_bounds(self) -> Vector:
        """An upper confidence bound on each true count."""
        return np.maximum(self.noised_counts + TAIL_STD_COUNT * self.count_noise_std + 1, 0)

    @property
    def _unit_bound(self) -> float:
        return float(self.count_bounds.sum())

    @property
    def _row_bound(self) -> float:
        return self._unit_bound * (MAX_MEAN_ROWS_PER_ACCOUNT if self.config.settings.unit != "transaction" else 1)

    @property
    def scan_seconds(self) -> float:
        """The budget of one response whose work is a few passes over the labels and accounts."""
        account_bound = self._unit_bound if self.config.settings.unit != "transaction" else 0
        return BASE_SECONDS + self._row_bound * _SECONDS_PER_SCANNED_ROW + account_bound * _SECONDS_PER_SCANNED_ACCOUNT

    @property
    def query_seconds(self) -> float:
        """The budget of one response that also reads all stored raw features."""
        return self.scan_seconds + self._row_bound * len(list_inputs(self.config.table)) * _SECONDS_PER_STORED_VALUE

    @property
    def load_seconds(self) -> float:
        """The budget for reading the bank's file."""
        return 4 * BASE_SECONDS + self._row_bound * len(list_inputs(self.config.table)) * _SECONDS_PER_LOADED_VALUE

    @implements("DEP-8")
    def compute_budget(self, request: Request, last_round: TrainRequest | None = None) -> float:
        """Return the seconds that the bank may take for a request.

        Args:
            request: A request that passed the bank's validation.
            last_round: The round request that this bank object computed last, which determines what it has cached.
        """
        if isinstance(request, CountRequest):
            return self.query_seconds
        if isinstance(request, HistogramRequest):
            return self.query_seconds + self._unit_bound * len(request.edges) * _SECONDS_PER_BINNED_VALUE
        if isinstance(request, CalibrationRequest):
            return self.query_seconds + self._compute_scoring_budget(request)
        has_subsample = last_round is not None and self._get_keep_rates(request) == self._get_keep_rates(last_round)
        seconds = self.scan_seconds if has_subsample else self.query_seconds
        if self.config.settings.model == "trees":
            return seconds + self._compute_boosting_budget(request, last_round)
        return seconds + self._compute_sgd_budget(request)

    def _get_keep_rates(self, request: TrainRequest) -> tuple[float, float]:
        settings, input_count = self.config.settings, len(list_inputs(self.config.table))
        if settings.model == "trees":
            return request.sample_rates
        rates, batch_size = request.sample_rates, request.expected_batch_size
        return choose_keep_rates(rates, batch_size, settings.sample_rate, input_count)[0]

    def _bound_sampled_rows(self, sample_rates: tuple[float, float], batch_count: int) -> float:
        """Bound the rows in `batch_count` Poisson batches together, by Bernstein's inequality."""
        rates = np.clip(sample_rates, 0, 1)
        if self.config.settings.unit != "transaction":
            mean, rows_per_unit = batch_count * self._unit_bound * rates.max(), ROWS_PER_ACCOUNT
        else:
            mean, rows_per_unit = batch_count * (self.count_bounds @ rates), 1
        return rows_per_unit * float(mean + TAIL_STD_COUNT * math.sqrt(mean) + TAIL_STD_COUNT**2 / 3)

    def _compute_sgd_budget(self, request: TrainRequest) -> float:
        # The coordinator chooses `expected_batch_size`, so it bounds no work.
        settings, width = self.config.settings, request.encoding.width
        step_count = 1 if settings.shares_noise else settings.local_steps
        parameter_count, subnormal_seconds = len(request.parameters), measure_subnormal_seconds()
        row_count = self._bound_sampled_rows(request.sample_rates, step_count)
        feature_count = max(row_count * width, min(self._row_bound * width, MAX_ENCODED_FLOAT_COUNT))
        seconds_per_row_parameter = _SECONDS_PER_ROW_PARAMETER + _PRODUCTS_PER_ROW_PARAMETER * subnormal_seconds
        return (
            step_count * (_SECONDS_PER_STEP + parameter_count * _SECONDS_PER_NOISE_SAMPLE)
            + feature_count * (_SECONDS_PER_ENCODED_FEATURE + 2 * subnormal_seconds)
            + row_count * (_SECONDS_PER_SAMPLED_ROW + parameter_count * seconds_per_row_parameter)
        )

    def _compute_scoring_budget(self, request: CalibrationRequest) -> float:
        subnormal_seconds = measure_subnormal_seconds()
        return self._row_bound * (
            request.encoding.width * (_SECONDS_PER_ENCODED_FEATURE + 2 * subnormal_seconds)
            + len(request.parameters) * (_SECONDS_PER_ROW_PARAMETER + subnormal_seconds)
        )

    def _compute_boosting_budget(self, request: TrainRequest, last_round: TrainRequest | None) -> float:
        row_count, tree_count = self._bound_sampled_rows(request.sample_rates, 1), len(request.parameters) / TREE_SIZE
        if self.config.settings.unit != "transaction":
            row_count = self._row_bound  # trees subsample rows, not a fixed number of rows per unit
        if last_round is None or not _has_same_binned_rows(request, last_round):
            binning_seconds = row_count * len(list_inputs(self.config.table)) * _SECONDS_PER_BINNED_VALUE
        else:
            binning_seconds, cached_trees = (
                0,
                get_fitted_trees(last_round.parameters, self.config.settings.trees_per_round),
            )
            fitted_trees = get_fitted_trees(request.parameters, self.config.settings.trees_per_round)
            if np.array_equal(fitted_trees[: len(cached_trees)], cached_trees):
                tree_count -= len(cached_trees) / TREE_SIZE
        return binning_seconds + tree_count * (_SECONDS_PER_TREE + row_count * _SECONDS_PER_ROW_TREE)


@cache
def measure_subnormal_seconds() -> float:
    """Measure the extra CPU time of one float32 product with a subnormal operand on this processor.

    It is large on some processors, and a coordinator can choose weights that cause it on selected rows.
    """
    size, seconds = 1 << 14, []
    for value in (1.0, 1e-41):
        multiply = partial(np.multiply, np.full(size, value, np.float32), np.float32(0.75), np.empty(size, np.float32))
        with np.errstate(under="ignore"):
            seconds.append(min(timeit.repeat(multiply, repeat=25, number=1)) / size)
    return max(seconds[1] - seconds[0], 0.0)


def _has_same_binned_rows(request: TrainRequest, other: TrainRequest) -> bool:
    return (
        request.sample_rates == other.sample_rates
        and request.encoding.sources.tobytes() == other.encoding.sources.tobytes()
        and request.encoding.shapes.tobytes() == other.encoding.shapes.tobytes()
    )
