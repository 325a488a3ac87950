"""Membership inference: scores that rise for training rows, and what they achieve at low false-positive rates.

A model enters through its confidence: the log-odds that it gives each row's true label.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special, stats

from dpxfin import reference
from dpxfin.accounting import Event, best_attack_tpr
from dpxfin.mechanisms import require_count
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector
from dpxfin.validation.attacks.bounds import compute_clopper_pearson
from dpxfin.validation.statistics import Estimate, evaluate
from dpxfin.validation.statistics.estimate import Seed, compute_tail_probability, require_finite_vector

FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class AttackPower:
    """An attack's success. Random guessing has an AUC of 0.5, and a true-positive rate equal to the false-positive
    rate.

    Attributes:
        auc: The area under the attack's ROC curve.
        tpr: Its true-positive rate, by false-positive rate.
    """

    auc: Estimate
    tpr: dict[float, Estimate]


@dataclass(frozen=True)
class ExplanationAttack:
    """The result of DP-FedSHAP's membership attack on explanations.

    Attributes:
        accuracy: The attacker's accuracy on held-out vectors.
        leakage: The paper's leakage score for that accuracy.
        power: The attacker's AUC and true-positive rates.
        tested: The number of held-out vectors.
    """

    accuracy: Estimate
    leakage: float
    power: AttackPower
    tested: int


@dataclass(frozen=True)
class TprBound:
    """A guarantee's bound on the true-positive rate, and the rate that an attack achieved.

    Attributes:
        false_positive_rate: The rate at which both are evaluated.
        allowed: The bound.
        reached: The achieved true-positive rate.
    """

    false_positive_rate: float
    allowed: float
    reached: Estimate

    @property
    def broken(self) -> bool:
        """Whether the attack significantly exceeds the bound."""
        return self.reached.low > self.allowed


def confidences(margins: ArrayLike, labels: ArrayLike) -> Matrix:
    """Return the log-odds of each row's true label from `margins` and `labels`. As a score, this is the loss attack."""
    return np.where(np.asarray(labels, dtype=bool), 1.0, -1.0) * np.asarray(margins, dtype=np.float64)


def reference_design(models: int, rows: int, rng: np.random.Generator) -> Flags:
    """Assign rows to reference models, so that every row is in exactly half of them.

    Args:
        models: The number of reference models, which must be even.
        rows: The number of rows.
        rng: The source of randomness.

    Returns:
        Whether each model trains on each row, shape [models, rows].
    """
    if require_count("models", models, minimum=2) % 2:
        raise ValueError(f"models is {models}. Reference models come in pairs, so give an even number.")
    halves = rng.random((models // 2, rows)) < 0.5
    return np.concatenate([halves, ~halves])


@implements("SHP-17")
def lira(target: ArrayLike, references: ArrayLike, held: ArrayLike) -> Vector:
    """Run online LiRA (Carlini et al. 2022), with each side's variance shared between rows.

    Args:
        target: The attacked model's confidence for each row.
        references: The reference models' confidences, shape [models, rows].
        held: Whether each reference model trained on each row, in the same shape.

    Returns:
        One score per row, higher for likelier members.

    Raises:
        ValueError: The shapes differ, or a row is in all reference models or in none.
    """
    observed, reference_confidences, is_member = _require_references(target, references, held)
    densities = []
    for side in (is_member, ~is_member):
        values = np.where(side, reference_confidences, np.nan)
        centers = np.nanmedian(values, axis=0)
        models = side.sum(axis=0).mean()
        # A fresh model lies farther from a centre than those that set it. One model shows only the spread over rows.
        variance = np.nanmean((values - centers) ** 2) * (models + 1) / (models - 1) if models > 1 else centers.var()
        densities.append(stats.norm.logpdf(observed, centers, max(np.sqrt(variance), 1e-9)))
    return np.asarray(densities[0] - densities[1])


@implements("SHP-18")
def rmia(target: ArrayLike, references: ArrayLike, held: ArrayLike) -> Vector:
    """Run online RMIA (Zarifzadeh et al. 2024) at γ = 1, with the attacked rows as their own population.

    Args:
        target: The attacked model's confidence for each row.
        references: The reference models' confidences, shape [models, rows].
        held: Whether each reference model trained on each row, in the same shape.

    Returns:
        One score per row, higher for likelier members.

    Raises:
        ValueError: The shapes differ, or a row is in all reference models or in none.
    """
    observed, reference_confidences, is_member = _require_references(target, references, held)
    weights = np.where(is_member, 0.5 / is_member.sum(axis=0), 0.5 / (~is_member).sum(axis=0))
    ratios = special.log_expit(observed) - special.logsumexp(
        special.log_expit(reference_confidences), b=weights, axis=0
    )
    return np.asarray(np.searchsorted(np.sort(ratios), ratios) / len(ratios))


@implements("SHP-10")
def explanation_attack(
    attributions: Matrix, members: Flags, rng: np.random.Generator, *, labels: Flags | None = None
) -> ExplanationAttack:
    """Train XGBoost on 70% of the explanations to identify members, and test it on the rest.

    It needs the `trees` extra.

    Args:
        attributions: One explanation per row.
        members: Whether each row was in the training set.
        rng: Draws the split and the bootstrap resamples.
        labels: Each row's class. If given, the attacker also uses it and the row's margin, unlike the paper's attacker.
    """
    import xgboost
    from sklearn.model_selection import train_test_split

    members = _require_members(members, len(attributions), min_count=4)
    features = reference.build_attack_features(attributions)
    if labels is not None:
        features = np.column_stack([features, labels, confidences(attributions.sum(axis=1), labels)])
    train, test = train_test_split(
        np.arange(len(features)), test_size=0.3, stratify=members, random_state=int(rng.integers(2**31))
    )
    options = {"objective": "binary:logistic", "max_depth": 6, "learning_rate": 0.1}
    scores = xgboost.train(options, xgboost.DMatrix(features[train], members[train]), 200).inplace_predict(
        features[test]
    )
    correct_count = int(((scores > 0.5) == members[test]).sum())
    accuracy = Estimate(
        correct_count / len(test), *compute_clopper_pearson(correct_count, len(test), 0.025), 0.95, "Clopper-Pearson"
    )
    return ExplanationAttack(
        accuracy, reference.compute_leakage(accuracy.value), power(scores, members[test], rng), len(test)
    )


def power(scores: ArrayLike, members: ArrayLike, rng: Seed = None) -> AttackPower:
    """Measure an attack's AUC and true-positive rates, with 95% intervals.

    Args:
        scores: The attack's score for each row.
        members: Whether each row was in the training set.
        rng: A seed or a generator for the bootstrap.
    """
    values = require_finite_vector(scores, "scores")
    flags = _require_members(members, len(values))
    auc = evaluate(stats.rankdata(values) / len(values), flags, alert_budgets=(), resamples=200, rng=rng).auc
    return AttackPower(auc, {rate: tpr_at(values, flags, false_positive_rate=rate) for rate in FALSE_POSITIVE_RATES})


@implements("SHP-19")
def tpr_at(scores: ArrayLike, members: ArrayLike, *, false_positive_rate: float, confidence: float = 0.95) -> Estimate:
    """Estimate the true-positive rate at a false-positive rate. The interval includes the threshold's sampling error.

    Rows tied at the threshold are flagged in the fraction that attains the rate. The interval holds for any fraction.

    Args:
        scores: The attack's score for each row.
        members: Whether each row was in the training set.
        false_positive_rate: A rate in (0, 1).
        confidence: The interval's confidence level.

    >>> tpr_at([9, 8, 1, 5, 4, 3, 2], [1, 1, 1, 0, 0, 0, 0], false_positive_rate=0.25).value
    0.6666666666666666
    """
    if not 0 < false_positive_rate < 1:
        raise ValueError(f"false_positive_rate is {false_positive_rate}. Give a rate between 0 and 1, such as 0.01.")
    values = require_finite_vector(scores, "scores")
    flags = _require_members(members, len(values))
    member_scores, nonmember_scores, nonmember_count = values[flags], values[~flags], int((~flags).sum())
    thresholds = np.concatenate([[np.inf], np.sort(nonmember_scores)[::-1], [-np.inf]])  # the k-th highest is at k
    error = compute_tail_probability(confidence) / 2  # each end can fail through its threshold or through its count
    strict, lenient = (
        int(stats.binom.ppf(level, nonmember_count, false_positive_rate)) for level in (error, 1 - error)
    )
    threshold = thresholds[min(int(false_positive_rate * nonmember_count + 1e-9) + 1, nonmember_count)]
    tie_fraction = (
        max(0.0, false_positive_rate * nonmember_count - (nonmember_scores > threshold).sum())
        / (nonmember_scores == threshold).sum()
    )
    value = float((member_scores > threshold).mean() + tie_fraction * (member_scores == threshold).mean())
    min_count, max_count = (
        int((member_scores > thresholds[strict]).sum()),
        int((member_scores >= thresholds[lenient + 1]).sum()),
    )
    low, high = (
        compute_clopper_pearson(min_count, len(member_scores), error)[0],
        compute_clopper_pearson(max_count, len(member_scores), error)[1],
    )
    return Estimate(value, low, high, confidence, "order statistics")


@implements("SHP-20")
def ceilings(
    attacks: Sequence[Vector], members: Flags, events: Iterable[Event], *, false_alarm_rate: float
) -> list[TprBound]:
    """Compare the best attack with a guarantee's bound, at each of `FALSE_POSITIVE_RATES`.

    Args:
        attacks: Each attack's scores.
        members: Whether each row was in the training set.
        events: The privacy events that define the guarantee.
        false_alarm_rate: The probability that any bound is reported as exceeded although the guarantee holds.
    """
    event_list, confidence = tuple(events), 1 - 2 * false_alarm_rate / (len(attacks) * len(FALSE_POSITIVE_RATES))
    bounds = []
    for rate in FALSE_POSITIVE_RATES:
        estimates = (tpr_at(scores, members, false_positive_rate=rate, confidence=confidence) for scores in attacks)
        best = max(estimates, key=lambda estimate: (estimate.low, estimate.value))
        bounds.append(TprBound(rate, best_attack_tpr(event_list, false_positive_rate=rate), best))
    return bounds


def _require_members(members: ArrayLike, rows: int, min_count: int = 1) -> Flags:
    values = require_finite_vector(members, "members", length=rows)
    if not np.isin(values, (0, 1)).all() or not min_count <= values.sum() <= rows - min_count:
        raise ValueError(f"members must flag each row with 0 or 1, and hold at least {min_count} of each")
    return np.asarray(values == 1)


def _require_references(target: ArrayLike, references: ArrayLike, held: ArrayLike) -> tuple[Vector, Matrix, Flags]:
    observed = require_finite_vector(target, "target")
    reference_confidences, is_member = np.asarray(references, dtype=np.float64), np.asarray(held, dtype=bool)
    if (
        reference_confidences.shape != is_member.shape
        or reference_confidences.shape[1:] != observed.shape
        or not np.isfinite(reference_confidences).all()
    ):
        raise ValueError(f"references and held must both be finite, with the shape [models, {len(observed)}]")
    if len(one_sided_rows := np.flatnonzero(is_member.all(axis=0) | ~is_member.any(axis=0))):
        raise ValueError(
            f"row {one_sided_rows[0]} needs a reference model with it and one without. Use reference_design."
        )
    return observed, reference_confidences, is_member
