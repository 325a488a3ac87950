"""The columns of a file from which each input of a model is computed."""

from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.schema import Schema

_AMLWORLD_ORIGINS: dict[str, tuple[str, ...]] = {
    "Amount Paid (ln USD)": ("Amount Paid",),
    "Same account": ("Account", "Account.1"),
    "Same bank": ("From Bank", "To Bank"),
    "Currency changes": ("Payment Currency", "Receiving Currency"),
    "Timestamp (hour)": ("Timestamp",),
    "Timestamp (weekday)": ("Timestamp",),
    "Outgoing": (),
}
_AMLWORLD_SIDE_ORIGINS = (
    {"Currency": ("Payment Currency",), "Amount (ln USD)": ("Amount Paid",)},
    {"Currency": ("Receiving Currency",), "Amount (ln USD)": ("Amount Received",)},
)


def list_input_origins(schema: Schema, side: int = 0) -> list[tuple[str, ...]]:
    """List the columns that each input of `schema` is computed from.

    Args:
        schema: The model's schema.
        side: Below `count_sides`. For an AMLworld payment, 0 is the sender's side and 1 the receiver's.

    Returns:
        The columns' names in the schema, for each input. A history feature and the side's direction have none.
    """
    inputs = list_inputs(schema.model_copy(update={"history": False}))
    origins: list[tuple[str, ...]]
    if schema.layout == "amlworld":
        known_origins = _AMLWORLD_ORIGINS | _AMLWORLD_SIDE_ORIGINS[side]
        origins = [known_origins.get(column.name, (column.name,)) for column in inputs]
    else:
        origins = [(column.name,) for column in schema.columns for _ in range(2 if column.kind == "time" else 1)]
        origins += schema.elapsed_pairs
    return origins + [()] * (len(list_inputs(schema)) - len(inputs))
