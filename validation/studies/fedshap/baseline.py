"""The centralised baseline, which Optuna tunes to overfit, and the paper's cross-validation."""

from dataclasses import dataclass

import numpy as np
import optuna
from sklearn.model_selection import StratifiedKFold

from dpxfin import reference
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices
from dpxfin.validation.statistics import auc, auprc
from dpxfin.validation.studies.fedshap.condition import ExperimentalCondition
from dpxfin.validation.studies.fedshap.forests import BoosterParameters
from dpxfin.validation.studies.fedshap.settings import FOLD_COUNT, PAPER_FOLD_AUPRCS

_INTEGER_RANGES = {"max_depth": (2, 8), "n_estimators": (50, 400)}
_FLOAT_RANGES = {
    "learning_rate": (0.05, 0.5),
    "subsample": (0.2, 0.9),
    "colsample_bytree": (0.2, 0.9),
    "reg_lambda": (0.0, 2.0),
    "reg_alpha": (0.0, 1.0),
}


@dataclass(frozen=True)
class BaselineCalibration:
    """The best trial of the hyperparameter search.

    Attributes:
        parameters: Its XGBoost hyperparameters.
        train_auc: Its AUC on the training rows.
        test_auc: Its AUC on the test rows.
    """

    parameters: dict[str, float]
    train_auc: float
    test_auc: float


@implements("SHP-3")
def calibrate_baseline(condition: ExperimentalCondition) -> BaselineCalibration:
    """Search the paper's ranges for the model on `condition` whose AUCs are closest to the paper's targets."""

    def evaluate_trial(trial: optuna.Trial) -> float:
        parameters: dict[str, float] = {
            **{name: trial.suggest_int(name, *limits) for name, limits in _INTEGER_RANGES.items()},
            **{name: trial.suggest_float(name, *limits) for name, limits in _FLOAT_RANGES.items()},
        }
        margins = condition.create_xgboost_trainer(parameters)(condition.split.train)
        train_auc, test_auc = (auc(margins[indices], condition.labels[indices]) for indices in condition.split)
        trial.set_user_attr("aucs", (train_auc, test_auc))
        return reference.compute_calibration_loss(train_auc=train_auc, test_auc=test_auc)

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        search = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=condition.derive_integer_seed()))
        search.optimize(evaluate_trial, n_trials=condition.sizes.trials)
    finally:
        optuna.logging.set_verbosity(verbosity)
    return BaselineCalibration(search.best_params, *search.best_trial.user_attrs["aucs"])


def cross_validate_models(condition: ExperimentalCondition, parameters: BoosterParameters) -> dict[str, list[float]]:
    """Cross-validate the centralised model and each bank's model on the training rows.

    Args:
        condition: The sample and its partition.
        parameters: The centralised model's hyperparameters.

    Returns:
        The AUPRC of each stratified fold, under the keys of `PAPER_FOLD_AUPRCS`.
    """
    training_auprcs, validation_auprcs = _cross_validate(condition, parameters, condition.split.train)
    bank_auprcs = []
    for shard in condition.partition_by_bank(condition.split.train):
        bank_auprcs += _cross_validate(condition, condition.sizes.bank_hyperparameters, shard)[1]
    return dict(zip(PAPER_FOLD_AUPRCS, [training_auprcs, validation_auprcs, bank_auprcs], strict=True))


def _cross_validate(
    condition: ExperimentalCondition, parameters: BoosterParameters, indices: Indices
) -> tuple[list[float], list[float]]:
    """Return each fold's training AUPRC, and each fold's validation AUPRC, over the rows at `indices`."""
    splitter = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=condition.derive_integer_seed("folds"))
    trainer, labels = condition.create_xgboost_trainer(parameters), condition.labels[indices]
    training_auprcs, validation_auprcs = [], []
    for train, validation in splitter.split(np.zeros(len(indices)), labels):
        margins = trainer(indices[train])[indices]
        training_auprcs.append(auprc(margins[train], labels[train]))
        validation_auprcs.append(auprc(margins[validation], labels[validation]))
    return training_auprcs, validation_auprcs
