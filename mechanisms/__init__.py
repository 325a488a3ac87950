"""Clipping, noise, sampling and secret randomness, without PyTorch. The proofs are in spec/mechanisms.md."""

from dpxfin.mechanisms.arguments import (
    require_count,
    require_delta,
    require_non_negative,
    require_positive,
    require_rate,
)
from dpxfin.mechanisms.clipping import clip_l1, clip_l2
from dpxfin.mechanisms.grid import NoiseGrid, choose_noise_grid
from dpxfin.mechanisms.noise_source import NoiseSource, NoiseStream
from dpxfin.mechanisms.poisson import poisson_batches, poisson_sample
from dpxfin.mechanisms.randomness import keyed_generator, new_key, secure_generator
from dpxfin.mechanisms.releases import gaussian_mechanism, laplace_mechanism, noisy_counts
from dpxfin.mechanisms.rounded_gaussian import sample_rounded_gaussian
from dpxfin.mechanisms.samplers import discrete_gaussian, discrete_laplace

__all__ = [
    "NoiseGrid",
    "NoiseSource",
    "NoiseStream",
    "choose_noise_grid",
    "clip_l1",
    "clip_l2",
    "discrete_gaussian",
    "discrete_laplace",
    "gaussian_mechanism",
    "keyed_generator",
    "laplace_mechanism",
    "new_key",
    "noisy_counts",
    "poisson_batches",
    "poisson_sample",
    "require_count",
    "require_delta",
    "require_non_negative",
    "require_positive",
    "require_rate",
    "sample_rounded_gaussian",
    "secure_generator",
]
