"""The experiment's steps, in order. Each result is cached under its step name, so an interrupted study resumes."""

from dataclasses import replace
from functools import partial

from dpxfin.datasets.schema import Schema
from dpxfin.validation.checks.result import Check
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.fedshap.baseline import BaselineCalibration, calibrate_baseline, cross_validate_models
from dpxfin.validation.studies.fedshap.checks import RandomLabelAudit, audit_random_labels, check_federated_model
from dpxfin.validation.studies.fedshap.comparison import (
    ArchitectureComparison,
    add_private_model,
    compare_architectures,
)
from dpxfin.validation.studies.fedshap.condition import ExperimentalCondition
from dpxfin.validation.studies.fedshap.forests import BoosterParameters
from dpxfin.validation.studies.fedshap.noise import (
    NoiseDrawSummary,
    RepeatedQueryResult,
    attack_repeated_queries,
    measure_noise_draws,
)
from dpxfin.validation.studies.fedshap.results import FedShapMeasurements
from dpxfin.validation.studies.fedshap.sample import FeatureSelection, draw_samples, open_data, select_features
from dpxfin.validation.studies.fedshap.settings import CENTRAL, NATURAL, PRINTED, PRIVATE_MODELS, SKEWED, FedShapSizes


def run_experiment(context: StudyContext, sizes: FedShapSizes) -> tuple[FedShapMeasurements, list[Check], Schema]:
    """Sample the table, then train, explain and attack every model.

    Args:
        context: The table, the seed and the cache of completed steps.
        sizes: The sizes of the run.

    Returns:
        The measurements, the checks of the federated model, and the table's schema.

    Raises:
        DataError: If the table has too few rows of a class, or too few usable columns.
    """
    context.progress("Reading and sampling the table")
    source, data_settings = open_data(context, sizes.per_class)
    samples = draw_samples(source, data_settings, sizes.per_class, context.create_generator("sample"))
    selection = context.run_step("Selecting features", FeatureSelection, partial(select_features, samples.balanced))
    condition = ExperimentalCondition(PRINTED, samples.balanced, selection.columns, sizes, context.seed, sizes.attacked)
    calibration = context.run_step(
        "Calibrating the baseline", BaselineCalibration, partial(calibrate_baseline, condition)
    )
    parameters = calibration.parameters
    cross_validate = partial(cross_validate_models, condition, parameters)
    folds = context.run_step("Five-fold validation", dict[str, list[float]], cross_validate)

    comparisons = {PRINTED: _compare_all_models(context, condition, parameters)}
    measure_draws = partial(measure_noise_draws, condition, comparisons[PRINTED].importance[CENTRAL])
    draws = context.run_step("Drawing the noise again", NoiseDrawSummary, measure_draws)
    repeats = []
    for queries in (*sizes.queries, None):
        attack = partial(attack_repeated_queries, condition, queries)
        repeats.append(context.run_step(f"Repeated queries: {queries or 'known seed'}", RepeatedQueryResult, attack))
    checks = context.run_step("Checking the attributions", list[Check], partial(check_federated_model, condition))
    audit = partial(audit_random_labels, condition)
    audits = context.run_step("Attacking randomly labelled rows", dict[str, RandomLabelAudit], audit)

    variant = replace(condition, max_attacked_members=sizes.attacked_in_variants)
    comparisons[SKEWED] = _compare_all_models(context, replace(variant, name=SKEWED, skewed=True), parameters)
    if samples.natural is not None:
        natural_condition = replace(variant, name=NATURAL, table=samples.natural)
        comparisons[NATURAL] = _compare_all_models(context, natural_condition, parameters)
    table_summary = source.name, samples.rows, samples.positives, len(samples.balanced)
    measurements = FedShapMeasurements(
        *table_summary, sizes, selection, calibration, folds, comparisons, draws, repeats, audits
    )
    return measurements, checks, samples.balanced.schema


def _compare_all_models(
    context: StudyContext, condition: ExperimentalCondition, parameters: BoosterParameters
) -> ArchitectureComparison:
    """Evaluate the paper's architectures, then dpxfin's models. Only the paper's condition trains reference models."""
    calibrated_attacks = condition.name == PRINTED
    compare = partial(compare_architectures, condition, parameters, calibrated_attacks=calibrated_attacks)
    comparison = context.run_step(f"{condition.name}: the four architectures", ArchitectureComparison, compare)
    for name in PRIVATE_MODELS:
        add_model = partial(add_private_model, condition, comparison, name, calibrated_attacks=calibrated_attacks)
        comparison = context.run_step(f"{condition.name}: {name}", ArchitectureComparison, add_model)
    return comparison
