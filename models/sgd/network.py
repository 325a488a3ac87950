"""The built-in ReLU network. With no hidden layer it is the logistic model."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dpxfin.models.sgd.model import Clipping, Execution, GradientSummer, Precision
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

_INITIAL_WEIGHT_FACTOR = 0.3
_INITIAL_ACTIVATION = 0.6  # the L2 norm of the hidden biases


@dataclass(frozen=True)
class Network:
    """A network whose parameters are flat: layer after layer, each a matrix [inputs + 1, outputs], bias last.

    Attributes:
        inputs: The number of features.
        hidden: The widths of the hidden layers.

    >>> Network(3, (2,)).shapes
    [(4, 2), (3, 1)]
    """

    inputs: int
    hidden: tuple[int, ...]

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The shape of each layer's matrix."""
        return [(inputs + 1, outputs) for inputs, outputs in pairwise((self.inputs, *self.hidden, 1))]

    @property
    def size(self) -> int:
        """The number of parameters."""
        return sum(map(math.prod, self.shapes))

    def initialize_parameters(self, rng: np.random.Generator) -> Vector:
        """Return initial parameters that depend on no row. The logistic model starts at zero.

        Hidden units come in opposite pairs, so the network starts as a linear model with small weights. Under noise
        that learns faster than a start with random breakpoints.
        """
        layers = [np.zeros(shape) for shape in self.shapes]
        for depth, layer in enumerate(layers if self.hidden else []):
            inputs, outputs = layer[:-1].shape
            weights = rng.normal(0, 0.3 if depth == 0 else 1, (inputs, outputs)) if depth < len(self.hidden) else 1.5
            layer[:-1] = weights / math.sqrt(inputs)
            layer[:-1, 1::2] = -layer[:-1, : outputs - 1 : 2]
            if depth:
                layer[1:-1:2] = -layer[: inputs - 1 : 2]
        return np.concatenate([layer.ravel() for layer in layers])

    @implements("TRN-17")
    def initialize_for_prevalence(self, rng: np.random.Generator, prevalence: float, *, align_units: bool) -> Vector:
        """Return initial parameters that depend on no row.

        Args:
            rng: The source of the weights.
            prevalence: The score of a row whose features are 0, in (0, 1).
            align_units: Whether the units of a single hidden layer start active, nearly equal, and with positive output
                weights. They then learn as one linear model, which is more accurate under heavy noise. A large step
                can deactivate them all at once.
        """
        parameters = self.initialize_parameters(rng)
        parameters[-1] = math.log(prevalence / (1 - prevalence))
        if align_units and len(self.hidden) == 1:
            (width,) = self.hidden
            weights, biases, output_weights = np.split(parameters[:-1], [-2 * width, -width])
            weights *= _INITIAL_WEIGHT_FACTOR
            biases[:], output_weights[:] = _INITIAL_ACTIVATION / math.sqrt(width), 1 / math.sqrt(width)
            parameters[-1] -= _INITIAL_ACTIVATION
        return parameters

    @implements("TRN-15")
    def bound_clipping_error(self, precision: Precision, rows_per_unit: int) -> float:
        """Bound the fraction by which floating-point error can lengthen a clipped gradient."""
        epsilon = float(np.finfo(precision).eps)
        cancellation_error = (rows_per_unit + 1) * math.sqrt(epsilon) / 8 if rows_per_unit > 1 else 0.0
        return self._bound_norm_error(precision) + cancellation_error

    @implements("UNI-4")
    def compute_cancellation_margin(self, precision: Precision, rows_per_unit: int) -> float:
        """Return the fraction of its rows' squared norms that covers the error in a unit's squared norm."""
        return 2 * rows_per_unit * self._bound_norm_error(precision) if rows_per_unit > 1 else 0.0

    def create_summer(self, clipping: Clipping, execution: Execution) -> GradientSummer:
        """Prepare to compute gradient sums. Numba and PyTorch are imported only here."""
        if execution.device == "cpu":
            from dpxfin.models.sgd.cpu_summer import CpuSummer

            return CpuSummer(self, clipping, execution)
        from dpxfin.models.sgd.gpu.runtime import get_runtime
        from dpxfin.models.sgd.gpu.workspace import GpuSummer

        return GpuSummer(get_runtime(), self, clipping, execution.precision)

    def require_input_count(self, column_count: int) -> None:
        """Raise `ValueError` unless `column_count` is the number of inputs. The kernels check no index."""
        if column_count != self.inputs:
            raise ValueError(f"features must have {self.inputs} columns, got {column_count}")

    def _bound_norm_error(self, precision: Precision) -> float:
        return (max((self.inputs, *self.hidden)) + len(self.hidden) + 32) * float(np.finfo(precision).eps)
