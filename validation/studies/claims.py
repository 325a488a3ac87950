"""The claim type, the verdicts and the table of claims that the studies share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector
from dpxfin.validation.reporting import Cell, TableBlock
from dpxfin.validation.statistics import Estimate, mean_interval
from dpxfin.validation.studies.report_blocks import build_verdict_badge

type ClaimVerdict = Literal["held", "did not hold", "inconclusive"]


@dataclass(frozen=True)
class Claim:
    """One claim of a source, evaluated on a study's measurements.

    Attributes:
        name: Identifier of the claim, unique within its study.
        statement: What the source claims.
        verdict: The result of applying `rule` to the measurements.
        evidence: The measured values, as a sentence.
        rule: The decision rule, which is fixed before the experiment runs.
        citation: The section or table of the source that makes the claim, or "" if none is recorded.
    """

    name: str
    statement: str
    verdict: ClaimVerdict
    evidence: str
    rule: str
    citation: str = ""


def decide_verdict(*, supported: bool, refuted: bool) -> ClaimVerdict:
    """Combine the two conditions of a decision rule into a verdict.

    Args:
        supported: Whether the measurements meet the condition for the claim.
        refuted: Whether they meet the condition against it. This takes precedence over `supported`.

    Returns:
        The verdict, which is "inconclusive" if neither condition is met.

    >>> decide_verdict(supported=True, refuted=True)
    'did not hold'
    """
    if refuted:
        return "did not hold"
    return "held" if supported else "inconclusive"


def judge_above(estimate: Estimate, threshold: float) -> ClaimVerdict:
    """Evaluate the claim that a quantity is greater than a threshold.

    Args:
        estimate: The quantity, with its confidence interval.
        threshold: The value that it is claimed to exceed.

    Returns:
        The verdict, which is "inconclusive" if the interval contains `threshold`.
    """
    return decide_verdict(supported=estimate.low > threshold, refuted=estimate.high < threshold)


def judge_below(estimate: Estimate, threshold: float) -> ClaimVerdict:
    """Evaluate the claim that a quantity is less than a threshold.

    Args:
        estimate: The quantity, with its confidence interval.
        threshold: The value that it is claimed to stay under.

    Returns:
        The verdict, which is "inconclusive" if the interval contains `threshold`.
    """
    return decide_verdict(supported=estimate.high < threshold, refuted=estimate.low > threshold)


@implements("REP-9")
def judge_all_within(samples: ArrayLike, low: float = -np.inf, high: float = np.inf) -> ClaimVerdict:
    """Evaluate the claim that each of several means lies strictly between two bounds.

    Args:
        samples: The observations, shape [mean_count, seed_count], or [seed_count] for one mean.
        low: The lower bound.
        high: The upper bound.

    Returns:
        "held" if every 95% interval is inside the bounds, "did not hold" if a Bonferroni-corrected interval is
        outside them, and otherwise "inconclusive".

    >>> judge_all_within([[1.0, 1.1, 0.9], [2.0, 2.1, 1.9]], low=0)
    'held'
    """
    rows = np.atleast_2d(samples)
    # Any one mean can refute the claim, so the error rate is divided among them.
    corrected_intervals = [mean_interval(row, confidence=1 - 0.05 / len(rows)) for row in rows]
    return decide_verdict(
        supported=all(low < interval.low and interval.high < high for interval in map(mean_interval, rows)),
        refuted=any(interval.high <= low or interval.low >= high for interval in corrected_intervals),
    )


@implements("REP-9")
def judge_any_above(samples: ArrayLike, threshold: float) -> ClaimVerdict:
    """Evaluate the claim that at least one of several means reaches a threshold.

    Args:
        samples: The observations, shape [mean_count, seed_count].
        threshold: The value that some mean is claimed to reach.

    Returns:
        The negation of the verdict on "every mean is below `threshold`".
    """
    all_below = judge_all_within(samples, high=threshold)
    return decide_verdict(supported=all_below == "did not hold", refuted=all_below == "held")


def format_range(values: Vector, format_spec: str = "+.3f") -> str:
    """Format the minimum and the maximum of `values` with `format_spec`.

    >>> format_range(np.array([0.02, -0.01, 0.0]))
    '-0.010 to +0.020'
    """
    return f"{np.min(values):{format_spec}} to {np.max(values):{format_spec}}"


def format_mean(values: ArrayLike) -> str:
    """Format the mean of `values`, with its 95% interval if there is more than one value."""
    estimate = mean_interval(values)
    return format(estimate if np.size(values) > 1 else estimate.value, "+.4f")


def build_claims_table(claims: Iterable[Claim]) -> TableBlock:
    """Build the report table of a study's claims.

    Args:
        claims: The claims, in display order.

    Returns:
        One row per claim, with its verdict, statement and citation, evidence and rule.
    """
    rows: list[list[Cell]] = []
    for claim in claims:
        statement = f"{claim.statement} ({claim.citation})" if claim.citation else claim.statement
        rows.append([build_verdict_badge(claim.verdict), statement, claim.evidence, claim.rule])
    return TableBlock(["Verdict", "Claim", "Evidence", "Rule"], rows)
