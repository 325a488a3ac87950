"""The study's results. Their field names are the keys of results.json."""

from dataclasses import dataclass

from dpxfin.validation.statistics import Estimate
from dpxfin.validation.studies.claims import Claim


@dataclass(frozen=True)
class ReconstructionAccuracy:
    """The fractions of cells that an attack or a baseline reconstructs correctly.

    Attributes:
        name: The defence or the baseline.
        accuracy: The mean over batches, with its interval.
        batches: The accuracy on each batch.
        columns: The accuracy on each column.
        close: Like `columns`, but a number is correct only within RELATIVE_TOLERANCE of its true value.
        whole_rows: Fraction of rows whose cells are all correct.
    """

    name: str
    accuracy: Estimate
    batches: list[float]
    columns: list[float]
    close: list[float]
    whole_rows: float


@dataclass(frozen=True)
class DefenceResult:
    """The attack's result against one defence.

    Attributes:
        guess: The accuracy of the reconstruction.
        noise_multiplier: The defence's noise multiplier.
        epsilon: The ε of this one update, or None without noise.
        lift: The accuracy minus that of the better baseline, paired by batch.
        column_lifts: Each column's accuracy minus that of the better baseline for the column.
        surest: The accuracy on the lowest-entropy quarter of each non-constant column.
        label_error: Mean absolute error of the recovered number of positives.
    """

    guess: ReconstructionAccuracy
    noise_multiplier: float
    epsilon: float | None
    lift: Estimate
    column_lifts: list[float]
    surest: float
    label_error: float


@dataclass(frozen=True, kw_only=True)
class TabLeakResults:
    """The content of results.json.

    Attributes:
        data: The table's name.
        columns: The names of the attacked columns.
        constant_columns: Those with a single value.
        numeric_columns: Those that are not categorical.
        batch: Rows per attacked update.
        seeds: The seed of each batch.
        restarts: Independent reconstructions per attack.
        steps: Optimization steps per reconstruction.
        delta: The δ of every ε.
        default_run_epsilon: The ε of a whole default run.
        baselines: The accuracy of the random guess and of the constant guess, which do not read the update.
        findings: One result per defence.
        claims: The claims of DPxFin's Table 3, with their verdicts.
        guarantee: Always False, because the runs are seeded and the metrics come from raw rows.
    """

    data: str
    columns: list[str]
    constant_columns: list[str]
    numeric_columns: list[str]
    batch: int
    seeds: list[int]
    restarts: int
    steps: int
    delta: float
    default_run_epsilon: float | None
    baselines: list[ReconstructionAccuracy]
    findings: list[DefenceResult]
    claims: tuple[Claim, ...]
    guarantee: bool = False
