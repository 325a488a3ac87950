"""Comparison of the training kernel with Opacus and statsmodels, which share no code with it."""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from dpxfin.models.sgd.arrays import dpsgd
from dpxfin.models.sgd.network import Network
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix, Vector
from dpxfin.validation.checks.result import Check

_CLIP_NORMS = (0.1, 2.0)


@implements("VAL-3")
def check_against_opacus(device: str) -> Check:
    """Compare clipped sums on `device` with Opacus's. One noiseless full-batch step exposes the sum."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((3000, 20)) * rng.lognormal(-1, 1.5, (3000, 1))
    labels = rng.random(3000) < 0.3
    errors: dict[torch.dtype, list[float]] = {torch.float64: [], torch.float32: []}
    for hidden in ((), (32, 16)):
        start = rng.normal(0, 0.3, Network(20, hidden).size)
        for clip_norm in _CLIP_NORMS:
            expected = _compute_opacus_sum(Network(20, hidden), start, features, labels, clip_norm)
            for dtype, relative_errors in errors.items():
                trained = _train_without_noise(
                    [(features, labels)] * 2, device, dtype, hidden=hidden, clip_norm=clip_norm, start=start
                )
                relative_errors.append(
                    float(np.linalg.norm(start - trained - expected, axis=1).max() / np.linalg.norm(expected))
                )
    max_error, tolerance = float(np.max(list(errors.values()))), 1e-4
    float64_error, float32_error = (float(np.max(relative_errors)) for relative_errors in errors.values())
    return Check(
        "oracles.opacus",
        "Clipped sums equal Opacus's",
        "pass" if max_error <= tolerance else "fail",
        f"The largest relative difference is {float64_error:.2g} in float64 and {float32_error:.2g} in float32; "
        f"{tolerance:g} is allowed, since Opacus adds 1e-6 to each norm.",
        "3,000 rows whose norms span several orders of magnitude, through the logistic model and a 20-32-16 network, "
        "at clip norms of 0.1 and 2. Opacus's DPOptimizer clips per-row gradients in float64.",
        ("VAL-3", "TRN-4", "TRN-5"),
        {"float64": float64_error, "float32": float32_error, "allowed": tolerance},
    )


def _compute_opacus_sum(
    network: Network, start: Vector, features: Vector, labels: NDArray[np.bool_], clip_norm: float
) -> Vector:
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    with torch.random.fork_rng(devices=[]):
        layers = [nn.Linear(*shape, dtype=torch.float64) for shape in pairwise((network.inputs, *network.hidden, 1))]
    parts = torch.split(torch.tensor(start), [rows * columns for rows, columns in network.shapes])
    for layer, part, shape in zip(layers, parts, network.shapes, strict=True):
        layer.weight.data, layer.bias.data = part.view(shape)[:-1].T.clone(), part.view(shape)[-1].clone()
    sequential = nn.Sequential(*[module_layer for layer in layers for module_layer in (layer, nn.ReLU())][:-1])
    module = GradSampleModule(sequential, loss_reduction="sum")
    sgd = torch.optim.SGD(module.parameters(), lr=0.0)
    optimizer = DPOptimizer(
        sgd, noise_multiplier=0, max_grad_norm=clip_norm, expected_batch_size=1, loss_reduction="sum"
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Full backward hook")
        margins, targets = module(torch.tensor(features))[:, 0], torch.tensor(labels, dtype=torch.float64)
        torch.autograd.backward(nn.functional.binary_cross_entropy_with_logits(margins, targets, reduction="sum"))
    optimizer.clip_and_accumulate()
    sums = [(vars(layer.weight)["summed_grad"].T, vars(layer.bias)["summed_grad"]) for layer in layers]
    return np.concatenate([torch.vstack(pair).numpy().ravel() for pair in sums])


@implements("VAL-3")
def check_against_statsmodels(device: str) -> Check:
    """Check that training on `device` without noise, sampling or clipping finds the maximum likelihood."""
    from statsmodels.discrete.discrete_model import Logit

    rng = np.random.default_rng(0)
    features = rng.standard_normal((1000, 5))
    labels = rng.logistic(size=1000) < features @ [1.0, -0.5, 0.25, 0.0, 0.75] - 1
    expected = Logit(labels.astype(float), np.column_stack([features, np.ones(1000)])).fit(disp=False, tol=1e-12).params
    errors = {}
    for name, dtype in (("float64", torch.float64), ("float32", torch.float32)):
        (actual,) = _train_without_noise(
            [(features, labels)], device, dtype, expected_batch_size=1000, steps=200, clip_norm=100.0, learning_rate=4.0
        )
        errors[name] = float(np.abs(actual - expected).max())
    return Check(
        "oracles.statsmodels",
        "The noiseless logistic model equals statsmodels'",
        "pass" if errors["float64"] <= 1e-9 and errors["float32"] <= 1e-5 else "fail",
        f"Coefficients differ by at most {errors['float64']:.2g} in float64 (1e-09 is allowed) and "
        f"{errors['float32']:.2g} in float32 (1e-05).",
        "200 full-batch steps on 1,000 rows, against Newton's method in statsmodels' Logit.",
        ("VAL-3", "TRN-4"),
        errors,
    )


def _train_without_noise(
    banks: Sequence[tuple[Matrix, NDArray[np.bool_]]], device: str, dtype: torch.dtype, **options: Any
) -> Matrix:
    """Run `dpsgd` on full batches. Without `options`, it subtracts one clipped sum from a logistic model."""
    defaults: dict[str, Any] = {"hidden": (), "expected_batch_size": 1, "steps": 1, "learning_rate": 1.0, "seed": 0}
    return dpsgd(banks, sample_rate=1.0, noise_multiplier=0.0, device=device, dtype=dtype, **defaults | options)
