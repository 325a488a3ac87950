"""The device memory of a group of banks, and the sequence of kernels that computes their gradient sums."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpxfin.models.sgd.accumulation import (
    LANE_COUNT,
    MAX_SQUARED_NORM,
    TILE_ROW_COUNT,
    UNDERFLOW_MARGIN,
    choose_accumulation,
    round_up,
)
from dpxfin.models.sgd.batches import Batch
from dpxfin.models.sgd.gpu.runtime import Argument, CudaRuntime, Program
from dpxfin.models.sgd.model import Clipping, Precision, Sums
from dpxfin.models.sgd.network import Network
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector

_BLOCK_HEIGHT, _BLOCK_WIDTH = 8, 4  # the block of a matrix product that one thread computes
_MAX_RECORD_FLOAT_COUNT = 1 << 28  # of all banks together. A larger batch takes several passes.
_PARTIAL_SUM_ENTRY_COUNT, _MAX_PARTIAL_COUNT = 1 << 20, 64  # of one bank


class LayerStruct(NamedTuple):
    """`Layer` of network.cu: a layer's sizes, and its offsets in the parameters, a record and the packed weights."""

    input_count: int
    output_count: int
    parameters: int
    inputs: int
    gradients: int
    weights: int
    transposed_weights: int
    first_block: int


class BankStruct(NamedTuple):
    """`Bank` of network.cu: one bank's table, and its batches, noise and settings for some consecutive steps."""

    values: Tensor
    labels: Tensor
    value_count: int
    sources: Tensor | None
    shapes: Tensor | None
    rows: Tensor
    row_weights: Tensor | None
    bounds: Tensor
    clip_bound: float
    max_scale: float
    group_size: int
    offset: float
    noise: Tensor | None = None
    bias_corrections: Tensor | None = None
    gradient_scale: float = 0.0
    learning_rate: float = 0.0


class LayoutStruct(NamedTuple):
    """`Layout` of network.cu: the memory of all banks."""

    layers: Tensor
    banks: Tensor
    step: Tensor
    parameters: Tensor
    moments: Tensor | None
    weights: Tensor
    records: Tensor
    factors: Tensor
    partial_sums: Tensor
    layer_count: int
    parameter_count: int
    weight_count: int
    record_size: int
    row_capacity: int
    partial_count: int
    rows_per_unit: int
    has_grid: int
    cancellation_margin: float


@cache
def create_network_program(precision: Precision) -> Program:
    """Return the kernels that compute in `precision`."""
    return Program(
        "network.cu",
        (
            ("Real", "float" if precision == "float32" else "double"),
            ("RealBits", "unsigned" if precision == "float32" else "Word"),
            ("LANE_COUNT", LANE_COUNT),
            ("TILE_ROW_COUNT", TILE_ROW_COUNT),
            ("BLOCK_HEIGHT", _BLOCK_HEIGHT),
            ("BLOCK_WIDTH", _BLOCK_WIDTH),
            ("UNDERFLOW_MARGIN", UNDERFLOW_MARGIN),
            ("MAX_SQUARED_NORM", MAX_SQUARED_NORM),
        ),
    )


def describe_clipping(clipping: Clipping, precision: Precision) -> tuple[float, float, int, float]:
    """Return the fields of `BankStruct` from `clip_bound` to `offset`."""
    return float(clipping.clip_bound), float(clipping.max_scale), *choose_accumulation(clipping, precision)


class Workspace:
    """Computes the steps of several banks that train the same network. Each kernel serves all of them.

    Args:
        runtime: The device.
        network: The network.
        clipping: The clipping of any of the banks. They must agree on the unit, and on whether there is a grid and a
            finite clip norm.
        precision: The floating-point type of the forward and backward passes.
        parameters: Each bank's initial parameters, shape [banks, network.size].

    Attributes:
        parameters: The current parameters, on the device.
    """

    def __init__(
        self, runtime: CudaRuntime, network: Network, clipping: Clipping, precision: Precision, parameters: Matrix
    ) -> None:
        if parameters.shape[1:] != (network.size,):  # the kernels check no index
            raise ValueError(f"parameters must have shape ({network.size},), got {parameters.shape[1:]}")
        self._runtime, self._network, self._clipping, self._precision = runtime, network, clipping, precision
        self._dtype, self._bank_count = getattr(torch, precision), len(parameters)
        self._layers, self._record_size, self._weight_count, self._block_count = _allocate_layers(network)
        self._partial_count = _choose_partial_count(network)
        self.parameters, self._device_layers = (
            runtime.upload(parameters, np.float64),
            runtime.upload_structs(self._layers),
        )
        self._weights = runtime.allocate(self._bank_count * self._weight_count, self._dtype).zero_()
        self._partial_sums = runtime.allocate(self._bank_count * self._partial_count * network.size)
        self._moments: Tensor | None = None

    @implements("TRN-18")
    def run_steps(self, banks: Sequence[BankStruct], step_count: int, max_row_count: int) -> None:
        """Take `step_count` steps at all `banks`, none of whose batches has more than `max_row_count` rows."""
        if self._moments is None and banks[0].bias_corrections is not None:
            self._moments = self._runtime.allocate(2 * self.parameters.numel(), torch.float64).zero_()
        layout = self._create_layout(banks, max_row_count)

        def launch_step() -> None:
            self._launch_sums(layout, max_row_count)
            self._launch("update_parameters", self._network.size, layout)

        self._runtime.repeat_launches(launch_step, step_count)

    def compute_sums(self, bank: BankStruct, row_count: int) -> Sums:
        """Return the gradient sum of the first batch, of `row_count` rows, in a workspace of one `bank`."""
        layout = self._create_layout([bank], row_count)
        sums = self._runtime.allocate(self._network.size, torch.int64 if layout.has_grid else torch.float64)
        self._launch_sums(layout, row_count)
        self._launch("store_sums", self._network.size, layout, sums)
        return sums.cpu().numpy()

    def _create_layout(self, banks: Sequence[BankStruct], max_row_count: int) -> LayoutStruct:
        runtime, rows_per_unit = self._runtime, self._clipping.rows_per_unit
        cycle = TILE_ROW_COUNT * self._partial_count  # a pass must start at the first partial sum
        max_capacity = max(1, _MAX_RECORD_FLOAT_COUNT // (self._bank_count * self._record_size * cycle)) * cycle
        capacity = min(round_up(max_row_count, TILE_ROW_COUNT), max_capacity)
        return LayoutStruct(
            layers=self._device_layers,
            banks=runtime.upload_structs(list(banks)),
            step=runtime.allocate(1).fill_(-1),
            parameters=self.parameters,
            moments=self._moments,
            weights=self._weights,
            records=runtime.allocate(self._bank_count * capacity * self._record_size, self._dtype),
            factors=runtime.allocate(self._bank_count * capacity, self._dtype),
            partial_sums=self._partial_sums,
            layer_count=len(self._layers),
            parameter_count=self._network.size,
            weight_count=self._weight_count,
            record_size=self._record_size,
            row_capacity=capacity,
            partial_count=self._partial_count,
            rows_per_unit=rows_per_unit,
            has_grid=int(self._clipping.grid is not None),
            cancellation_margin=self._network.compute_cancellation_margin(self._precision, rows_per_unit),
        )

    @implements("TRN-4", "TRN-18")
    def _launch_sums(self, layout: LayoutStruct, max_row_count: int) -> None:
        """Advance the step, and write the partial sums of its batches."""
        layers, capacity, launch = self._layers, layout.row_capacity, self._launch

        def count_blocks(width: int) -> int:
            return capacity // _BLOCK_HEIGHT * round_up(width, LANE_COUNT) // _BLOCK_WIDTH

        launch("begin_step", layout.parameter_count, layout)
        for start in range(0, max_row_count, capacity):
            launch("gather_rows", capacity * round_up(layers[0].input_count + 1, LANE_COUNT), layout, layers[0], start)
            for layer, following in pairwise(layers):
                launch("propagate_forward", count_blocks(layer.output_count + 1), layout, layer, following, start)
            launch("compute_errors", capacity, layout, layers[-1], start)
            for layer, previous in pairwise(reversed(layers)):
                launch("propagate_backward", count_blocks(layer.input_count), layout, layer, previous, start)
            if self._clipping.is_enabled:
                launch("compute_factors", capacity // layout.rows_per_unit, layout, start)
                block_count = capacity * (layout.record_size - layers[0].gradients) // _BLOCK_WIDTH
                launch("scale_gradients", block_count, layout, layers[0], start)
            launch("accumulate_gradients", layout.partial_count * self._block_count, layout, self._block_count, start)

    def _launch(self, name: str, threads_per_bank: int, *arguments: Argument) -> None:
        program = create_network_program(self._precision)
        self._runtime.launch(program, name, self._bank_count * threads_per_bank, *arguments)


class GpuSummer:
    """Computes a network's gradient sums on the device, for a loop on the host.

    Args:
        runtime: The device.
        network: The network.
        clipping: How each unit's gradient enters the sum.
        precision: The floating-point type of the forward and backward passes.
    """

    def __init__(self, runtime: CudaRuntime, network: Network, clipping: Clipping, precision: Precision) -> None:
        self._runtime, self._network, self._clipping, self._precision = runtime, network, clipping, precision

    def sum_gradients(self, parameters: Vector, batch: Batch) -> Sums:
        """Return the sum of the units' clipped gradients."""
        runtime, row_count = self._runtime, len(batch.rows)
        workspace = Workspace(runtime, self._network, self._clipping, self._precision, parameters[None])
        batch = batch.gather_rows(0, row_count)
        self._network.require_input_count(batch.values.shape[1])
        bank = BankStruct(
            runtime.upload(batch.values, self._precision),
            runtime.upload(batch.labels, np.bool_),
            self._network.inputs,
            None,
            None,
            runtime.upload(batch.rows, np.int64),
            runtime.upload(batch.row_weights, np.float64) if len(batch.row_weights) else None,
            runtime.upload([0, row_count], np.int64),
            *describe_clipping(self._clipping, self._precision),
        )
        return workspace.compute_sums(bank, row_count)


def count_bank_entries(network: Network) -> int:
    """Bound the number of 8-byte entries that one bank adds to a workspace, whatever its batches."""
    _, record_size, weight_count, _ = _allocate_layers(network)
    return (
        _choose_partial_count(network) * (network.size + TILE_ROW_COUNT * record_size) + weight_count + 4 * network.size
    )


def _choose_partial_count(network: Network) -> int:
    return min(max(_PARTIAL_SUM_ENTRY_COUNT // network.size, 1), _MAX_PARTIAL_COUNT)


def _allocate_layers(network: Network) -> tuple[list[LayerStruct], int, int, int]:
    """Return the layers, the sizes of a record and of the packed weights, and the number of blocks of all matrices."""
    layers, parameters, inputs, weights, blocks = [], 0, 0, 0, 0
    gradients = sum(round_up(height, LANE_COUNT) for height, _ in network.shapes)
    for height, width in network.shapes:
        padded_height, padded_width = round_up(height, LANE_COUNT), round_up(width, LANE_COUNT)
        transposed_weights = weights + padded_height * padded_width
        layers.append(
            LayerStruct(height - 1, width, parameters, inputs, gradients, weights, transposed_weights, blocks)
        )
        parameters, inputs, gradients = parameters + height * width, inputs + padded_height, gradients + padded_width
        weights += 2 * padded_height * padded_width
        blocks += math.ceil(height / _BLOCK_HEIGHT) * math.ceil(width / _BLOCK_WIDTH)
    return layers, gradients, weights, blocks
