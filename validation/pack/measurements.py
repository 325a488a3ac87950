"""What the pack measures on a sample of the bank's rows: a challenger, stability and attributions."""

from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from dpxfin.datasets.customers import select_sides
from dpxfin.datasets.row_keys import MISSING_DAY
from dpxfin.models.detector import Detector
from dpxfin.models.explanations.shapley import create_explainer
from dpxfin.models.personalization.boosting import BoostedTrees
from dpxfin.spec.arrays import Vector
from dpxfin.validation.explanation_reports import ExplainedRow
from dpxfin.validation.monitoring import Monitoring, compare_with_baseline, make_baseline
from dpxfin.validation.pack.sampling import LabelledSample
from dpxfin.validation.statistics import Detection, DetectionMetrics, compare, evaluate

FOLD_COUNT = 5
MIN_CLASS_UNIT_COUNT = 20
MIN_PERIOD_ROW_COUNT = 30
ALERT_BUDGET, MAX_PSI, MAX_RECALL_DROP = 0.01, 0.25, 0.05  # the defaults of `monitor`
_EXPLAINED_ROW_COUNT, _CHARTED_ROW_COUNT = 1_000, 3


@dataclass(frozen=True)
class NotMeasured:
    """Stands for a measurement that could not be made, with the `reason`."""

    reason: str


@dataclass(frozen=True)
class ChallengerComparison:
    """The release beside boosted trees that were fitted to this bank's rows without privacy.

    Attributes:
        release: The release's metrics on the sample.
        challenger: The challenger's, with each row scored by trees that saw no row of its unit.
        difference: The release's metrics minus the challenger's, with paired intervals.
    """

    release: Detection
    challenger: Detection
    difference: DetectionMetrics


@dataclass(frozen=True)
class Stability:
    """The later part of a table against its earlier part.

    Attributes:
        split: A sentence that says how the table was divided.
        monitoring: The comparison, as `monitor` makes it.
    """

    split: str
    monitoring: Monitoring


@dataclass(frozen=True)
class Attributions:
    """Shapley values of the release's margins.

    Attributes:
        row_count: The size of the uniform sample that gives `importance`.
        is_exact: Whether the values are exact, or estimated from a sample of coalitions.
        base: The margin at the background.
        importance: Each input's mean absolute attribution, in the order of the model's inputs.
        top_rows: The highest-scoring sampled rows.
    """

    row_count: int
    is_exact: bool
    base: float
    importance: Vector
    top_rows: tuple[ExplainedRow, ...]


def compare_with_challenger(sample: LabelledSample) -> ChallengerComparison | NotMeasured:
    """Fit the challenger by cross-validation over the units of `sample`, and compare the release with it."""
    if find_spec("xgboost") is None:
        return NotMeasured("The challenger needs XGBoost: in the project's directory, run pip install '.[trees]'.")
    folds = sample.units % FOLD_COUNT
    for name, is_member in (("positive", sample.labels), ("negative", ~sample.labels)):
        if len(np.unique(sample.units[is_member])) < MIN_CLASS_UNIT_COUNT or np.ptp(folds[is_member]) == 0:
            return NotMeasured(
                f"The challenger needs {name} rows of at least {MIN_CLASS_UNIT_COUNT} customers or rows."
            )
    # Both sides of a payment form one row, so the challenger reads all that the release does.
    values, margins = sample.values.reshape(len(folds), -1), np.zeros(len(folds))
    for fold in np.unique(folds):
        trees = BoostedTrees.fit(values, sample.labels, np.flatnonzero(folds != fold))
        margins[folds == fold] = trees.compute_margins(values[folds == fold])
    scores = expit(margins + np.log(sample.weights[sample.labels][0] / sample.weights[~sample.labels][0]))
    difference = compare(sample.scores, scores, sample.labels, weights=sample.weights, clusters=sample.units, rng=0)
    return ChallengerComparison(_evaluate_scores(sample, sample.scores), _evaluate_scores(sample, scores), difference)


def measure_stability(detector: Detector, sample: LabelledSample) -> Stability | NotMeasured:
    """Compare the later half of `sample` with its earlier half, in the inputs and the scores of `detector`."""
    if (is_dated := sample.days != MISSING_DAY).any():
        sample = sample.select_rows(is_dated)
    uniform = sample.draw_uniform()
    days, day_counts = np.unique(uniform.days, return_counts=True)
    if len(days) > 1:
        first_day = days[1 + np.abs(day_counts.cumsum()[:-1] - day_counts.sum() / 2).argmin()]
        is_later = sample.days >= first_day
        split = f"The rows from {np.datetime64(int(first_day), 'D')} on are compared with the earlier ones."
    else:
        is_later = sample.row_numbers > np.median(uniform.row_numbers)
        split = "The rows do not have two known dates, so the second half of the file is compared with the first."
    if min(is_later.sum(), (~is_later).sum()) < MIN_PERIOD_ROW_COUNT:
        return NotMeasured(f"Stability needs two periods of at least {MIN_PERIOD_ROW_COUNT} rows each.")
    periods = [sample.select_rows(is_member) for is_member in (~is_later, is_later)]
    earlier, later = (period.draw_uniform().values.reshape(-1, len(detector.inputs)) for period in periods)
    earlier_detection, later_detection = (
        _evaluate_scores(period, period.scores) if 0 < period.labels.mean() < 1 else None for period in periods
    )
    baseline = make_baseline(detector.inputs, earlier, detector.compute_scores(earlier), earlier_detection)
    columns = [detector.compute_scores(later), *later.T]
    monitoring = compare_with_baseline(
        baseline,
        [profile.count(column) for profile, column in zip(baseline.profiles, columns, strict=True)],
        later_detection,
        budget=ALERT_BUDGET,
        max_psi=MAX_PSI,
        max_recall_drop=MAX_RECALL_DROP,
        side_count=sample.values.shape[1],
    )
    return Stability(split, monitoring)


def measure_attributions(detector: Detector, sample: LabelledSample) -> Attributions:
    """Explain `detector` on up to 1,000 uniformly drawn rows of `sample`, and on its highest scores."""
    explainer, uniform = create_explainer(detector), sample.draw_uniform()

    def select_scored_sides(rows: LabelledSample) -> NDArray[np.float32]:
        values = rows.values.reshape(-1, len(detector.inputs))
        return values[select_sides(detector.schema, detector.compute_margins(values))]

    drawn = uniform.select_rows(np.random.default_rng(0).permutation(len(uniform.scores))[:_EXPLAINED_ROW_COUNT])
    importance = np.abs(explainer.compute_attributions(select_scored_sides(drawn))).mean(axis=0)
    top = sample.select_rows(np.argsort(-sample.scores, kind="stable")[:_CHARTED_ROW_COUNT])
    top_values = select_scored_sides(top)
    top_rows = tuple(
        ExplainedRow(int(number), explainer.base + attributions.sum(), values.astype(np.float64), attributions)
        for number, values, attributions in zip(
            top.row_numbers, top_values, explainer.compute_attributions(top_values), strict=True
        )
    )
    return Attributions(len(drawn.scores), explainer.exact, explainer.base, importance, top_rows)


def _evaluate_scores(sample: LabelledSample, scores: Vector) -> Detection:
    return evaluate(scores, sample.labels, weights=sample.weights, clusters=sample.units, rng=0)
