"""The input of `train`: its schema, and the single pass that splits its rows among the banks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from dpxfin.api.runs import RunState
from dpxfin.api.warm_start import WarmStart
from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.prepared import find_prepared_input, read_training_chunks
from dpxfin.datasets.readers.sources import Data, DataError
from dpxfin.datasets.schema import Schema, apply_format_settings, open_table
from dpxfin.datasets.settings import FORMAT_KEYS, DataSettings
from dpxfin.datasets.table import ChunkDigest, Table, infer_table_schema, read_table
from dpxfin.federation.consortium import StoredConsortium, store_consortium
from dpxfin.federation.settings import TrainingSettings
from dpxfin.runtime.batch_spool import BatchSpool

_PROGRESS_INTERVAL = 1_000_000  # rows


@dataclass(frozen=True)
class TrainingSource:
    """A training table whose schema is known.

    Attributes:
        data: The open table, or the directory of prepared input.
        schema: How it is read.
        settings: The training settings, with the unit of `schema`.
        has_version_1_digest: Whether release 0.1.0 began the run, and hashed the table as a whole.
    """

    data: Data
    schema: Schema
    settings: TrainingSettings
    has_version_1_digest: bool = False

    def read_consortium(
        self, key: bytes, test: "Data | None", spool: BatchSpool, directory: Path, progress: Callable[[str], None]
    ) -> tuple[StoredConsortium, str]:
        """Read the table once, and split it.

        Args:
            key: The key of the random split and partition.
            test: The held-out rows, if they are a separate table.
            spool: Receives the rows.
            directory: Where further temporary files are created.
            progress: Receives a message for every million rows.

        Returns:
            The banks' rows and the held-out rows, and the table's digest.

        Raises:
            DataError: A table does not match the schema, lacks a class, or leaves a bank without rows.
        """
        schema, digest, table = self.schema, ChunkDigest(), None
        reported_count = 0

        def report_rows(row_count: int) -> None:
            nonlocal reported_count
            if row_count >= reported_count + _PROGRESS_INTERVAL:
                progress(f"Read {(reported_count := row_count):,} rows")

        if self.has_version_1_digest:
            table = read_table(self.data, schema=schema)
            chunks: Iterable[Table] = [table]
        else:
            chunks = read_training_chunks(self.data, schema, directory=directory, progress=report_rows)
            chunks = map(digest.add_chunk, chunks)
        test_chunks = (
            None if test is None else read_training_chunks(test, schema, earlier=self.data, directory=directory)
        )
        consortium = store_consortium(chunks, self.settings, key, spool, test_chunks)
        return consortium, digest.compute_digest() if table is None else table.digest()


def open_training_source(
    data: "Data | None",
    settings: TrainingSettings,
    data_settings: DataSettings,
    saved_state: RunState | None,
    warm_start: WarmStart | None,
) -> TrainingSource:
    """Open the training table, and infer its schema unless that is already fixed.

    Args:
        data: The table, prepared input, or None for the simulator.
        settings: The training settings.
        data_settings: The `[data]` settings.
        saved_state: The state of the run that is resumed.
        warm_start: The release whose schema the run keeps.

    Raises:
        ValueError: The table cannot be read, or a setting contradicts a fixed schema.
    """
    if warm_start is not None:
        schema = apply_format_settings(warm_start.detector.schema, data_settings)
        settings = adopt_schema(schema, settings, data_settings, str(warm_start.path))
        if data is None or find_prepared_input(data) is None:
            data = create_simulated_source() if data is None else open_table(data, schema.settings)
        return TrainingSource(data, schema, settings)
    if data is not None and (prepared := find_prepared_input(data)) is not None:
        schema = prepared.metadata.table
        return TrainingSource(data, schema, adopt_schema(schema, settings, data_settings, str(data)))
    source = create_simulated_source() if data is None else open_table(data, data_settings)
    # A run that began with reader version 1 must resume with it. Changed settings are reported by the caller.
    if (
        saved_state is not None
        and saved_state.table.reader_version == 1
        and saved_state.table.settings == data_settings
    ):
        return TrainingSource(source, saved_state.table, settings, has_version_1_digest=True)
    schema = infer_table_schema(source, data_settings, settings.unit, settings.history)
    return TrainingSource(source, schema, settings)


def adopt_schema(
    schema: Schema, settings: TrainingSettings, data_settings: DataSettings, origin: str
) -> TrainingSettings:
    """Return `settings` with the unit of `schema`, which comes from `origin`.

    Raises:
        DataError: `settings` or `data_settings` explicitly set something else than `schema` has.
    """
    requested = {key: getattr(data_settings, key) for key in data_settings.model_fields_set - set(FORMAT_KEYS)}
    requested |= {key: getattr(settings, key) for key in settings.model_fields_set & {"unit", "history"}}
    actual = {**dict(schema.settings), "label": schema.label, "unit": schema.unit, "history": schema.history}
    for key, value in sorted(requested.items()):
        if value is not None and value != actual[key]:
            raise DataError(f"{origin} has {key} = {actual[key]!r}, but {value!r} is set. Remove that setting.")
    history = False if schema.unit != "transaction" and not schema.history else settings.history
    return settings.model_copy(update={"unit": schema.unit, "history": history})
