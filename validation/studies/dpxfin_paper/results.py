"""The study's results. Their field names are the keys of results.json."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dpxfin.spec.arrays import Matrix, Vector
from dpxfin.validation.studies.claims import Claim
from dpxfin.validation.studies.dpxfin_paper.corrected_protocol import CorrectedRun
from dpxfin.validation.studies.dpxfin_paper.printed_protocol import PrintedHyperparameters, PrintedRun
from dpxfin.validation.studies.dpxfin_paper.settings import SETTINGS, ClassWeightedMetrics, PaperMethod, PaperSetting


@dataclass(frozen=True)
class DataSummary:
    """The rows that the study used.

    Attributes:
        name: The table's name.
        simulated: Whether the simulator generated the table.
        rows: Number of real rows.
        positives: Number of laundering rows among them.
        synthetic_rows: Number of rows that SMOTE adds.
        negative_weight: Number of negatives in the population per negative in the table.
        prevalence: Fraction of positives in the population.
    """

    name: str
    simulated: bool
    rows: int
    positives: int
    synthetic_rows: int
    negative_weight: float
    prevalence: float


@dataclass(frozen=True)
class GridCell:
    """The runs of one setting and method, which make one line of Table 4.

    Attributes:
        setting: The partition and the number of banks.
        method: The training method.
        in_paper: The published metrics.
        dpsgd_epsilon: The largest ε of any bank for the printed protocol's DP-SGD steps alone, or None without
            noise. It is not a guarantee for a real row.
        printed: Each seed's run of the printed protocol.
        corrected: Each seed's run of the corrected protocol.
    """

    setting: PaperSetting
    method: PaperMethod
    in_paper: ClassWeightedMetrics
    dpsgd_epsilon: float | None
    printed: tuple[PrintedRun, ...]
    corrected: tuple[CorrectedRun, ...]

    def collect_printed_metric(self, name: str) -> Vector:
        """Return each seed's held-out value of the field `name` of ClassWeightedMetrics."""
        return np.array([getattr(run.held_out.compute_weighted_metrics(), name) for run in self.printed])

    def collect_corrected_metric(self, name: str) -> Vector:
        """Return each seed's value of the field `name` of CorrectedRun."""
        return np.array([getattr(run, name) for run in self.corrected])

    def collect_best_local_accuracy(self) -> Vector:
        """Return each seed's highest accuracy on the local test rows, over the rounds."""
        return np.array([max(run.curve) for run in self.printed])

    def collect_minority_f1(self, prevalence: float) -> Vector:
        """Return each seed's held-out F1 of the laundering class at `prevalence`, under the printed protocol."""
        return np.array([run.held_out.compute_minority_f1(prevalence) for run in self.printed])


@dataclass(frozen=True)
class DpxfinMeasurements:
    """The runs of the whole grid.

    Attributes:
        data: The rows that were used.
        quick: Whether the study ran at its quick scale.
        seeds: The seed of each repetition.
        choices: The hyperparameters of the printed protocol.
        corrected_rounds: Rounds of the corrected protocol.
        delta: The δ of every ε.
        cells: One cell per setting and method, in the order of Table 4.
    """

    data: DataSummary
    quick: bool
    seeds: tuple[int, ...]
    choices: PrintedHyperparameters
    corrected_rounds: int
    delta: float
    cells: tuple[GridCell, ...]

    def get_cell(self, setting: PaperSetting, method: PaperMethod) -> GridCell:
        """Return the cell of `setting` and `method`."""
        return next(cell for cell in self.cells if (cell.setting, cell.method) == (setting, method))

    def compute_gains(
        self, collect_metric: Callable[[GridCell], Vector], settings: Sequence[PaperSetting] = SETTINGS
    ) -> Matrix:
        """Compute a metric of DPxFin minus that of DP-FedAvg, paired by seed.

        Args:
            collect_metric: Returns a cell's metric for each seed.
            settings: The settings to compare.

        Returns:
            The differences, shape [setting_count, seed_count].
        """
        pairs = [(self.get_cell(setting, "dpxfin"), self.get_cell(setting, "dp-fedavg")) for setting in settings]
        return np.array([collect_metric(adaptive) - collect_metric(fixed) for adaptive, fixed in pairs])

    def collect_epsilons(self, method: PaperMethod) -> Vector:
        """Return `dpsgd_epsilon` of `method` for each setting, with infinity for a method without noise."""
        return np.array([self.get_cell(setting, method).dpsgd_epsilon or np.inf for setting in SETTINGS])


@dataclass(frozen=True)
class DpxfinResults:
    """The content of results.json.

    Attributes:
        claims: The paper's claims, with their verdicts.
        study: The measurements.
        guarantee: Always False, because the runs are seeded and the metrics come from raw rows.
    """

    claims: tuple[Claim, ...]
    study: DpxfinMeasurements
    guarantee: bool = False
