"""Sums of clipped vectors in exact integers, each with the noise that matches its sensitivity."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dpxfin.mechanisms.arguments import require_count, require_positive
from dpxfin.mechanisms.clipping import clip_l1
from dpxfin.mechanisms.grid import NoiseGrid, choose_noise_grid
from dpxfin.mechanisms.rounded_gaussian import sample_rounded_gaussian
from dpxfin.mechanisms.samplers import Integers, discrete_laplace
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector

MAX_UNIT_COUNT = 2**29
MIN_CLIP_NORM, MAX_CLIP_NORM = 1e-100, 1e100
MIN_EPSILON = 1e-6
_SENSITIVITY_BITS = 32
_ROW_BITS = 16
_CHUNK_SIZE = 1 << 16  # entries per pass, so that the temporary array stays in cache
_EXACT_ROW_COUNT = 1 << 20  # float64 sums this many integers of 32 bits exactly


@dataclass(frozen=True)
class IntegerRows:
    """Rows on a fixed grid. Products with them are exact, so no row's result depends on the rows around it.

    Attributes:
        integers: The rows in grid steps, as integers of at most 2**16 in float64, shape [unit_count, width].
        step: The value of one grid step.
    """

    integers: Matrix
    step: float

    @classmethod
    @implements("QRY-3")
    def quantize_rows(cls, rows: Matrix, max_magnitude: float) -> "IntegerRows":
        """Limit each entry of the finite `rows` to the public `max_magnitude`, and round it to the grid."""
        step = math.ldexp(max_magnitude, -_ROW_BITS)
        integers = np.clip(rows, -max_magnitude, max_magnitude, order="C")
        integers /= step
        return cls(np.rint(integers, out=integers), step)

    @cached_property
    def norms(self) -> Vector:
        """Each row's L2 norm, in grid steps."""
        norms: Vector = np.sqrt(np.vecdot(self.integers, self.integers))
        return norms

    @implements("QRY-3")
    def multiply_matrix(self, matrix: Matrix) -> Matrix:
        """Return rows @ `matrix`, after rounding the public `matrix` so that every partial sum is exact."""
        step = math.ldexp(1, math.frexp(float(np.abs(matrix).sum(axis=0).max()))[1] + _ROW_BITS - 52)
        product = self.integers @ np.rint(matrix / step)
        product *= step * self.step
        return product


@dataclass(frozen=True, kw_only=True)
class GaussianSum:
    """A sum of vectors that are clipped in L2, with rounded Gaussian noise.

    Attributes:
        dimension: The number of entries in the sum.
        clip_norm: The largest L2 norm of one unit's vector, from 1e-100 to 1e100.
        noise_multiplier: The noise's standard deviation divided by the sensitivity.
    """

    dimension: int
    clip_norm: float
    noise_multiplier: float

    @cached_property
    @implements("QRY-2")
    def grid(self) -> NoiseGrid:
        """The grid, whose sensitivity covers the floating-point error of clipping and the rounding."""
        return choose_noise_grid(
            clip_norm=_require_clip_norm(self.clip_norm),
            noise_multiplier=self.noise_multiplier,
            dimension=self.dimension,
            relative_error=(require_count("dimension", self.dimension) + 32) * 2.0**-52,
            max_sensitivity=2.0**_SENSITIVITY_BITS,
        )

    @property
    def sensitivity(self) -> float:
        """The most that one unit moves the sum in L2, in the units of `clip_norm`."""
        return self.grid.sensitivity * self.grid.step

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise on each entry."""
        return math.ldexp(self.grid.step, self.grid.log2_std)

    @implements("QRY-2")
    def sum_vectors(self, vectors: NDArray[np.floating]) -> Integers:
        """Clip, round and sum `vectors`, shape [unit_count, dimension]. One without a finite norm counts as zeros."""
        _require_unit_count(len(vectors))
        sums, chunk_size = np.zeros(self.dimension, dtype=np.int64), max(1, _CHUNK_SIZE // self.dimension)
        with np.errstate(all="ignore"):
            for start in range(0, len(vectors), chunk_size):
                chunk = np.array(vectors[start : start + chunk_size], dtype=np.float64, order="C")
                norms = np.sqrt(np.vecdot(chunk, chunk))
                chunk *= np.minimum(self.grid.clip_bound / norms, 1 / self.grid.step)[:, None]
                chunk[~np.isfinite(norms)] = 0
                sums += np.rint(chunk, out=chunk).sum(axis=0).astype(np.int64)
        return sums

    @implements("QRY-3")
    def sum_outer_products(self, coefficients: Matrix, rows: IntegerRows) -> Integers:
        """Clip and sum each unit's outer product of its coefficients and its row, without forming the products.

        Args:
            coefficients: One vector for each unit. One without a finite norm counts as zeros.
            rows: One row for each unit.

        Returns:
            The flattened sum in grid steps, shape [dimension].
        """
        _require_unit_count(len(coefficients))
        with np.errstate(all="ignore"):
            scaled = np.multiply(coefficients, rows.step / self.grid.step, order="C")
            norms = np.sqrt(np.vecdot(scaled, scaled)) if scaled.shape[1] > 1 else np.abs(scaled[:, 0])
            norms *= np.maximum(rows.norms, 1)
            scaled *= np.minimum(self.grid.clip_bound / norms, 1)[:, None]
        scaled[~np.isfinite(norms)] = 0
        np.trunc(scaled, out=scaled)
        sums = np.zeros(self.dimension, dtype=np.int64)
        for start in range(0, len(scaled), _EXACT_ROW_COUNT):
            chunk = slice(start, start + _EXACT_ROW_COUNT)
            sums += (scaled[chunk].T @ rows.integers[chunk]).astype(np.int64).ravel()
        return sums

    @implements("QRY-2")
    def add_noise(self, sums: Integers, rng: np.random.Generator) -> Vector:
        """Add noise from `rng` to the integer `sums`, and convert the result to the units of `clip_norm`."""
        return (sums + sample_rounded_gaussian(self.grid.log2_std, self.dimension, rng)) * self.grid.step


@dataclass(frozen=True, kw_only=True)
class LaplaceSum:
    """A sum of vectors that are clipped in L1, with discrete Laplace noise.

    Attributes:
        dimension: The number of entries in the sum.
        clip_norm: The largest L1 norm of one unit's vector, from 1e-100 to 1e100.
        epsilon: The privacy parameter ε, at least 1e-6.
    """

    dimension: int
    clip_norm: float
    epsilon: float

    @cached_property
    def step(self) -> float:
        """The power of two that divides `clip_norm` into 2**31 to 2**32 grid steps."""
        return math.ldexp(1, math.frexp(_require_clip_norm(self.clip_norm))[1] - _SENSITIVITY_BITS)

    @property
    def sensitivity(self) -> float:
        """The most that one unit moves the sum in L1. Rounding towards zero adds nothing to `clip_norm`."""
        return float(self.clip_norm)

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise on each entry."""
        return compute_laplace_std(choose_laplace_scale(self.sensitivity / self.step, self.epsilon)) * self.step

    @implements("QRY-1")
    def sum_vectors(self, vectors: NDArray[np.floating]) -> Integers:
        """Clip, round and sum `vectors`, shape [unit_count, dimension]. One that is not finite counts as zeros."""
        _require_unit_count(len(vectors))
        clipped = clip_l1(np.ascontiguousarray(vectors), clip_norm=self.clip_norm)
        with np.errstate(under="ignore"):
            sums: Integers = (clipped / self.step).astype(np.int64).sum(axis=0)
        return sums

    @implements("QRY-1")
    def add_noise(self, sums: Integers, rng: np.random.Generator) -> Vector:
        """Add noise from `rng` to the integer `sums`, and convert the result to the units of `clip_norm`."""
        scale = choose_laplace_scale(self.sensitivity / self.step, self.epsilon)
        return (sums + discrete_laplace(scale, self.dimension, rng)) * self.step


@implements("QRY-1")
def choose_laplace_scale(sensitivity: float, epsilon: float) -> float:
    """Return `sensitivity` / `epsilon`, rounded up, or raise `ValueError` if `epsilon` is below `MIN_EPSILON`."""
    if require_positive("epsilon", epsilon) < MIN_EPSILON:
        raise ValueError(f"epsilon must be at least {MIN_EPSILON:g}, got {epsilon!r}")
    return math.nextafter(sensitivity / float(epsilon), math.inf)


def compute_laplace_std(scale: float) -> float:
    """Return the standard deviation of the discrete Laplace distribution with this `scale`."""
    return math.sqrt(2 * math.exp(-1 / scale)) / -math.expm1(-1 / scale)


def _require_clip_norm(clip_norm: float) -> float:
    if not MIN_CLIP_NORM <= require_positive("clip_norm", clip_norm) <= MAX_CLIP_NORM:
        raise ValueError(f"clip_norm must be in [{MIN_CLIP_NORM:g}, {MAX_CLIP_NORM:g}], got {clip_norm!r}: rescale")
    return float(clip_norm)


def _require_unit_count(unit_count: int) -> None:
    if unit_count > MAX_UNIT_COUNT:
        raise ValueError(f"a sum holds at most {MAX_UNIT_COUNT:,} units, so that it fits in 64 bits: split the table")
