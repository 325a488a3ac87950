"""`dpxfin validate`: run every check, plant every defect, and measure the privacy-utility curve."""

from dpxfin.datasets.table import read_table
from dpxfin.federation.plan import create_plan
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.simulation import create_consortium
from dpxfin.mechanisms import new_key
from dpxfin.models.sgd.devices import select_training_device
from dpxfin.releases.card import build_plan_card
from dpxfin.validation.checks.accountants import check_accountants
from dpxfin.validation.checks.suite import sum_false_alarm_rates
from dpxfin.validation.studies.context import StudyContext, StudyResult
from dpxfin.validation.studies.validate.experiment import run_defect_trials, run_probes
from dpxfin.validation.studies.validate.report import build_report
from dpxfin.validation.studies.validate.results import ValidationResults
from dpxfin.validation.studies.validate.settings import FULL_SCALE, QUICK_SCALE
from dpxfin.validation.studies.validate.utility_curve import measure_utility_curve

__all__ = ["run"]


def run(context: StudyContext) -> StudyResult[ValidationResults]:
    """Run the study.

    Args:
        context: The options. Its table is used only for the privacy-utility curve and the default plan.

    Returns:
        A result that passes only if every check passes and every planted defect is detected.
    """
    device, scale = select_training_device(context.device), QUICK_SCALE if context.quick else FULL_SCALE
    context.progress("Reading the table")
    source = context.get_source(scale.simulated_row_count, prevalence=scale.simulated_prevalence)
    table, settings = read_table(source, context.data_settings), TrainingSettings()
    # The table is used first, so that an invalid one is rejected before the checks run.
    bank_names = list(create_consortium(table, settings, new_key(context.seed)).banks)
    curve, plan = measure_utility_curve(table, context, scale), create_plan(table.schema, settings)

    probe_results = run_probes(context, device)
    context.progress("Checking accountants")
    accountant_checks, accountant_rows = check_accountants(plan.list_events(), delta=settings.delta)
    trials = run_defect_trials(context, probe_results)

    checks = [check for _, probe_checks in probe_results for check in probe_checks] + accountant_checks
    results = ValidationResults(
        passed=all(check.verdict == "pass" for check in checks) and all(trial.caught for trial in trials),
        quick=context.quick,
        device=device,
        from_raw_rows=context.data is not None,
        false_alarm_rate=sum_false_alarm_rates(checks),
        checks=checks,
        defects=trials,
        accountants=accountant_rows,
        curve=curve,
        privacy_card=build_plan_card(plan, table.schema, bank_names),
    )
    return StudyResult(build_report(results, context.provenance), results, results.passed)
