"""The raw features of a Spark DataFrame, computed by the single-machine code on partitions of whole units."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, functions
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType, TimestampType

from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.features.extraction import FeatureExtractor, RawFeatures, list_inputs
from dpxfin.datasets.readers.batches import Batch
from dpxfin.datasets.readers.joining import Columns, JoinedRows, hash_packed_units, join_packed_rows, pack_raw_features
from dpxfin.datasets.readers.sources import DataError, Source, create_batch_source
from dpxfin.datasets.schema import Schema
from dpxfin.datasets.table import extract_labelled_batch
from dpxfin.datasets.unit_partitions import (
    ROW_INDEX,
    coalesce_batches,
    get_partition_size,
    partition_by_unit,
    to_numpy,
)

SAMPLE_ROWS, _SAMPLE_CELLS = 20_000, 1 << 20
_BATCH_CELLS = 1 << 21
_LEADING_ROWS = 1000  # of the sample. They fix a column's currency on every executor.
_UTC_NAMES = ("UTC", "Etc/UTC", "GMT", "Etc/GMT", "Z", "+00:00")
_LABEL_COLUMNS = ("labels", "banks")

type RowFunction = Callable[[JoinedRows], Sequence[pa.Array]]


@dataclass(frozen=True)
class _BatchPacker:
    """Extracts raw features on an executor. The sample precedes each batch, so that all infer the same formats."""

    name: str
    columns: tuple[str, ...]
    sample: pa.RecordBatch
    schema: Schema
    is_labelled: bool
    keep_columns: bool = False

    def extract_batch(self, extractor: FeatureExtractor, batch: Batch) -> tuple[RawFeatures, Columns]:
        if self.is_labelled:
            return extract_labelled_batch(extractor, batch)
        extract = extractor.extract_with_parties if self.schema.history else extractor.extract_features
        return extract(batch), {}

    def pack_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield the packed rows of `batches`, whose last column is a row id."""
        for batch in coalesce_batches(filter(len, batches), _BATCH_CELLS // len(self.columns)):
            yield from self._pack_batch(batch)

    def _pack_batch(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        cells, side_count = batch.drop_columns(ROW_INDEX), count_sides(self.schema)
        source = create_batch_source(self.name, self.columns, lambda: (self.sample, cells))
        extractor, (first, *others) = FeatureExtractor(source, self.schema), source.batches()
        leading_cells = [column[:_LEADING_ROWS] for column in first.cells]
        self.extract_batch(extractor, replace(first, cells=leading_cells, rows=first.rows[:_LEADING_ROWS]))
        for rows in others:
            rows = replace(rows, source=f"a batch of {self.name}", rows=rows.rows - len(self.sample))
            part, columns = self.extract_batch(extractor, rows)
            indices = (rows.rows - 1).repeat(side_count)
            row_indices = np.asarray(batch[ROW_INDEX])[indices] * side_count + np.arange(len(indices)) % side_count
            packed = pack_raw_features(part, self.schema, {**columns, ROW_INDEX: row_indices})
            kept = cells.take(indices) if self.keep_columns else cells.select([])
            # Spark has no lists of a fixed size.
            values = packed["values"].cast(pa.list_(pa.float32()))
            yield pa.record_batch(
                [*kept.columns, values, *packed.columns[1:]], names=[*kept.schema.names, *packed.schema.names]
            )


class SparkTable:
    """A Spark DataFrame, with its leading rows on the driver.

    Args:
        frame: The rows.
        name: The name in error messages.

    Attributes:
        column_ids: The names of the columns within the job. The user's names may be duplicated or hold dots.

    Raises:
        DataError: `frame` has no rows.
    """

    def __init__(self, frame: DataFrame, name: str) -> None:
        self._name, self._columns = name, tuple(frame.columns)
        self.column_ids = [f"column_{index}" for index in range(len(self._columns))]
        self._frame = frame.toDF(*self.column_ids).dropna(how="all")
        sample = self._frame.limit(min(SAMPLE_ROWS, _SAMPLE_CELLS // len(self._columns))).toArrow()
        if not len(sample):
            raise DataError(f"{name} has no rows")
        self._sample = pa.concat_batches(sample.to_batches())

    def open_sample(self) -> Source:
        """Open the leading rows, from which types and formats are inferred."""
        return create_batch_source(self._name, self._columns, lambda: [self._sample])

    def extract_sample(self, schema: Schema, *, is_labelled: bool = False) -> tuple[RawFeatures, Columns]:
        """Extract the leading rows under `schema`, with their labels if `is_labelled`. Raises `DataError`."""
        source, packer = self.open_sample(), _BatchPacker(self._name, self._columns, self._sample, schema, is_labelled)
        extractor = FeatureExtractor(source, schema)
        self._require_time_zone(extractor)
        return packer.extract_batch(extractor, source.first)

    def _require_time_zone(self, extractor: FeatureExtractor) -> None:
        """Spark shows an instant in the session's zone, and the reader in UTC, so either could be the one meant."""
        schema, session_zone = extractor.schema, self._frame.sparkSession.conf.get("spark.sql.session.timeZone")
        if schema.settings.time_zone or session_zone in _UTC_NAMES:
            return
        names = [column.name for column in schema.columns if column.kind == "time"]
        for name in ["Timestamp"] if schema.layout == "amlworld" else filter(None, [*names, schema.settings.time]):
            if isinstance(self._frame.schema[extractor.header.find_column(name)].dataType, TimestampType):
                raise DataError(
                    f"{self._name}, column {name!r} holds instants, and spark.sql.session.timeZone is {session_zone}. "
                    "Set time_zone under [data] to the zone of the model's hours, or cast the column to timestamp_ntz."
                )

    def pack_rows(self, schema: Schema, *, is_labelled: bool = False, keep_columns: bool = False) -> DataFrame:
        """Return the rows as `pack_raw_features` does under `schema`, with the options of `map_rows`."""
        part, columns = self.extract_sample(schema, is_labelled=is_labelled)
        packed = pack_raw_features(part, schema, {**columns, ROW_INDEX: np.zeros(len(part.values), np.int64)}).schema
        packed = packed.set(0, pa.field("values", pa.list_(pa.float32())))
        fields = [*(self._frame.schema.fields if keep_columns else ()), *from_arrow_schema(packed).fields]
        packer = _BatchPacker(self._name, self._columns, self._sample, schema, is_labelled, keep_columns)
        numbered = self._frame.withColumn(ROW_INDEX, functions.monotonically_increasing_id())
        return numbered.mapInArrow(packer.pack_batches, StructType(fields).toNullable())


def map_rows(
    table: SparkTable,
    schema: Schema,
    earlier: SparkTable | None,
    function: RowFunction,
    output_types: str,
    *,
    is_labelled: bool = False,
    keep_columns: bool = False,
) -> DataFrame:
    """Apply a function to the raw features of a table. Rows are shuffled by unit only for history features.

    Args:
        table: The rows.
        schema: How they are read.
        earlier: Earlier payments that history features also read.
        function: Maps some rows to new columns of the same length.
        output_types: The names and types of the new columns, in Spark's DDL.
        is_labelled: Whether `function` also gets the columns of `extract_labelled_batch`.
        keep_columns: Whether the result also has the table's columns, under its `column_ids`.

    Returns:
        `count_sides` rows for each row, with the new columns. The sides of a payment have consecutive values in the
        column `ROW_INDEX`, of which the first is even.
    """
    rows = table.pack_rows(schema, is_labelled=is_labelled, keep_columns=keep_columns)
    if earlier is not None:  # a null index marks an earlier row
        rows = rows.unionByName(earlier.pack_rows(schema).drop(ROW_INDEX), allowMissingColumns=True)
    kept_names = [*(table.column_ids if keep_columns else ()), ROW_INDEX]
    output_schema = StructType([*rows.select(*kept_names).schema.fields, *StructType.fromDDL(output_types).fields])  # type: ignore[attr-defined]
    output_names, partition_size = output_schema.names, get_partition_size(len(list_inputs(schema)))
    value_type = pa.list_(pa.float32(), len(list_inputs(schema.model_copy(update={"history": False}))))

    def join_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        batches = (
            batch.set_column(batch.schema.get_field_index("values"), "values", batch["values"].cast(value_type))
            for batch in batches
        )
        if schema.history:
            partitions = partition_by_unit([batches], hash_packed_units, partition_size)
            batches = (batch for (batch,) in partitions if batch is not None)
        for batch in batches:
            is_earlier = batch[ROW_INDEX].is_null()
            current, earlier_rows = batch.filter(pc.invert(is_earlier)), batch.filter(is_earlier)
            if len(current):
                joined = join_packed_rows(current, schema, earlier_rows if len(earlier_rows) else None)
                columns = {name: to_numpy(current[name]) for name in _LABEL_COLUMNS if name in current.schema.names}
                new_columns = function(replace(joined, columns=columns))
                yield pa.record_batch([*current.select(kept_names).columns, *new_columns], names=output_names)

    return (rows.repartition("units") if schema.history else rows).mapInArrow(join_batches, output_schema)
