"""Utility, fidelity and leakage of the paper's four architectures and of dpxfin's private models."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import expit

from dpxfin import reference
from dpxfin.models.explanations.shapley import create_explainer
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector
from dpxfin.validation.attacks import membership
from dpxfin.validation.attacks.membership import AttackPower, ExplanationAttack, TprBound
from dpxfin.validation.statistics import Estimate, compare, evaluate
from dpxfin.validation.studies.fedshap.condition import ExperimentalCondition
from dpxfin.validation.studies.fedshap.forests import BoosterParameters, XGBoostForest, predict_margins, train_forest
from dpxfin.validation.studies.fedshap.settings import (
    CENTRAL,
    FALSE_ALARM_RATE,
    FEDERATED,
    FEDSHAP,
    LEAF_NOISE,
    PRIVATE_MODELS,
    TOP_FEATURE_COUNT,
)

THRESHOLD_ATTACK = "Split thresholds"
_RESAMPLE_COUNT = 500


@dataclass(frozen=True)
class RankingFidelity:
    """The agreement of two feature rankings by mean absolute attribution.

    Attributes:
        overlap: Fraction of the top 10 features that the rankings have in common.
        spearman: Their rank correlation.
    """

    overlap: float
    spearman: float


@dataclass(frozen=True)
class ArchitectureResult:
    """The utility and leakage of one architecture.

    Attributes:
        epsilon: The true ε, or None for no guarantee. DP-FedSHAP's covers one vector, and not the scores.
        auprc: AUPRC on the test rows.
        attacks: The power of each attack that the paper does not run, by name.
        delta: The δ of the guarantee.
        ceilings: The attacks' true-positive rates against the guarantee's bounds, for dpxfin's models only.
        twin: The same for the control, which is the model without its training noise.
    """

    epsilon: float | None
    auprc: Estimate
    attacks: dict[str, AttackPower]
    delta: float = 0.0
    ceilings: list[TprBound] = field(default_factory=list)
    twin: list[TprBound] = field(default_factory=list)


@dataclass(frozen=True)
class ArchitectureComparison:
    """The results of all architectures under one condition. Each dictionary is keyed by architecture name.

    Attributes:
        prevalence: Fraction of test rows that are positive.
        bank_rows: Each bank's number of training rows.
        bank_prevalence: Each bank's fraction of positive rows.
        attacked: Number of attacked rows, half of which are members.
        architectures: Utility and leakage.
        fidelity: Agreement with the centralised model's feature ranking.
        paper_attacks: The result of the paper's attack.
        federation_gain: The federated model's AUPRC minus the centralised model's.
        importance: The mean absolute attribution of each selected feature.
    """

    prevalence: float
    bank_rows: list[int]
    bank_prevalence: list[float]
    attacked: int
    architectures: dict[str, ArchitectureResult]
    fidelity: dict[str, RankingFidelity]
    paper_attacks: dict[str, ExplanationAttack]
    federation_gain: Estimate
    importance: dict[str, list[float]]


@implements("SHP-9")
def compute_fidelity(baseline: Vector, importance: Vector) -> RankingFidelity:
    """Compare the feature ranking by `importance` with the ranking by the `baseline` importance."""
    overlap = reference.compute_top_overlap(baseline, importance, count=TOP_FEATURE_COUNT)
    return RankingFidelity(overlap, float(reference.compute_spearman(baseline, importance)))


def compare_architectures(
    condition: ExperimentalCondition, parameters: BoosterParameters, *, calibrated_attacks: bool
) -> ArchitectureComparison:
    """Evaluate the paper's four architectures.

    Args:
        condition: The sample and its partition.
        parameters: The centralised model's hyperparameters.
        calibrated_attacks: Whether to train reference models for LiRA and RMIA, and to attack the split thresholds.
            The loss attack and the paper's attack always run.

    Returns:
        The comparison, without dpxfin's models.
    """
    (train, test), federated = condition.split, condition.federated_forest
    central = train_forest(parameters, condition.rows[train], condition.labels[train])
    leaf_noised = federated.replace_leaves(condition.sample_noised_leaves(0))
    forests = {CENTRAL: central, FEDERATED: federated, FEDSHAP: federated, LEAF_NOISE: leaf_noised}
    margins = {name: predict_margins(forest.booster, condition.rows) for name, forest in forests.items()}
    attributions = {
        CENTRAL: condition.explain_attacked_rows(central),
        FEDERATED: condition.federated_attributions,
        FEDSHAP: condition.sample_noised_attributions(0),
        LEAF_NOISE: condition.explain_attacked_rows(leaf_noised),
    }
    importances = {name: reference.compute_global_importance(vectors) for name, vectors in attributions.items()}

    # Exact attributions sum to the margin, so an attacker who receives them has the model's confidence.
    confidences = {name: condition.compute_confidences(margins[name]) for name in forests}
    attacked_labels = condition.labels[condition.attacked_indices]
    confidences[FEDSHAP] = membership.confidences(attributions[FEDSHAP].sum(axis=1), attacked_labels)
    attack_scores = {name: {"Loss": confidences[name]} for name in forests}
    if calibrated_attacks:
        central_references = condition.train_references(condition.create_xgboost_trainer(parameters))
        attack_scores = {
            CENTRAL: central_references.run_attacks(confidences[CENTRAL]),
            FEDERATED: condition.federated_references.run_attacks(confidences[FEDERATED]),
            FEDSHAP: condition.attack_attributions(attributions[FEDSHAP]),
            LEAF_NOISE: condition.attack_attributions(attributions[LEAF_NOISE]),
        }
        attack_scores[LEAF_NOISE][THRESHOLD_ATTACK] = compute_threshold_scores(condition, leaf_noised)

    architectures = {
        name: ArchitectureResult(
            condition.vector_epsilon if name == FEDSHAP else None,
            _estimate_auprc(condition, margins[name]),
            _estimate_powers(condition, attack_scores[name]),
        )
        for name in forests
    }
    federated_scores, central_scores = (_squash_margins(margins[name][test]) for name in (FEDERATED, CENTRAL))
    labels, rng = condition.labels[test], condition.create_rng("bootstrap")
    difference = compare(federated_scores, central_scores, labels, alert_budgets=(), resamples=_RESAMPLE_COUNT, rng=rng)
    shards = condition.partition_by_bank(train)
    return ArchitectureComparison(
        prevalence=float(labels.mean()),
        bank_rows=[len(shard) for shard in shards],
        bank_prevalence=[float(condition.labels[shard].mean()) for shard in shards],
        attacked=len(attacked_labels),
        architectures=architectures,
        fidelity={name: compute_fidelity(importances[CENTRAL], importances[name]) for name in forests},
        paper_attacks={name: run_paper_attack(condition, attributions[name]) for name in forests},
        federation_gain=difference.auprc,
        importance={name: importances[name].tolist() for name in forests},
    )


def add_private_model(
    condition: ExperimentalCondition, comparison: ArchitectureComparison, name: str, *, calibrated_attacks: bool
) -> ArchitectureComparison:
    """Evaluate one of dpxfin's models, with the attributions of `dpxfin explain`, which need no further noise.

    Args:
        condition: The sample and its partition.
        comparison: The results so far.
        name: A key of `PRIVATE_MODELS`.
        calibrated_attacks: Whether to run LiRA and RMIA, and to attack the noiseless control.

    Returns:
        A copy of `comparison` with the model added.
    """
    model, train = PRIVATE_MODELS[name], condition.split.train
    outcome = condition.train_private_model(model, train)
    margins, plan = outcome.detector.compute_margins(condition.table.values), outcome.plan

    def compare_with_bounds(scores: Mapping[str, Vector]) -> list[TprBound]:
        events = plan.list_events()
        return membership.ceilings([*scores.values()], condition.is_member, events, false_alarm_rate=FALSE_ALARM_RATE)

    confidences = condition.compute_confidences(margins)
    attack_scores, control_bounds = {"Loss": confidences}, []
    if calibrated_attacks:
        attack_scores = condition.train_references(condition.create_private_trainer(model)).run_attacks(confidences)
        control_trainer = condition.create_private_trainer(model, noiseless=True)
        control_confidences = condition.compute_confidences(control_trainer(train))
        control_scores = condition.train_references(control_trainer).run_attacks(control_confidences)
        control_bounds = compare_with_bounds(control_scores)
    result = ArchitectureResult(
        epsilon=plan.compute_epsilon(),
        auprc=_estimate_auprc(condition, margins),
        attacks=_estimate_powers(condition, attack_scores),
        delta=plan.settings.delta,
        ceilings=compare_with_bounds(attack_scores),
        twin=control_bounds,
    )
    attributions = create_explainer(outcome.detector).compute_attributions(
        condition.table.values[condition.attacked_indices]
    )
    importance = reference.compute_global_importance(attributions)[condition.columns]
    return replace(
        comparison,
        architectures={**comparison.architectures, name: result},
        fidelity={**comparison.fidelity, name: compute_fidelity(np.array(comparison.importance[CENTRAL]), importance)},
        paper_attacks={**comparison.paper_attacks, name: run_paper_attack(condition, attributions)},
        importance={**comparison.importance, name: importance.tolist()},
    )


def run_paper_attack(condition: ExperimentalCondition, vectors: Matrix, *, informed: bool = False) -> ExplanationAttack:
    """Run the paper's membership attack.

    Args:
        condition: The condition whose rows are attacked.
        vectors: One attribution vector per attacked row.
        informed: Whether the attacker also knows each row's label.

    Returns:
        The attack's accuracy and power.
    """
    labels = condition.labels[condition.attacked_indices] if informed else None
    return membership.explanation_attack(vectors, condition.is_member, condition.create_rng("attacker"), labels=labels)


@implements("SHP-16")
def compute_threshold_scores(condition: ExperimentalCondition, forest: XGBoostForest) -> Vector:
    """Compute membership scores from the feature values that are split thresholds.

    Args:
        condition: The condition whose rows are attacked.
        forest: The model whose thresholds the attacker reads.

    Returns:
        For each attacked row, the sum of 1 / count² over its values that are thresholds, where count is the number of
        rows with that value.
    """
    scores = np.zeros(len(condition.rows))
    for feature, values in enumerate(condition.rows.T):
        _, value_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
        scores += np.isin(values, forest.list_thresholds(feature)) / counts[value_indices] ** 2
    return np.asarray(scores[condition.attacked_indices])


def _estimate_powers(condition: ExperimentalCondition, attack_scores: Mapping[str, Vector]) -> dict[str, AttackPower]:
    return {
        name: membership.power(scores, condition.is_member, condition.create_rng("bootstrap"))
        for name, scores in attack_scores.items()
    }


def _estimate_auprc(condition: ExperimentalCondition, margins: Vector) -> Estimate:
    test, rng = condition.split.test, condition.create_rng("bootstrap")
    scores, labels = _squash_margins(margins[test]), condition.labels[test]
    return evaluate(scores, labels, alert_budgets=(), resamples=_RESAMPLE_COUNT, rng=rng).auprc


def _squash_margins(margins: Vector) -> Vector:
    """Map margins monotonically into (0, 1). Without arcsinh, large margins would all round to 1."""
    return np.asarray(expit(np.arcsinh(margins)))
