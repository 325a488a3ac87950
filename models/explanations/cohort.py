"""Feature importance over many rows, as a noised sum in which no row count appears."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from dpxfin import mechanisms
from dpxfin.accounting import Gaussian, Ledger, Reservation, epsilon_of, gaussian_noise_std
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector

STEP_ID = "importance"
_GRID_STEP = 2.0**-20  # sums of up to 2**53 multiples of it are exact in float64


@dataclass(frozen=True)
class ClippedSum:
    """An exact sum of attributions. It must not be released without noise.

    Attributes:
        values: The sum in units of `clip_norm`, shape [features]. One row moves it by at most 1 in the L2 norm.
        clip_norm: The largest L2 norm of one row's attributions, in log-odds.
    """

    values: Vector
    clip_norm: float


@dataclass(frozen=True)
class CohortRelease:
    """A noised sum of attributions.

    Attributes:
        importance: The noised sum in log-odds, shape [features].
        noise_std: The standard deviation of its noise.
        reservation: The ledger entry that covers it.
    """

    importance: Vector
    noise_std: float
    reservation: Reservation


@implements("EXP-4")
def sum_clipped_attributions(attributions: Iterable[Matrix], clip_norm: float) -> ClippedSum:
    """Clip each row's absolute attributions, round them down to a grid, and sum them exactly.

    Args:
        attributions: Batches of Shapley values, each of shape [rows, features].
        clip_norm: The largest L2 norm of one row.

    Returns:
        A sum that does not depend on the order or the batching of the rows.

    >>> sum_clipped_attributions([np.array([[-1.0, 0.5], [1.0, 0.0]])], clip_norm=2.0).values
    array([1.  , 0.25])
    """
    batches = (mechanisms.clip_l2(np.abs(batch) / clip_norm, clip_norm=1.0) for batch in attributions)
    total = sum(np.floor(batch / _GRID_STEP).sum(axis=0) * _GRID_STEP for batch in batches)
    return ClippedSum(np.asarray(total), clip_norm)


@implements("EXP-4")
def release_importance(
    clipped_sum: ClippedSum,
    ledger: Ledger,
    noise_source: mechanisms.NoiseSource,
    *,
    epsilon: float,
    delta: float,
    serialize: Callable[[CohortRelease], bytes] = lambda release: release.importance.tobytes(),
) -> CohortRelease:
    """Add Gaussian noise to a sum, charge the ledger, and only then return the result.

    Args:
        clipped_sum: The exact sum.
        ledger: The ledger in which the release is reserved and charged, as a run of its own.
        noise_source: The source of secret randomness.
        epsilon: The release's ε for adding or removing one row.
        delta: The release's δ.
        serialize: Gives the published bytes, whose digest the ledger records.

    Returns:
        The noised sum.

    Raises:
        ValueError: If the budget is out of range, or the ledger cannot record the release.
    """
    event = Gaussian(noise_multiplier=gaussian_noise_std(epsilon=epsilon, delta=delta, sensitivity=1.0))
    stream = noise_source.open_stream("bank", ledger.bank, STEP_ID)
    noised = stream.add_gaussian_noise(clipped_sum.values, noise_std=event.noise_multiplier, sensitivity=1.0)
    run_id, clip_norm = f"cohort-{secrets.token_hex(8)}", clipped_sum.clip_norm
    reservation = Reservation(run_id, "transaction", True, epsilon_of([event], delta=delta).epsilon, delta, (event,))
    release = CohortRelease(clip_norm * noised, clip_norm * event.noise_multiplier, reservation)
    ledger.reserve(reservation)
    ledger.charge(run_id, STEP_ID, event, sha256(serialize(release)).hexdigest())
    return release
