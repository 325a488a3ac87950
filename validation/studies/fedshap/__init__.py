"""The DP-FedSHAP study (arXiv:2608.22607): the paper's pipeline, stronger attacks, and dpxfin's private models."""

from dpxfin.validation.studies.context import StudyContext, StudyResult
from dpxfin.validation.studies.fedshap.checks import check_audits
from dpxfin.validation.studies.fedshap.claims import evaluate_claims
from dpxfin.validation.studies.fedshap.experiment import run_experiment
from dpxfin.validation.studies.fedshap.report import build_report
from dpxfin.validation.studies.fedshap.results import FedShapResults
from dpxfin.validation.studies.fedshap.settings import (
    EPSILON,
    PAPER_METRICS,
    PRINTED,
    FedShapSizes,
    build_private_settings,
    resolve_sizes,
)
from dpxfin.validation.studies.report_blocks import add_privacy_card

__all__ = ["run"]


def run(context: StudyContext, sizes: FedShapSizes | None = None) -> StudyResult[FedShapResults]:
    """Run the study.

    Args:
        context: The table and options. `context.seeds` is the number of noise draws.
        sizes: Sizes to use instead of those that `context.quick` selects.

    Returns:
        The report and results. The study passes unless one of its checks fails.

    Raises:
        ValueError: If `context.seeds` is out of range, or the table has too few rows or usable columns.
    """
    measurements, model_checks, schema = run_experiment(context, resolve_sizes(context, sizes))
    checks = [*model_checks, *check_audits(measurements.audits, measurements.comparisons[PRINTED])]
    claims = evaluate_claims(measurements)
    results = FedShapResults(
        **vars(measurements), claims=claims, checks=checks, paper=PAPER_METRICS, nominal_epsilon=EPSILON
    )
    subject = "dpxfin's MLP in this study, on the banks' sampled tables"
    report = add_privacy_card(build_report(results, context.provenance), schema, build_private_settings("mlp"), subject)
    return StudyResult(report, results, all(check.verdict != "fail" for check in checks))
