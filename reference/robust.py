"""The dpxfin-robust aggregator, transcribed from spec/robust.md with one loop iteration per bank.

It shares no code or constant with the production aggregator, which it checks.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import median
from typing import Literal

import numpy as np

from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector


class RobustReference:
    """The reference state of dpxfin-robust during one run.

    Args:
        expected_batch_sizes: Every bank's n_i.
        noise_multiplier: The σ at which every bank trains, which is the plan's minimum.
        clip_norm: C.
        local_steps: K.
        noise_on: Whether the noise is added to each step's gradient sum or to the whole update.
        optimizer: The banks' local optimizer.

    >>> aggregator = RobustReference([10, 10, 500], noise_multiplier=0, clip_norm=1, local_steps=1)
    >>> aggregator.aggregate_round(np.zeros(1), dict.fromkeys(range(3), np.ones(1)), learning_rate=1)[1]
    array([0.2, 0.2, 0.6])
    """

    def __init__(
        self,
        expected_batch_sizes: Sequence[float],
        *,
        noise_multiplier: float,
        clip_norm: float,
        local_steps: int,
        noise_on: Literal["gradients", "update"] = "gradients",
        optimizer: Literal["sgd", "adam"] = "sgd",
    ) -> None:
        self._sizes = [float(size) for size in expected_batch_sizes]
        self._noise_multiplier, self._clip_norm, self._local_steps = noise_multiplier, clip_norm, local_steps
        self._noises_update, self._optimizer = noise_on == "update", optimizer
        # By decay and bank: the total weight M, the mean m and its variance v.
        self._histories: dict[float, dict[int, tuple[float, Vector, float]]] = {0.0: {}, 0.9: {}}
        self._evidence = [0.0] * len(self._sizes)
        self._direction: Vector = np.zeros(1)

    @implements("ROB-8")
    def aggregate_round(
        self, start_parameters: Vector, models: Mapping[int, Vector], *, learning_rate: float
    ) -> tuple[Vector, Vector]:
        """Aggregate one round.

        Args:
            start_parameters: The global model that the banks received.
            models: Finite local model by bank index, for the banks that responded.
            learning_rate: The round's η.

        Returns:
            The next global model, and every bank's weight, shape [bank_count].
        """
        max_update_norm, noise_stds = self._predict_scale(len(start_parameters), learning_rate)
        with np.errstate(over="ignore"):
            updates = {bank: (model - start_parameters) / max_update_norm for bank, model in models.items()}
            updates = {bank: update for bank, update in updates.items() if self._check_norm(update, noise_stds[bank])}
        for bank in _find_dependent_banks(updates, noise_stds):
            del updates[bank]

        trust = dict.fromkeys(updates, 1.0)
        for decay, history in self._histories.items():
            for bank, update in updates.items():
                total_weight, mean, variance = history.get(bank, (0.0, np.zeros_like(update), 0.0))
                total_weight = decay * total_weight + 1
                variance = (1 - 1 / total_weight) ** 2 * variance + (noise_stds[bank] / total_weight) ** 2
                history[bank] = total_weight, mean + (update - mean) / total_weight, variance
            agreement = _compute_agreement(history, self._sizes)
            trust = {bank: min(trust[bank], agreement[bank]) for bank in trust}
        if len(self._sizes) >= 3:
            for bank, update in updates.items():
                trust[bank] *= self._test_opposition(bank, update, noise_stds[bank])
            for bank, update in updates.items():
                vote = trust[bank] * min(self._sizes[bank], median(self._sizes))
                self._direction = self._direction + max_update_norm * vote * update

        limit = self._compute_size_limit()
        weights = np.array([trust.get(bank, 0.0) * min(size, limit) for bank, size in enumerate(self._sizes)])
        if not weights.any():
            return start_parameters, weights
        weights /= weights.sum()
        return np.sum([weights[bank] * models[bank] for bank in trust], axis=0), weights

    @implements("ROB-1")
    def _predict_scale(self, parameter_count: int, learning_rate: float) -> tuple[float, list[float]]:
        if self._noises_update:
            return self._clip_norm, [self._noise_multiplier] * len(self._sizes)
        if self._optimizer == "adam":
            return learning_rate * self._local_steps * math.sqrt(parameter_count), [0.0] * len(self._sizes)
        noise_stds = [self._noise_multiplier / (size * math.sqrt(self._local_steps)) for size in self._sizes]
        return learning_rate * self._local_steps * self._clip_norm, noise_stds

    @implements("ROB-2")
    def _check_norm(self, update: Vector, noise_std: float) -> bool:
        from scipy.stats import chi2

        draw_count = 1 if self._noises_update else self._local_steps
        lower_bound = noise_std * math.sqrt(chi2.ppf(1e-9, len(update)) / draw_count)
        upper_bound = 4 + noise_std * math.sqrt(chi2.isf(1e-9, len(update)))
        return lower_bound < math.sqrt(np.sum(update**2)) <= upper_bound

    @implements("ROB-7")
    def _test_opposition(self, bank: int, update: Vector, noise_std: float) -> float:
        if self._direction.any():
            projection = float(update @ self._direction) / math.sqrt(np.sum(self._direction**2))
            variance = noise_std**2 or float(np.mean(update**2))
            evidence = self._evidence[bank] - 0.04 * (projection + 0.01) / (variance + 0.02**2)
            self._evidence[bank] = min(10.0, max(-10.0, evidence))
        return min(1.0, max(0.0, 2 - self._evidence[bank] / 2.5))

    @implements("ROB-9")
    def _compute_size_limit(self) -> float:
        limit = 3 * median(self._sizes)
        regular_sizes = [size for size in self._sizes if size <= limit]
        sufficient_total = 0.0 if self._noises_update else 60 * self._noise_multiplier
        return max(limit, (sufficient_total - sum(regular_sizes)) / max(1, len(self._sizes) - len(regular_sizes)))


@implements("ROB-3")
def _find_dependent_banks(updates: Mapping[int, Vector], noise_stds: Sequence[float]) -> set[int]:
    from scipy.stats import chi2

    if len(updates) < 3 or 0 in noise_stds:
        return set()
    statistics = {
        (first, second): float(np.sum((updates[first] / noise_stds[first] - updates[second] / noise_stds[second]) ** 2))
        / 2
        for first, second in combinations(updates, 2)
    }
    parameter_count = len(next(iter(updates.values())))
    threshold = 0.9 * min(1, median(statistics.values()) / parameter_count) * chi2.ppf(1e-9, parameter_count)
    return {bank for pair, statistic in statistics.items() if statistic < threshold for bank in pair}


@implements("ROB-5", "ROB-6")
def _compute_agreement(history: Mapping[int, tuple[float, Vector, float]], sizes: Sequence[float]) -> dict[int, float]:
    agreement = dict.fromkeys(history, 1.0)
    if len(history) < 3:
        return agreement
    median_size = median(sizes[bank] for bank in history)
    for _ in range(3):
        distances = {}
        for bank, (_, mean, variance) in history.items():
            votes = {other: agreement[other] * min(sizes[other], median_size) for other in history if other != bank}
            total_vote = sum(votes.values())
            center = sum(vote * history[other][1] for other, vote in votes.items()) / total_vote
            noise = variance + sum(vote**2 * history[other][2] for other, vote in votes.items()) / total_vote**2
            estimate = float(np.sum((mean - center) ** 2)) - len(mean) * noise
            distances[bank] = math.sqrt(max(0.0, estimate - 3 * math.sqrt(2 * len(mean)) * noise))
        tolerance = max(0.15, 3 * median(distances.values()))
        agreement = {bank: min(1.0, max(0.0, 2 - distance / tolerance)) for bank, distance in distances.items()}
    return agreement
