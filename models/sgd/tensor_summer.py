"""Gradient sums of any PyTorch function, from explicit per-row gradients."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor, func

from dpxfin.models.sgd.batches import Batch
from dpxfin.models.sgd.devices import isolate_torch
from dpxfin.models.sgd.model import Clipping, Execution, Sums
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

_TILE_FLOAT_COUNT = {"cpu": 1 << 20, "cuda": 1 << 26}
_MAX_TILE_UNIT_COUNT = {"cpu": 384, "cuda": 1536}
_TILE_MULTIPLE = 48  # of the block heights of common matrix kernels, so that no row falls into a remainder block

type LogitFunction = Callable[[Tensor, Tensor], Tensor]  # from flat parameters and one row [1, inputs] to its logit
type GradientFunction = Callable[[Tensor, Tensor], Tensor]  # from the arguments of `compute_row_loss` to its gradient

ROW_ERRORS = (RuntimeError, IndexError, ValueError, ArithmeticError)  # what an operator raises for a value


def compute_row_loss(compute_logit: LogitFunction, parameters: Tensor, row: Tensor) -> Tensor:
    """Return a scalar whose gradient is that of one row's weighted cross-entropy.

    Args:
        compute_logit: The model. It receives copies, so changing them in place has no effect.
        parameters: The flat parameters.
        row: The features, then the label and the weight.
    """
    logit = compute_logit(parameters.clone(), row[None, :-2].clone()).reshape(())
    return logit * ((logit.detach().sigmoid() - row[-2]) * row[-1])


def differentiate_loss(compute_logit: LogitFunction) -> GradientFunction:
    """Return the gradient of `compute_row_loss` for the pure function `compute_logit`."""
    gradient_function: GradientFunction = func.grad(partial(compute_row_loss, compute_logit))
    return gradient_function


class TensorSummer:
    """Computes gradient sums by applying `compute_gradient` to one row at a time, so that no row can read another.

    Rows are vectorized in tiles of one fixed shape. That is used only if a self-test shows that a unit's result does
    not depend on its position in the tile. Otherwise each row takes a pass of its own. A unit for which an operator
    raises an error contributes zero.

    Args:
        compute_gradient: One row's gradient. It must keep no state.
        input_count: The number of features.
        parameter_count: The number of parameters.
        clipping: How each unit's gradient enters the sum.
        execution: The device and the precision.
    """

    def __init__(
        self,
        compute_gradient: GradientFunction,
        input_count: int,
        parameter_count: int,
        clipping: Clipping,
        execution: Execution,
    ) -> None:
        self._compute_gradient, self._clipping = compute_gradient, clipping
        self._device, self._dtype = torch.device(execution.device), getattr(torch, execution.precision)
        unit_count = _TILE_FLOAT_COUNT[execution.device] // (parameter_count * clipping.rows_per_unit)
        unit_count = min(max(unit_count, _TILE_MULTIPLE), _MAX_TILE_UNIT_COUNT[execution.device])
        self._tile_unit_count = unit_count - unit_count % _TILE_MULTIPLE
        if not self._is_position_independent(input_count, parameter_count):
            self._tile_unit_count = 1

    @implements("TRN-4", "TRN-15")
    def sum_gradients(self, parameters: Vector, batch: Batch) -> Sums:
        """Return the sum of the units' clipped gradients."""
        has_grid, tile_size = self._clipping.grid is not None, self._tile_unit_count * self._clipping.rows_per_unit
        seed, weights = zlib.crc32(parameters.tobytes()), self._to_tensor(parameters)
        sums = torch.zeros(len(parameters), dtype=torch.int64 if has_grid else torch.float64, device=self._device)
        with isolate_torch(self._device):
            for start in range(0, len(batch.rows), tile_size):
                tile = batch.gather_rows(start, start + tile_size)
                row_weights = tile.row_weights if len(tile.row_weights) else np.ones(len(tile.rows))
                rows = self._to_tensor(np.column_stack([tile.values, tile.labels, row_weights]))
                units = self._clip_valid_units(weights, rows, seed)
                sums += (units.round_().long() if has_grid else units).sum(dim=0)
        return sums.cpu().numpy()

    def _to_tensor(self, array: Vector) -> Tensor:
        return torch.tensor(array).to(self._device, self._dtype)

    def _clip_valid_units(self, parameters: Tensor, rows: Tensor, seed: int) -> Tensor:
        """Clip at most one tile of units, and bisect it to isolate those that raise an error."""
        rows_per_unit = self._clipping.rows_per_unit
        unit_count = len(rows) // rows_per_unit
        # The tile is filled with copies of its own units, because any other padding might raise an error too.
        tile = rows[torch.arange(self._tile_unit_count * rows_per_unit, device=self._device) % len(rows)]
        try:
            return self._clip_units(parameters, tile, seed)[:unit_count]
        except ROW_ERRORS as error:
            if self._device.type != "cpu" or "allocate memory" in str(error):  # not caused by a row's values
                raise
        if unit_count == 1:
            return torch.zeros(1, len(parameters), dtype=torch.float64)
        halves = rows.tensor_split([unit_count // 2 * rows_per_unit])
        return torch.cat([self._clip_valid_units(parameters, half, seed) for half in halves])

    def _clip_units(self, parameters: Tensor, rows: Tensor, seed: int) -> Tensor:
        """Return each unit's clipped gradient in float64. A row is its features, its label and its weight."""
        gradients = self._compute_row_gradients(parameters, rows, seed).double()
        if self._clipping.rows_per_unit > 1:
            gradients = gradients.view(-1, self._clipping.rows_per_unit, len(parameters)).sum(dim=1)
        if not self._clipping.is_enabled:
            return gradients
        norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
        factors = (self._clipping.clip_bound / norms).clamp_(max=self._clipping.max_scale)
        return gradients.mul_(factors).masked_fill_(~norms.isfinite(), 0)

    def _compute_row_gradients(self, parameters: Tensor, rows: Tensor, seed: int) -> Tensor:
        def compute_gradient(row: Tensor) -> Tensor:
            # All rows of a step share one dropout mask, so no row's mask depends on the rows before it.
            torch.manual_seed(seed) if self._device.type == "cuda" else torch.default_generator.manual_seed(seed)
            return self._compute_gradient(parameters, row)

        if self._tile_unit_count > 1:
            gradients: Tensor = func.vmap(compute_gradient, randomness="same")(rows)
            return gradients.contiguous()
        return torch.stack([compute_gradient(row) for row in rows])

    def _is_position_independent(self, input_count: int, parameter_count: int) -> bool:
        """Test on synthetic rows that shifting units within a tile changes no bit of their results."""
        rng, rows_per_unit = np.random.default_rng(0), self._clipping.rows_per_unit
        rows = self._to_tensor(rng.random((self._tile_unit_count * rows_per_unit, input_count + 2)))
        parameters = self._to_tensor(rng.normal(0, 0.1, parameter_count))
        with isolate_torch(self._device), suppress(*ROW_ERRORS):  # raised for a function that cannot be vectorized
            expected = self._clip_units(parameters, rows, seed=0).roll(1, dims=0)
            return torch.equal(self._clip_units(parameters, rows.roll(rows_per_unit, dims=0), seed=0), expected)
        return False
