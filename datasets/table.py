"""A labelled table of raw features, in memory as a whole or as a stream of chunks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from hashlib import file_digest, sha256
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpxfin.datasets.accounts import compute_canonical_order
from dpxfin.datasets.coverage import require_declared_categories
from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.features.extraction import FeatureExtractor, RawFeatures, list_inputs
from dpxfin.datasets.readers import cells
from dpxfin.datasets.readers.joining import (
    Columns,
    JoinedRows,
    concatenate_columns,
    extract_parts,
    join_partitions,
    join_raw_features,
)
from dpxfin.datasets.readers.sources import Batch, Data, DataError, Source
from dpxfin.datasets.schema import Schema, Unit, apply_privacy_unit, infer_schema, open_table
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.unit_partitions import ROW_INDEX
from dpxfin.runtime.threads import map_ahead


@dataclass(frozen=True)
class Table:
    """The raw features and labels of a table. `read_table` gives `count_sides` rows for each row of the file.

    Attributes:
        name: The name in error messages.
        schema: How the table was read.
        values: Raw features, shape [row_count, input_count].
        labels: Whether each row is positive.
        times: Seconds since 1970, if there is a time column.
        senders: The index of each row's bank in `bank_names`, or else its hash.
        accounts: The hash of each row's account or customer, if that is the privacy unit.
        row_indices: Each row's index in the whole table, in a chunk of a table that is not in file order.
    """

    name: str
    schema: Schema
    values: NDArray[np.float32]
    labels: NDArray[np.bool_]
    times: NDArray[np.float64] | None = None
    senders: NDArray[np.int32] | None = None
    accounts: NDArray[np.uint64] | None = None
    row_indices: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def positive_count(self) -> int:
        """The number of positive rows."""
        return int(np.count_nonzero(self.labels))

    def select(self, rows: NDArray[np.intp]) -> Self:
        """Return the rows at the indices `rows`."""
        return replace(
            self,
            values=self.values.take(rows, axis=0),
            labels=self.labels[rows],
            times=None if self.times is None else self.times[rows],
            senders=None if self.senders is None else self.senders[rows],
            accounts=None if self.accounts is None else self.accounts[rows],
            row_indices=None if self.row_indices is None else self.row_indices[rows],
        )

    def sort_by_account(self, rows: NDArray[np.intp] | None = None) -> Self:
        """Sort the rows into the canonical order of their accounts or customers. Without those, the order is kept.

        Args:
            rows: The indices of the rows to keep, or None for all. This needs half the memory of `select` and a sort.
        """
        if self.accounts is None:
            return self if rows is None else self.select(rows)
        if rows is None:
            return self.select(compute_canonical_order(self.accounts, self.labels, self.values))
        return self.select(rows[compute_canonical_order(self.accounts[rows], self.labels[rows], self.values[rows])])

    def digest(self) -> str:
        """A hash of the rows. It identifies private data, so it never goes in a release."""
        digest = sha256()
        for array in (self.values, self.labels, self.times, self.senders, self.accounts):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def require_both_classes(self, which: str = "rows") -> None:
        """Raise `DataError` if all labels are equal. `which` names the rows in the message."""
        require_both_classes(self.name, self.schema, len(self), self.positive_count, which)


def require_both_classes(name: str, schema: Schema, row_count: int, positive_count: int, which: str = "rows") -> None:
    """Raise `DataError` unless `positive_count` is between 0 and `row_count`, for the `which` of the table `name`."""
    if positive_count in (0, row_count):
        kind = "positive" if positive_count else "negative"
        raise DataError(
            f"{name}, column {schema.label!r}: all {row_count:,} {which} are {kind}. Both classes are needed."
        )


def infer_table_schema(source: Source, settings: DataSettings, unit: Unit, history: bool | None) -> Schema:
    """Infer the types and formats of `source`. `settings`, `unit` and `history` are as in `read_table`.

    Raises:
        DataError: A column is absent, or too few units decide a type or a format.
    """
    schema = apply_privacy_unit(infer_schema(source, settings, unit), source, unit, history)
    extractor, first = FeatureExtractor(source, schema), source.first
    # Extracting any row infers the formats, from as much of the source as that takes.
    extractor.extract_with_parties(replace(first, cells=[column[:1] for column in first.cells], rows=first.rows[:1]))
    return extractor.record_formats()


def read_table(
    data: Data,
    settings: DataSettings | None = None,
    *,
    schema: Schema | None = None,
    unit: Unit = "transaction",
    history: bool | None = None,
    earlier: "Data | None" = None,
) -> Table:
    """Read a labelled table.

    Args:
        data: A file, a directory, a glob pattern, a list of files or a DataFrame.
        settings: The `[data]` settings from which the schema is inferred.
        schema: An existing schema, which replaces `settings`, `unit` and `history`.
        unit: The privacy unit.
        history: Whether to add history features. None adds them for the account and customer units.
        earlier: Earlier payments that history features also read.

    Returns:
        The raw features and labels.

    Raises:
        DataError: A column is absent, or a cell does not match its column's type.
    """
    source = open_table(data, schema.settings if schema else settings or DataSettings())
    schema = schema or infer_table_schema(source, settings or DataSettings(), unit, history)
    parts, columns = map(list, zip(*_read_batches(source, schema), strict=True))
    joined = join_raw_features(parts, schema, extract_parts(earlier, schema))
    return _create_table(source.name, schema, replace(joined, columns=concatenate_columns(columns)))


def read_table_chunks(
    source: Source,
    schema: Schema,
    *,
    earlier: "Data | None" = None,
    directory: Path | None = None,
    progress: Callable[[int], None] | None = None,
) -> Iterator[Table]:
    """Read a labelled table in bounded memory.

    Args:
        source: The table.
        schema: How it is read.
        earlier: Earlier payments that history features also read.
        directory: Where the temporary file of a large table of accounts or customers is created.
        progress: Receives the number of rows that have been read, after each batch.

    Yields:
        The rows of `read_table`, in chunks of whole privacy units. Only transactions are always in file order.

    Raises:
        DataError: A column is absent, or a cell does not match its column's type.
    """
    batches = _read_batches(source, schema, progress)
    if schema.unit == "transaction":
        chunks: Iterator[JoinedRows] = (JoinedRows(part.values, part.times, None, columns) for part, columns in batches)
    else:
        chunks = join_partitions(batches, schema, earlier, directory)
    return (_create_table(source.name, schema, rows) for rows in chunks)


def extract_labelled_batch(extractor: FeatureExtractor, batch: Batch) -> tuple[RawFeatures, Columns]:
    """Extract the raw features of `batch` with `extractor`, and the columns "labels" and, if known, "banks"."""
    schema, features = extractor.schema, extractor.extract_with_parties(batch)
    label_index = extractor.header.find_column(schema.label)
    labels = cells.read_labels(extractor.map_values(batch), label_index, schema.settings.positive)
    columns: Columns = {"labels": labels.repeat(count_sides(schema))}
    if features.senders is not None:
        columns["banks"] = _encode_senders(batch, features.senders, extractor)
    return replace(features, senders=None), columns


def _read_batches(
    source: Source, schema: Schema, progress: Callable[[int], None] | None = None
) -> Iterator[tuple[RawFeatures, Columns]]:
    extractor = FeatureExtractor(source, schema)
    extractor.header.find_column(schema.label)
    # The code of an undeclared category is the highest, so the lowest code of each input suffices for the check.
    categorical = [index for index, column in enumerate(list_inputs(schema)) if column.categories]
    minima, row_count = np.full(len(list_inputs(schema)), np.inf, np.float32), 0
    for part, columns in map_ahead(lambda batch: extract_labelled_batch(extractor, batch), source.batches()):
        minima[categorical] = [part.values[:, index].min(initial=minima[index]) for index in categorical]
        row_count += len(part.values)
        if progress is not None:
            progress(row_count // count_sides(schema))
        yield part, columns
    require_declared_categories(source, schema, np.broadcast_to(minima, (row_count, len(minima))))


def _create_table(name: str, schema: Schema, rows: JoinedRows) -> Table:
    labels, banks, row_indices = rows.columns["labels"], rows.columns.get("banks"), rows.columns.get(ROW_INDEX)
    return Table(name, schema, rows.values, labels, rows.times, banks, rows.accounts, row_indices)


class ChunkDigest:
    """A hash of a table that is read in chunks. It identifies private data, so it never goes in a release."""

    def __init__(self) -> None:
        self._digests = {name: sha256() for name in ("values", "labels", "times", "senders", "accounts")}

    def add_chunk(self, chunk: Table) -> Table:
        """Hash the next `chunk`, and return it."""
        for name, digest in self._digests.items():
            if (array := getattr(chunk, name)) is not None:
                digest.update(np.ascontiguousarray(array).data)
        return chunk

    def compute_digest(self) -> str:
        """Return the hexadecimal hash of the chunks so far, which does not depend on where they were cut."""
        return sha256(b"".join(digest.digest() for digest in self._digests.values())).hexdigest()


def compute_data_digest(data: "Data | None", settings: DataSettings) -> str:
    """Compute a SHA-256 digest that changes whenever the input does. It identifies private data.

    Args:
        data: Anything that `read_table` accepts, or None. A single file is hashed as bytes, without parsing.
        settings: The settings with which any other input is opened.

    Returns:
        The hexadecimal digest, or "" for None.
    """
    if data is None:
        return ""
    if isinstance(data, str | PathLike) and Path(data).is_file():
        with Path(data).open("rb") as file:
            return file_digest(file, "sha256").hexdigest()
    source = open_table(data, settings)
    digest = sha256(repr(source.columns).encode())
    for batch in source.batches():
        # The raw buffers of a slice may span the whole table, whereas serialization keeps only the slice.
        digest.update(pa.record_batch(list(batch.cells), names=source.columns).serialize())
    return digest.hexdigest()


def _encode_senders(batch: Batch, senders: pa.Array, extractor: FeatureExtractor) -> NDArray[np.int32]:
    settings = extractor.schema.settings
    if not settings.bank_names:
        return cells.map_distinct(senders, cells.hash_text).astype(np.int32)
    known = {cells.normalize_category(name).lstrip("0"): index for index, name in enumerate(settings.bank_names)}
    if len(known) < len(settings.bank_names):
        raise DataError("bank_names lists a bank twice")
    codes = cells.map_distinct(senders, lambda name: known.get(name, -1))
    side_count = count_sides(extractor.schema)
    for side, name in enumerate((settings.bank or "From Bank", "To Bank")[:side_count]):
        batch.require(extractor.header.find_column(name), codes[side::side_count] >= 0, "is not among bank_names")
    return codes.astype(np.int32)
