"""The DP-SGD loop of one bank, for every model, unit, optimizer and device."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dpxfin.mechanisms import NoiseGrid, NoiseStream, choose_noise_grid
from dpxfin.models.sgd.batches import TrainingRows
from dpxfin.models.sgd.model import Clipping, Execution, Model, Precision
from dpxfin.models.sgd.network import Network
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

type Optimizer = Literal["sgd", "adam"]

_MIN_UNITS_PER_EXACT_SUM = 97  # the CPU kernel sums 96 units in one floating-point accumulator
_MIN_SENSITIVITY_PER_ROUNDING_NORM = 256  # so that rounding adds less than 1% to the noise


@dataclass(frozen=True)
class SgdSettings:
    """The public settings of one local training.

    Attributes:
        step_count: The number of steps.
        sample_rates: The Poisson rates of negative and positive rows.
        expected_batch_size: The divisor of each noised sum. It must not depend on the real number of rows.
        learning_rate: The step size.
        clip_norm: The largest L2 norm of a unit's gradient, or infinity for no clipping.
        noise_multiplier: The standard deviation of the noise divided by the sensitivity, or 0 for no noise.
        optimizer: The rule that turns noised gradients into steps.
    """

    step_count: int
    sample_rates: tuple[float, float]
    expected_batch_size: float
    learning_rate: float
    clip_norm: float = math.inf
    noise_multiplier: float = 0.0
    optimizer: Optimizer = "sgd"

    def compute_gradient_scale(self, grid: NoiseGrid | None) -> float:
        """Return the factor from a sum on `grid`, or in floating point without one, to the mean gradient."""
        return (1.0 if grid is None else grid.step) / self.expected_batch_size


@implements("TRN-15")
def choose_training_grid(
    model: Model, settings: SgdSettings, precision: Precision, rows_per_unit: int
) -> NoiseGrid | None:
    """Choose the grid of a training from public values alone.

    Args:
        model: The model, whose size and floating-point error count in the sensitivity.
        settings: The clip norm and the noise multiplier.
        precision: The floating-point type of the gradients.
        rows_per_unit: The number of rows that represent a unit.

    Returns:
        The grid, or None for a training without noise.

    Raises:
        ValueError: If the noise is too large for any grid.
    """
    if not settings.noise_multiplier:
        return None
    exact_range = 2.0 ** (np.finfo(precision).nmant - 1)
    fine_sensitivity = _MIN_SENSITIVITY_PER_ROUNDING_NORM * math.sqrt(model.size) / 2
    return choose_noise_grid(
        clip_norm=settings.clip_norm,
        noise_multiplier=settings.noise_multiplier,
        dimension=model.size,
        relative_error=model.bound_clipping_error(precision, rows_per_unit),
        max_sensitivity=min(max(exact_range / _MIN_UNITS_PER_EXACT_SUM, fine_sensitivity), exact_range / 2),
    )


@implements("TRN-4")
def train_locally(
    model: Model,
    rows: TrainingRows,
    initial_parameters: Vector,
    settings: SgdSettings,
    stream: NoiseStream,
    execution: Execution,
) -> Vector:
    """Train one bank's model.

    Args:
        model: The model.
        rows: The bank's rows.
        initial_parameters: The parameters to start from. They are not modified.
        settings: The steps, sampling, clipping and noise.
        stream: The source of the batches and the noise.
        execution: The device, the precision and the number of threads.

    Returns:
        The trained parameters. With noise, they depend on the rows only through the noised integer sums.
    """
    if isinstance(model, Network) and is_device_resident(stream, execution):
        from dpxfin.models.sgd.gpu.trainer import TrainingJob, train_on_device

        return train_on_device([TrainingJob(model, rows, initial_parameters, settings, stream, execution.precision)])[0]
    return train_stepwise(model, rows, initial_parameters, settings, stream, execution)


@implements("TRN-18")
def is_device_resident(stream: NoiseStream, execution: Execution) -> bool:
    """Return whether a network's loop runs on the GPU. A subclass of `NoiseStream` must see every step, on the host."""
    return execution.device == "cuda" and type(stream) is NoiseStream


@implements("TRN-4")
def train_stepwise(
    model: Model,
    rows: TrainingRows,
    initial_parameters: Vector,
    settings: SgdSettings,
    stream: NoiseStream,
    execution: Execution,
) -> Vector:
    """Do as `train_locally`, in a loop on the host that passes each batch and each sum through `stream`."""
    grid = choose_training_grid(model, settings, execution.precision, rows.rows_per_unit)
    summer = model.create_summer(Clipping(settings.clip_norm, rows.rows_per_unit, grid), execution)
    updater = ParameterUpdater(initial_parameters, settings, grid)
    select_samplers(stream, execution)
    with np.errstate(over="ignore", invalid="ignore"):
        for batch in rows.sample_batches(settings.sample_rates, settings.step_count, stream):
            sums = summer.sum_gradients(updater.parameters, batch)
            updater.apply_sums(sums if grid is None else stream.add_grid_noise(sums.astype(np.int64, copy=False), grid))
    return updater.parameters


def select_samplers(stream: NoiseStream, execution: Execution) -> None:
    """Make `stream` draw the randomness of DP-SGD with the compiled samplers of `execution`."""
    if execution.device == "cpu":
        from dpxfin.models.sgd.cpu_noise import sample_compiled_gaussian  # imports Numba

        stream.use_gaussian_sampler(sample_compiled_gaussian)
    else:
        from dpxfin.models.sgd.gpu.runtime import get_runtime  # imports PyTorch
        from dpxfin.models.sgd.gpu.sampler import GpuSampler

        stream.use_device_sampler(partial(GpuSampler, get_runtime()))


class ParameterUpdater:
    """Turns noised gradient sums into optimizer steps, which is post-processing.

    Args:
        initial_parameters: The parameters to start from. They are not modified.
        settings: The optimizer, the learning rate and the expected batch size.
        grid: The grid of the sums, or None for sums in floating point.

    Attributes:
        parameters: The current parameters.
    """

    def __init__(self, initial_parameters: Vector, settings: SgdSettings, grid: NoiseGrid | None) -> None:
        from dpxfin.models.sgd import cpu_optimizer  # imports Numba

        self.parameters = np.array(initial_parameters, dtype=np.float64)
        self._settings, self._step_count, self._kernels = settings, 0, cpu_optimizer
        self._moments = np.zeros((2, len(self.parameters) if settings.optimizer == "adam" else 0))
        self._gradient_scale = settings.compute_gradient_scale(grid)

    def apply_sums(self, sums: NDArray[np.number]) -> None:
        """Take one step along the gradient `sums`, which have the shape of the parameters."""
        if sums.shape != self.parameters.shape:  # the kernels check no index
            raise ValueError(f"sums must have shape {self.parameters.shape}, got {sums.shape}")
        learning_rate, scale = float(self._settings.learning_rate), self._gradient_scale
        self._step_count += 1
        if self._settings.optimizer == "adam":
            corrections = compute_bias_corrections(self._step_count)
            self._kernels.apply_adam_step(self.parameters, sums, self._moments, scale, learning_rate, *corrections)
        else:
            self._kernels.apply_sgd_step(self.parameters, sums, learning_rate * scale)


@implements("TRN-8")
def compute_bias_corrections(step: int) -> tuple[float, float]:
    """Return the divisors of Adam's two moments at `step`, counted from 1."""
    return 1 - 0.9**step, 1 - 0.999**step
