"""The explainer that every model family provides."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpxfin.spec import implements


@implements("EXP-1")
@dataclass(frozen=True)
class Explainer:
    """Computes Shapley values from the released model and encoding only, so it costs no privacy budget.

    Attributes:
        base: The margin at the background.
        compute_attributions: Maps raw features, shape [row_count, input_count], to attributions of that shape.
            A row's
            attributions sum to its margin minus `base`. Not even their rounding depends on the other rows, which the
            sensitivity of a cohort's sum relies on.
        exact: Whether the attributions are exact Shapley values, as opposed to estimates from sampled coalitions.
    """

    base: float
    compute_attributions: Callable[[NDArray[np.float32]], NDArray[np.float64]]
    exact: bool
