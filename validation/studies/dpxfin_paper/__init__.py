"""`dpxfin reproduce dpxfin`: the DPxFin paper's experiments as printed and as corrected, with a verdict per claim."""

from dpxfin.federation.settings import TrainingSettings
from dpxfin.models.sgd.devices import select_training_device
from dpxfin.validation.studies.context import StudyContext, StudyResult
from dpxfin.validation.studies.dpxfin_paper.claims import evaluate_claims
from dpxfin.validation.studies.dpxfin_paper.experiment import load_tables, run_experiment
from dpxfin.validation.studies.dpxfin_paper.report import build_report
from dpxfin.validation.studies.dpxfin_paper.results import DpxfinResults
from dpxfin.validation.studies.dpxfin_paper.settings import CORRECTED_EPSILON, FULL_SCALE, QUICK_SCALE
from dpxfin.validation.studies.report_blocks import add_privacy_card

__all__ = ["run"]


def run(context: StudyContext) -> StudyResult[DpxfinResults]:
    """Run the study.

    Args:
        context: The table and the options.

    Returns:
        The report and the results. `passed` is always true, because a refuted claim is a finding and not a failure.

    Raises:
        ValueError: An option is out of range, or the table is too small, too large or not in AMLworld's layout.
    """
    scale = QUICK_SCALE if context.quick else FULL_SCALE
    seeds = tuple(context.list_seeds(scale.seed_count))
    select_training_device(context.device)  # An unavailable device is rejected before the table is read.
    tables = load_tables(context, scale)
    measurements = run_experiment(context, tables, scale, seeds)
    results = DpxfinResults(evaluate_claims(measurements), measurements)
    report = build_report(results, context.provenance)
    settings = TrainingSettings(method="dpxfin", epsilon=CORRECTED_EPSILON, rounds=scale.corrected_rounds)
    subject = "DPxFin under the corrected protocol alone"
    return StudyResult(add_privacy_card(report, tables.corrected.schema, settings, subject), results)
