"""The columns that define the customer unit, and the two rows that it derives from an AMLworld payment."""

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.readers.batches import Batch
from dpxfin.datasets.readers.cells import map_distinct
from dpxfin.datasets.schema import Schema, normalize_name
from dpxfin.spec import implements

# 1 is outgoing. Credit and debit refer to the customer's account, as on its statement.
DIRECTION_VALUES = {
    **dict.fromkeys(("in", "incoming", "credit", "c", "cr", "crdt"), 0),
    **dict.fromkeys(("out", "outgoing", "debit", "d", "dr", "dbit"), 1),
}
CHANNEL_NAMES = ("channel", "paymentchannel", "paymentformat", "paymentmethod", "paymenttype")


def read_directions(batch: Batch, column: int) -> NDArray[np.bool_]:
    """Parse a direction column.

    Args:
        batch: The rows.
        column: The column index.

    Returns:
        Whether each row is outgoing.

    Raises:
        DataError: A direction is missing or unrecognized.
    """
    codes = map_distinct(batch.cells[column], lambda key: DIRECTION_VALUES.get(key, -1))
    batch.require(column, codes >= 0, "is not a direction. Use in/out or credit/debit, or map it with `values`.")
    return np.asarray(codes == 1)


def find_channel_input(schema: Schema) -> str | None:
    """Return the name of the text input that `channel` declares in `schema`, or else the first in `CHANNEL_NAMES`."""
    if schema.layout == "amlworld":
        return "Payment Format"
    keys = [normalize_name(schema.settings.channel)] if schema.settings.channel else CHANNEL_NAMES
    names = {normalize_name(column.name): column.name for column in schema.columns if column.kind == "text"}
    return next((names[key] for key in keys if key in names), None)


def count_sides(schema: Schema) -> int:
    """Return how many consecutive rows of raw features one row of a file gives under `schema`.

    It is 2 for an AMLworld file with the customer unit: the sender's outgoing row, then the receiver's incoming row.
    """
    return 2 if schema.layout == "amlworld" and schema.unit == "customer" else 1


@implements("UNI-9")
def select_sides(schema: Schema, margins: NDArray[np.float64]) -> NDArray[np.intp]:
    """Select the side that determines the score of each row of a file: the one with the higher margin.

    Args:
        schema: The model's schema.
        margins: The log-odds of each row of raw features, shape [side_count * row_count].

    Returns:
        Indices into `margins`, shape [row_count]. A tie selects the outgoing side.
    """
    side_count = count_sides(schema)
    return np.asarray(np.arange(0, len(margins), side_count) + margins.reshape(-1, side_count).argmax(axis=1))
