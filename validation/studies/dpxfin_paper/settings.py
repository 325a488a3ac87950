"""The experiment grid and Table 4 of the DPxFin paper (arXiv:2603.19314), and the constants that this study adds."""

from dataclasses import dataclass
from itertools import product
from typing import Literal

from dpxfin.federation.settings import TrainingSettings

type PaperMethod = Literal["fedavg", "dp-fedavg", "dpxfin"]

# Stated by the paper.
METHOD_LABELS: dict[PaperMethod, str] = {"fedavg": "FedAvg", "dp-fedavg": "DP-FedAvg", "dpxfin": "DPxFin"}
NOISE_MULTIPLIER = 1.0
DIRICHLET_CONCENTRATION = 1.0
HELD_OUT_FRACTION = 0.2
POSITIVES_PER_NEGATIVE = 0.5  # inferred: this ratio takes the paper's 5 million rows to its 7.5 million

# Chosen by this study.
LOCAL_TEST_FRACTION = 0.1
SMOTE_NEIGHBOUR_COUNT = 5
CORRECTED_EPSILON = 1.0
ALERT_BUDGET = 0.05
ACCURACY_TOLERANCE = 0.02  # twice the rounding step of Table 4
MAX_ROWS = 40_000_000


@dataclass(frozen=True)
class DpxfinScale:
    """The size of the study.

    Attributes:
        simulated_row_count: Default number of simulated rows.
        seed_count: Default number of repetitions.
        printed_rounds: Rounds of the printed protocol.
        corrected_rounds: Rounds of the corrected protocol.
        max_class_sizes: Maximum numbers of negatives and positives, or None to use every row.
    """

    simulated_row_count: int
    seed_count: int
    printed_rounds: int
    corrected_rounds: int
    max_class_sizes: tuple[int, int] | None = None


@dataclass(frozen=True)
class PaperSetting:
    """One consortium of the paper's grid.

    Attributes:
        partition: How rows are assigned to banks.
        banks: Number of banks.
    """

    partition: Literal["iid", "dirichlet"]
    banks: int

    @property
    def distribution(self) -> str:
        """The paper's name for the partition."""
        return "IID" if self.partition == "iid" else "Non-IID"

    def __str__(self) -> str:
        # Part of a random-stream label and of the checkpoint names.
        return f"{self.distribution}, {self.banks} banks"


@dataclass(frozen=True)
class ClassWeightedMetrics:
    """The four metrics of Table 4. `f1`, `precision` and `recall` are averaged over both classes by row count."""

    accuracy: float
    f1: float
    precision: float
    recall: float


FULL_SCALE = DpxfinScale(500_000, seed_count=5, printed_rounds=10, corrected_rounds=TrainingSettings().rounds)
QUICK_SCALE = DpxfinScale(300_000, seed_count=3, printed_rounds=5, corrected_rounds=10, max_class_sizes=(5_000, 1_000))

IID_SETTINGS = tuple(PaperSetting("iid", bank_count) for bank_count in (5, 10, 15))
NON_IID_SETTINGS = tuple(PaperSetting("dirichlet", bank_count) for bank_count in (5, 10, 15))
SETTINGS = IID_SETTINGS + NON_IID_SETTINGS
GRID = tuple(product(SETTINGS, METHOD_LABELS))
_TABLE_4_PERCENTAGES = (  # one line per setting, with one tuple per method
    *((94, 94, 94, 94), (89, 90, 90, 89), (91, 91, 91, 91)),
    *((93, 93, 93, 93), (90, 90, 91, 90), (91, 91, 91, 91)),
    *((93, 93, 93, 93), (88, 88, 89, 88), (89, 89, 89, 89)),
    *((94, 94, 94, 94), (87, 87, 88, 87), (89, 89, 90, 89)),
    *((93, 92, 92, 93), (88, 88, 89, 88), (90, 90, 90, 90)),
    *((92, 92, 92, 92), (90, 90, 90, 90), (91, 91, 91, 91)),
)
TABLE_4 = {
    cell: ClassWeightedMetrics(*(percentage / 100 for percentage in percentages))
    for cell, percentages in zip(GRID, _TABLE_4_PERCENTAGES, strict=True)
}
