"""The interfaces between the training loop and the code that computes a model's gradients."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from dpxfin.mechanisms import NoiseGrid
from dpxfin.models.sgd.batches import Batch
from dpxfin.spec.arrays import Vector

type Precision = Literal["float32", "float64"]
type Sums = NDArray[np.int64] | Vector


@dataclass(frozen=True)
class Execution:
    """Where and how gradients are computed. None of it changes the guarantee.

    Attributes:
        device: The device that computes the gradients.
        precision: The floating-point type of the forward and backward passes.
        thread_count: The number of CPU threads that one training may use.
    """

    device: Literal["cpu", "cuda"] = "cpu"
    precision: Precision = "float32"
    thread_count: int = 1


@dataclass(frozen=True)
class Clipping:
    """How each unit's gradient enters a sum.

    Attributes:
        clip_norm: The largest L2 norm of a unit's gradient, or infinity for no clipping.
        rows_per_unit: The number of consecutive rows of a batch that form one unit.
        grid: The grid to which each unit's gradient is rounded. Without one the sum is in floating point, and must not
            be released under a guarantee.
    """

    clip_norm: float
    rows_per_unit: int
    grid: NoiseGrid | None

    @property
    def clip_bound(self) -> float:
        """The clip norm in the scale of the sum."""
        return self.clip_norm if self.grid is None else self.grid.clip_bound

    @property
    def max_scale(self) -> float:
        """The factor from an unclipped gradient to the scale of the sum."""
        return 1.0 if self.grid is None else 1 / self.grid.step

    @property
    def is_enabled(self) -> bool:
        """Whether gradients are clipped at all."""
        return self.clip_norm < math.inf


class GradientSummer(Protocol):
    """Computes the sums of one training. It is not safe to share between threads."""

    def sum_gradients(self, parameters: Vector, batch: Batch) -> Sums:
        """Return the sum of the units' clipped gradients: int64 grid steps if there is a grid, and float64 otherwise.

        With a grid, each unit adds an integer vector that depends on no other unit and whose norm is at most the
        grid's sensitivity. The array may be reused by the next call.
        """


class Model(Protocol):
    """A model with flat parameters and one output logit: the built-in `Network`, or a user's module."""

    @property
    def inputs(self) -> int:
        """The number of features."""

    @property
    def size(self) -> int:
        """The number of parameters."""

    def initialize_parameters(self, rng: np.random.Generator) -> Vector:
        """Return initial parameters that depend on no row."""

    def bound_clipping_error(self, precision: Precision, rows_per_unit: int) -> float:
        """Bound the fraction by which floating-point error can lengthen a clipped gradient."""

    def create_summer(self, clipping: Clipping, execution: Execution) -> GradientSummer:
        """Prepare to compute gradient sums."""
