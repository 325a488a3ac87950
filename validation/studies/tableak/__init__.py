"""`dpxfin reproduce tableak`: the TabLeak reconstruction attack on one update, at each noise level."""

from dpxfin.datasets.table import read_table
from dpxfin.federation.plan import create_plan
from dpxfin.federation.settings import TrainingSettings
from dpxfin.validation.studies.context import StudyContext, StudyResult
from dpxfin.validation.studies.report_blocks import add_privacy_card
from dpxfin.validation.studies.tableak.claims import evaluate_claims
from dpxfin.validation.studies.tableak.experiment import load_target, run_attacks, score_baselines
from dpxfin.validation.studies.tableak.report import build_report
from dpxfin.validation.studies.tableak.results import TabLeakResults
from dpxfin.validation.studies.tableak.settings import FULL_SCALE, QUICK_SCALE, TabLeakScale

__all__ = ["run"]


def run(context: StudyContext, scale: TabLeakScale | None = None) -> StudyResult[TabLeakResults]:
    """Run the study.

    Args:
        context: The table and the options. Each seed selects one batch.
        scale: The size of the study. By default it follows `context.quick`.

    Returns:
        The report and the results.

    Raises:
        DataError: The table has fewer rows than two batches, or all of its rows are equal.
    """
    scale = scale or (QUICK_SCALE if context.quick else FULL_SCALE)
    source = context.get_source(scale.simulated_row_count)
    table = read_table(source, context.data_settings)
    target, default_plan = load_target(source, table, scale.batch_size), create_plan(table.schema, TrainingSettings())
    seeds = list(context.list_seeds(scale.seed_count))
    baselines = score_baselines(target, scale.batch_size, seeds)
    findings = run_attacks(context, target, default_plan, baselines, scale, seeds)
    results = TabLeakResults(
        data=table.name,
        columns=list(target.column_names),
        constant_columns=target.select_names(~target.layout.varies),
        numeric_columns=target.select_names(~target.layout.categorical),
        batch=scale.batch_size,
        seeds=seeds,
        restarts=scale.restart_count,
        steps=scale.step_count,
        delta=default_plan.settings.delta,
        default_run_epsilon=default_plan.compute_epsilon(),
        baselines=baselines,
        findings=findings,
        claims=evaluate_claims(findings),
    )
    report = build_report(results, context.provenance)
    return StudyResult(add_privacy_card(report, table.schema, default_plan.settings, "a whole default run"), results)
