"""A clipped sum, a count and a histogram. Each ties its sensitivity, its noise and its event together."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from dpxfin.accounting.events import Gaussian, Pure
from dpxfin.accounting.queries.budget import (
    PrivacyBudget,
    calibrate_gaussian_multiplier,
    require_budget,
    require_optional_delta,
)
from dpxfin.accounting.queries.units import index_units, is_missing, list_keys, rank_within_units
from dpxfin.mechanisms.arguments import require_count, require_positive, require_real_array
from dpxfin.mechanisms.clipping import clip_l2
from dpxfin.mechanisms.randomness import secure_generator
from dpxfin.mechanisms.releases import gaussian_mechanism, require_resolvable_sensitivity
from dpxfin.mechanisms.samplers import Integers, discrete_laplace
from dpxfin.mechanisms.sums import GaussianSum, LaplaceSum, choose_laplace_scale, compute_laplace_std
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Vector

MAX_DIMENSION = 10**7
MAX_ROWS_PER_UNIT = 10**9


@dataclass(frozen=True, kw_only=True)
class _Query(ABC):
    epsilon: float
    delta: float = 0.0

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)
        require_optional_delta(self.delta)
        require_positive("the noise for these parameters", self.noise_std + 1)  # evaluates every other limit

    @cached_property
    def event(self) -> Pure | Gaussian:
        """What one release costs."""
        if self.delta == 0:
            return Pure(epsilon=self.epsilon)
        return Gaussian(noise_multiplier=calibrate_gaussian_multiplier(self.epsilon, self.delta))

    @property
    @abstractmethod
    def noise_std(self) -> float:
        """The standard deviation of the noise on each entry."""

    def _charge_budget(self, budget: PrivacyBudget) -> None:
        require_budget(budget).charge_events([self.event], delta=self.delta)


@dataclass(frozen=True, kw_only=True)
class ClippedSum(_Query):
    """The sum of one clipped vector for each unit.

    Attributes:
        epsilon: The ε of one release.
        delta: Its δ. With 0, vectors are clipped in L1 and get Laplace noise. Otherwise they are clipped in L2 and get
            Gaussian noise.
        clip_norm: The largest norm of one unit's vector. It must not be derived from the rows.
        dimension: The number of entries in a vector, at most 10⁷.

    >>> total = ClippedSum(clip_norm=1000.0, epsilon=0.5)
    >>> total.sensitivity, round(total.noise_std)
    (1000.0, 2828)
    >>> total.release([120.0, 80.0, 9e9], budget=PrivacyBudget("payments.jsonl", epsilon=1.0)).shape
    (1,)
    """

    clip_norm: float
    dimension: int = 1

    @property
    def sensitivity(self) -> float:
        """The most that one unit moves the sum, rounding included: in L1 if `delta` is 0, and otherwise in L2."""
        return self._sum.sensitivity

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise on each entry."""
        return self._sum.noise_std

    @implements("QRY-1", "QRY-2", "QRY-5")
    def release(self, values: ArrayLike, *, budget: PrivacyBudget, unit_ids: ArrayLike | None = None) -> Vector:
        """Charge the budget, and return the noised sum.

        Args:
            values: Shape [row_count, dimension], or [row_count] if `dimension` is 1. A row with a NaN or an infinity
                counts as zeros.
            budget: The budget to charge.
            unit_ids: Each row's unit. A unit's rows are added before clipping. By default each row is a unit.

        Returns:
            The noised sum, shape [dimension].

        Raises:
            BudgetExceeded: If the release does not fit the budget.
            ValueError: If `values` or `unit_ids` has another shape or type. Nothing is charged.
        """
        vectors = require_real_array("values", values)
        if vectors.ndim == 1 and (self.dimension == 1 or not len(vectors)):
            vectors = vectors.reshape(-1, self.dimension)
        if vectors.shape[1:] != (self.dimension,):
            raise ValueError(f"values must have shape [row_count, {self.dimension}]: set dimension to its row length")
        if unit_ids is not None:
            unit_indices = index_units(unit_ids, len(vectors))
            rows, vectors = vectors, np.zeros((unit_indices.max(initial=-1) + 1, self.dimension))
            with np.errstate(over="ignore"):
                np.add.at(vectors, unit_indices, np.where(np.isfinite(rows).all(axis=1, keepdims=True), rows, 0))
        if self.delta:  # `sum_vectors` would drop a vector whose squared norm overflows
            vectors = clip_l2(np.ascontiguousarray(vectors), clip_norm=self.clip_norm)
        sums = self._sum.sum_vectors(vectors)
        self._charge_budget(budget)
        return self._sum.add_noise(sums, secure_generator())

    @cached_property
    def _sum(self) -> GaussianSum | LaplaceSum:
        if require_count("dimension", self.dimension) > MAX_DIMENSION:
            raise ValueError(f"dimension must be at most {MAX_DIMENSION:,}, got {self.dimension:,}")
        if isinstance(event := self.event, Pure):
            return LaplaceSum(dimension=self.dimension, clip_norm=self.clip_norm, epsilon=event.epsilon)
        return GaussianSum(dimension=self.dimension, clip_norm=self.clip_norm, noise_multiplier=event.noise_multiplier)


@dataclass(frozen=True, kw_only=True)
class _CountingQuery(_Query):
    max_rows_per_unit: int = 1

    @property
    def sensitivity(self) -> int:
        """The most that one unit moves the counts, in both L1 and L2."""
        if require_count("max_rows_per_unit", self.max_rows_per_unit) > MAX_ROWS_PER_UNIT:
            raise ValueError(f"max_rows_per_unit must be at most {MAX_ROWS_PER_UNIT:,}, got {self.max_rows_per_unit:,}")
        return int(self.max_rows_per_unit)

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise on each count. Gaussian noise is then rounded to an integer."""
        if isinstance(event := self.event, Pure):
            return compute_laplace_std(choose_laplace_scale(self.sensitivity, event.epsilon))
        noise_std = event.noise_multiplier * self.sensitivity
        require_resolvable_sensitivity(sensitivity=self.sensitivity, noise_std=noise_std, value_count=self.bin_count)
        return noise_std

    @property
    @abstractmethod
    def bin_count(self) -> int:
        """The number of counts in a release."""

    @implements("QRY-4", "QRY-5")
    def _release_bins(self, bins: Indices, budget: PrivacyBudget, unit_ids: ArrayLike | None) -> Integers:
        """Count the rows of each bin, where -1 is no bin."""
        is_counted = bins >= 0
        counted_bins = bins[is_counted]
        if unit_ids is not None:
            ranks = rank_within_units(index_units(unit_ids, len(bins))[is_counted])
            counted_bins = counted_bins[ranks < self.sensitivity]
        elif self.sensitivity > 1:
            raise ValueError(f"max_rows_per_unit is {self.sensitivity}, so unit_ids must say whose each row is")
        counts = np.bincount(counted_bins, minlength=self.bin_count).astype(np.int64)
        self._charge_budget(budget)
        if self.delta:
            return np.rint(gaussian_mechanism(counts, noise_std=self.noise_std)).astype(np.int64)
        scale = choose_laplace_scale(self.sensitivity, self.epsilon)
        return counts + discrete_laplace(scale, self.bin_count, secure_generator())


@dataclass(frozen=True, kw_only=True)
class Count(_CountingQuery):
    """The number of rows that meet a condition.

    Attributes:
        epsilon: The ε of one release.
        delta: Its δ. The noise is discrete Laplace if it is 0, and otherwise Gaussian.
        max_rows_per_unit: The most rows that one unit adds to the count. With 1, the result counts units.

    >>> flagged = Count(epsilon=0.5).release([True, False, True], budget=PrivacyBudget("payments.jsonl", epsilon=1.0))
    >>> type(flagged)
    <class 'int'>
    """

    @property
    def bin_count(self) -> int:
        """The number of counts in a release, which is 1."""
        return 1

    def release(self, values: ArrayLike, *, budget: PrivacyBudget, unit_ids: ArrayLike | None = None) -> int:
        """Charge the budget, and return the noised count.

        Args:
            values: Whether each row meets the condition, as booleans of shape [row_count].
            budget: The budget to charge.
            unit_ids: Each row's unit. By default each row is a unit.

        Returns:
            The noised count. It may be negative.

        Raises:
            BudgetExceeded: If the release does not fit the budget.
            ValueError: If `values` or `unit_ids` has another shape or type. Nothing is charged.
        """
        conditions = np.asarray(values)
        if conditions.ndim != 1 or (conditions.size and conditions.dtype != np.bool_):
            raise ValueError("values must be one boolean for each row, such as amounts > 10_000")
        return int(self._release_bins(np.where(conditions, 0, -1), budget, unit_ids)[0])


@dataclass(frozen=True, kw_only=True)
class Histogram(_CountingQuery):
    """The number of rows in each of some public categories or intervals.

    Attributes:
        epsilon: The ε of one release, for all bins together.
        delta: Its δ. The noise is discrete Laplace if it is 0, and otherwise Gaussian.
        max_rows_per_unit: The most rows that one unit adds to all bins together. Its later rows are dropped.
        categories: The bins, as distinct values. They must not be derived from the rows.
        edges: Instead of `categories`, increasing numbers. A bin includes its lower edge, and the last includes both.

    >>> histogram = Histogram(categories=["ACH", "Cash", "Wire"], epsilon=0.5)
    >>> histogram.release(["Wire", "ACH", "Wire"], budget=PrivacyBudget("channels.jsonl", epsilon=1.0)).shape
    (3,)
    """

    categories: Sequence[Hashable] | None = None
    edges: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if (self.categories is None) == (self.edges is None):
            raise ValueError("give exactly one of categories and edges")
        if self.edges is not None:
            edges = require_real_array("edges", self.edges)
            if edges.ndim != 1 or len(edges) < 2 or not (edges[1:] > edges[:-1]).all():
                raise ValueError("edges must be two or more increasing numbers, such as [0, 100, math.inf]")
            object.__setattr__(self, "edges", tuple(edges.tolist()))
        else:
            categories = tuple(list_keys("categories", np.asarray(self.categories, dtype=object)))
            if not categories or len(set(categories)) < len(categories) or any(map(is_missing, categories)):
                raise ValueError("categories must be one or more distinct values, none of them missing")
            object.__setattr__(self, "categories", categories)
        if self.bin_count > MAX_DIMENSION:
            raise ValueError(f"a histogram has at most {MAX_DIMENSION:,} bins, got {self.bin_count:,}")
        super().__post_init__()

    @property
    def bin_count(self) -> int:
        """The number of counts in a release."""
        return len(self.categories or ()) if self.edges is None else len(self.edges) - 1

    def release(self, values: ArrayLike, *, budget: PrivacyBudget, unit_ids: ArrayLike | None = None) -> Integers:
        """Charge the budget, and return the noised counts.

        Args:
            values: One value for each row. A row that is missing or in no bin is not counted.
            budget: The budget to charge.
            unit_ids: Each row's unit. By default each row is a unit.

        Returns:
            The noised counts in the order of the bins, shape [bin_count]. They may be negative.

        Raises:
            BudgetExceeded: If the release does not fit the budget.
            ValueError: If `values` or `unit_ids` has another shape or type. Nothing is charged.
        """
        if self.edges is None:
            bins_by_category = {category: index for index, category in enumerate(self.categories or ())}
            bins = np.array([bins_by_category.get(key, -1) for key in list_keys("values", values)], dtype=np.intp)
        else:
            if (numbers := require_real_array("values", values)).ndim != 1:
                raise ValueError("values must be one-dimensional, with one number in each row")
            bins = np.where(numbers <= self.edges[-1], np.searchsorted(self.edges[:-1], numbers, "right") - 1, -1)
        return self._release_bins(bins, budget, unit_ids)
