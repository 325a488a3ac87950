"""The steps around DPxFin that void its guarantee, and the formulas that show by how much."""

from collections.abc import Sequence

import numpy as np

from dpxfin.reference.equations import compute_precision
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Matrix


@implements("DPX-17")
def compute_update_noise_mu(noise_factors: Sequence[float], *, noise_multiplier: float) -> float:
    """Compute the Gaussian-DP μ of equations 1 to 4 over a run.

    Args:
        noise_factors: The bank's factor λ in each round.
        noise_multiplier: The noise multiplier σ.

    Returns:
        μ, as `gaussian_epsilon` takes it.
    """
    return float(2 / noise_multiplier * np.linalg.norm(1 / np.asarray(noise_factors)))


@implements("DPX-22")
def generate_smote_rows(positives: Matrix, count: int, generator: np.random.Generator) -> tuple[Matrix, Indices]:
    """Interpolate between positives and their five nearest neighbours. It voids any guarantee.

    Args:
        positives: Six or more rows.
        count: Number of synthetic rows.
        generator: Source of randomness.

    Returns:
        The synthetic rows, and the indices of the two parents of each.
    """
    from scipy.spatial import KDTree

    if len(positives) < 6:
        raise ValueError(f"SMOTE needs six or more positives, to give each five neighbours, not {len(positives)}")
    nearest = KDTree(positives).query(positives, k=6)[1][:, 1:]
    first = generator.integers(len(positives), size=count)
    second = nearest[first, generator.integers(5, size=count)]
    synthetic_rows = positives[first] + generator.random((count, 1)) * (positives[second] - positives[first])
    return synthetic_rows, np.column_stack([first, second])


@implements("DPX-24")
def standardize_columns(features: Matrix) -> Matrix:
    """Standardize each column of `features` by its own mean and deviation. It voids any guarantee."""
    deviations = features.std(axis=0)
    scaled: Matrix = (features - features.mean(axis=0)) / np.where(deviations > 0, deviations, 1.0)
    return scaled


@implements("DPX-26")
def compute_precision_at_prevalence(
    prevalence: float, *, true_positive_rate: float, false_positive_rate: float
) -> float:
    """Return the precision at `prevalence` of a detector with `true_positive_rate` and `false_positive_rate`."""
    return compute_precision(tp=prevalence * true_positive_rate, fp=(1 - prevalence) * false_positive_rate)


@implements("DPX-27")
def estimate_account_epsilon(
    *, rows: int, sample_rate: float, noise_multiplier: float, steps: int, delta: float
) -> float:
    """Estimate what row-level DP-SGD costs one account. It is for comparison, never for a ledger.

    Args:
        rows: Number of the account's rows.
        sample_rate: Poisson sampling probability of a row.
        noise_multiplier: The noise multiplier σ.
        steps: Number of steps.
        delta: The δ at which ε is read.

    Returns:
        The account's ε.
    """
    from dp_accounting.pld.privacy_loss_distribution import from_mixture_gaussian_mechanism
    from scipy.stats import binom

    # Batches with more of the account's rows are left out: over all steps they are 100 times rarer than δ.
    present = np.arange(binom.isf(delta / steps / 100, rows, sample_rate) + 1)
    probabilities = binom.pmf(present, rows, sample_rate)
    step = from_mixture_gaussian_mechanism(
        noise_multiplier, present, probabilities / probabilities.sum(), value_discretization_interval=0.01
    )
    return float(step.self_compose(steps).get_epsilon_for_delta(delta))
