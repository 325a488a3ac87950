"""Each rejection names the parameter, its limit and, where there is one, the remedy."""

from functools import partial

import numpy as np
import pytest

from dpxfin import mechanisms

RNG = np.random.default_rng(0)
VALID_CALLS = {
    "clip": partial(mechanisms.clip_l2, values=[1.0], clip_norm=1.0),
    "grid": partial(
        mechanisms.choose_noise_grid,
        clip_norm=1,
        noise_multiplier=1,
        dimension=64,
        relative_error=0,
        max_sensitivity=99,
    ),
    "sample": partial(mechanisms.poisson_sample, count=1, rate=0.5, rng=RNG),
    "batches": partial(mechanisms.poisson_batches, count=1, rate=0.5, steps=1, rng=RNG),
    "key": mechanisms.new_key,
    "generator": lambda key=bytes(32), label="": mechanisms.keyed_generator(key, label),
    "laplace": partial(mechanisms.laplace_mechanism, values=[1.0], sensitivity=1.0, epsilon=1.0),
    "gaussian": partial(mechanisms.gaussian_mechanism, values=[1.0], noise_std=1.0),
    "counts": partial(mechanisms.noisy_counts, counts=[1], noise_std=1.0),
    "discrete": partial(mechanisms.discrete_gaussian, scale=1.0, size=1, rng=RNG),
}


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (call, name)
        for call, names in {
            "clip": "values clip_norm",
            "sample": "count rate",
            "batches": "count rate steps",
            "key": "seed",
            "generator": "key",
            "laplace": "values sensitivity epsilon",
            "gaussian": "values noise_std",
            "counts": "counts noise_std",
            "discrete": "scale size",
        }.items()
        for name in names.split()
    ],
)
def test_invalid_argument_is_rejected_by_name(call, name):
    VALID_CALLS[call]()
    with pytest.raises(ValueError, match=f"^{name} must be "):
        VALID_CALLS[call](**{name: "text"})


@pytest.mark.parametrize(
    ("call", "arguments", "pattern"),
    [
        ("grid", {"noise_multiplier": 1e15}, r"64 parameters: rounding would take most .* Use less noise .* model\.$"),
        ("sample", {"count": 2**52 + 1, "rate": 0}, r"2\*\*30 expected indices; sample fewer steps at a time$"),
        ("generator", {"label": 0.5}, "^a label must be a string or an integer, got 0.5$"),
        ("laplace", {"sensitivity": 1e300}, "^sensitivity / epsilon must lie between"),
        ("laplace", {"epsilon": 2.0**-35 * 0.999}, r"at most 2\*\*35; release fewer values .* gaussian_mechanism$"),
        ("gaussian", {"noise_std": 1e300}, "^noise_std must lie between"),
        ("counts", {"counts": [2**53]}, r"^counts must be integers below 2\*\*53; use gaussian_mechanism for other"),
        ("discrete", {"scale": 2.0**52 + 1}, r"^scale must be at most 2\*\*52"),
    ],
)
def test_argument_beyond_limit_is_rejected_with_limit(call, arguments, pattern):
    with pytest.raises(ValueError, match=pattern):
        VALID_CALLS[call](**arguments)


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ("grid", {"noise_multiplier": 2.0**50 / (8 + 2.0**-46)}),
        ("sample", {"count": 2**52, "rate": 0}),
        ("laplace", {"epsilon": 2.0**-35}),
        ("gaussian", {"noise_std": 1e280}),
        ("counts", {"counts": [2**53 - 1]}),
        ("discrete", {"scale": 2.0**52}),
    ],
)
def test_argument_at_limit_is_accepted(call, arguments):
    assert VALID_CALLS[call](**arguments) is not None
