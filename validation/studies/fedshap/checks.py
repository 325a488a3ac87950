"""The study's checks: the attributions are correct, the attack has power, and the private models resist it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dpxfin.accounting import Event
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector
from dpxfin.validation.attacks import membership
from dpxfin.validation.attacks.membership import AttackPower, TprBound
from dpxfin.validation.checks.result import Check, Verdict
from dpxfin.validation.notices import NO_GUARANTEE
from dpxfin.validation.studies.fedshap.comparison import ArchitectureComparison, ArchitectureResult
from dpxfin.validation.studies.fedshap.condition import ExperimentalCondition, ReferenceModels, Trainer
from dpxfin.validation.studies.fedshap.forests import predict_margins
from dpxfin.validation.studies.fedshap.settings import FALSE_ALARM_RATE, PRIVATE_MODELS
from dpxfin.validation.studies.fedshap.treeshap import compute_tree_shap

OVERFITTED = "Overfitted XGBoost"
# Column subsampling keeps the model's confidence low on rows outside its training set.
_OVERFITTED_PARAMETERS = {"n_estimators": 60, "colsample_bynode": 0.1}
_LIBRARY_ROW_COUNT = 20
_TOLERANCE = 1e-3  # XGBoost accumulates up to 1,500 trees in float32


@dataclass(frozen=True)
class RandomLabelAudit:
    """The results of attacks on a model that was trained on random labels.

    Attributes:
        epsilon: The model's true ε, or None for no guarantee.
        lira: The power of LiRA.
        ceilings: The attacks' true-positive rates against the bounds. The overfitted model has no guarantee, so it is
            compared with a private model's bounds.
        twin: The same for the control, which is the model without its training noise.
    """

    epsilon: float | None
    lira: AttackPower
    ceilings: list[TprBound]
    twin: list[TprBound] = field(default_factory=list)


@implements("SHP-20")
def audit_random_labels(condition: ExperimentalCondition) -> dict[str, RandomLabelAudit]:
    """Attack models trained on random labels, which can be predicted only by memorization.

    Args:
        condition: Supplies the rows. Each row's label and membership are independent Bernoulli(0.5) samples.

    Returns:
        The audits of the overfitted model and of each private model, by name.
    """
    # A small table has too few attacked rows, so the remaining rows are added.
    unattacked = np.setdiff1d(np.arange(len(condition.table)), condition.attacked_indices)
    indices = np.concatenate([condition.attacked_indices, unattacked])[: 2 * condition.max_attacked_members]
    labels, is_member = condition.create_rng("canaries").random((2, len(indices))) < 0.5
    table = replace(condition.table.select(indices), labels=labels)
    relabelled = replace(condition, table=table)
    design_rng = condition.create_rng("canary references")
    masks = membership.reference_design(condition.sizes.reference_models, len(table), design_rng)

    def attack_model(margins: Vector, trainer: Trainer, events: Sequence[Event]) -> RandomLabelAudit:
        confidences = membership.confidences([trainer(np.flatnonzero(mask)) for mask in masks], labels)
        scores = ReferenceModels(confidences, masks).run_attacks(membership.confidences(margins, labels))
        bounds = membership.ceilings([*scores.values()], is_member, events, false_alarm_rate=FALSE_ALARM_RATE)
        lira = membership.power(scores["LiRA"], is_member, condition.create_rng("bootstrap"))
        return RandomLabelAudit(None, lira, bounds)

    train = np.flatnonzero(is_member)
    audits: dict[str, RandomLabelAudit] = {}
    events: Sequence[Event] = ()
    for name, model in PRIVATE_MODELS.items():
        outcome = relabelled.train_private_model(model, train)
        events = outcome.plan.list_events()
        audit = attack_model(
            outcome.detector.compute_margins(table.values), relabelled.create_private_trainer(model), events
        )
        control_trainer = relabelled.create_private_trainer(model, noiseless=True)
        control_audit = attack_model(control_trainer(train), control_trainer, events)
        audits[name] = replace(audit, epsilon=outcome.plan.compute_epsilon(), twin=control_audit.ceilings)
    trainer = relabelled.create_xgboost_trainer({**condition.sizes.bank_hyperparameters, **_OVERFITTED_PARAMETERS})
    return {OVERFITTED: attack_model(trainer(train), trainer, events), **audits}


def check_audits(audits: Mapping[str, RandomLabelAudit], comparison: ArchitectureComparison) -> list[Check]:
    """Check that the attack has power, and that it exceeds no bound of a private model.

    Args:
        audits: The attacks on random labels.
        comparison: The attacks on real rows.

    Returns:
        The check of the attack, then two checks for each private model.
    """
    checks = [_check_attack_power(audits[OVERFITTED])]
    for name in PRIVATE_MODELS:
        checks.append(check_tpr_bound(name, "real rows", comparison.architectures[name]))
        checks.append(check_tpr_bound(name, "random labels", audits[name]))
    return checks


@implements("SHP-20")
def check_tpr_bound(name: str, data_name: str, result: RandomLabelAudit | ArchitectureResult) -> Check:
    """Check that no attack's true-positive rate exceeds the bound that a private model's guarantee implies.

    Args:
        name: A key of `PRIVATE_MODELS`.
        data_name: "real rows" or "random labels".
        result: The attacks on the model and on its noiseless control.

    Returns:
        A check that fails if the model exceeds a bound, and is inconclusive if the control exceeds none either.
    """
    control_exceeds = _count_exceeded(result.twin) > 0
    verdict: Verdict = "fail" if _count_exceeded(result.ceilings) else "pass" if control_exceeds else "inconclusive"
    control_finding = "exceeds no bound, so these attacks are too weak to tell whether noise was added"
    if control_exceeds:
        control_finding = "exceeds a bound"
    return Check(
        f"fedshap.ceiling.{PRIVATE_MODELS[name]}.{data_name.replace(' ', '-')}",
        f"{name} stays within its bound on {data_name}",
        verdict,
        f"True ε {result.epsilon:.2f}. {_describe_bounds(result.ceilings)} The noiseless control ({NO_GUARANTEE}) has "
        f"a TPR of {result.twin[-1].reached:.1%} and {control_finding}.",
        "No lower confidence limit on the TPR of the loss attack, LiRA or RMIA may exceed the bound for the plan's "
        "events. On the same model without its training noise, one must.",
        ("SHP-20", "ACC-14"),
        false_alarm_rate=FALSE_ALARM_RATE,
    )


def check_federated_model(condition: ExperimentalCondition) -> list[Check]:
    """Check the merged model of `condition` against the banks', and its attributions against its margin and XGBoost."""
    forest, rows = condition.federated_forest, condition.rows[condition.attacked_indices]
    margins, attributions = predict_margins(forest.booster, rows), condition.federated_attributions
    mean_margins = np.mean([predict_margins(bank.booster, rows) for bank in condition.bank_forests], axis=0)
    tree_count = forest.booster.num_boosted_rounds()
    has_all_trees = tree_count == sum(len(bank.trees) for bank in condition.bank_forests)
    base_value = compute_tree_shap(forest, rows[:1])[1]
    library_attributions = forest.predict_contributions(rows[:_LIBRARY_ROW_COUNT])[:, :-1]

    def check_errors(name: str, title: str, formula_id: str, errors: Vector) -> Check:
        max_error = float(np.abs(errors).max())
        return Check(
            f"fedshap.{name}",
            title,
            "pass" if max_error <= _TOLERANCE and has_all_trees else "fail",
            f"The largest absolute difference over {len(errors):,} rows is {max_error:.1e}.",
            f"Differences in log-odds may not exceed {_TOLERANCE:g}.",
            (formula_id,),
            {"largest": max_error},
        )

    merge_title = f"The merged model's {tree_count:,} trees give the banks' mean margin"
    library_errors = attributions[:_LIBRARY_ROW_COUNT] - library_attributions
    return [
        check_errors("merge", merge_title, "SHP-4", margins - mean_margins),
        check_errors("sum", "Attributions sum to the margin", "SHP-5", attributions.sum(axis=1) + base_value - margins),
        check_errors("library", "Attributions equal XGBoost's", "SHP-5", library_errors),
    ]


def _check_attack_power(audit: RandomLabelAudit) -> Check:
    has_power = _count_exceeded(audit.ceilings) > 0
    remedy = "" if has_power else " The attack is too weak to test a guarantee. Use more rows, or more varied rows."
    return Check(
        "fedshap.attack",
        "The attack succeeds on an overfitted model",
        "pass" if has_power else "fail",
        f"LiRA's AUC is {audit.lira.auc} ({NO_GUARANTEE}). {_describe_bounds(audit.ceilings)}{remedy}",
        "The attack on randomly labelled rows must exceed a bound that applies to the private models.",
        ("SHP-17", "SHP-20"),
    )


def _count_exceeded(bounds: Sequence[TprBound]) -> int:
    return sum(bound.broken for bound in bounds)


def _describe_bounds(bounds: Sequence[TprBound]) -> str:
    bound = bounds[-1]
    return (
        f"Attacks exceed {_count_exceeded(bounds)} of {len(bounds)} bounds. At a false-positive rate of "
        f"{bound.false_positive_rate:.0%}, the highest TPR is {bound.reached:.1%} and the bound is {bound.allowed:.1%}."
    )
