"""The R prototype, on R's own random stream. Its noise is predictable and in floating point: never release it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np

from dpxfin.mechanisms import require_non_negative, require_positive
from dpxfin.reference.server import compute_weighted_mean
from dpxfin.reference.training import compute_row_gradients
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector


@implements("RPR-1")
class RStream:
    """R's default generator after `set.seed(seed)`.

    >>> RStream(1).runif(2).round(7)
    array([0.2655087, 0.3721239])
    """

    def __init__(self, seed: int) -> None:
        if not abs(seed) < 2**31:
            raise ValueError(f"R's seeds lie within ±{2**31 - 1}, and {seed} does not")
        words = [int(seed)]
        for _ in range(675):
            words.append((69069 * words[-1] + 1) % 2**32)
        self._twister = np.random.MT19937(0)
        key = np.array(words[-624:], dtype=np.uint32)
        self._twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": 624}}

    def runif(self, n: int, low: float = 0.0, high: float = 1.0) -> Vector:
        """Draw `n` uniform values between `low` and `high`, as R's `runif`."""
        # R never returns an end point: it moves a zero word up by half a step.
        unit: Vector = np.maximum(self._twister.random_raw(n) * 2.0**-32, 0.5 / (2**32 - 1))
        return low + (high - low) * unit

    def rnorm(self, n: int, mean: float = 0.0, sd: float = 1.0) -> Vector:
        """Draw `n` normal values with `mean` and standard deviation `sd`, as R's `rnorm`."""
        coarse, fine = self.runif(2 * n).reshape(n, 2).T
        quantile = NormalDist().inv_cdf
        normals: Vector = np.array([quantile(p) for p in (np.floor(2**27 * coarse) + fine) / 2**27])
        return mean + sd * normals


@implements("RPR-2")
def sample_laplace_noise(stream: RStream, *, scale: float, n: int) -> Vector:
    """Draw `n` Laplace values of `scale` b from `stream` with the article's sampler, -b sign(u) ln(1 - 2|u|)."""
    u = stream.runif(n, -0.5, 0.5)
    noise: Vector = -scale * np.sign(u) * np.log(1 - 2 * np.abs(u))
    return noise


@implements("RPR-3")
def compute_mean_sensitivity(*, clip_norm: float, rows: int) -> float:
    """Return 2C/n: how far replacing one of n `rows`, each clipped to `clip_norm` C, can move their mean."""
    return 2 * clip_norm / rows


@implements("RPR-3")
def add_gradient_noise(gradient: Vector, stream: RStream, *, clip_norm: float, rows: int, epsilon: float) -> Vector:
    """Add Laplace noise of scale 2C/(nε) to a mean gradient.

    Args:
        gradient: The mean of the clipped gradients.
        stream: R's random stream.
        clip_norm: The L1 bound C.
        rows: The number of rows n.
        epsilon: The ε of this release.

    Returns:
        The noised gradient.
    """
    scale = compute_mean_sensitivity(clip_norm=clip_norm, rows=rows) / epsilon
    return gradient + sample_laplace_noise(stream, scale=scale, n=len(gradient))


@implements("RPR-7")
def compute_mann_whitney_auc(positives: Vector, negatives: Vector) -> float:
    """Return the fraction of pairs in which a score of `positives` exceeds one of `negatives`. A tie counts half."""
    return float(1 + np.sign(positives[:, None] - negatives).mean()) / 2


@dataclass(frozen=True)
class AveragedGradients:
    """The second snippet: each bank's noisy gradient, their weighted mean, and that mean without noise."""

    noisy_gradients: Matrix
    noisy_mean: Vector
    raw_mean: Vector


@dataclass(frozen=True)
class NoisedScores:
    """The third snippet: 100 positives' scores and then 900 negatives', and the AUC before and after noise."""

    scores: Vector
    noisy_scores: Vector
    auc: float
    noisy_auc: float


def snippet_1() -> Vector:
    """One bank's noisy gradient, from the article's inputs."""
    gradient = np.array([0.12, -0.08, 0.05, 0.03, -0.02])
    return add_gradient_noise(gradient, RStream(2024), clip_norm=1.0, rows=200, epsilon=0.8)


def snippet_2() -> AveragedGradients:
    """One round of federated averaging over three banks, from the article's inputs."""
    stream, sizes = RStream(42), (200, 350, 280)
    raw = np.array([[10, -6, 4, 2, -1], [8, -5, 6, 1, -3], [11, -7, 3, 4, -2]]) / 100
    noisy = [add_gradient_noise(raw[k], stream, clip_norm=1.0, rows=sizes[k], epsilon=0.8) for k in range(3)]
    return AveragedGradients(np.array(noisy), compute_weighted_mean(noisy, sizes), compute_weighted_mean(raw, sizes))


@implements("RPR-7")
def snippet_3(*, noise_seed: int = 7) -> NoisedScores:
    """AUC under noise. The article seeds scores and noise alike, with 7; another `noise_seed` gives fresh noise."""
    stream = RStream(7)
    scores = np.concatenate([stream.rnorm(100, 0.9, 0.35), stream.rnorm(900, 0.25, 0.30)])
    noisy = scores + RStream(noise_seed).rnorm(1000, 0.0, 0.18)
    return NoisedScores(
        scores, noisy, *(compute_mann_whitney_auc(values[:100], values[100:]) for values in (scores, noisy))
    )


@implements("RPR-8")
def train_logistic_fedavg(
    banks: Sequence[tuple[Matrix, Vector]],
    stream: RStream,
    *,
    mechanism: Literal["laplace", "gaussian"],
    noise_multiplier: float,
    clip_norm: float,
    rounds: int,
    learning_rate: float,
    aggregate: Callable[[Matrix, Vector], Vector] = compute_weighted_mean,
) -> Matrix:
    """Train logistic regression from zero, with one noised full-batch gradient per bank and round.

    Args:
        banks: Each bank's features and labels.
        stream: R's random stream.
        mechanism: The noise distribution. Laplace noise clips in L1, and Gaussian noise in L2.
        noise_multiplier: The noise scale divided by the sensitivity, so 1/ε per round for Laplace noise.
        clip_norm: The bound on each row's gradient.
        rounds: Number of rounds.
        learning_rate: The step size.
        aggregate: Combines the banks' gradients, given their row counts.

    Returns:
        The model after each round, shape [rounds, feature_count + 1].
    """
    if mechanism not in ("laplace", "gaussian"):
        raise ValueError(f"mechanism must be 'laplace' or 'gaussian', not {mechanism!r}")
    require_non_negative("noise_multiplier", noise_multiplier)
    require_positive("clip_norm", clip_norm)
    sizes = np.array([len(labels) for _, labels in banks], dtype=np.float64)
    if not (sizes.size and sizes.all()):
        raise ValueError("give one or more banks, each with one or more rows")
    laplace, n = mechanism == "laplace", banks[0][0].shape[1] + 1
    models = np.zeros((rounds + 1, n))
    for t in range(rounds):
        responses = []
        for features, labels in banks:
            gradients = compute_row_gradients(models[t], features, labels, hidden=())
            norms = np.linalg.norm(gradients, ord=1 if laplace else 2, axis=1, keepdims=True)
            scale = noise_multiplier * compute_mean_sensitivity(clip_norm=clip_norm, rows=len(labels))
            noise = sample_laplace_noise(stream, scale=scale, n=n) if laplace else stream.rnorm(n, sd=scale)
            responses.append((gradients / np.maximum(1.0, norms / clip_norm)).mean(axis=0) + noise)
        models[t + 1] = models[t] - learning_rate * aggregate(np.array(responses), sizes)
    return models[1:]
