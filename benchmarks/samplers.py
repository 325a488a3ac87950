"""The exact samplers beside OpenDP's, in one run: python benchmarks/samplers.py

Exits 1 if any dpxfin sampler is under 15 times OpenDP's fastest setting for the same distribution.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import opendp.prelude as dp

from dpxfin import mechanisms

MIN_SPEEDUP = 15.0
SCALES = (0.5, 1.0, 3.7306, 1000.0)
SAMPLE_COUNT, PEER_SAMPLE_COUNT = 1_000_000, 5_000
PEER_SETTINGS = (
    ("i32", np.int32, None),
    ("i64", np.int64, None),
    ("f64", np.float64, 0),
    ("f64", np.float64, -10),
    ("f64", np.float64, None),
)


def measure_throughput(draw: Callable[[], object], size: int, repeats: int = 3) -> float:
    """Return samples per second of CPU time, in the fastest of `repeats` runs."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        draw()
        seconds.append(time.process_time() - start)
    return size / min(seconds)


def measure_peer_throughputs(family: str) -> dict[str, float]:
    """Time OpenDP's vector measurement on integers, and on floats with a coarse grid 2**k or its default one."""
    make = dp.m.make_laplace if family == "laplace" else dp.m.make_gaussian
    metric = dp.l1_distance if family == "laplace" else dp.l2_distance
    speeds = {}
    for name, dtype, k in PEER_SETTINGS:
        domain = dp.vector_domain(dp.atom_domain(T=name, nan=False), size=PEER_SAMPLE_COUNT)
        for scale in SCALES:
            draw = partial(make(domain, metric(T=name), scale, k=k), np.zeros(PEER_SAMPLE_COUNT, dtype))
            speeds[f"{name}, k = {k}, scale {scale:g}"] = measure_throughput(draw, PEER_SAMPLE_COUNT, repeats=2)
    return speeds


def main() -> int:
    dp.enable_features("contrib")
    rng, zeros = mechanisms.secure_generator(), np.zeros(SAMPLE_COUNT)
    releases = {
        "laplace": partial(mechanisms.laplace_mechanism, zeros, sensitivity=1.0, epsilon=1.0),
        "gaussian": partial(mechanisms.gaussian_mechanism, zeros, noise_std=1.0),
    }
    ratios = []
    for family, sampler in {"laplace": mechanisms.discrete_laplace, "gaussian": mechanisms.discrete_gaussian}.items():
        setting, peer = max(measure_peer_throughputs(family).items(), key=lambda item: item[1])
        print(f"OpenDP {family}, fastest setting ({setting}): {peer / 1e6:.3f} million draws a second")
        samplers = {
            f"discrete_{family}, scale {scale:g}": partial(sampler, scale, SAMPLE_COUNT, rng) for scale in SCALES
        }
        for name, draw in {**samplers, f"{family}_mechanism": releases[family]}.items():
            speed = measure_throughput(draw, SAMPLE_COUNT)
            ratios.append(speed / peer)
            print(f"  {name:34}{speed / 1e6:6.2f} million {ratios[-1]:6.1f} times")

    batches = partial(mechanisms.poisson_batches, 1_000_000, 0.001, 200, rng)
    print(f"poisson_batches: {measure_throughput(batches, 200_000, repeats=20) / 1e6:.0f} million indices a second")
    return int(min(ratios) < MIN_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
