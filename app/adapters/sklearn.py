"""A differentially private classifier for scikit-learn, whose every fit is charged to a ledger."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from dpxfin.accounting.queries import PrivacyBudget
from dpxfin.accounting.queries.runs import GaussianRun
from dpxfin.adapters.logistic import fit_logistic, list_release_weights
from dpxfin.mechanisms.arguments import require_count, require_real_array
from dpxfin.spec.arrays import Matrix, Vector

__all__ = ["EXPECTED_FAILED_CHECKS", "PrivacyBudget", "PrivateLogisticRegression"]

MAX_FEATURE_COUNT = 2_000
MAX_STEP_COUNT = 100_000
_CLASS_SELECTION_WEIGHT = 0.1

# For `expected_failed_checks` of scikit-learn's `check_estimator`: the checks that contradict privacy, since two fits
# with the same noise would reveal the difference between their tables.
EXPECTED_FAILED_CHECKS = {
    "check_fit_idempotent": "It requires a second fit to give the same predictions, but each fit draws fresh noise.",
    "check_supervised_y_2d": "It requires equal predictions from a fit on y and a fit on y as a column.",
    "check_classifier_data_not_an_array": "It requires equal predictions from a fit on an array and on an array-like.",
    "check_pipeline_consistency": "It requires equal scores from a fit inside a pipeline and a fit outside it.",
}


class PrivateLogisticRegression(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Binary or multinomial logistic regression that is (ε, δ)-DP for adding or removing one row.

    It has no `random_state`, since noise from a seed guarantees nothing. The number and names of the features
    and the type of the labels are public. The number of rows is not.

    Args:
        bounds: The features' (lower, upper) limits, each a number or one for each feature. They must not be derived
            from the rows. Values are clipped to them, in prediction too.
        budget: The budget that each `fit` charges. A clone, in this process or another, charges the same ledger.
        epsilon: The ε of one fit.
        delta: The δ of one fit.
        classes: The labels, if they are public. By default a part of ε and δ is spent on finding them, and a label
            with too few rows is left out: about 100 rows at ε = 1.
        step_count: The number of gradient steps.

    Attributes:
        classes_: The sorted labels.
        coef_: The coefficients, shape [1, feature_count] for two classes, and otherwise [class_count, feature_count].
        intercept_: One intercept for each row of `coef_`.
        bounds_: The lower and the upper limit of each feature.
        reservation_: The fit as the ledger records it.

    >>> budget = PrivacyBudget("table.jsonl", epsilon=2.0, delta=1e-6)
    >>> features = np.random.default_rng(0).uniform(-1, 1, size=(5000, 2))
    >>> model = PrivateLogisticRegression(bounds=(-1, 1), budget=budget).fit(features, features[:, 0] > 0)
    >>> model.predict([[0.9, 0.0], [-0.9, 0.0]])
    array([ True, False])
    """

    def __init__(
        self,
        *,
        bounds: tuple[ArrayLike, ArrayLike],
        budget: PrivacyBudget,
        epsilon: float = 1.0,
        delta: float = 1e-8,
        classes: ArrayLike | None = None,
        step_count: int = 30,
    ) -> None:
        self.bounds, self.budget, self.epsilon, self.delta = bounds, budget, epsilon, delta
        self.classes, self.step_count = classes, step_count

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Charge the budget, and fit the model.

        Args:
            X: Finite features, shape [row_count, feature_count], with at most 2,000 features.
            y: The labels, shape [row_count].

        Returns:
            The estimator.

        Raises:
            BudgetExceeded: If the fit does not fit the budget. Nothing is charged.
            ValueError: If an argument is invalid, in which case nothing is charged, or if `classes` is None and fewer
                than two labels have enough rows.
        """
        self.__dict__.pop("coef_", None)  # a failed fit must not leave the earlier coefficients with new feature names
        features, labels = validate_data(self, X, y, dtype=np.float64)
        if self.classes is None:
            _require_one_label_type(y)
        check_classification_targets(labels)
        if features.shape[1] > MAX_FEATURE_COUNT:
            raise ValueError(f"X has {features.shape[1]:,} features, and the limit is {MAX_FEATURE_COUNT:,}")
        if require_count("step_count", self.step_count) > MAX_STEP_COUNT:
            raise ValueError(f"step_count must be at most {MAX_STEP_COUNT:,}, got {self.step_count:,}")
        lower, upper = _parse_bounds(self.bounds, features.shape[1])
        classes = None if self.classes is None else _parse_classes(self.classes, labels)

        weights = [_CLASS_SELECTION_WEIGHT] * (classes is None) + list_release_weights(self.step_count)
        run = GaussianRun(
            weights, epsilon=self.epsilon, delta=self.delta, budget=self.budget, selects_keys=classes is None
        )
        if classes is None:
            classes = _select_classes(run, labels, self.epsilon)
        targets = (labels[:, None] == classes).astype(np.float64)
        targets[~targets.any(axis=1)] = np.nan
        centre, half_width = lower / 2 + upper / 2, upper / 2 - lower / 2
        scaled = (features.clip(lower, upper) - centre) / half_width
        coefficients, intercepts = fit_logistic(
            run, scaled, targets[:, 1:] if len(classes) == 2 else targets, self.step_count
        )
        self.classes_, self.bounds_, self.reservation_ = classes, (lower, upper), run.reservation
        self.coef_ = coefficients / half_width
        self.intercept_ = intercepts - self.coef_ @ centre
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def decision_function(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the logits of `X`: shape [row_count] for two classes, and otherwise [row_count, class_count]."""
        check_is_fitted(self)
        features = validate_data(self, X, dtype=np.float64, reset=False)
        logits: Matrix = features.clip(*self.bounds_) @ self.coef_.T + self.intercept_
        return logits[:, 0] if len(self.coef_) == 1 else logits

    def predict_proba(self, X: ArrayLike) -> Matrix:
        """Return each class's probability for each row of `X`, shape [row_count, class_count]."""
        logits = self.decision_function(X)
        probabilities: Matrix = expit(np.column_stack([-logits, logits])) if logits.ndim == 1 else softmax(logits, 1)
        return probabilities

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the most probable label for each row of `X`."""
        logits = self.decision_function(X)
        labels: NDArray[Any] = self.classes_[
            (logits > 0).astype(np.intp) if logits.ndim == 1 else logits.argmax(axis=1)
        ]
        return labels


def _parse_bounds(bounds: tuple[ArrayLike, ArrayLike], feature_count: int) -> tuple[Vector, Vector]:
    try:
        lower, upper = (np.broadcast_to(require_real_array("bounds", bound), feature_count).copy() for bound in bounds)
    except (TypeError, ValueError):
        raise ValueError(
            f"bounds must be (lower, upper), each a number or one for each of the {feature_count} feature(s) of X"
        ) from None
    with np.errstate(all="ignore"):
        is_valid = np.isfinite(upper - lower) & (upper - lower > 1e-100)
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise ValueError(
            f"bounds must be finite, with lower < upper, got ({lower[index]:g}, {upper[index]:g}) for feature {index}"
        )
    return lower, upper


def _parse_classes(classes: ArrayLike, labels: NDArray[Any]) -> NDArray[Any]:
    if np.ndim(classes) != 1 or len(distinct := np.unique(np.asarray(classes))) < 2:
        raise ValueError(f"classes must list two or more labels, such as [0, 1], got {classes!r}")
    if not set(labels.tolist()) <= set(distinct.tolist()):
        raise ValueError(f"y has a label that is not in classes = {distinct.tolist()}: add it, or remove those rows")
    return distinct


def _require_one_label_type(labels: ArrayLike) -> None:
    """One label of another type would convert all of them, which `classes_` would show."""
    if getattr(getattr(labels, "dtype", None), "kind", "O") != "O":
        return
    if len(types := set(map(type, np.asarray(labels, dtype=object).ravel()))) > 1:
        names = ", ".join(sorted(label_type.__name__ for label_type in types))
        raise ValueError(f"y mixes labels of the types {names}: convert them to one type, or declare classes")


def _select_classes(run: GaussianRun, labels: NDArray[Any], epsilon: float) -> NDArray[Any]:
    labels = labels + 0 if labels.dtype.kind == "f" else labels  # turns -0.0, which equals 0.0 as a key, into 0.0
    selected = sorted(run.select_keys(labels.tolist()))
    if len(selected) < 2:
        raise ValueError(
            f"at most one class of y has enough samples to be found privately at epsilon = {epsilon:g}, and this fit "
            "was charged. Declare the labels, as in classes=[0, 1]."
        )
    # The width of a string type is that of the longest label, which may not have been selected.
    return np.array(selected, dtype=None if labels.dtype.kind in "US" else labels.dtype)
