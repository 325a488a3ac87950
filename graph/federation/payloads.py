"""Differential privacy for the payloads that describe a silo's accounts. The guarantee covers nothing else."""

import math
import secrets
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpxfin.accounting import Event, Gaussian, Ledger, Pure, Reservation, epsilon_of
from dpxfin.federation.responses import ResponseStore
from dpxfin.graph.federation.settings import GraphSettings
from dpxfin.mechanisms import (
    NoiseSource,
    NoiseStream,
    clip_l2,
    gaussian_mechanism,
    keyed_generator,
    laplace_mechanism,
    new_key,
)
from dpxfin.mechanisms.noise_source import Label
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices

COUNT_SENSITIVITY = 2  # one payment changes its sender's out-degree and its receiver's in-degree, in one period
_RELATION = "Two graphs are neighbours if one is the other with one payment added. Held fixed, and so not protected: "
NEIGHBOURING_RELATIONS = {
    "counts": _RELATION + "the frontier accounts and the period boundaries.",
    "states": _RELATION + "the frontier accounts, the period boundaries and the model's weights.",
}


@dataclass(frozen=True)
class Protection:
    """The guarantee of a payload, composed over all its releases.

    Attributes:
        payload: What was protected.
        neighbouring_relation: The definition of neighbouring graphs.
        epsilon: The composed ε.
        delta: The δ at which `epsilon` holds.
        event: The privacy event from which `epsilon` was computed.
        secret_randomness: False if the run had a seed, in which case the guarantee does not hold.
        covers: The scope of the guarantee.
    """

    payload: Literal["counts", "states"]
    neighbouring_relation: str
    epsilon: float
    delta: float
    event: Event
    secret_randomness: bool
    covers: str = "this payload only: the model's weights and scores are not private"


@implements("XBK-11")
def build_state_event(noise: float, *, changed_row_count: int = 1, release_count: int = 1) -> Gaussian:
    """Build the privacy event of noised states. A clipped row changes by at most twice the clip norm.

    Args:
        noise: Standard deviation of the noise, in units of the clip norm.
        changed_row_count: Number of states that differ between neighbouring graphs.
        release_count: Number of releases.

    Returns:
        The composed Gaussian event.

    >>> round(epsilon_of([build_state_event(0.125)], delta=1e-5).epsilon, 1)
    195.4
    """
    return Gaussian(noise_multiplier=noise / (2 * math.sqrt(changed_row_count)), count=release_count)


@implements("XBK-11")
def perturb_states(
    states: ArrayLike, *, noise: float, clip_norm: float, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Clip each state and add Gaussian noise, for a study on generated states. A silo uses `PayloadProtector`.

    Args:
        states: One state in each row.
        noise: Standard deviation of the noise, in units of `clip_norm`.
        clip_norm: L2 bound on each state.
        rng: Randomness for the noise.

    Returns:
        The same shape as `states`.
    """
    return gaussian_mechanism(clip_l2(states, clip_norm=clip_norm), noise_std=noise * clip_norm, rng=rng)


@implements("XBK-12")
def perturb_counts(
    counts: Indices, *, epsilon: float, sensitivity: int, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Add Laplace noise to counts and round them, for a study on generated counts. A silo uses `PayloadProtector`.

    Args:
        counts: The exact counts.
        epsilon: ε of this release.
        sensitivity: L1 distance between the counts of neighbouring graphs.
        rng: Randomness for the noise.

    Returns:
        Integer values, possibly negative, in the same shape as `counts`.
    """
    return np.rint(laplace_mechanism(counts.astype(np.float64), sensitivity=sensitivity, epsilon=epsilon, rng=rng))


def plan_protection(settings: GraphSettings, state_release_count: int) -> Protection | None:
    """Compute a run's guarantee before it starts.

    Args:
        settings: Gives `count_epsilon` or `state_noise`.
        state_release_count: The maximum number of synchronizations. Counts are released once.

    Returns:
        The guarantee, or None if the settings protect no payload.
    """
    secret = settings.seed is None
    if (epsilon := settings.count_epsilon) is not None:
        return Protection("counts", NEIGHBOURING_RELATIONS["counts"], epsilon, 0.0, Pure(epsilon=epsilon), secret)
    if settings.state_noise is None:
        return None
    event = build_state_event(
        settings.state_noise, changed_row_count=_count_changed_states(settings), release_count=state_release_count
    )
    bound = epsilon_of([event], delta=settings.delta)
    return Protection("states", NEIGHBOURING_RELATIONS["states"], bound.epsilon, bound.delta, event, secret)


def _count_changed_states(settings: GraphSettings) -> int:
    """Return the number of released states that one payment can change."""
    return 2 if settings.reverse or settings.pair_history else 1


class _SeededNoiseSource(NoiseSource):
    """One sequence of noise for all of a silo's payloads. The scores of a stored seeded model depend on it."""

    def __init__(self, seed: int, silo_name: str) -> None:
        super().__init__()
        rng = keyed_generator(new_key(seed), "payload", silo_name)
        initial_state = rng.bit_generator.state
        self._stream = NoiseStream(("payload", silo_name), rng)
        rng.bit_generator.state = initial_state  # the stream has drawn a key for batches, which no payload uses

    def open_stream(self, *labels: Label) -> NoiseStream:
        return self._stream


class PayloadProtector:
    """Adds noise to one silo's payloads, and charges each to the silo's ledger before returning it.

    Args:
        ledger: The silo's ledger, in which the constructor reserves the whole run.
        protection: The run's planned guarantee.
        settings: Gives the noise parameters and the seed.
        noise_source: The silo's secret randomness. The default has a fresh key, unless `settings` has a seed.
    """

    def __init__(
        self, ledger: Ledger, protection: Protection, settings: GraphSettings, noise_source: NoiseSource | None = None
    ) -> None:
        run_id = f"graph-{secrets.token_hex(8)}"
        unit = f"payment, in the released {protection.payload} only"
        # The run also shares unprotected weights, so the ledger must not count it as covered.
        ledger.reserve(Reservation(run_id, unit, False, protection.epsilon, protection.delta, (protection.event,)))
        self._responses, self._event = ResponseStore(ledger, run_id), protection.event.with_count(1)
        default_source = NoiseSource() if settings.seed is None else _SeededNoiseSource(settings.seed, ledger.bank)
        self._settings, self._noise_source, self._release_count = settings, noise_source or default_source, 0

    @implements("XBK-11")
    def release_states(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        """Clip each state, and add Gaussian noise.

        Args:
            states: One state in each row.

        Returns:
            The same shape as `states`.

        Raises:
            BudgetExceeded: The release is beyond the plan.
            ValueError: The noise is too large for the mechanism's grid to resolve the sensitivity.
        """
        noise, clip_norm = self._settings.state_noise, self._settings.clip_norm
        assert noise is not None
        step, stream = self._open_next_stream()
        sensitivity = 2 * clip_norm * math.sqrt(_count_changed_states(self._settings))
        clipped = clip_l2(states, clip_norm=clip_norm)
        noised = stream.add_gaussian_noise(clipped, noise_std=noise * clip_norm, sensitivity=sensitivity)
        return self._charge_release(step, noised.astype(np.float32))

    @implements("XBK-12")
    def release_increments(self, counts: Indices) -> Indices:
        """Add Laplace noise to the counts of all periods. A payment lies in one period, so together they cost ε once.

        Args:
            counts: The exact increments of the degrees.

        Returns:
            Integers, possibly negative, in the same shape as `counts`.

        Raises:
            BudgetExceeded: The counts were released before.
        """
        epsilon = self._settings.count_epsilon
        assert epsilon is not None
        step, stream = self._open_next_stream()
        noised = stream.add_laplace_noise(counts.astype(np.float64), epsilon=epsilon, sensitivity=COUNT_SENSITIVITY)
        return self._charge_release(step, np.rint(noised).astype(np.int64))

    def _open_next_stream(self) -> tuple[str, NoiseStream]:
        self._release_count += 1
        step = f"payload-{self._release_count}"
        return step, self._noise_source.open_stream("bank", self._responses.ledger.bank, step)

    def _charge_release[Scalar: np.generic](self, step: str, payload: NDArray[Scalar]) -> NDArray[Scalar]:
        self._responses.release_response(step, self._event, payload.astype(np.float64))
        return payload
