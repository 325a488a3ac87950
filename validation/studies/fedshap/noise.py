"""Experiments on the noise that the paper omits: repeated draws, a sound scale, repeated queries and a known seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dpxfin import reference
from dpxfin.accounting import gaussian_noise_std
from dpxfin.mechanisms import clip_l2, gaussian_mechanism
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector
from dpxfin.validation.attacks import membership
from dpxfin.validation.attacks.bounds import bound_epsilon_from_trials
from dpxfin.validation.statistics import Estimate, auprc, share_interval
from dpxfin.validation.studies.fedshap.comparison import compute_fidelity, run_paper_attack
from dpxfin.validation.studies.fedshap.condition import ExperimentalCondition
from dpxfin.validation.studies.fedshap.settings import CLIP_NORM, DELTA, EPSILON

PRINTED_SCALE, SOUND_SCALE, COHORT = "Laplace, as printed", "Laplace, sound scale", "Gaussian mean of the cohort"
_estimate_mean = partial(share_interval, signed=True)  # every averaged metric is a fraction or a correlation


@dataclass(frozen=True)
class MechanismFidelity:
    """The fidelity of one noise mechanism's output, averaged over noise draws.

    Attributes:
        epsilon: The true ε.
        overlap: Top-10 overlap with the ranking by the federated model's exact attributions.
        spearman: Spearman correlation with that ranking.
        baseline_overlap: Top-10 overlap with the centralised model's ranking.
        baseline_spearman: Spearman correlation with that ranking.
        row_spearman: Mean Spearman correlation of a row's noised and exact vectors, or None for a cohort release.
    """

    epsilon: float
    overlap: Estimate
    spearman: Estimate
    baseline_overlap: Estimate
    baseline_spearman: Estimate
    row_spearman: Estimate | None


@dataclass(frozen=True)
class NoiseDrawSummary:
    """The results over independent noise draws.

    Attributes:
        releases: The fidelity of each mechanism, by name.
        attack_accuracy: Mean accuracy of the paper's attack on DP-FedSHAP.
        shared_noise_accuracy: Its accuracy when members and non-members receive the same noise matrix.
        leaf_noise_auprc: Mean AUPRC of the model with noised leaves.
        audited_epsilon: A 95% lower bound on the ε of one vector.
    """

    releases: dict[str, MechanismFidelity]
    attack_accuracy: Estimate
    shared_noise_accuracy: Estimate
    leaf_noise_auprc: Estimate
    audited_epsilon: float


@dataclass(frozen=True)
class RepeatedQueryResult:
    """The results of attacks on the mean of each row's responses.

    Attributes:
        queries: Number of responses per row, or None for one response whose noise seed is known.
        epsilon: The true ε of a row's responses, or None if the seed is known.
        cosine: Mean cosine similarity of the recovered and exact vectors.
        paper_attack: Accuracy of the paper's attack.
        informed_attack: Its accuracy when it also knows each row's label.
        rmia: The power of RMIA.
    """

    queries: int | None
    epsilon: float | None
    cosine: float
    paper_attack: Estimate
    informed_attack: Estimate
    rmia: membership.AttackPower


@implements("SHP-11")
def measure_noise_draws(condition: ExperimentalCondition, baseline_importance: Sequence[float]) -> NoiseDrawSummary:
    """Measure fidelity, attack accuracy and AUPRC over independent noise draws.

    Args:
        condition: The sample and its models. `condition.sizes.draws` is the number of draws.
        baseline_importance: The centralised model's mean absolute attributions.

    Returns:
        The means over draws, with confidence intervals.
    """
    exact_vectors, draws = condition.federated_attributions, range(condition.sizes.draws)

    def compare_rankings(baseline: Vector, importances: list[Vector]) -> tuple[Estimate, Estimate]:
        fidelities = [compute_fidelity(baseline, importance) for importance in importances]
        overlap = _estimate_mean([fidelity.overlap for fidelity in fidelities])
        return overlap, _estimate_mean([fidelity.spearman for fidelity in fidelities])

    def summarize_draws(epsilon: float, importances: list[Vector], row_spearman: Estimate | None) -> MechanismFidelity:
        to_exact = compare_rankings(reference.compute_global_importance(exact_vectors), importances)
        to_baseline = compare_rankings(np.array(baseline_importance), importances)
        return MechanismFidelity(epsilon, *to_exact, *to_baseline, row_spearman)

    def measure_laplace(true_epsilon: float, nominal_epsilon: float) -> MechanismFidelity:
        importances, row_spearmans = [], []
        for draw in draws:
            vectors = condition.sample_noised_attributions(draw, nominal_epsilon)
            importances.append(reference.compute_global_importance(vectors))
            row_spearmans.append(float(reference.compute_spearman(exact_vectors, vectors).mean()))
        return summarize_draws(true_epsilon, importances, _estimate_mean(row_spearmans))

    cohort = exact_vectors[~condition.is_member]
    cohort_means = [release_cohort_mean(cohort, condition.create_rng("cohort", draw)) for draw in draws]
    releases = {
        PRINTED_SCALE: measure_laplace(condition.vector_epsilon, EPSILON),
        SOUND_SCALE: measure_laplace(EPSILON, EPSILON * EPSILON / condition.vector_epsilon),
        COHORT: summarize_draws(EPSILON, cohort_means, None),
    }
    attacks = [run_paper_attack(condition, condition.sample_noised_attributions(draw)) for draw in draws]
    # Recreating the generator for each group gives members and non-members the same noise.
    shared_noise_vectors = np.concatenate(
        [reference.clip_and_noise(group, condition.create_rng("shared noise")) for group in np.split(exact_vectors, 2)]
    )
    test = condition.split.test
    leaf_indices = condition.federated_forest.find_leaf_indices(condition.rows[test])
    leaf_noise_margins = (condition.sample_noised_leaves(draw)[leaf_indices].sum(axis=1) for draw in draws)
    return NoiseDrawSummary(
        releases=releases,
        attack_accuracy=_estimate_mean([attack.accuracy.value for attack in attacks]),
        shared_noise_accuracy=run_paper_attack(condition, shared_noise_vectors).accuracy,
        leaf_noise_auprc=_estimate_mean([auprc(margins, condition.labels[test]) for margins in leaf_noise_margins]),
        audited_epsilon=audit_vector_epsilon(exact_vectors.shape[1], condition.create_rng("audit")),
    )


@implements("SHP-12", "SHP-13")
def attack_repeated_queries(condition: ExperimentalCondition, queries: int | None) -> RepeatedQueryResult:
    """Remove DP-FedSHAP's noise by averaging or by replaying its seed, then attack the recovered vectors.

    Args:
        condition: The sample and its models.
        queries: Number of responses averaged per row, or None to subtract the noise of a known seed.

    Returns:
        The similarity of the recovered vectors to the exact ones, and the attacks' results.
    """
    exact_vectors = condition.federated_attributions
    if queries is None:
        noise = reference.clip_and_noise(np.zeros_like(exact_vectors), condition.create_rng("attribution noise", 0))
        recovered = condition.sample_noised_attributions(0) - noise
    else:
        recovered = reference.sample_mean_response(
            exact_vectors, condition.create_rng("queries", queries), queries=queries
        )
    norm_products = np.linalg.norm(recovered, axis=1) * np.linalg.norm(exact_vectors, axis=1)
    rmia_scores = condition.attack_attributions(recovered)["RMIA"]
    return RepeatedQueryResult(
        queries=queries,
        epsilon=None if queries is None else queries * condition.vector_epsilon,
        cosine=float(np.mean(np.vecdot(recovered, exact_vectors) / np.where(norm_products > 0, norm_products, 1))),
        paper_attack=run_paper_attack(condition, recovered).accuracy,
        informed_attack=run_paper_attack(condition, recovered, informed=True).accuracy,
        rmia=membership.power(rmia_scores, condition.is_member, condition.create_rng("bootstrap")),
    )


@implements("SHP-15")
def release_cohort_mean(attributions: Matrix, rng: np.random.Generator) -> Vector:
    """Release the mean absolute attributions at a true ε of `EPSILON`, for replacing one explained row.

    Args:
        attributions: The cohort's exact attributions, shape [row_count, feature_count].
        rng: Source of the Gaussian noise.

    Returns:
        The noised mean of the clipped vectors' absolute values, shape [feature_count].
    """
    sensitivity = np.sqrt(2) * CLIP_NORM / len(attributions)
    noise_std = gaussian_noise_std(epsilon=EPSILON, delta=DELTA, sensitivity=sensitivity)
    mean = reference.compute_global_importance(clip_l2(attributions, clip_norm=CLIP_NORM))
    return gaussian_mechanism(mean, noise_std=noise_std, rng=rng)


@implements("SHP-7")
def audit_vector_epsilon(
    feature_count: int, rng: np.random.Generator, *, epsilon: float = EPSILON, trial_count: int = 50_000
) -> float:
    """Bound one vector's true ε by distinguishing the two clipped vectors that are farthest apart in L1.

    Args:
        feature_count: Length of the vector.
        rng: Source of the noise.
        epsilon: The nominal ε that sets the noise scale.
        trial_count: Number of releases of each of the two vectors.

    Returns:
        A 95% lower bound on ε.
    """
    coordinate = CLIP_NORM / np.sqrt(feature_count)

    def sample_statistics(sign: float) -> Vector:
        vectors = np.full((trial_count, feature_count), sign * coordinate)
        released = reference.clip_and_noise(vectors, rng, epsilon=epsilon)
        return np.asarray(released.clip(-coordinate, coordinate).sum(axis=1))  # the scaled log likelihood ratio

    threshold = np.quantile(sample_statistics(1), 0.8)  # chosen on separate draws, so that the bound stays valid
    false_positives = int((sample_statistics(-1) >= threshold).sum())
    false_negatives = int((sample_statistics(1) < threshold).sum())
    return bound_epsilon_from_trials(
        false_positives=false_positives, false_negatives=false_negatives, trials=trial_count, delta=0.0
    )
