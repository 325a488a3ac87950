"""Gradient sums of the built-in network on the CPU: the working memory of the compiled kernel, and the calls to it."""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpxfin.models.sgd import cpu_kernel
from dpxfin.models.sgd.accumulation import LANE_COUNT, TILE_ROW_COUNT, choose_accumulation, round_up
from dpxfin.models.sgd.batches import Batch
from dpxfin.models.sgd.cpu_kernel import LAYER_RECORD
from dpxfin.models.sgd.model import Clipping, Execution, Sums
from dpxfin.models.sgd.network import Network
from dpxfin.spec.arrays import Vector

_GATHER_CHUNK_SIZE = 1 << 16  # floats that are encoded at a time
_MIN_PRODUCTS_PER_THREAD = 1 << 23  # rows times parameters: less work does not repay starting a thread
_CACHE_LINE_BYTES = 64


class CpuSummer:
    """Computes a network's gradient sums with the compiled kernel.

    Args:
        network: The network.
        clipping: How each unit's gradient enters the sum.
        execution: The precision and the number of threads.
    """

    def __init__(self, network: Network, clipping: Clipping, execution: Execution) -> None:
        self._network, self._clipping, self._execution = network, clipping, execution
        self._layers, self._memory_size = _allocate_layers(network)
        self._workspaces: list[tuple[NDArray[np.floating], Sums]] = []
        self._parameter_count = network.size
        self._kernel_settings: tuple[Any, ...] = (
            clipping.rows_per_unit,
            network.compute_cancellation_margin(execution.precision, clipping.rows_per_unit),
            float(clipping.clip_bound),
            clipping.max_scale,
            *choose_accumulation(clipping, execution.precision),
        )

    def sum_gradients(self, parameters: Vector, batch: Batch) -> Sums:
        """Return the sum of the units' clipped gradients. The next call reuses the array."""
        if parameters.shape != (self._parameter_count,):
            raise ValueError(f"parameters must have shape ({self._parameter_count},), got {parameters.shape}")
        row_count = len(batch.rows)
        shard_count = min(self._execution.thread_count, row_count * len(parameters) // _MIN_PRODUCTS_PER_THREAD)
        while len(self._workspaces) < max(shard_count, 1):
            self._workspaces.append(self._allocate_workspace())
        if shard_count <= 1:
            return self._sum_shard(parameters, batch, 0, row_count)
        shard_size = round_up(math.ceil(row_count / shard_count), TILE_ROW_COUNT)
        with ThreadPoolExecutor(shard_count) as pool:
            sums = pool.map(partial(self._sum_shard, parameters, batch, shard_size=shard_size), range(shard_count))
            return np.asarray(np.sum(list(sums), axis=0))

    def _allocate_workspace(self) -> tuple[NDArray[np.floating], Sums]:
        memory = np.zeros(self._memory_size + _CACHE_LINE_BYTES, dtype=self._execution.precision)
        sums: Any = np.empty(
            self._parameter_count + LANE_COUNT, np.float64 if self._clipping.grid is None else np.int64
        )
        return memory[-memory.ctypes.data % _CACHE_LINE_BYTES // memory.itemsize :], sums

    def _sum_shard(self, parameters: Vector, batch: Batch, shard_index: int, shard_size: int) -> Sums:
        memory, sums = self._workspaces[shard_index]
        sums.fill(0)
        start, end = shard_index * shard_size, min((shard_index + 1) * shard_size, len(batch.rows))
        if batch.encoding is None and batch.values.dtype == memory.dtype:
            chunks: Iterable[Batch] = [batch if end - start == len(batch.rows) else batch.gather_rows(start, end)]
        else:
            size = round_up(_GATHER_CHUNK_SIZE // self._network.inputs, TILE_ROW_COUNT)
            chunks = (batch.gather_rows(first, min(first + size, end)) for first in range(start, end, size))
        for chunk in chunks:
            features = np.ascontiguousarray(chunk.values, dtype=memory.dtype)
            self._network.require_input_count(features.shape[1])
            arrays = features, chunk.labels, chunk.row_weights, chunk.rows
            cpu_kernel.accumulate_gradients(memory, self._layers, parameters, *arrays, sums, *self._kernel_settings)
        return sums[:-LANE_COUNT]


def _allocate_layers(network: Network) -> tuple[NDArray[np.void], int]:
    """Assign each layer its offsets in the parameters and in the working memory, and return the memory's size."""
    records: list[tuple[int, ...]] = []
    parameter_offset = memory_size = 0

    def allocate_floats(count: int) -> int:
        nonlocal memory_size
        memory_size += count
        return memory_size - count

    for height, output_count in network.shapes:
        input_stride, gradient_stride = _choose_stride(height), _choose_stride(output_count)
        record = {
            "input_count": height - 1,
            "output_count": output_count,
            "parameters": parameter_offset,
            "inputs": allocate_floats(TILE_ROW_COUNT * input_stride),
            "input_stride": input_stride,
            "gradients": allocate_floats(TILE_ROW_COUNT * gradient_stride),
            "gradient_stride": gradient_stride,
            "weights": allocate_floats(height * round_up(output_count, LANE_COUNT)),
            "transposed_weights": allocate_floats(output_count * round_up(height, LANE_COUNT) * bool(records)),
        }
        records.append(tuple(record[name] for name in LAYER_RECORD.names or ()))
        parameter_offset += height * output_count
    return np.array(records, dtype=LAYER_RECORD), memory_size


def _choose_stride(width: int) -> int:
    """Pad a row to an odd number of vectors, so that a column does not fall into a few cache sets."""
    return (math.ceil(width / LANE_COUNT) | 1) * LANE_COUNT
