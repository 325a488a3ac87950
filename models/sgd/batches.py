"""One bank's training rows, and the Poisson batches that are sampled from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, cast

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.accounts import AccountIndex
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.mechanisms import NoiseStream
from dpxfin.mechanisms.noise_source import Stratum
from dpxfin.models.sgd.account_batches import ROWS_PER_ACCOUNT, AccountSampling, plan_account_sampling
from dpxfin.spec import implements

MAX_ENCODED_FLOAT_COUNT = 1 << 23  # a larger table is encoded batch by batch
_UNIT_WEIGHTS = np.empty(0)


@dataclass(frozen=True)
class Batch:
    """The rows of one step.

    Attributes:
        values: The raw features of all rows, or their model inputs if `encoding` is None.
        labels: The labels of all rows.
        row_weights: The weight of each row in the batch, or an empty array for weights of 1.
        rows: The indices of the rows in the batch. A unit's rows are consecutive.
        encoding: The encoding that `values` still need.
    """

    values: NDArray[np.floating]
    labels: NDArray[np.bool_]
    row_weights: NDArray[np.float64]
    rows: NDArray[np.intp]
    encoding: Encoding | None = None

    def gather_rows(self, start: int, end: int) -> "Batch":
        """Copy the batch's rows from `start` to `end` into a batch of their own, with model inputs as its values."""
        rows = self.rows[start:end]
        values = self.values.take(rows, axis=0)
        if self.encoding is not None:
            values = _encode_values(self.encoding, values)
        return Batch(values, self.labels[rows], self.row_weights[start:end], np.arange(len(rows)))


@dataclass(frozen=True)
class TrainingRows:
    """One bank's rows.

    Attributes:
        values: Raw features, shape [rows, columns], or model inputs if `encoding` is None.
        labels: The label of each row.
        encoding: The encoding that `values` still need.
        accounts: The accounts, if those are the units that are sampled and clipped.
    """

    values: NDArray[np.floating]
    labels: NDArray[np.bool_]
    encoding: Encoding | None = None
    accounts: AccountIndex | None = None
    _cache: dict[str, tuple[object, object]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_raw_features(
        cls, values: NDArray[np.float32], labels: NDArray[np.bool_], encoding: Encoding, accounts: AccountIndex | None
    ) -> Self:
        """Encode a small table now, and leave a large one to be encoded batch by batch. The inputs are the same."""
        if len(values) * encoding.width > MAX_ENCODED_FLOAT_COUNT:
            return cls(values, labels, encoding, accounts)
        return cls(_encode_values(encoding, values), labels, None, accounts)

    @property
    def rows_per_unit(self) -> int:
        """The number of rows that represent a sampled unit."""
        return 1 if self.accounts is None else ROWS_PER_ACCOUNT

    @cached_property
    def class_rows(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The indices of the negative rows and of the positive rows."""
        return np.flatnonzero(~self.labels), np.flatnonzero(self.labels)

    @implements("TRN-7")
    def sample_batches(
        self, sample_rates: tuple[float, float], step_count: int, stream: NoiseStream
    ) -> Iterator[Batch]:
        """Yield one Poisson batch for each step.

        Args:
            sample_rates: The rates of negative and positive rows. No unit is sampled above the larger one.
            step_count: The number of batches.
            stream: The source of secret randomness.
        """
        strata, sampling = self.plan_sampling(sample_rates)
        for units in stream.sample_batches(strata, step_count):
            if sampling is None:
                yield Batch(self.values, self.labels, _UNIT_WEIGHTS, units, self.encoding)
            else:
                rows, row_weights = sampling.select_rows(units, stream.sample_uniforms(len(units)))
                yield Batch(self.values, self.labels, row_weights, rows, self.encoding)

    @implements("TRN-7")
    def plan_sampling(self, sample_rates: tuple[float, float]) -> tuple[list[Stratum], AccountSampling | None]:
        """Return the strata of units at `sample_rates`, and how an account's rows are selected if that is the unit."""
        if (accounts := self.accounts) is None:
            return list(zip(self.class_rows, sample_rates, strict=True)), None
        sampling = self.get_cached("sampling", sample_rates, lambda: plan_account_sampling(accounts, sample_rates))
        return sampling.strata, sampling

    def get_cached[Value](self, name: str, version: object, compute_value: Callable[[], Value]) -> Value:
        """Return the value that is cached as `name`, after replacing it by `compute_value()` if `version` is new."""
        if (entry := self._cache.get(name)) is None or entry[0] != version:
            entry = self._cache[name] = version, compute_value()
        return cast(Value, entry[1])


def _encode_values(encoding: Encoding, values: NDArray[np.floating]) -> NDArray[np.float32]:
    from dpxfin.models.sgd.cpu_encoding import encode_values  # imports Numba

    return encode_values(encoding, values)
