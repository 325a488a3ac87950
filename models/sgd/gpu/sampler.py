"""Exact noise and Poisson batches, drawn on the device from ChaCha20."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpxfin.mechanisms import rounded_gaussian
from dpxfin.mechanisms.arguments import require_rate
from dpxfin.mechanisms.noise_source import Stratum
from dpxfin.mechanisms.word_samplers import NOISE_GROUP_SIZE, WORD_BITS, Purpose, sample_noise_group
from dpxfin.models.sgd.gpu.runtime import CudaRuntime, Program
from dpxfin.spec import implements

MAX_STEP_COUNT = 2**32  # one word of the nonce
_UNDECIDED_MARK = 2**62  # no sample reaches 2**59
_CHUNK_ENTRY_COUNT = 1 << 22

SAMPLER_PROGRAM = Program(
    "samplers.cu",
    (
        ("POSITION_BITS", rounded_gaussian.POSITION_BITS),
        ("FRACTION_BITS", rounded_gaussian.FRACTION_BITS),
        ("PEAK_HEIGHT", rounded_gaussian.PEAK_HEIGHT),
        ("NOISE_GROUP_SIZE", NOISE_GROUP_SIZE),
        ("UNDECIDED_MARK", f"{_UNDECIDED_MARK}LL"),
        *((f"PURPOSE_{purpose.name}", purpose.value) for purpose in Purpose),
    ),
)


@dataclass(frozen=True)
class DeviceStrata:
    """The strata of one bank, on the device.

    Attributes:
        table: One `Stratum` struct for each stratum that has units, and then an empty one.
        units: The units of all strata, concatenated.
        mask_count: The number of 64-bit masks of one step.
        entries_per_step: The expected number of 8-byte entries that sampling one step allocates.
    """

    table: Tensor
    units: Tensor
    mask_count: int
    entries_per_step: float


def upload_units(runtime: CudaRuntime, strata: Sequence[Stratum]) -> Tensor:
    """Copy the units of all `strata` to the device, concatenated."""
    return runtime.upload(np.concatenate([np.empty(0, np.int64), *(units for units, _ in strata)]), np.int64)


def upload_strata(runtime: CudaRuntime, strata: Sequence[Stratum], units: Tensor) -> DeviceStrata:
    """Describe `strata` on the device, where `units` is their `upload_units`."""
    structs, mask_count, unit_count, expected_size = [], 0, 0, 0.0
    for stratum_units, rate in strata:
        if size := len(stratum_units):
            structs.append((mask_count, unit_count, size, float(require_rate("rate", rate))))
            mask_count, unit_count = mask_count + math.ceil(size / WORD_BITS), unit_count + size
            expected_size += size * rate
    table = runtime.upload_structs([*structs, (mask_count, unit_count, 0, 0.0)])
    return DeviceStrata(table, units, mask_count + 1, 3 * (mask_count + 1) + expected_size)


class GpuSampler:
    """The randomness of one local training. Each result depends only on the key and on how much was drawn before it.

    So drawing many steps at once, as the device's own loop does, gives the same values as drawing them one by one.

    Args:
        runtime: The device.
        key: 32 secret bytes that nothing else uses.
        tolerance: The distance from the density within which the host decides a proposal, at least 2**-30.
    """

    def __init__(self, runtime: CudaRuntime, key: bytes, tolerance: float = rounded_gaussian.FLOAT_TOLERANCE) -> None:
        self._runtime, self._key, self._tolerance = runtime, key, float(tolerance)
        self._drawn_counts = dict.fromkeys(Purpose, 0)

    @implements("MEC-15")
    def draw_noise(self, log2_std: int, size: int, step_count: int) -> Tensor:
        """Return rounded Gaussian noise of standard deviation 2**`log2_std`, shape [step_count, size]."""
        runtime, log2_std = self._runtime, rounded_gaussian.require_log2_std(log2_std)
        first_step, table = self._reserve_nonces(Purpose.NOISE, step_count), (*_upload_table(runtime), self._tolerance)
        noise, has_undecided = runtime.allocate(step_count * size).view(step_count, size), runtime.allocate(1).zero_()
        arguments = self._key, table, first_step, size, log2_std, noise, has_undecided
        runtime.launch(SAMPLER_PROGRAM, "sample_noise", step_count * math.ceil(size / NOISE_GROUP_SIZE), *arguments)
        for step, start in (noise == _UNDECIDED_MARK).nonzero().tolist() if has_undecided.item() else ():
            group = sample_noise_group(self._key, first_step + step, start // NOISE_GROUP_SIZE, log2_std)
            noise[step, start : start + NOISE_GROUP_SIZE] = runtime.upload(group[: size - start], np.int64)
        return noise

    @implements("MEC-16")
    def draw_batches(self, strata: DeviceStrata, step_count: int) -> tuple[Tensor, NDArray[np.int64]]:
        """Return `units` on the device and `bounds` on the host. Batch s is `units[bounds[s]:bounds[s + 1]]`."""
        runtime, mask_count, thread_count = self._runtime, strata.mask_count, step_count * strata.mask_count
        first_step = self._reserve_nonces(Purpose.BATCH, step_count)
        masks, counts = runtime.allocate(thread_count), runtime.allocate(thread_count)
        arguments = self._key, strata.table, first_step, mask_count, masks, counts
        runtime.launch(SAMPLER_PROGRAM, "sample_masks", thread_count, *arguments)
        ends = counts.cumsum(0)
        bounds = np.append(0, ends[mask_count - 1 :: mask_count].cpu().numpy())
        units = runtime.allocate(int(bounds[-1]))
        list_arguments = strata.table, strata.units, mask_count, masks, ends, units
        runtime.launch(SAMPLER_PROGRAM, "list_sampled_units", thread_count, *list_arguments)
        return units, bounds

    def draw_uniforms(self, size: int) -> Tensor:
        """Return `size` uniform numbers in [0, 1)."""
        uniforms, first_index = self._runtime.allocate(size, torch.float64), self._reserve_nonces(Purpose.UNIFORM, size)
        self._runtime.launch(SAMPLER_PROGRAM, "sample_uniforms", size, self._key, first_index, uniforms)
        return uniforms

    def sample_noise(self, log2_std: int, size: int) -> NDArray[np.int64]:
        """Copy one step of `draw_noise` to the host."""
        return self.draw_noise(log2_std, size, 1)[0].cpu().numpy()

    def sample_batches(self, strata: Sequence[Stratum], step_count: int) -> Iterator[NDArray[np.intp]]:
        """Copy `step_count` batches of `draw_batches` to the host."""
        device_strata = upload_strata(self._runtime, strata, upload_units(self._runtime, strata))
        chunk_size = max(1, int(_CHUNK_ENTRY_COUNT / device_strata.entries_per_step))
        for start in range(0, step_count, chunk_size):
            device_units, bounds = self.draw_batches(device_strata, min(chunk_size, step_count - start))
            units = device_units.cpu().numpy()
            yield from (units[first:end] for first, end in pairwise(bounds.tolist()))

    def sample_uniforms(self, size: int) -> NDArray[np.float64]:
        """Copy `draw_uniforms` to the host."""
        return self.draw_uniforms(size).cpu().numpy()

    @implements("MEC-15")
    def _reserve_nonces(self, purpose: Purpose, count: int) -> int:
        """Return the first of `count` indices that no earlier call has used for `purpose`."""
        first_index = self._drawn_counts[purpose]
        if purpose != Purpose.UNIFORM and first_index + count > MAX_STEP_COUNT:
            raise ValueError(f"one local training on cuda takes at most 2**32 steps, got {first_index + count:,}")
        self._drawn_counts[purpose] += count
        return first_index


@cache
def _upload_table(runtime: CudaRuntime) -> tuple[Tensor, Tensor, int, int]:
    table = rounded_gaussian.build_box_table()
    bins, levels = runtime.upload(table.bins, np.int16), runtime.upload(table.levels, np.int16)
    return bins, levels, table.interior_count, table.tail_index
