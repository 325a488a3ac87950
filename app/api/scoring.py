"""`dpxfin score`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from glob import glob
from hashlib import sha256
from os import PathLike
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpxfin.api.config import Config, load_settings
from dpxfin.api.scored_batches import (
    Model,
    Progress,
    compute_row_scores,
    ignore_progress,
    open_model_history,
    open_model_table,
    read_raw_features,
    read_scored_batches,
)
from dpxfin.api.table_files import deduplicate_names, open_table_writer
from dpxfin.datasets.readers.joining import History
from dpxfin.datasets.readers.sources import Data, Source
from dpxfin.datasets.row_keys import find_file_column
from dpxfin.datasets.schema import Header, apply_format_settings, open_table
from dpxfin.extras import translate_missing_extras
from dpxfin.models.detector import Detector, ModuleFactory
from dpxfin.models.personalization.storage import METADATA, SHARED_DIRECTORY, is_personalized, read_model
from dpxfin.releases.manifest import MODEL, find_release, read_checked_file
from dpxfin.runtime.files import require_new_path

_SCORE_COLUMNS = ("row", "score")


@dataclass(frozen=True)
class ScoringResult:
    """The result of `score_to_file`.

    Attributes:
        path: The output file.
        rows: The number of rows scored.
    """

    path: Path
    rows: int


def load(run: str | PathLike[str], *, config: Config = None, module: ModuleFactory | None = None) -> Model:
    """Load the released model of a run, or a personalized model.

    Args:
        run: A run, a release or a personalized model.
        config: A TOML file or a mapping whose `[data]` format keys describe the new table.
        module: The factory of a custom network, if the run trained one.

    Returns:
        The model.

    Raises:
        ValueError: The model is missing or damaged, `config` is invalid, or a personalized model lacks XGBoost.
    """
    shared = load_release(find_shared_release(run), config=config, module=module)
    with translate_missing_extras():
        return read_model(Path(run), shared) if is_personalized(Path(run)) else shared


def find_shared_release(run: str | PathLike[str]) -> Path:
    """Return the release directory of `run`, or a personalized model's copy of the model, statement and card."""
    return Path(run) / SHARED_DIRECTORY if is_personalized(Path(run)) else find_release(Path(run))


def compute_model_digest(run: str | PathLike[str]) -> str:
    """Return the SHA-256 of a release's model file, or of a personalized model's list of file hashes."""
    path = Path(run)
    return sha256(
        (path / METADATA).read_bytes() if is_personalized(path) else read_checked_file(path, MODEL)
    ).hexdigest()


def load_release(run: str | PathLike[str], *, config: Config = None, module: ModuleFactory | None = None) -> Detector:
    """Load the released model of a run.

    Args:
        run: A run or release directory.
        config: A TOML file or a mapping whose `[data]` format keys describe the new table.
        module: The factory of a custom network, if the run trained one.

    Returns:
        The model.

    Raises:
        ValueError: The release is missing or damaged, or `config` is invalid.
    """
    read_checked_file(Path(run), MODEL)
    detector = Detector.load(find_release(Path(run)) / MODEL, module)
    return replace(detector, schema=apply_format_settings(detector.schema, load_settings(config)[1]))


def score(
    run: str | PathLike[str],
    data: Data,
    *,
    history: History = None,
    config: Config = None,
    module: ModuleFactory | None = None,
) -> NDArray[np.float64]:
    """Compute the probability that each row is positive. No label is needed.

    Args:
        run: A run, a release or a personalized model.
        data: A file, a directory, a glob pattern, a list of files or a DataFrame.
        history: Earlier payments, or False if there are none. A model with history features requires one of them.
        config: A TOML file or a mapping whose `[data]` format keys describe the new table.
        module: The factory of a custom network, if the run trained one.

    Returns:
        The scores in input order. Empty rows of a DataFrame get NaN.

    Raises:
        ValueError: The run is invalid, or the table does not match the model's schema.
    """
    return compute_table_scores(load(run, config=config, module=module), data, history)


def compute_table_scores(model: Model, data: Data, history: History) -> NDArray[np.float64]:
    """Compute the result of `score` with a `model` that is already loaded."""
    source = open_table(data, model.schema.settings)
    scores = np.concatenate([compute_row_scores(model, values) for values in read_raw_features(model, source, history)])
    if isinstance(data, str | PathLike | Source | list | tuple) or len(scores) == len(data):
        return scores
    aligned = np.full(len(data), np.nan)
    aligned[np.concatenate([batch.rows for batch in source.batches()]) - 1] = scores
    return aligned


def score_to_file(
    run: str | PathLike[str],
    data: Data,
    *,
    out: str | PathLike[str],
    id_columns: str | Sequence[str] = (),
    history: History = None,
    overwrite: bool = False,
    config: Config = None,
    module: ModuleFactory | None = None,
    progress: Progress = ignore_progress,
) -> ScoringResult:
    """Stream the scores to a file, whose `row` column numbers the non-empty rows from 1.

    Args:
        run: A run, a release or a personalized model.
        data: A file, a directory, a glob pattern, a list of files or a DataFrame.
        out: The CSV file, or a Parquet file if it ends in .parquet. It is written atomically.
        id_columns: Columns of `data` to copy after `row` and `score`.
        history: Earlier payments, or False if there are none. A model with history features requires one of them.
        overwrite: Whether to replace an existing file.
        config: A TOML file or a mapping whose `[data]` format keys describe the new table.
        module: The factory of a custom network, if the run trained one.
        progress: Receives messages during a long job.

    Returns:
        The path and the row count.

    Raises:
        ValueError: The run or the table is invalid, one of `id_columns` is missing, or `out` exists.
    """
    path, row_count = Path(out), 0
    validate_output_path(path, data, history, overwrite=overwrite)
    detector = load(run, config=config, module=module)
    source, requested_names = (
        open_model_table(detector, data, progress),
        [id_columns] if isinstance(id_columns, str) else id_columns,
    )
    id_indices = dict.fromkeys(find_file_column(source, detector.schema, str(name)) for name in requested_names)
    id_names = deduplicate_names(map(Header(source, {}).names.__getitem__, id_indices), _SCORE_COLUMNS)
    history = open_model_history(detector, history, progress)
    if id_indices:
        batches = ((scored.scores, scored.batch.cells) for scored in read_scored_batches(detector, source, history))
    else:  # this saves a model with history features its second pass
        batches = (
            (compute_row_scores(detector, values), ()) for values in read_raw_features(detector, source, history)
        )
    with open_table_writer(path, [*_SCORE_COLUMNS, *id_names]) as write_rows:
        for scores, cells in batches:
            row_numbers = np.arange(row_count + 1, row_count + 1 + len(scores))
            write_rows([pa.array(row_numbers), pa.array(scores), *(cells[index] for index in id_indices)])
            row_count += len(scores)
    return ScoringResult(path, row_count)


def validate_output_path(path: Path, *inputs: History, overwrite: bool = False) -> None:
    """Raise `ValueError` if `path` is one of `inputs`, is inside a release, or exists without `overwrite`."""
    items = [item for data in inputs for item in (data if isinstance(data, list | tuple) else [data])]
    patterns = [str(item) for item in items if isinstance(item, str | PathLike)]
    input_paths = [match for pattern in patterns for match in (pattern, *glob(pattern))]  # noqa: PTH207
    if any(path.resolve() == Path(input_path).resolve() for input_path in input_paths):
        raise ValueError(f"{path} is the input file. Choose another output path.")
    require_new_path(path, overwrite=overwrite)
