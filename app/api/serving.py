"""A loaded model for services and notebooks, with scikit-learn's `predict_proba`."""

from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dpxfin.api.config import Config
from dpxfin.api.scored_batches import Model, read_raw_features
from dpxfin.api.scoring import compute_table_scores, load
from dpxfin.api.table_files import deduplicate_names
from dpxfin.datasets.customers import count_sides
from dpxfin.datasets.features.extraction import MISSING
from dpxfin.datasets.readers.joining import History
from dpxfin.datasets.readers.sources import Data
from dpxfin.models.detector import ModuleFactory

if TYPE_CHECKING:
    from dpxfin.spec.arrays import Matrix


class Classifier:
    """A model that is loaded once and scores many tables. No call affects another, so threads may share it.

    Args:
        model: The result of `load`.

    Attributes:
        classes_: The classes in the order of the columns of `predict_proba`: 0 is negative, and 1 is positive.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.classes_ = np.array([0, 1])

    def predict_proba(self, frame: Data, history: History = None) -> "Matrix":
        """Compute each row's probability of each class. The second column equals the result of `score`.

        Args:
            frame: A DataFrame, or any other table that `score` accepts. No label is needed.
            history: Earlier payments, or False if there are none. A model with history features requires one of them.

        Returns:
            Shape [row_count, 2], in input order. Empty rows of a DataFrame get NaN.

        Raises:
            ValueError: A table does not match the model's schema, or `history` is required and None.
        """
        scores = compute_table_scores(self._model, frame, history)
        return np.column_stack([1 - scores, scores])

    def compute_features(self, frame: Data, history: History = None) -> dict[str, NDArray[np.float32]]:
        """Compute the raw features, which include the history features that an exported model takes as inputs.

        Args:
            frame: As in `predict_proba`. Empty rows are skipped.
            history: As in `predict_proba`.

        Returns:
            Each feature by its ONNX input name, shape [row_count, 1], with NaN where it is undefined. For the customer
            unit on an AMLworld file the shape is [row_count, 2]: the sender's side, then the receiver's.

        Raises:
            ValueError: As for `predict_proba`.
        """
        values = np.concatenate(list(read_raw_features(self._model, frame, history)))
        values[values < MISSING / 2] = np.nan
        columns = np.ascontiguousarray(values.T).reshape(values.shape[1], -1, count_sides(self._model.schema))
        return dict(zip(list_feature_names(self._model), columns, strict=True))


def list_feature_names(model: Model) -> list[str]:
    """List distinct names for the raw features of `model`. None is "score", which names an exported model's output."""
    return list(deduplicate_names((column.name for column in model.inputs), ["score", ""]))


def load_model(model: str | PathLike[str], *, config: Config = None, module: ModuleFactory | None = None) -> Classifier:
    """Load a model for repeated scoring. A built-in model imports no PyTorch.

    Args:
        model: A run, a release or a personalized model.
        config: A TOML file or a mapping whose `[data]` format keys describe the tables to score.
        module: The factory of a custom network, if the run trained one.

    Returns:
        An object with `predict_proba`.

    Raises:
        ValueError: The model is missing or damaged, `config` is invalid, or a custom network's `module` is missing.
    """
    loaded_model = load(model, config=config, module=module)
    # This builds every cached table now, so that a fault appears at start-up and threads share finished objects.
    loaded_model.compute_margins(np.zeros((1, len(loaded_model.inputs)), dtype=np.float32))
    return Classifier(loaded_model)
