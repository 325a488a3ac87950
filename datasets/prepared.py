"""Prepared training input: Parquet files of raw features and labels that `dpxfin.spark` has computed."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, ValidationError

from dpxfin.datasets.accounts import Hashes
from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.readers.batches import DataError, translate_read_errors
from dpxfin.datasets.readers.sources import Data
from dpxfin.datasets.schema import Schema, open_table
from dpxfin.datasets.settings import FORMAT_KEYS
from dpxfin.datasets.table import Table, read_table_chunks
from dpxfin.datasets.unit_partitions import ROW_INDEX, get_partition_size, partition_by_unit

VALUES_COLUMN, METADATA_KEY = "dpxfin_raw_features", "dpxfin"
_SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"


class PreparedMetadata(BaseModel):
    """The metadata of the column `VALUES_COLUMN`, which Spark stores in every file.

    Attributes:
        notice: States that the files are internal.
        format: The version of the file format.
        job: A random id, which is the same in all files of one job.
        table: The schema with which the rows were read.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    notice: str = "Internal: these files hold private rows, and must not leave the bank."
    format: Literal[1] = 1
    job: str
    table: Schema


@dataclass(frozen=True)
class PreparedInput:
    """A directory of prepared training input.

    Attributes:
        path: The directory.
        files: Its Parquet files.
        metadata: The first file's metadata.
    """

    path: Path
    files: tuple[Path, ...]
    metadata: PreparedMetadata

    def read_chunks(self, directory: Path | None, progress: Callable[[int], None] | None) -> Iterator[Table]:
        """Yield chunks of whole units, however the files split them. `directory` and `progress` are as for a table.

        Raises:
            DataError: A file is damaged or comes from another job, or there is no row.
        """
        schema = self.metadata.table
        input_count = len(list_inputs(schema))
        batches = self._read_batches(get_partition_size(input_count) // 8, progress)
        if schema.unit != "transaction":
            partitions = partition_by_unit([batches], _get_account_hashes, get_partition_size(input_count), directory)
            batches = (rows for (rows,) in partitions if rows is not None)
        has_rows = False
        for batch in batches:
            has_rows = True
            yield self._convert_batch(batch, input_count)
        if not has_rows:
            raise DataError(f"{self.path} has no rows")

    def _read_batches(self, batch_size: int, progress: Callable[[int], None] | None) -> Iterator[pa.RecordBatch]:
        from pyarrow.parquet import ParquetFile

        row_count = 0
        for path in self.files:
            if _read_metadata(path) != self.metadata:
                raise DataError(
                    f"{path} was not prepared by the same job as {self.files[0]}. Prepare the rows together."
                )
            with translate_read_errors(str(path)), ParquetFile(path) as file:
                for batch in file.iter_batches(batch_size):
                    row_count += len(batch)
                    if progress is not None:
                        progress(row_count // count_sides(self.metadata.table))
                    yield batch

    def _convert_batch(self, batch: pa.RecordBatch, input_count: int) -> Table:
        values = np.asarray(batch[VALUES_COLUMN].flatten())
        if values.size != len(batch) * input_count or values.dtype != np.float32 or not np.isfinite(values).all():
            raise DataError(f"{self.path}: every row must have {input_count} finite raw features. Prepare it again.")
        arrays: dict[str, Any] = {name: np.asarray(batch[name]) for name in batch.schema.names if name != VALUES_COLUMN}
        accounts = _get_account_hashes(batch) if "accounts" in arrays else None
        return Table(
            str(self.path),
            self.metadata.table,
            values.reshape(-1, input_count),
            arrays["labels"],
            arrays.get("times"),
            arrays.get("banks"),
            accounts,
            arrays.get(ROW_INDEX),
        )


def find_prepared_input(data: "Data | None") -> PreparedInput | None:
    """Return `data` as prepared input, or None if it is any other table."""
    if not isinstance(data, str | PathLike) or not (path := Path(data)).is_dir():
        return None
    files = tuple(sorted(file for file in path.glob("*.parquet") if not file.name.startswith((".", "_"))))
    metadata = _read_metadata(files[0]) if files else None
    return None if metadata is None else PreparedInput(path, files, metadata)


def read_training_chunks(
    data: Data,
    schema: Schema,
    *,
    earlier: "Data | None" = None,
    directory: Path | None = None,
    progress: Callable[[int], None] | None = None,
) -> Iterator[Table]:
    """Read a labelled table or prepared input in bounded memory. The arguments are those of `read_table_chunks`.

    Raises:
        DataError: `data` was prepared for other inputs than `schema`, or is not prepared although `earlier` is.
    """
    if (prepared := find_prepared_input(data)) is not None:
        if not has_same_inputs(prepared.metadata.table, schema):
            raise DataError(
                f"{data} was prepared with other columns, [data] settings or another unit than this model has. "
                "Prepare it again with schema_from."
            )
        return prepared.read_chunks(directory, progress)
    if schema.history and find_prepared_input(earlier) is not None:
        raise DataError(
            f"{earlier} is prepared input, which cannot serve as history. Prepare the test rows too, with history=."
        )
    return read_table_chunks(
        open_table(data, schema.settings), schema, earlier=earlier, directory=directory, progress=progress
    )


def has_same_inputs(first: Schema, second: Schema) -> bool:
    """Return whether the schemas `first` and `second` differ at most in how a file is written."""
    excluded: dict[str, Any] = {"settings": set(FORMAT_KEYS), "decimal_mark": True, "date_orders": True}
    return first.model_dump(exclude=excluded) == second.model_dump(exclude=excluded)


def _get_account_hashes(batch: pa.RecordBatch) -> Hashes:
    return np.asarray(batch["accounts"]).view(np.uint64)  # Spark has no unsigned integers


def _read_metadata(path: Path) -> PreparedMetadata | None:
    from pyarrow.parquet import read_metadata

    with translate_read_errors(str(path)):
        footer = read_metadata(path)
    if VALUES_COLUMN not in footer.schema.to_arrow_schema().names:
        return None
    try:
        fields = {field["name"]: field for field in json.loads(footer.metadata[_SPARK_SCHEMA_KEY])["fields"]}
        return PreparedMetadata.model_validate_json(fields[VALUES_COLUMN]["metadata"][METADATA_KEY])
    except (LookupError, TypeError, ValidationError, json.JSONDecodeError):
        raise DataError(f"{path} has lost the metadata of prepared input. Write it with Spark, unchanged.") from None
