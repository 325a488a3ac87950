import pandas as pd
import pytest

from dpxfin.datasets.schema import AMLWORLD_COLUMNS, AMLWORLD_LABEL
from dpxfin.datasets.simulator import simulate
from dpxfin.graph.data import (
    read_multigraph,
)


@pytest.fixture(scope="session")
def build_table():
    """Build an AMLworld table. A row is a day in September, the sender's bank and id, the receiver's, and a label."""

    def build_rows(*rows):
        money = [10.0, "Euro", 10.0, "Euro", "ACH"]
        cells = [[f"2022/09/{day:02} 10:00", *endpoints, *money, label] for day, *endpoints, label in rows]
        return pd.DataFrame(cells, columns=[*AMLWORLD_COLUMNS, AMLWORLD_LABEL])

    return build_rows


@pytest.fixture(scope="session")
def simulation():
    return simulate(3_000, seed=0, prevalence=0.1)


@pytest.fixture(scope="session")
def graph(simulation):
    return read_multigraph(simulation.to_frame())
