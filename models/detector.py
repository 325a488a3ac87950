"""A trained model with everything that scoring needs, and its file format."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PositiveInt

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.features.extraction import list_inputs
from dpxfin.datasets.schema import Column, Schema
from dpxfin.models.families import ForestModel, ModelFamily, ModuleModel, NetworkModel
from dpxfin.models.trees.forest import Forest
from dpxfin.spec import implements

if TYPE_CHECKING:
    from torch import nn

Vector = NDArray[np.float64]
ModuleFactory = Callable[[int], "nn.Module"]  # takes the number of features


class _ModelMetadata(BaseModel):
    """The metadata in a model file. The field names are its stored keys."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    format: Literal[1] = 1
    table: Schema
    hidden: tuple[PositiveInt, ...] | None
    margin_shift: float
    trees: bool = False


@dataclass(frozen=True)
class Detector:
    """A trained model as it is stored. Built-in models are scored without PyTorch.

    Attributes:
        schema: The columns that the model reads.
        encoding: The mapping from raw features to the model's features, or to its bins.
        hidden: The hidden layer widths of a built-in network, or None for a user's own module.
        parameters: The flat weights, or the flat forest.
        margin_shift: The log-odds correction from the sampled prevalence to the real one.
        module: Rebuilds a user's own module from the number of features.
        trees: Whether `parameters` is a forest.
    """

    schema: Schema
    encoding: Encoding
    hidden: tuple[int, ...] | None
    parameters: Vector
    margin_shift: float
    module: ModuleFactory | None = None
    trees: bool = False

    @property
    def inputs(self) -> tuple[Column, ...]:
        """The raw features, in order."""
        return list_inputs(self.schema)

    @cached_property
    def model(self) -> ModelFamily:
        """The model behind the common interface. Only this property tells the families apart."""
        if self.trees:
            input_count = len(list_inputs(self.schema))
            return ForestModel(self.encoding, Forest.from_flat(self.parameters, input_count), input_count)
        if self.hidden is not None:
            return NetworkModel.from_flat(self.encoding, self.parameters, self.hidden)
        if self.module is None:
            raise ValueError("this run trained your own module: score it from Python, passing the same `module`")
        from dpxfin.models.sgd.custom import CustomModel

        forward = CustomModel(self.module(self.encoding.width), self.encoding.width).create_scorer(self.parameters)
        return ModuleModel(self.encoding, forward)

    @implements("TRN-12")
    def compute_margins(self, values: NDArray[np.float32]) -> Vector:
        """Return each row's log-odds at the real prevalence, from raw features `values`, [row_count, input_count]."""
        return self.model.compute_margins(values) + self.margin_shift

    def compute_scores(self, values: NDArray[np.float32]) -> Vector:
        """Return the probability that each row is positive, from raw features `values`, [row_count, input_count]."""
        return np.exp(-np.logaddexp(0, -self.compute_margins(values)))

    def to_bytes(self) -> bytes:
        """Serialize the detector in the safetensors format."""
        metadata = _ModelMetadata(
            table=self.schema, hidden=self.hidden, margin_shift=self.margin_shift, trees=self.trees
        )
        tensors: dict[str, NDArray[np.generic]] = {
            "parameters": self.parameters,
            "sources": self.encoding.sources,
            "shapes": self.encoding.shapes,
        }
        return safetensors.numpy.save(tensors, {"dpxfin": metadata.model_dump_json()})

    @classmethod
    def load(cls, path: Path, module: ModuleFactory | None = None) -> Self:
        """Read a model file. A built-in model is checked by scoring one row.

        Args:
            path: A file with the contents of `to_bytes`.
            module: The factory of the user's own module, if the run trained one.

        Raises:
            ValueError: The file is damaged or has another format.
        """
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = _ModelMetadata.model_validate_json(file.metadata()["dpxfin"])
                parameters, sources, shapes = map(file.get_tensor, ("parameters", "sources", "shapes"))
            schema, encoding = metadata.table, Encoding(sources, shapes)
            detector = cls(schema, encoding, metadata.hidden, parameters, metadata.margin_shift, module, metadata.trees)
            if metadata.hidden is not None:
                (margin,) = detector.compute_margins(np.zeros((1, len(list_inputs(schema))), dtype=np.float32))
                if not np.isfinite(margin):
                    raise ValueError("its weights are not finite")
        except (safetensors.SafetensorError, ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{path} is damaged, or not a dpxfin model of format 1: {str(error)[:200]}") from None
        return detector
