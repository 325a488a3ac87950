"""The paper's claims, each as a statistic and a threshold that the statistic's interval is compared with."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dpxfin.spec.arrays import Matrix
from dpxfin.validation.statistics import Estimate, mean_interval
from dpxfin.validation.studies.claims import Claim, judge_above, judge_below
from dpxfin.validation.studies.cross_bank.controlled import ControlledResults
from dpxfin.validation.studies.cross_bank.experiment import CrossBankResults
from dpxfin.validation.studies.cross_bank.outcomes import AUPRC, F1, OutcomeMetric, build_recall_metric
from dpxfin.validation.studies.cross_bank.settings import CURVE_CONTRIBUTION, LOW_COVERAGE

STABILITY_MARGIN = 0.03  # about the largest loss that the paper still describes as retaining a gain
MAX_MEANINGFUL_EPSILON = 10.0
_TYPOLOGY_CLAIMS = (  # typology, interface, statement, whether the interface should improve recall
    ("FAN-IN", "observable+degree", "Counts help fan-in", True),
    ("GATHER-SCATTER", "observable+degree", "Counts help gather-scatter", True),
    ("CYCLE", "eobi", "States help cycles", True),
    ("SCATTER-GATHER", "eobi", "States help scatter-gather", True),
    ("FAN-OUT", "eobi", "Fan-out needs no states", False),
)


@dataclass(frozen=True)
class CrossBankClaims:
    """The evaluated claims, by group.

    Attributes:
        by_f1: The fragmentation claims by test F1, which is the paper's metric.
        by_auprc: The same claims by test AUPRC.
        typologies: The claims on recall by typology. Empty without a pattern file.
        controlled: The claims of the controlled study.
    """

    by_f1: list[Claim]
    by_auprc: list[Claim]
    typologies: list[Claim]
    controlled: list[Claim]


def evaluate_claims(results: CrossBankResults) -> CrossBankClaims:
    """Evaluate each claim whose arms are in `results`."""
    auprc_claims = _evaluate_fragmentation_claims(results, AUPRC)
    return CrossBankClaims(
        by_f1=list(_evaluate_fragmentation_claims(results, F1)),
        by_auprc=[replace(claim, name=f"{claim.name}-by-auprc") for claim in auprc_claims],
        typologies=list(_evaluate_typology_claims(results)),
        controlled=list(_evaluate_controlled_claims(results.controlled)),
    )


def _evaluate_claim(
    statement: str, statistic: str, published: str, estimate: Estimate, threshold: float = 0.0, *, above: bool = True
) -> Claim:
    """Decide a claim only if the whole interval is on one side of `threshold`."""
    verdict = (judge_above if above else judge_below)(estimate, threshold)
    if estimate.low == estimate.high:  # identical runs, as when no model raises an alert, are no evidence
        verdict = "inconclusive"
    return Claim(
        name=re.sub(r"\W+", "-", statement.lower()).strip("-"),
        statement=statement,
        verdict=verdict,
        evidence=f"{estimate.value:.3f} [{estimate.low:.3f}, {estimate.high:.3f}] (paper: {published}).",
        rule=f"{statistic} {'>' if above else '<'} {threshold:g}",
    )


def _collect_values(
    results: CrossBankResults, metric: OutcomeMetric, method: str, configurations: Sequence[tuple[str, int]]
) -> Matrix:
    """Return one row for each pair of a model and a silo count that ran, with one column for each seed."""
    arms = [results.find_arm(model, method, silo_count) for model, silo_count in configurations]
    return np.array([arm.collect_values(metric) for arm in arms if arm is not None])


def _evaluate_fragmentation_claims(results: CrossBankResults, metric: OutcomeMetric) -> Iterator[Claim]:
    """Take each difference within a seed, then compute Student's interval over the seeds."""
    plan, collect = results.plan, partial(_collect_values, results, metric)
    min_silos, max_silos = plan.silos[0], plan.silos[-1]

    def compute_gains(
        method: str, baseline: str, configurations: Sequence[tuple[str, int]] = results.configurations
    ) -> Matrix:
        return collect(method, configurations) - collect(baseline, configurations)

    def evaluate_change(
        statement: str, published: str, model: str, method: str, threshold: float, *, above: bool = True
    ) -> Iterator[Claim]:
        """Yield the claim if the model ran at both extremes."""
        values = collect(method, [(model, count) for count in plan.silo_extremes])
        if len(values) == 2:
            statistic, change = f"change from {min_silos} to {max_silos} silos", mean_interval(values[1] - values[0])
            yield _evaluate_claim(statement, statistic, published, change, threshold, above=above)

    observable = compute_gains("observable", "edge-dropping").mean(axis=0)
    degree = compute_gains("observable+degree", "observable").mean(axis=0)
    eobi = compute_gains("eobi", "observable").mean(axis=0)
    gains = compute_gains("observable", "edge-dropping", [(backbone, min_silos) for backbone in plan.backbones])
    median = mean_interval(np.median(gains, axis=0))
    yield _evaluate_claim("Observable beats edge dropping", f"median gain at {min_silos} silos", "+0.275", median)
    lead = mean_interval(observable - np.maximum(degree, eobi))
    yield _evaluate_claim("Observable is the largest gain", "its mean gain minus the next largest", "positive", lead)
    for model in plan.fragmented:
        statement = f"Observable is stable under fragmentation ({model})"
        published = {"pna": "-0.008", "transconv": "-0.028"}.get(model, "small")
        yield from evaluate_change(statement, published, model, "observable", -STABILITY_MARGIN)
    for method in ("edge-dropping", "local"):
        level = mean_interval(collect(method, [(model, max_silos) for model in plan.fragmented]).mean(axis=0))
        yield _evaluate_claim(
            f"The {method} baseline collapses", f"mean at {max_silos} silos", "near 0", level, 0.1, above=False
        )
    yield _evaluate_claim(
        "Counts improve on Observable", "mean gain over Observable", "positive", mean_interval(degree)
    )
    gap = mean_interval(compute_gains("observable+degree", "centralized").mean(axis=0))
    yield _evaluate_claim("With counts, silos match pooled training", "mean difference", "often 0 or more", gap, -0.01)
    yield _evaluate_claim(
        "Counts gain more than states", "mean of counts minus Eobi", "positive", mean_interval(degree - eobi)
    )
    yield from evaluate_change("FedGCN is stable", "about 0", "fedgcn", "fedgcn", -STABILITY_MARGIN)
    yield from evaluate_change("FedGAT degrades", "-0.139", "fedgat", "fedgat", 0.0, above=False)
    yield from evaluate_change("FedSage+ degrades", "negative", "fedsage+", "fedsage+", 0.0, above=False)


def _evaluate_typology_claims(results: CrossBankResults) -> Iterator[Claim]:
    max_silos = results.plan.silos[-1]
    configurations = [(model, max_silos) for model in results.plan.fragmented]
    statistic = f"recall over Observable at {max_silos} silos"
    for typology, method, statement, improves in _TYPOLOGY_CLAIMS:
        if typology in results.data.typologies:
            collect = partial(_collect_values, results, build_recall_metric(typology), configurations=configurations)
            gain = mean_interval((collect(method) - collect("observable")).mean(axis=0))
            published, threshold = ("positive", 0.0) if improves else ("none", STABILITY_MARGIN)
            yield _evaluate_claim(statement, statistic, published, gain, threshold, above=improves)


def _evaluate_controlled_claims(results: ControlledResults) -> Iterator[Claim]:
    statistic = "AUPRC over Observable"
    for cell in results.grid:
        match cell.task, (cell.coverage, cell.contribution) == (LOW_COVERAGE, CURVE_CONTRIBUTION):
            case "selective", True:
                yield _evaluate_claim("Exact states help the selective task", statistic, "+0.147", cell.eobi_gain)
                statement = "Counts do not help the selective task"
                yield _evaluate_claim(statement, statistic, "none", cell.degree_gain, STABILITY_MARGIN, above=False)
            case "cardinal", True:
                yield _evaluate_claim("Exact counts help the cardinal task", statistic, "+0.047", cell.degree_gain)
            case "distributional", True:
                yield _evaluate_claim(
                    "Exact states help the distributional task", statistic, "positive", cell.eobi_gain
                )
    selective = [point for point in results.curves if point.task == "selective"]
    for point in selective:
        if point.noise == 0.125:
            yield _evaluate_claim(
                "Noise 0.125 (ε = 195) reverses the states' gain", statistic, "-0.020", point.gain, above=False
            )
    if private := [point for point in selective if point.epsilon <= MAX_MEANINGFUL_EPSILON]:
        best = max(private, key=lambda point: point.gain.value)
        yield _evaluate_claim(
            f"At ε = {best.epsilon:.1f} the states' gain is gone", statistic, "negative", best.gain, above=False
        )
    for point in results.curves:
        if point.payload == "counts" and (published := {0.1: "+0.042", 0.01: "+0.004"}.get(point.epsilon)):
            yield _evaluate_claim(f"Counts still help at ε = {point.epsilon:g}", statistic, published, point.gain)
