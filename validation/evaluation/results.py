"""The results of an evaluation. They are also the content of its results.json."""

from dataclasses import dataclass
from typing import Literal

from dpxfin.validation.statistics import Detection, Estimate


@dataclass(frozen=True)
class ThresholdMetrics:
    """The result of flagging every score at or above a threshold.

    Attributes:
        threshold: The lowest flagged score.
        alerts: The number of flagged rows or customers.
        true_positives: The number of positives among them.
        precision: `true_positives` divided by `alerts`, or None without alerts.
        recall: `true_positives` divided by all positives, or None without positives.
    """

    threshold: float
    alerts: int
    true_positives: int
    precision: Estimate | None
    recall: Estimate | None


@dataclass(frozen=True)
class CalibrationBin:
    """The predicted and the observed rate of positives in one range of scores.

    Attributes:
        min_score: The inclusive lower end of the range, which extends to the next bin's.
        count: The number of rows or customers in the range.
        positives: The number of positives among them.
        mean_score: Their mean score. A calibrated model's lies in the interval of `positive_rate`.
        positive_rate: `positives` divided by `count`.
    """

    min_score: float
    count: int
    positives: int
    mean_score: float
    positive_rate: Estimate


@dataclass(frozen=True)
class Performance:
    """A model's metrics on one set of rows or customers.

    Attributes:
        count: The number of rows or customers.
        positives: The number of positives among them.
        prevalence: `positives` divided by `count`.
        mean_score: The mean score.
        detection: AUC, AUPRC and the metrics at each alert budget, or None unless both classes occur.
        thresholds: The threshold table, from the highest threshold down.
        calibration: The non-empty ranges between the thresholds, from the lowest up.
    """

    count: int
    positives: int
    prevalence: Estimate
    mean_score: float
    detection: Detection | None
    thresholds: tuple[ThresholdMetrics, ...]
    calibration: tuple[CalibrationBin, ...]


@dataclass(frozen=True)
class Breakdown:
    """The metrics of disjoint groups of rows.

    Attributes:
        by: "day", "week", "month" or "year", or the name of the segment column.
        threshold: The one threshold of every group's table. It flags about 1% of all rows, or more in a small table.
        groups: Each group's metrics, by name. Periods are in time order, and segments in descending order of size.
    """

    by: str
    threshold: float
    groups: dict[str, Performance]


@dataclass(frozen=True)
class Evaluation:
    """A model's metrics on one table.

    Attributes:
        notice: States that the result is internal.
        format: The version of results.json.
        model: The model's description.
        model_sha256: The digest that identifies the model.
        data: The table's name.
        unit: "customer", "account" or "row": what `by_customer` groups, and what the intervals treat as independent.
        by_row: The metrics of the rows.
        by_customer: The metrics of the customers or accounts, or None if `unit` is "row". A customer has the highest
            score of its rows, and is positive if any row is.
        by_period: The metrics of the rows over time, or None without a time column.
        by_segment: The metrics of the rows in each segment, or None without a segment column.
    """

    notice: str
    format: Literal[1]
    model: str
    model_sha256: str
    data: str
    unit: str
    by_row: Performance
    by_customer: Performance | None
    by_period: Breakdown | None
    by_segment: Breakdown | None
