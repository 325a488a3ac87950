"""Train a graph model across silos, save it, and score with it. These models have no privacy guarantee."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal, Self, TypedDict, Unpack

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, NonNegativeInt, model_validator

from dpxfin.api.config import Config, load_settings, validate_settings
from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.readers.sources import Data
from dpxfin.datasets.schema import open_table
from dpxfin.graph.data import GraphColumns, GraphLayout, infer_layout, read_multigraph, split_by_time
from dpxfin.graph.data.snapshots import TEST
from dpxfin.graph.federation import FederationMethod, GraphSettings, Protection, Traffic, score_graph, train_model
from dpxfin.graph.federation.training import GraphParameters
from dpxfin.graph.models import Backbone
from dpxfin.runtime.files import require_new_path, require_outside_release, stage_output
from dpxfin.validation.reporting import to_json
from dpxfin.validation.statistics import Detection, auprc, evaluate

__all__ = ["GraphColumns", "GraphModel", "GraphOptions", "GraphRun", "GraphScores", "load", "score", "train"]

MODEL_FILE, SUMMARY_FILE = "model.safetensors", "summary.json"
WARNING = "Not private: the weights, scores and metrics come from raw payments. Keep them inside the consortium."
_SIMULATED_ROWS, _SIMULATED_PREVALENCE = 40_000, 0.05
type _PathLike = str | PathLike[str]
Device = Literal["auto", "cpu", "cuda"]


class GraphOptions(TypedDict, total=False):
    """The keyword arguments of `train` that are fields of `GraphSettings`, which describes them."""

    backbone: Backbone
    interface: FederationMethod
    silos: int
    split_dates: tuple[str, str] | None
    seed: int | None
    device: Device
    width: int | None
    towers: int
    reverse: bool
    edge_updates: bool
    pair_history: bool
    rounds: int
    validate_every: int
    batch_size: int
    fan_out: int
    learning_rate: float
    positive_weight: float
    dropout: float
    count_epsilon: float | None
    state_noise: float | None
    clip_norm: float
    delta: float


@dataclass(frozen=True, kw_only=True)
class GraphRun:
    """The result of `train`, and the content of summary.json.

    Attributes:
        format: Version of the file format.
        guarantee: Always False: the model is not private.
        warning: The same statement in words.
        path: The run's directory.
        settings: The settings of the run.
        protection: The payload's guarantee, or None if the payload was not protected.
        split_dates: When validation and testing began.
        best_round: The selected round, counted from 1.
        validation_auprc: The validation AUPRC at each validated round.
        test: The test metrics with intervals, or None if the test period lacks a class.
        traffic: Bytes sent.
    """

    format: Literal[1] = 1
    guarantee: Literal[False] = False
    warning: str = WARNING
    path: Path
    settings: GraphSettings
    protection: Protection | None
    split_dates: tuple[str, str]
    best_round: int
    validation_auprc: Mapping[int, float]
    test: Detection | None
    traffic: Traffic


@dataclass(frozen=True, eq=False)
class GraphScores:
    """The result of scoring a table.

    Attributes:
        scores: A score in [0, 1] for each row, in input order.
        protection: The guarantee of the payload that this call sent, or None if it was not protected.
        guarantee: Always False: the scores are not private.
    """

    scores: NDArray[np.float64]
    protection: Protection | None
    guarantee: Literal[False] = False


class _GraphMetadata(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    guarantee: Literal[False] = False
    layout: GraphLayout
    settings: GraphSettings
    assignment: dict[str, NonNegativeInt]

    @model_validator(mode="after")
    def _check_assignment(self) -> Self:
        if not self.assignment or max(self.assignment.values()) >= self.settings.silos:
            raise ValueError(f"assignment must map at least one bank, and only to silos below {self.settings.silos}")
        return self


@dataclass(frozen=True, eq=False)
class GraphModel:
    """A trained graph model.

    Attributes:
        layout: How a table is read.
        settings: The settings of the training run.
        assignment: Each bank's silo index.
        parameters: The trained arrays.
    """

    layout: GraphLayout
    settings: GraphSettings
    assignment: Mapping[str, int]
    parameters: GraphParameters

    def score(self, data: Data, *, device: Device = "auto", ledger: _PathLike | None = None) -> GraphScores:
        """Score every row of a table.

        Args:
            data: A path or a data frame, with or without labels. Rows are one another's context, so include the
                recent past.
            device: Where the network runs.
            ledger: A directory that records protected payloads across runs.

        Returns:
            The scores, in input order.

        Raises:
            ValueError: The table is invalid, `ledger` is unusable, or the weights do not match the settings.
        """
        settings = validate_settings(GraphSettings, {**self.settings.model_dump(), "device": device}, "", {})
        ledger = _validate_ledger_directory(ledger)
        graph = read_multigraph(data, self.layout, labelled=False)
        scores, protection = score_graph(graph, self.assignment, self.parameters, settings, ledger_directory=ledger)
        return GraphScores(scores[np.argsort(graph.row_indices)], protection)

    def to_bytes(self) -> bytes:
        """Return the content of model.safetensors."""
        metadata = _GraphMetadata(layout=self.layout, settings=self.settings, assignment=dict(self.assignment))
        return safetensors.numpy.save(dict(self.parameters), {"dpxfin.graph": metadata.model_dump_json()})


def train(
    data: "Data | None" = None,
    *,
    out: _PathLike,
    columns: GraphColumns | None = None,
    label: str | None = None,
    config: Config = None,
    ledger: _PathLike | None = None,
    progress: Callable[[str], None] = lambda message: None,
    **options: Unpack[GraphOptions],
) -> GraphRun:
    """Train one backbone with one interface, and store the run.

    Args:
        data: A path or a data frame of labelled payments. By default, simulated payments.
        out: The directory to create, which must not exist.
        columns: The account, bank and time columns. By default, AMLworld's.
        label: The label column.
        config: A settings file or mapping, of which only the [data] table is used.
        ledger: A directory outside `out` that records protected payloads across runs.
        progress: Receives one message for each validated round.
        **options: Fields of `GraphSettings`.

    Returns:
        The content of the run's summary.json.

    Raises:
        ValueError: An argument or the table is invalid, or training diverges. No run is stored.
    """
    path, settings = Path(out), validate_settings(GraphSettings, options, "", options)
    require_new_path(path)
    ledger = _validate_ledger_directory(ledger)
    if ledger is not None and ledger.resolve().is_relative_to(path.resolve()):
        raise ValueError(
            f"ledger {ledger} is inside out {path}. A ledger outlives a run: choose a directory outside it."
        )
    path.parent.mkdir(parents=True, exist_ok=True)  # an unwritable directory fails before training
    data_settings = load_settings(config, label=label)[1]
    if data is None:
        data = create_simulated_source(_SIMULATED_ROWS, prevalence=_SIMULATED_PREVALENCE)
    source = open_table(data, data_settings)
    layout = infer_layout(source, data_settings, columns, pair_history=settings.pair_history)
    graph = read_multigraph(source, layout)
    snapshots = split_by_time(graph, settings.split_dates)
    result = train_model(graph, snapshots, settings, auprc, ledger_directory=ledger, progress=progress)

    labels = graph.labels[snapshots.slice_period(graph.times, TEST)]
    run = GraphRun(
        path=path,
        settings=settings,
        protection=result.protection,
        split_dates=snapshots.format_dates(),
        best_round=result.best_round,
        validation_auprc=result.validation_metrics,
        test=evaluate(result.test_scores, labels, rng=settings.seed) if 0 < labels.sum() < len(labels) else None,
        traffic=result.traffic,
    )
    require_new_path(path)
    with stage_output(path) as directory:
        directory.mkdir()
        (directory / MODEL_FILE).write_bytes(
            GraphModel(layout, settings, result.assignment, result.parameters).to_bytes()
        )
        (directory / SUMMARY_FILE).write_text(to_json(run), encoding="utf-8")
        for silo, text in result.ledgers.items():
            (directory / "ledger").mkdir(exist_ok=True)
            (directory / "ledger" / f"{silo}.jsonl").write_bytes(text.encode("ascii"))
    return run


def load(run: _PathLike) -> GraphModel:
    """Load a trained graph model.

    Args:
        run: A directory that `train` wrote, or its model.safetensors.

    Returns:
        The model.

    Raises:
        ValueError: The file is missing, damaged, or of another format.
    """
    path = Path(run) / MODEL_FILE if Path(run).is_dir() else Path(run)
    if not path.is_file():
        raise ValueError(f"{path} does not exist. Pass the directory that dpxfin.api.graph.train wrote.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = _GraphMetadata.model_validate_json(file.metadata()["dpxfin.graph"])
        parameters = safetensors.numpy.load_file(path)
        if not all(np.isfinite(array).all() for array in parameters.values()):
            raise ValueError("its weights are not finite")
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or not a dpxfin graph model of format 1: {str(error)[:200]}") from None
    return GraphModel(metadata.layout, metadata.settings, metadata.assignment, parameters)


def score(run: _PathLike, data: Data, *, device: Device = "auto", ledger: _PathLike | None = None) -> GraphScores:
    """Load the model of `run`, and score `data` with it. `GraphModel.score` describes the other arguments."""
    return load(run).score(data, device=device, ledger=ledger)


def _validate_ledger_directory(ledger: _PathLike | None) -> Path | None:
    """Reject a directory in which a silo's ledger would block the banks' later runs, or invalidate a release."""
    if ledger is None:
        return None
    require_outside_release(directory := Path(ledger))
    if other_ledgers := sorted(path.name for path in directory.glob("*.jsonl") if not path.name.startswith("silo-")):
        raise ValueError(
            f"the ledger {directory} holds {other_ledgers[0]}, which is not a graph model's. Graph models have "
            "no guarantee: use a separate directory for their ledgers."
        )
    return directory
