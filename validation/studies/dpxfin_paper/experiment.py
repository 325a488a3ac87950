"""Load the table, and run every cell of the grid for every seed under both protocols."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from dpxfin.datasets.readers.sources import DataError
from dpxfin.datasets.schema import infer_schema
from dpxfin.datasets.table import Table, read_table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.mechanisms import keyed_generator, new_key
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.dpxfin_paper import preprocessing
from dpxfin.validation.studies.dpxfin_paper.corrected_protocol import (
    CorrectedRun,
    infer_negative_weight,
    train_corrected,
)
from dpxfin.validation.studies.dpxfin_paper.printed_protocol import (
    PrintedHyperparameters,
    PrintedRun,
    choose_hyperparameters,
    compute_dpsgd_epsilon,
    train_as_printed,
)
from dpxfin.validation.studies.dpxfin_paper.results import DataSummary, DpxfinMeasurements, GridCell
from dpxfin.validation.studies.dpxfin_paper.settings import (
    GRID,
    METHOD_LABELS,
    TABLE_4,
    DpxfinScale,
    PaperMethod,
    PaperSetting,
)


@dataclass(frozen=True)
class ProtocolTables:
    """The same rows with the features of each protocol.

    Attributes:
        printed: The rows with the paper's features.
        corrected: The rows with the features of `dpxfin train`.
        summary: Their counts and prevalence.
    """

    printed: Table
    corrected: Table
    summary: DataSummary


def load_tables(context: StudyContext, scale: DpxfinScale) -> ProtocolTables:
    """Read the table for both protocols.

    Args:
        context: The table, or the size of the simulated one, and the negative weight.
        scale: The default size. If it limits the class sizes, rows are subsampled and the negative weight is
            adjusted to preserve the prevalence.

    Returns:
        Both tables and their summary.

    Raises:
        ValueError: The negative weight is not a finite number of at least 1.
        DataError: The table is not in AMLworld's layout, is too large, or has too few rows of a class.
    """
    if context.negative_weight is not None and not 1 <= context.negative_weight < math.inf:
        raise ValueError(
            f"negative_weight must be finite and at least 1, got {context.negative_weight}. "
            "Pass the number of negatives in the population per negative in the table."
        )
    preprocessing.validate_row_count("--rows", context.rows or 0)
    source = context.get_source(scale.simulated_row_count)
    schema = infer_schema(source, context.data_settings)
    if schema.layout != "amlworld":
        raise DataError(
            f"{source.name}: the paper's features need a table in AMLworld's layout, got layout {schema.layout!r}. "
            "Pass an AMLworld file, or leave DATA out to use the simulator."
        )
    context.progress(f"Reading {source.name}")
    paper_features = preprocessing.read_features(source, schema)
    table = replace(read_table(source, schema=schema), times=None, senders=None)
    paper_table = replace(table, values=paper_features)
    preprocessing.count_synthetic_rows(table)  # Raises if SMOTE has too few positives.
    table.require_both_classes()

    negative_weight = context.negative_weight or infer_negative_weight(table)
    negatives, positives = np.flatnonzero(~table.labels), np.flatnonzero(table.labels)
    prevalence = len(positives) / (len(positives) + negative_weight * len(negatives))
    if scale.max_class_sizes is not None:
        rng, (max_negatives, max_positives) = context.create_generator("thinning"), scale.max_class_sizes
        negatives, positives = rng.permutation(negatives)[:max_negatives], rng.permutation(positives)[:max_positives]
        negative_weight = len(positives) * (1 - prevalence) / (prevalence * len(negatives))
        indices = np.concatenate([negatives, positives])
        table, paper_table = table.select(indices), paper_table.select(indices)
    summary = DataSummary(
        name=source.name,
        simulated=context.data is None,
        rows=len(table),
        positives=len(positives),
        synthetic_rows=preprocessing.count_synthetic_rows(table),
        negative_weight=negative_weight,
        prevalence=prevalence,
    )
    return ProtocolTables(paper_table, table, summary)


def run_experiment(
    context: StudyContext, tables: ProtocolTables, scale: DpxfinScale, seeds: tuple[int, ...]
) -> DpxfinMeasurements:
    """Run the grid under both protocols.

    Args:
        context: The device and the checkpoints. Runs that have a checkpoint are not repeated.
        tables: The rows.
        scale: The numbers of rounds.
        seeds: The seed of each repetition.

    Returns:
        The runs of every cell.
    """
    summary = tables.summary
    hyperparameters = choose_hyperparameters(summary.rows + summary.synthetic_rows, scale.printed_rounds)
    printed_by_seed = [list(_run_printed_grid(context, tables.printed, hyperparameters, seed)) for seed in seeds]
    corrected_by_seed = [list(_run_corrected_grid(context, tables, scale.corrected_rounds, seed)) for seed in seeds]

    context.progress("Accounting for the printed protocol")
    cells = []
    for index, (setting, method) in enumerate(GRID):
        printed_runs = tuple(runs[index] for runs in printed_by_seed)
        corrected_runs = tuple(runs[index] for runs in corrected_by_seed)
        epsilon = _compute_max_epsilon(hyperparameters, method, printed_runs)
        cells.append(GridCell(setting, method, TABLE_4[setting, method], epsilon, printed_runs, corrected_runs))
    return DpxfinMeasurements(
        summary, context.quick, seeds, hyperparameters, scale.corrected_rounds, TrainingSettings().delta, tuple(cells)
    )


def _run_printed_grid(
    context: StudyContext, table: Table, hyperparameters: PrintedHyperparameters, seed: int
) -> Iterator[PrintedRun]:
    key = new_key(seed)
    # Lazy, so that a seed whose runs all have checkpoints skips SMOTE.
    get_prepared_table = cache(lambda: preprocessing.prepare_table(table, keyed_generator(key, "rows")))

    def train_cell(setting: PaperSetting, method: PaperMethod) -> PrintedRun:
        prepared = get_prepared_table()
        splits = preprocessing.partition_rows(prepared, setting, keyed_generator(key, "banks", str(setting)))
        return train_as_printed(prepared, splits, method, hyperparameters, key, context.device)

    for setting, method in GRID:
        step_name = f"As printed, seed {seed}: {setting}, {METHOD_LABELS[method]}"
        yield context.run_step(step_name, PrintedRun, partial(train_cell, setting, method))


def _run_corrected_grid(
    context: StudyContext, tables: ProtocolTables, rounds: int, seed: int
) -> Iterator[CorrectedRun]:
    weight = tables.summary.negative_weight
    train_cell = partial(
        train_corrected, tables.corrected, rounds=rounds, negative_weight=weight, seed=seed, device=context.device
    )
    for setting, method in GRID:
        step_name = f"Corrected, seed {seed}: {setting}, {METHOD_LABELS[method]}"
        context.progress(step_name)
        # The checkpoint directory does not depend on the negative weight, so the checkpoint's name must.
        yield context.load_or_compute(
            f"{step_name}, weight {weight}", CorrectedRun, partial(train_cell, setting, method)
        )


def _compute_max_epsilon(
    hyperparameters: PrintedHyperparameters, method: PaperMethod, runs: Sequence[PrintedRun]
) -> float | None:
    """Maximize over all banks and seeds, because at low noise the smallest bank need not have the largest ε."""
    if method == "fedavg":
        return None
    step_counts = {hyperparameters.count_steps(sum(counts)) for run in runs for counts in run.class_counts}
    plan = hyperparameters.build_plan(method)
    return max(compute_dpsgd_epsilon(plan, step_count) for step_count in step_counts)
