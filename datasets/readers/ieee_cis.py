"""The IEEE-CIS fraud files (Vesta and the IEEE Computational Intelligence Society, 2019) as one table.

Transactions are left-joined to identities on TransactionID. The files may not be redistributed.
"""

import re
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpxfin.datasets.readers.cells import read_identifiers
from dpxfin.datasets.readers.sources import Data, DataError, Source, open_source
from dpxfin.datasets.schema import Header
from dpxfin.datasets.settings import DataSettings

KEY, LABEL, CLOCK = "TransactionID", "isFraud", "TransactionDT"
MAX_IDENTITIES = 2_000_000  # they are held in memory; the public file has 144,233
# Many of these are empty for thousands of rows on end, so their type cannot be told from the first rows.
TEXT_COLUMNS = (
    *("ProductCD", "card4", "card6", "P_emaildomain", "R_emaildomain", "DeviceType", "DeviceInfo"),
    *(f"M{number}" for number in range(1, 10)),
    *(f"id_{number}" for number in (12, 15, 16, 23, 27, 28, 29, 30, 31, 33, 34, 35, 36, 37, 38)),
)


def is_transactions(source: Source) -> bool:
    """Return whether `source` has the columns of a transaction file."""
    return _has_columns(source, KEY, CLOCK, "TransactionAmt", "ProductCD")


def is_identities(source: Source) -> bool:
    """Return whether `source` has identity columns, as an identity file or a joined table does."""
    return _has_columns(source, KEY, "id_01")


def find_identity_file(transactions: Path) -> Path | None:
    """Return the identity file in the directory of `transactions` with the matching name, or None."""
    name = re.sub("transaction", "identity", transactions.name, flags=re.IGNORECASE)
    path = transactions.with_name(name)
    return path if path != transactions and path.is_file() else None


def open_ieee_cis(transactions: Data, identities: "Data | None" = None) -> Source:
    """Open the transactions, left-joined to the identities.

    Args:
        transactions: The transaction table.
        identities: The identity table. The default is the matching file in the same directory, if any.

    Returns:
        The joined source.

    Raises:
        DataError: A table has other columns, or an identity key is duplicated.
    """
    source = open_source(transactions)
    if not is_transactions(source):
        raise DataError(f"{source.name} is not an IEEE-CIS transaction file. {Header(source, {}).describe_columns()}")
    if is_identities(source):
        if identities is not None:
            raise DataError(f"{source.name} has the identity columns already. Leave the identity file out.")
        return source
    if identities is None and isinstance(transactions, str | PathLike):
        identities = find_identity_file(Path(transactions))
    return source if identities is None else _join_sources(source, open_source(identities))


def build_data_settings(source: Source, user_settings: DataSettings | None = None) -> DataSettings:
    """Add the layout's label, types and ignored columns to the user's settings.

    Args:
        source: The joined table.
        user_settings: The `[data]` settings.

    Returns:
        The combined settings.

    Raises:
        DataError: The table has no label.
    """
    user_settings = user_settings or DataSettings()
    if user_settings.label is None and not _has_columns(source, LABEL):
        raise DataError(f"{source.name} has no column {LABEL!r}. The test files are unlabelled: use the train files.")
    layout = {
        "label": user_settings.label or LABEL,
        "ignore": (*user_settings.ignore, KEY, CLOCK),
        "text": (*user_settings.text, *(name for name in TEXT_COLUMNS if _has_columns(source, name))),
        "decimal": user_settings.decimal or ".",
    }
    return user_settings.model_copy(update=layout)


def _has_columns(source: Source, *names: str) -> bool:
    header = Header(source, {})
    return all(header.match_columns(name) for name in names)


def _join_sources(transactions: Source, identities: Source) -> Source:
    if not is_identities(identities) or is_transactions(identities):
        raise DataError(
            f"{identities.name} is not an IEEE-CIS identity file. {Header(identities, {}).describe_columns()}"
        )
    keys, extra = _read_identities(identities)
    columns = (*transactions.columns, *extra.column_names)
    key = Header(transactions, {}).find_column(KEY)

    def read() -> Iterator[tuple[pa.RecordBatch, NDArray[np.int64]]]:
        matched = 0
        for batch in transactions.batches():
            positions = pc.index_in(read_identifiers(batch, key), keys)
            matched += len(positions) - positions.null_count
            yield pa.record_batch([*batch.cells, *extra.take(positions).columns], names=columns), batch.rows
        if not matched:
            raise DataError(
                f"no {KEY} of {identities.name} occurs in {transactions.name}. Pair the two train files, or the two "
                "test files."
            )

    return Source(f"{transactions.name} with {identities.name}", columns, read)


def _read_identities(source: Source) -> tuple[pa.Array, pa.RecordBatch]:
    key = Header(source, {}).find_column(KEY)
    others = [position for position in range(len(source.columns)) if position != key]
    keys, rows, batches = [], [], []
    for batch in source.batches():
        if batch.rows[-1] > MAX_IDENTITIES:
            raise DataError(f"{source.name} has more than {MAX_IDENTITIES:,} rows, which is the limit for identities")
        keys.append(read_identifiers(batch, key))
        rows.append(batch.rows)
        batches.append(batch)
    joined = pa.concat_arrays(keys)
    firsts = np.asarray(pc.index_in(joined, joined))
    if len(repeats := np.flatnonzero(firsts != np.arange(len(joined)))):
        again, first = np.concatenate(rows)[[repeats[0], firsts[repeats[0]]]]
        raise DataError(f"{source.name}, row {again}, column {KEY!r}: the id repeats row {first}. Keep one of the two.")
    cells = [pa.concat_arrays([batch.cells[position] for batch in batches]) for position in others]
    # The test file spells id_01 as id-01.
    names = [re.sub(r"^id-(?=\d+$)", "id_", source.columns[position]) for position in others]
    return joined, pa.record_batch(cells, names=names)
