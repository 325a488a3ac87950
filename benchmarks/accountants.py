"""Time our accountant and calibration beside dp-accounting's and Opacus's, in CPU seconds.

Run: OMP_NUM_THREADS=1 python benchmarks/accountants.py
"""

import time
import warnings
from collections.abc import Callable
from functools import partial

import dp_accounting as dp
from opacus.accountants import PRVAccountant
from opacus.accountants.utils import get_noise_multiplier

from dpxfin.accounting import PoissonGaussian, bounds, calibrate_noise, dpsgd_epsilon

PLANS = [(0.2, 15.0, 200, 1e-8), (0.01, 1.0, 1000, 1e-5), (0.01, 0.5, 1000, 1e-5)]  # rate, noise, steps, δ
BUDGETS = [(0.2, 1.0, 200, 1e-8), (0.01, 3.0, 1000, 1e-5)]  # rate, ε, steps, δ


def build_peer_event(rate: float, steps: int, noise: float) -> dp.DpEvent:
    return dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)


def list_epsilon_calls(rate: float, noise: float, steps: int, delta: float) -> list[Callable[[], float]]:
    opacus = PRVAccountant()
    opacus.history = [(noise, rate, steps)]
    return [
        lambda: dpsgd_epsilon(sample_rate=rate, schedule=[(noise, steps)], delta=delta),
        lambda: dp.pld.PLDAccountant().compose(build_peer_event(rate, steps, noise)).get_epsilon(delta),
        lambda: opacus.get_epsilon(delta),
    ]


def list_calibration_calls(rate: float, epsilon: float, steps: int, delta: float) -> list[Callable[[], float]]:
    def run_calibration() -> float:
        return calibrate_noise(
            lambda noise: [PoissonGaussian(sample_rate=rate, noise_multiplier=noise, count=steps)],
            epsilon=epsilon,
            delta=delta,
        )

    # The peer gets a bracket of a factor 2 either way around the result, and the same tolerance.
    noise_multiplier, event = run_calibration(), partial(build_peer_event, rate, steps)
    bracket = dp.ExplicitBracketInterval(noise_multiplier / 2, noise_multiplier * 2)
    return [
        run_calibration,
        lambda: dp.calibrate_dp_mechanism(
            dp.pld.PLDAccountant, event, epsilon, delta, bracket, tol=noise_multiplier / 1000
        ),
        lambda: get_noise_multiplier(
            target_epsilon=epsilon, target_delta=delta, sample_rate=rate, steps=steps, accountant="prv"
        ),
    ]


def time_call(call: Callable[[], float]) -> tuple[float, float]:
    """Return the result, and the shorter of two timings."""
    times = []
    for _ in range(2):
        bounds._compute_min_bound.cache_clear()
        start = time.process_time()
        result = call()
        times.append(time.process_time() - start)
    return result, min(times)


def main() -> None:
    warnings.simplefilter("ignore")
    print("| Task (rate, σ or ε, steps, δ) | dpxfin | dp-accounting PLD | Opacus PRV |\n|---|---|---|---|")
    for task, contenders, cases in [("ε", list_epsilon_calls, PLANS), ("σ", list_calibration_calls, BUDGETS)]:
        for case in cases:
            (result, dpxfin_seconds), *peers = map(time_call, contenders(*case))
            cells = [f"{value:.4f} in {seconds:.2f} s ({seconds / dpxfin_seconds:.1f}×)" for value, seconds in peers]
            print(f"| {task} of {case} | {result:.4f} in {dpxfin_seconds:.3f} s | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
