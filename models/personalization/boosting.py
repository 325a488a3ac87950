"""The bank's boosted trees. Only this module of the package uses XGBoost."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from dpxfin.datasets.features.extraction import MISSING
from dpxfin.spec.arrays import Indices, Matrix, Vector

if TYPE_CHECKING:
    import xgboost

TREE_COUNT = 150
_MIN_NEGATIVE_COUNT = 40_000  # negatives are subsampled to this count, or to the next limit if that is larger
_NEGATIVES_PER_POSITIVE = 20
_BIN_COUNT = 128
# The depth and learning rate, by the minimum number of positives.
_CAPACITIES = ((0, 2, 0.07), (100, 3, 0.07), (1_000, 5, 0.1), (5_000, 7, 0.15))
# A correction splits only where the loss falls clearly, so that a few labels cannot undo the base model.
_CORRECTION_PARAMETERS = {"lambda": 10.0, "gamma": 2.0}
_PARAMETERS = {
    "objective": "binary:logistic",
    "max_delta_step": 2.0,  # without a limit, Newton steps diverge on rare positives
    "min_child_weight": 0.5,
    "lambda": 3.0,
    "colsample_bynode": 0.4,
    "max_bin": _BIN_COUNT,
    "base_score": 0.5,  # a margin of 0, since the caller supplies the initial margins
    "seed": 0,
}


@dataclass(frozen=True)
class BoostedTrees:
    """Trees whose outputs, plus an intercept, are log-odds or a correction to log-odds.

    Attributes:
        booster: The trees. They read raw features in which `MISSING` marks a missing value.
        intercept: The constant that is added to the trees' outputs.
    """

    booster: "xgboost.Booster"
    intercept: float

    @classmethod
    def fit(
        cls, values: NDArray[np.float32], labels: NDArray[np.bool_], rows: Indices, base_margins: Vector | None = None
    ) -> Self:
        """Fit trees to all positives and a subsample of the negatives, and correct for the subsampling.

        Args:
            values: Raw features, shape [row_count, input_count].
            labels: Whether each row is positive.
            rows: The indices of the training rows, among which both classes occur.
            base_margins: Each row's log-odds under another model, which the trees then correct.

        Returns:
            Trees whose margins are log-odds, or the amount to add to `base_margins`.
        """
        import xgboost

        positives, negatives = rows[labels[rows]], rows[~labels[rows]]
        sample_size = min(len(negatives), max(_MIN_NEGATIVE_COUNT, _NEGATIVES_PER_POSITIVE * len(positives)))
        sample = np.sort(np.append(positives, np.random.default_rng(0).choice(negatives, sample_size, replace=False)))
        intercept = float(logit(len(positives) / len(rows))) if base_margins is None else 0.0
        initial_margins = np.full(len(sample), intercept + math.log(len(negatives) / sample_size))
        _, depth, learning_rate = [capacity for capacity in _CAPACITIES if len(positives) >= capacity[0]][-1]
        parameters = _PARAMETERS | {"max_depth": depth, "eta": learning_rate}
        if base_margins is not None:
            initial_margins += base_margins[sample]
            parameters |= _CORRECTION_PARAMETERS
        # Rare positives lie in the tails, which plain quantiles put in one bin, so both classes get equal weight here.
        create_matrix = partial(xgboost.QuantileDMatrix, values[sample], missing=MISSING, max_bin=_BIN_COUNT)
        bins = create_matrix(weight=np.where(labels[sample], sample_size / len(positives), 1.0))
        matrix = create_matrix(labels[sample], base_margin=initial_margins, ref=bins)
        return cls(xgboost.train(parameters, matrix, TREE_COUNT), intercept)

    @classmethod
    def from_bytes(cls, content: bytes, intercept: float) -> Self:
        """Read the trees from the `content` that `to_bytes` returned. Raises `ValueError` if it is damaged."""
        import xgboost

        return cls(xgboost.Booster(model_file=bytearray(content)), intercept)

    def to_bytes(self) -> bytes:
        """Serialize the trees, without the intercept, in XGBoost's JSON model format."""
        return bytes(self.booster.save_raw("json"))

    def compute_margins(self, values: NDArray[np.float32]) -> Vector:
        """Return each row's margin from the raw features `values`, shape [row_count, input_count]."""
        margins = self.booster.inplace_predict(values, predict_type="margin", missing=MISSING)
        return np.asarray(margins, dtype=np.float64) + self.intercept

    def compute_attributions(self, values: NDArray[np.float32]) -> Matrix:
        """Return the TreeSHAP values of `values`, followed by a column with the margin at the background."""
        import xgboost

        attributions = self.booster.predict(xgboost.DMatrix(values, missing=MISSING), pred_contribs=True).astype(float)
        attributions[:, -1] += self.intercept
        return attributions
