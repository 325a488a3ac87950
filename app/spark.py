"""History features, scores and training input for a Spark DataFrame. It needs the `spark` extra.

Every executor needs dpxfin installed. It runs the single-machine feature code on partitions of whole privacy units.
Each function validates the leading rows at once, and returns a DataFrame that Spark computes when it is used.
"""

import secrets
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from dpxfin.api.config import Config, load_settings
from dpxfin.api.scored_batches import get_shared_model
from dpxfin.api.scoring import load
from dpxfin.api.training_source import adopt_schema
from dpxfin.datasets.coverage import require_coverage
from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.features.extraction import MISSING, list_inputs
from dpxfin.datasets.prepared import METADATA_KEY, VALUES_COLUMN, PreparedMetadata
from dpxfin.datasets.readers.joining import JoinedRows, resolve_history
from dpxfin.datasets.readers.sources import DataError
from dpxfin.datasets.schema import Schema, Unit, apply_format_settings
from dpxfin.datasets.table import infer_table_schema
from dpxfin.datasets.unit_partitions import ROW_INDEX
from dpxfin.extras import translate_missing_extras
from dpxfin.models.detector import Detector, ModuleFactory
from dpxfin.models.personalization.model import PersonalizedModel

with translate_missing_extras():
    from pyspark.sql import DataFrame, functions

    from dpxfin.datasets.spark_tables import SAMPLE_ROWS, SparkTable, map_rows

__all__ = ["compute_history_features", "prepare_training_input", "score"]

type SparkHistory = DataFrame | Literal[False] | None


def score(
    run: str | PathLike[str],
    frame: DataFrame,
    *,
    history: SparkHistory = None,
    config: Config = None,
    module: ModuleFactory | None = None,
) -> DataFrame:
    """Compute the probability that each row is positive, as `dpxfin.score` does.

    Args:
        run: A run or a release on the driver, or a personalized model without local features.
        frame: The rows.
        history: Earlier payments, or False if there are none. A model with history features requires one of them.
        config: A TOML file or a mapping whose `[data]` format keys describe `frame`.
        module: The factory of a custom network, if the run trained one.

    Returns:
        The non-empty rows of `frame` in any order, with the further column `score`.

    Raises:
        ValueError: The run is invalid, or `frame` does not match the model's schema.
    """
    model = load(run, config=config, module=module)
    if isinstance(model, PersonalizedModel) and model.local_inputs:
        raise ValueError(
            f"{run} has local features, which read other customers' rows and so cannot be partitioned by customer. "
            "Score it with dpxfin.score, or give the release."
        )
    schema, table = model.schema, _open_frame(frame, "frame", ["score"])
    _require_coverage(table, frame, get_shared_model(model))

    def compute_scores(rows: JoinedRows) -> list[pa.Array]:
        return [pa.array(model.compute_scores(rows.values))]

    earlier = _open_history(schema, history)
    scored = map_rows(table, schema, earlier, compute_scores, "score double", keep_columns=True)
    if count_sides(schema) > 1:
        columns = (functions.first(name).alias(name) for name in table.column_ids)
        scored = scored.groupBy(functions.shiftright(ROW_INDEX, 1)).agg(*columns, functions.max("score").alias("score"))
    return scored.select(*table.column_ids, "score").toDF(*frame.columns, "score")


def compute_history_features(
    frame: DataFrame,
    *,
    schema_from: str | PathLike[str] | None = None,
    unit: Unit | None = None,
    label: str | None = None,
    history: SparkHistory = None,
    config: Config = None,
) -> DataFrame:
    """Compute each row's history features from the earlier rows of its account or customer.

    Args:
        frame: The rows.
        schema_from: A run, a release or a deployed bank's directory, whose schema is used.
        unit: The privacy unit, without `schema_from`.
        label: The label column, without `schema_from`.
        history: Earlier payments, or False if there are none. One of them is required.
        config: Further settings, as in `dpxfin.train`.

    Returns:
        The non-empty rows of `frame` in any order, with a column for each feature, which is null where no earlier row
        defines it. The customer unit gives an AMLworld payment two rows, which the column `outgoing` tells apart.

    Raises:
        ValueError: The schema has no history features, or `frame` does not match it.
    """
    table = _open_frame(frame, "frame")
    schema = _select_schema(table, schema_from, unit, label, config)
    if not schema.history:
        raise ValueError(f"history features need the account or customer unit with history, got the {schema.unit} unit")
    first_index = len(list_inputs(schema.model_copy(update={"history": False})))
    names = [column.name for column in list_inputs(schema)[first_index:]]
    side_names = ["outgoing"] * (count_sides(schema) > 1)
    _require_new_names(frame, [*side_names, *names])

    def select_features(rows: JoinedRows) -> list[pa.Array]:
        return [pa.array(column, mask=column < MISSING / 2) for column in rows.values[:, first_index:].T]

    feature_ids = [f"feature_{index}" for index in range(len(names))]
    types = ", ".join(f"{name} float" for name in feature_ids)
    result = map_rows(table, schema, _open_history(schema, history), select_features, types, keep_columns=True)
    sides = [functions.col(ROW_INDEX) % 2 == 0] * len(side_names)
    return result.select(*table.column_ids, *sides, *feature_ids).toDF(*frame.columns, *side_names, *names)


def prepare_training_input(
    frame: DataFrame,
    *,
    schema_from: str | PathLike[str] | None = None,
    unit: Unit | None = None,
    label: str | None = None,
    history: SparkHistory = None,
    config: Config = None,
) -> DataFrame:
    """Compute the raw features and labels that training reads. No budget is spent, and the result is private.

    Write the result with `.write.parquet(DIRECTORY)`. `dpxfin train` and `dpxfin deploy bank` accept that directory.

    Args:
        frame: The labelled rows.
        schema_from: A run, a release or a deployed bank's directory, whose schema is used.
        unit: The privacy unit, without `schema_from`.
        label: The label column, without `schema_from`.
        history: Earlier payments, which only history features read.
        config: Further settings, as in `dpxfin.train`.

    Returns:
        The prepared rows.

    Raises:
        ValueError: A setting is invalid, or `frame` does not match the schema.
    """
    table = _open_frame(frame, "frame")
    schema = _select_schema(table, schema_from, unit, label, config)
    part, columns = table.extract_sample(schema, is_labelled=True)
    types = {VALUES_COLUMN: "array<float>", "labels": "boolean"}
    types |= {"times": "double"} if part.times is not None else {}
    types |= {"banks": "int"} if "banks" in columns else {}
    types |= {"accounts": "long"} if schema.unit != "transaction" else {}

    def select_columns(rows: JoinedRows) -> list[pa.Array]:
        offsets = np.arange(0, rows.values.size + 1, rows.values.shape[1], dtype=np.int32)
        arrays = {**rows.columns, "times": rows.times}
        arrays |= {} if rows.accounts is None else {"accounts": rows.accounts.view(np.int64)}
        values = pa.ListArray.from_arrays(offsets, rows.values.ravel())
        return [values, *(pa.array(arrays[name]) for name in list(types)[1:])]

    earlier = _open_history(schema, False if history is None else history)
    ddl = ", ".join(f"{name} {kind}" for name, kind in types.items())
    prepared = map_rows(table, schema, earlier, select_columns, ddl, is_labelled=True)
    metadata = PreparedMetadata(job=secrets.token_hex(8), table=schema).model_dump_json()
    prepared = prepared if count_sides(schema) > 1 else prepared.drop(ROW_INDEX)
    return prepared.withMetadata(VALUES_COLUMN, {METADATA_KEY: metadata})


def _open_frame(frame: object, parameter: str, new_names: Iterable[str] = ()) -> SparkTable:
    if not isinstance(frame, DataFrame):
        raise ValueError(f"{parameter} must be a Spark DataFrame, got a {type(frame).__name__}")
    _require_new_names(frame, new_names)
    return SparkTable(frame, f"the Spark DataFrame `{parameter}`")


def _require_new_names(frame: DataFrame, names: Iterable[str]) -> None:
    if existing := [name for name in names if name.lower() in map(str.lower, frame.columns)]:
        raise ValueError(f"frame already has the output column {existing[0]!r}. Rename or drop it.")


def _open_history(schema: Schema, history: SparkHistory) -> SparkTable | None:
    earlier = resolve_history(schema, history)  # type: ignore[arg-type]
    return None if earlier is None else _open_frame(earlier, "history")


def _select_schema(
    table: SparkTable, schema_from: str | PathLike[str] | None, unit: Unit | None, label: str | None, config: Config
) -> Schema:
    settings, data_settings = load_settings(config, label=label, unit=unit)
    if schema_from is None:
        return infer_table_schema(table.open_sample(), data_settings, settings.unit, settings.history)
    if (Path(schema_from) / "policy.toml").is_file():
        from dpxfin.api.deployment.directories import BankDirectory

        bank = BankDirectory(schema_from)
        schema = apply_format_settings(bank.config.table, bank.policy.data)
    else:
        schema = load(schema_from).schema
    adopt_schema(schema, settings, data_settings, str(schema_from))
    return apply_format_settings(schema, data_settings)


def _require_coverage(table: SparkTable, frame: DataFrame, detector: Detector) -> None:
    """Reject a column that is missing or unseen, in the leading rows and then in a random sample of all rows."""
    schema = detector.schema.model_copy(update={"history": False})

    def check_sample(rows: SparkTable) -> None:
        list(require_coverage(schema, detector.encoding, [rows.extract_sample(schema)[0].values], rows.open_sample()))

    try:
        check_sample(table)
    except DataError:
        check_sample(_open_frame(frame.orderBy(functions.rand(0)).limit(SAMPLE_ROWS), "frame"))
