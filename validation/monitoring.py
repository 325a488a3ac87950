"""Comparing new rows with a baseline from a run or an evaluation: drift in scores and inputs, and recall."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from dpxfin.datasets.features.extraction import MISSING
from dpxfin.datasets.schema import Column
from dpxfin.validation import reporting as page
from dpxfin.validation.notices import INTERNAL
from dpxfin.validation.statistics import Detection, Estimate, drift

Status = Literal["within", "past", "inconclusive"]
BASELINE_FILE = "baseline.json"
_FINE_BINS, _PSI_BINS = 100, 10
_BADGES: dict[Status, page.Badge] = {
    "within": page.Badge("within", "pass"),
    "past": page.Badge("past threshold", "fail"),
    "inconclusive": page.Badge("inconclusive"),
}


class Profile(BaseModel):
    """The histogram of one quantity on the baseline's rows.

    Attributes:
        name: The input name, or "Score".
        ordered: Whether the quantity is numeric.
        points: Bin edges if `ordered`, or else the most frequent category codes.
        counts: The row count of each bin, followed by that of all other rows.
    """

    name: str
    ordered: bool
    points: list[float]
    counts: list[int]

    def count(self, values: NDArray[np.floating]) -> NDArray[np.int64]:
        """Compute the histogram of `values` over the bins of `counts`."""
        ranked = np.sort(values).astype(np.float64)
        through = ranked.searchsorted(self.points, side="right")
        counts = np.diff(through, prepend=0) if self.ordered else through - ranked.searchsorted(self.points)
        return np.append(counts, len(values) - counts.sum())


class Baseline(BaseModel):
    """The content of baseline.json.

    Attributes:
        notice: States that the file is internal.
        format: The version of the file format.
        profiles: The score's profile, then each input's.
        recalls: The recall at each alert budget. It is empty unless the rows had both classes.
        prevalence: The fraction of positives, if `recalls` is not empty.
        model_sha256: The digest of the model, if the file is stored apart from it.
        is_recall_by_side: Whether `recalls` counts each side of a two-sided payment as a row.
    """

    notice: str = INTERNAL
    format: Literal[1] = 1
    profiles: list[Profile]
    recalls: dict[float, Estimate]
    prevalence: float | None
    model_sha256: str | None = Field(default=None, exclude_if=lambda digest: digest is None)
    is_recall_by_side: bool = Field(default=True, exclude_if=bool)


@dataclass(frozen=True)
class Shift:
    """The drift of one quantity.

    Attributes:
        name: The input name, or "Score".
        psi: The population stability index.
        ks: The Kolmogorov-Smirnov statistic of a numeric quantity.
        status: The comparison with the threshold.
        judged: Whether it affects the verdict. Weekdays do not, since they differ between short periods.
    """

    name: str
    psi: Estimate
    ks: Estimate | None
    status: Status
    judged: bool


@dataclass(frozen=True)
class RecallChange:
    """The change in recall at one alert budget.

    Attributes:
        budget: The fraction of rows flagged.
        before: Recall on the baseline's rows.
        now: Recall on the new rows.
        change: `now` minus `before`.
        status: The comparison with the threshold.
        prevalences: The prevalence before and now.
    """

    budget: float
    before: Estimate
    now: Estimate
    change: Estimate
    status: Status
    prevalences: tuple[float | None, float]


@dataclass(frozen=True)
class Monitoring:
    """The result of `monitor`.

    Attributes:
        notice: States that the result is internal.
        passed: Whether no threshold is exceeded.
        rows: The number of new rows.
        max_psi: The drift threshold.
        max_recall_drop: The recall threshold.
        shifts: The drift of the score, then of each input.
        recall: None unless both the baseline and the new rows have both classes.
    """

    notice: str
    passed: bool
    rows: int
    max_psi: float
    max_recall_drop: float
    shifts: tuple[Shift, ...]
    recall: RecallChange | None


def _compute_bin_edges(column: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return quantile edges, with separate bins for missing values, values below the minimum and point masses."""
    present = column[column > MISSING / 2].astype(np.float64)
    distinct, counts = np.unique(present, return_counts=True)
    point_masses = distinct[counts * _PSI_BINS >= len(column)]
    others = np.sort(present[~np.isin(present, point_masses)])
    quantiles = others[np.arange(1, _FINE_BINS) * len(others) // _FINE_BINS] if len(others) else others
    lower_edges = np.nextafter(np.append(distinct[:1], point_masses), -np.inf)
    return np.unique(np.concatenate([[MISSING / 2], lower_edges, point_masses, quantiles]))


def _group_bins(profile: Profile) -> NDArray[np.intp]:
    """Return each bin's PSI group: the separate bins of `_compute_bin_edges`, and deciles of the other rows."""
    counts = np.array(profile.counts)
    is_separate = np.zeros(len(counts), dtype=bool)
    if profile.points[:1] == [MISSING / 2]:  # a baseline stored without this edge has only quantile bins
        is_separate = counts * _PSI_BINS >= counts.sum()
        is_separate[:2] = True
    others = np.where(is_separate, 0, counts)
    deciles = (np.cumsum(others) - others / 2) * _PSI_BINS // max(others.sum(), 1)
    return np.cumsum(np.append(False, (np.diff(deciles) > 0) | is_separate[1:] | is_separate[:-1]), dtype=np.intp)


def make_baseline(
    inputs: Sequence[Column], values: NDArray[np.float32], scores: NDArray[np.float64], detection: Detection | None
) -> Baseline:
    """Summarize rows for later monitoring.

    Args:
        inputs: The model's inputs.
        values: Raw features, shape [row_count, input_count].
        scores: The rows' scores.
        detection: Their detection metrics, if any.

    Returns:
        The baseline.
    """

    def build_profile(name: str, ordered: bool, column: NDArray[np.floating]) -> Profile:
        if not len(column):
            return Profile(name=name, ordered=ordered, points=[], counts=[0])
        if ordered:
            points = _compute_bin_edges(column)
        else:
            codes, counts = np.unique(column, return_counts=True)
            points = np.sort(codes[np.argsort(-counts)[: 2 * _PSI_BINS]])
        shape = Profile(name=name, ordered=ordered, points=points.tolist(), counts=[])
        return shape.model_copy(update={"counts": shape.count(column).tolist()})

    profiles = [build_profile(column.name, column.kind == "number", values[:, at]) for at, column in enumerate(inputs)]
    return Baseline(
        profiles=[build_profile("Score", True, scores), *profiles],
        recalls={at.budget: at.recall for at in detection.budgets} if detection else {},
        prevalence=detection.prevalence if detection else None,
    )


def compare_with_baseline(
    baseline: Baseline,
    counts: Sequence[NDArray[np.int64]],
    detection: Detection | None,
    *,
    budget: float,
    max_psi: float,
    max_recall_drop: float,
    side_count: int = 1,
) -> Monitoring:
    """Measure drift. A threshold is exceeded only if the whole confidence interval exceeds it.

    Args:
        baseline: The baseline.
        counts: The new rows' histogram for each profile.
        detection: The new rows' detection metrics, if any.
        budget: The fraction of rows flagged.
        max_psi: The drift threshold.
        max_recall_drop: The recall threshold.
        side_count: How many times `counts` counts each row of the file.

    Returns:
        The comparison.
    """
    shifts = tuple(
        _measure_shift(profile, now, max_psi) for profile, now in zip(baseline.profiles, counts, strict=True)
    )
    recall = None
    if detection is not None and baseline.recalls:
        before, now = baseline.recalls[budget], detection.at(budget).recall
        value = now.value - before.value
        down = math.hypot(now.value - now.low, before.high - before.value)
        up = math.hypot(now.high - now.value, before.value - before.low)
        change = Estimate(
            value, value - down, value + up, now.confidence, "Newcombe's combination of the two intervals"
        )
        status = _classify_status(-change.value, -change.high, max_recall_drop)
        recall = RecallChange(budget, before, now, change, status, (baseline.prevalence, detection.prevalence))
    past = any(shift.judged and shift.status == "past" for shift in shifts) or (recall and recall.status == "past")
    row_count = int(counts[0].sum()) // side_count
    return Monitoring(INTERNAL, not past, row_count, max_psi, max_recall_drop, shifts, recall)


def _classify_status(value: float, lower_bound: float, threshold: float) -> Status:
    return "past" if lower_bound > threshold else "inconclusive" if value > threshold else "within"


def _measure_shift(profile: Profile, now: NDArray[np.int64], max_psi: float) -> Shift:
    before = np.array(profile.counts)
    fine = drift(before, now, rng=0)
    psi, ks = fine.psi, None
    if profile.ordered:  # PSI's customary thresholds assume about ten bins
        deciles = _group_bins(profile)
        psi, ks = drift(np.bincount(deciles, before), np.bincount(deciles, now), rng=0).psi, fine.ks
    return Shift(
        profile.name, psi, ks, _classify_status(psi.value, psi.low, max_psi), not profile.name.endswith("(weekday)")
    )


def list_monitoring_findings(result: Monitoring) -> list[str]:
    """Describe the largest shifts and the recall change of `result`, one sentence each."""
    findings = [
        f"{shift.name} {'has' if shift.status == 'past' else 'may have'} drifted: PSI {shift.psi.value:.3f} "
        f"({shift.psi.low:.3f} to {shift.psi.high:.3f}), against a threshold of {result.max_psi:g}."
        for shift in sorted(result.shifts, key=lambda shift: -shift.psi.low)
        if shift.judged and shift.status != "within"
    ][:6] or [f"The score and all inputs are within a PSI of {result.max_psi:g}, on {result.rows:,} rows."]
    if (recall := result.recall) is None:
        return [*findings, "Recall was not compared: that needs labels of both classes, here and in the baseline."]
    change = recall.change
    return [
        *findings,
        f"Recall with {recall.budget:.1%} flagged went from {recall.before.value:.3f} to {recall.now.value:.3f}"
        f" (change {change.low:+.3f} to {change.high:+.3f}); the allowed drop is {result.max_recall_drop:g}.",
    ]


def build_monitoring_sections(result: Monitoring) -> list[page.Section]:
    """Build the section on the drift in `result`, and one on its recall if that was compared."""
    largest = sorted(result.shifts, key=lambda shift: -shift.psi.value)[:15]
    drifts: list[page.Block] = [
        page.Text("Against the baseline's rows. A metric is past its threshold when its whole 95% interval is."),
        page.BarChart(
            "Population stability index",
            [shift.name for shift in largest],
            [page.Bars.from_estimates("PSI", [shift.psi for shift in largest])],
            horizontal=True,
            references=[page.ReferenceLine("Threshold", result.max_psi)],
        ),
        page.TableBlock(
            ["Quantity", "PSI", "KS", "Status"],
            [(s.name, s.psi, s.ks, _BADGES[s.status] if s.judged else "not judged") for s in result.shifts],
            formats={"PSI": ".3f", "KS": ".3f"},
        ),
    ]
    sections = [page.Section("Drift", drifts)]
    if (recall := result.recall) is not None:
        facts: list[tuple[str, page.Cell]] = [
            ("Baseline", (recall.before, "at a prevalence of", recall.prevalences[0])),
            ("Now", (recall.now, "at a prevalence of", recall.prevalences[1])),
            ("Change", (recall.change, _BADGES[recall.status])),
        ]
        sections.append(page.Section(f"Recall when {recall.budget:.1%} of rows are flagged", [page.Facts(facts)]))
    return sections


def build_monitoring_report(result: Monitoring, card: page.Section, provenance: page.Provenance) -> page.Report:
    """Build the report of `result`, with the privacy `card` and the `provenance` of the command."""
    sections = [*build_monitoring_sections(result), card]
    verdict = page.Conclusion("No threshold is exceeded.", "pass")
    if not result.passed:
        verdict = page.Conclusion("A threshold is exceeded: review the model before relying on it.", "fail")
    return page.Report(
        "Monitoring report", verdict, list_monitoring_findings(result), sections, provenance, banner=INTERNAL
    )
