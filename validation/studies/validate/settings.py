"""The sizes and methods of the privacy-utility curve. The checks' own sizes are in `checks.suite`."""

from dataclasses import dataclass

LOCAL, POOLED, FEDAVG = "Local only", "Pooled", "FedAvg"
PRIVATE_METHODS = {"DP-FedAvg": "dp-fedavg", "DPxFin": "dpxfin"}  # the value of `method`, by title
METHOD_TITLES = (*PRIVATE_METHODS, FEDAVG, POOLED, LOCAL)
MAX_TEST_ROW_COUNT = 30_000  # of each class


@dataclass(frozen=True)
class CurveScale:
    """The size of the privacy-utility curve.

    Attributes:
        simulated_row_count: Number of simulated rows, if no table is given.
        simulated_prevalence: Their fraction of positives, or None for the simulator's default.
        epsilons: The budgets of the private methods.
        run_count: Number of repetitions.
        round_count: Number of training rounds, or None for the default of `TrainingSettings`.
        max_cell_count: The limit on rows × inputs, which bounds the time of the histogram queries.
        max_minority_cell_count: The limit on the minority class's rows × inputs, which bounds the time of training.
    """

    simulated_row_count: int
    simulated_prevalence: float | None
    epsilons: tuple[float, ...]
    run_count: int
    round_count: int | None
    max_cell_count: int
    max_minority_cell_count: int


FULL_SCALE = CurveScale(1_000_000, None, (0.25, 1.0, 4.0, 16.0), 4, None, 50_000_000, 200_000)
QUICK_SCALE = CurveScale(100_000, 0.01, (1.0, 4.0), 3, 10, 12_500_000, 50_000)
