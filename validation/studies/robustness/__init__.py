"""The robustness study: aggregators against false updates, and the server against false statistics."""

from dpxfin.datasets.table import read_table
from dpxfin.validation.studies.context import StudyContext, StudyResult
from dpxfin.validation.studies.report_blocks import add_privacy_card
from dpxfin.validation.studies.robustness.claims import RobustnessResults, evaluate_targets, summarize_trials
from dpxfin.validation.studies.robustness.experiment import run_trials, trial
from dpxfin.validation.studies.robustness.report import build_report
from dpxfin.validation.studies.robustness.settings import create_base_settings, list_cases

__all__ = ["run", "trial"]


def run(context: StudyContext) -> StudyResult[RobustnessResults]:
    """Run the study on the table and options of `context`, and return its report and results."""
    table = read_table(context.get_source(30_000 if context.quick else 200_000, prevalence=0.02), context.data_settings)
    seeds = list(context.list_seeds(2 if context.quick else 8))
    settings, cases = create_base_settings(context), list_cases(quick=context.quick, unit=table.schema.unit)
    trials = run_trials(context, table, settings, cases, seeds)
    cells = summarize_trials(trials)
    epsilon = max(result.epsilon for results in trials.values() for result in results)
    results = RobustnessResults(table.name, seeds, settings.rounds, epsilon, evaluate_targets(cells), cells)
    report = build_report(results, [case.scenario for case in cases], context.provenance)
    return StudyResult(
        add_privacy_card(report, table.schema, settings, "the default model under any aggregator"), results
    )
