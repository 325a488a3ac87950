"""Runs of many noised sums that are charged once, in advance. The adapters train through them."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from dpxfin.accounting.calibration import calibrate_noise
from dpxfin.accounting.entries import BudgetExceeded
from dpxfin.accounting.events import Approximate, Event, Gaussian, PoissonGaussian
from dpxfin.accounting.queries.budget import PrivacyBudget, calibrate_gaussian_multiplier, require_budget
from dpxfin.mechanisms.arguments import require_delta, require_positive
from dpxfin.mechanisms.poisson import poisson_sample
from dpxfin.mechanisms.randomness import secure_generator
from dpxfin.mechanisms.releases import gaussian_mechanism, require_resolvable_sensitivity
from dpxfin.mechanisms.sums import MAX_UNIT_COUNT, GaussianSum, IntegerRows
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector

_SELECTION_DELTA_FRACTION = 0.25
_ROUNDING_MARGIN = 1 + 2.0**-40  # covers the float64 error of normalizing the weights


class _PrepaidRun:
    def __reduce__(self) -> NoReturn:
        raise TypeError("a charged run cannot be copied or pickled, since the copy would repeat its releases unpaid")


class PoissonSumRun(_PrepaidRun):
    """The steps of one DP-SGD training: each samples a batch, sums its clipped vectors and adds noise.

    Args:
        steps: The sample rate, noise multiplier and number of the steps.
        dimension: The number of entries in a unit's vector.
        clip_norm: The largest L2 norm of a unit's vector.
        delta: The δ at which the run's ε is recorded.
        budget: The budget, which is charged for all steps before this returns.

    Attributes:
        reservation: The run as the ledger records it.
        remaining_step_count: The number of releases that are paid for and not yet made.

    Raises:
        BudgetExceeded: If the run does not fit the budget.
    """

    @implements("QRY-6")
    def __init__(
        self, steps: PoissonGaussian, *, dimension: int, clip_norm: float, delta: float, budget: PrivacyBudget
    ) -> None:
        self._sum = GaussianSum(dimension=dimension, clip_norm=clip_norm, noise_multiplier=steps.noise_multiplier)
        require_positive("the noise for these parameters", self._sum.noise_std)
        self._sample_rate, self.remaining_step_count = steps.sample_rate, steps.count
        self._pending_sizes: deque[int] = deque()
        self._sums, self._summed_count = np.zeros(dimension, dtype=np.int64), 0
        self.reservation = require_budget(budget).charge_events([steps], delta=require_delta(delta))

    @implements("QRY-6")
    def sample_batches(self, unit_count: int, batch_count: int) -> Iterator[NDArray[np.int64]]:
        """Yield `batch_count` secret batches of indices below `unit_count`, and discard unreleased earlier ones."""
        if unit_count > MAX_UNIT_COUNT:
            raise ValueError(f"a table holds at most {MAX_UNIT_COUNT:,} units, got {unit_count:,}")
        self._pending_sizes = pending_sizes = deque[int]()
        self._take_sums()
        for _ in range(batch_count):
            indices = poisson_sample(unit_count, self._sample_rate, secure_generator())
            pending_sizes.append(len(indices))
            yield indices

    def accumulate_vectors(self, vectors: NDArray[np.floating]) -> None:
        """Add some of the current batch's `vectors`, shape [unit_count, dimension], to its sum."""
        if vectors.shape[1:] != (self._sum.dimension,):
            raise ValueError(f"the run sums vectors of {self._sum.dimension:,} entries, got {vectors.shape[1]:,}")
        self._sums += self._sum.sum_vectors(vectors)
        self._summed_count += len(vectors)

    @implements("QRY-6")
    def release(self) -> Vector:
        """Return the current batch's noised sum.

        Raises:
            BudgetExceeded: If every step that was charged has been released.
            ValueError: If the number of accumulated vectors is not the size of the next sampled batch.
        """
        sums, summed_count = self._take_sums()
        if self.remaining_step_count <= 0:
            raise BudgetExceeded(
                f"all {self.reservation.events[0].count:,} charged steps are used: charge a new run to train further"
            )
        if not self._pending_sizes or self._pending_sizes.popleft() != summed_count:
            raise ValueError(
                "this step's rows are not the next batch of the secure data loader. Take exactly one step for each of "
                "its batches, empty ones included, and do not start a second pass over it during an epoch."
            )
        self.remaining_step_count -= 1
        return self._sum.add_noise(sums, secure_generator())

    def _take_sums(self) -> tuple[NDArray[np.int64], int]:
        result = self._sums, self._summed_count
        self._sums, self._summed_count = np.zeros_like(self._sums), 0
        return result


class GaussianRun(_PrepaidRun):
    """A fixed sequence of Gaussian releases over all units, which together are one Gaussian mechanism.

    Args:
        weights: Each release's part of the run's μ², in order. They are normalized to a sum of 1.
        epsilon: The ε of the whole run.
        delta: The δ of the whole run.
        budget: The budget, which is charged for all releases before this returns.
        selects_keys: Whether the run may call `select_keys` once, which takes a quarter of `delta`.

    Attributes:
        reservation: The run as the ledger records it.

    Raises:
        BudgetExceeded: If the run does not fit the budget.
    """

    @implements("QRY-7")
    def __init__(
        self,
        weights: Sequence[float],
        *,
        epsilon: float,
        delta: float,
        budget: PrivacyBudget,
        selects_keys: bool = False,
    ) -> None:
        delta = require_delta(delta)
        self._selection_delta = _SELECTION_DELTA_FRACTION * delta if selects_keys else 0.0
        noise = _calibrate_run(require_positive("epsilon", epsilon), delta, self._selection_delta)
        total_weight = math.fsum(require_positive("weights", weight) for weight in weights)
        self._multipliers = deque(noise * math.sqrt(total_weight / weight) * _ROUNDING_MARGIN for weight in weights)
        self.reservation = require_budget(budget).charge_events(
            _list_run_events(noise, self._selection_delta), delta=delta
        )

    @implements("QRY-7")
    def release_outer_products(self, coefficients: Matrix, rows: IntegerRows, clip_norm: float) -> tuple[Matrix, float]:
        """Make the next release: the sum over units of the outer product of their coefficients and their row.

        Args:
            coefficients: One vector for each unit, which depends only on that unit and on earlier releases.
            rows: One row for each unit, under the same condition.
            clip_norm: The largest Frobenius norm of one unit's product. It may depend on earlier releases.

        Returns:
            The noised sum, shape [coefficient_count, width], and the standard deviation of each entry's noise.
        """
        shape = coefficients.shape[1], rows.integers.shape[1]
        mechanism = GaussianSum(dimension=math.prod(shape), clip_norm=clip_norm, noise_multiplier=self._pop_noise())
        noised = mechanism.add_noise(mechanism.sum_outer_products(coefficients, rows), secure_generator())
        return noised.reshape(shape), mechanism.noise_std

    @implements("QRY-8")
    def select_keys[Key: Hashable](self, keys: Sequence[Key]) -> set[Key]:
        """Make the next release: those of the units' `keys`, one for each unit, that occur often enough to be shown."""
        from scipy.special import ndtri

        if not self._selection_delta:
            raise BudgetExceeded("select_keys needs a run with selects_keys=True, and can be called only once")
        noise_std, selection_delta, self._selection_delta = self._pop_noise(), self._selection_delta, 0.0
        require_resolvable_sensitivity(sensitivity=1, noise_std=noise_std, value_count=1)
        counts = Counter(keys)
        threshold = 1.5 - 1.001 * noise_std * ndtri(selection_delta)
        noised_counts = gaussian_mechanism(list(counts.values()), noise_std=noise_std)
        return {key for key, count in zip(counts, noised_counts, strict=True) if count > threshold}

    def _pop_noise(self) -> float:
        if not self._multipliers:
            raise BudgetExceeded("every release that this run charged has been made: charge a new run")
        return self._multipliers.popleft()


def _list_run_events(noise: float, selection_delta: float) -> list[Event]:
    selection = [Approximate(epsilon=0, delta=selection_delta)] if selection_delta else []
    return [Gaussian(noise_multiplier=noise), *selection]


@lru_cache(maxsize=64)  # cross-validation repeats one calibration
def _calibrate_run(epsilon: float, delta: float, selection_delta: float) -> float:
    if not selection_delta:
        return calibrate_gaussian_multiplier(epsilon, delta)
    return calibrate_noise(lambda noise: _list_run_events(noise, selection_delta), epsilon=epsilon, delta=delta)
