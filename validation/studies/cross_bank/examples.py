"""The controlled study's example generator. The paper gives no equations for it, so XBK-14 defines them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dpxfin.graph.data.multigraph import Mask
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Matrix, Vector

type StateArray = NDArray[np.float64]  # shape [example_count, ACCOUNT_COUNT, state_width]
ACCOUNT_COUNT, MAX_EVENTS, PREVALENCE = 16, 80, 0.2
_EVENT_STD, _LABEL_NOISE_STD = 2.0, 0.1
_KEYS = 2.0 * (np.arange(ACCOUNT_COUNT)[:, None] >> np.arange(4) & 1) - 1
_COUNT_CENTRE, _COUNT_SCALE = (MAX_EVENTS + 1) / 2, MAX_EVENTS / 12**0.5


@dataclass(frozen=True, eq=False)
class ControlledExamples:
    """Examples that each consist of one target payment and 16 remote accounts with their events.

    Attributes:
        target_signal: The target payment's own term of the label score.
        queried_accounts: The account that each target names by its key.
        label_noise: A standard normal term of the label score.
        event_counts: Each account's number of events, shape [example_count, 16].
        cumulative_sums: Running sums of each account's events, which are exchangeable.
        visibility: An event is observed if its entry is below the coverage. Padding entries are 2.
    """

    target_signal: Vector
    queried_accounts: Indices
    label_noise: Vector
    event_counts: Indices
    cumulative_sums: NDArray[np.float32]
    visibility: NDArray[np.float32]

    @classmethod
    def draw_examples(cls, example_count: int, rng: np.random.Generator) -> Self:
        """Draw `example_count` independent examples from `rng`."""
        shape = (example_count, ACCOUNT_COUNT, MAX_EVENTS)
        counts = rng.integers(1, MAX_EVENTS + 1, shape[:2])
        events = rng.standard_normal((*shape[:2], 1), np.float32) + _EVENT_STD * rng.standard_normal(shape, np.float32)
        visibility = np.where(np.arange(MAX_EVENTS) < counts[..., None], rng.random(shape, np.float32), np.float32(2))
        signal, noise = rng.standard_normal((2, example_count))
        queried_accounts = rng.integers(ACCOUNT_COUNT, size=example_count)
        return cls(signal, queried_accounts, noise, counts, events.cumsum(axis=2), visibility)

    @implements("XBK-14")
    def compute_labels(self, task: str, contribution: float) -> Mask:
        """Label the highest-scoring 20% of the examples as positive.

        Args:
            task: Which statistic of the remote accounts enters the score: one of TASKS.
            contribution: The target payment's own weight in the score, in [0, 1].

        Returns:
            One label for each example.
        """
        means = self._average_events(self.event_counts)
        residual = {
            "distributional": means.mean(axis=1),
            "cardinal": self.event_counts.sum(axis=1),
            "selective": means[np.arange(len(means)), self.queried_accounts],
        }[task]
        residual = (residual - residual.mean()) / residual.std()
        scores = contribution * self.target_signal + (1 - contribution) * residual + _LABEL_NOISE_STD * self.label_noise
        return np.asarray(scores > np.quantile(scores, 1 - PREVALENCE))

    def build_target_inputs(self) -> Matrix:
        """Return each target's signal and the key of its queried account, shape [example_count, 5]."""
        return np.column_stack([self.target_signal, _KEYS[self.queried_accounts]])

    @implements("XBK-14")
    def compute_states(self, coverage: float) -> StateArray:
        """Compute the remote accounts' first-hop states.

        Args:
            coverage: The probability that an event is observed. 1 gives the exact states that Eobi sends.

        Returns:
            Shape [example_count, 16, 6]: the key, then the mean and the scaled number of the observed events.
        """
        observed_counts = np.maximum((self.visibility < coverage).sum(axis=2), 1)
        keys = np.broadcast_to(_KEYS, (len(observed_counts), *_KEYS.shape))
        return np.dstack(
            [keys, self._average_events(observed_counts), standardize_event_counts(observed_counts / coverage)]
        )

    def _average_events(self, counts: Indices) -> Matrix:
        return np.asarray(np.take_along_axis(self.cumulative_sums, counts[..., None] - 1, axis=2)[..., 0] / counts)


def standardize_event_counts(counts: Matrix | Indices) -> Matrix:
    """Centre and scale `counts` by the mean and standard deviation of their uniform distribution."""
    return np.asarray((counts - _COUNT_CENTRE) / _COUNT_SCALE)
