"""The simulator as a data source, for commands that are run without a data file."""

from dpxfin.datasets.readers.sources import Source, create_batch_source
from dpxfin.datasets.schema import AMLWORLD_COLUMNS, AMLWORLD_LABEL

DEFAULT_ROW_COUNT = 1_000_000


def create_simulated_source(
    row_count: int = DEFAULT_ROW_COUNT, *, seed: int = 0, prevalence: float | None = None
) -> Source:
    """Create a deterministic source of simulated payments in AMLworld's layout.

    Args:
        row_count: The number of rows.
        seed: The simulator's seed.
        prevalence: The fraction of rows that are laundering. None selects HI-Small's.

    Returns:
        A source that yields the same rows on every read.

    Raises:
        ValueError: An argument is outside the limits of `simulate`.
    """
    from dpxfin.datasets.simulator import PREVALENCE, simulate

    simulation = simulate(row_count, seed=seed, prevalence=PREVALENCE if prevalence is None else prevalence)
    return create_batch_source(f"{row_count:,} simulated rows", (*AMLWORLD_COLUMNS, AMLWORLD_LABEL), simulation.batches)
