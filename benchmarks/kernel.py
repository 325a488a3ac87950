"""The DP-SGD kernel beside Opacus, plain PyTorch and JAX Privacy, on the 12-cell grid with 10 banks.

dpxfin runs through the public `dpsgd`, with secure noise and real Poisson batches. The peers are fed fixed-size batches
by hand, with their ordinary noise. The faster of Opacus's hook and ghost modes counts, and the faster of two microbatch
sizes for JAX Privacy, whose compilation is timed apart. The limit is the speed at which the matrix products alone would
run. Within a cell all of them take turns, so that a change of load affects them alike.

    python benchmarks/kernel.py [--threads 1] [--device cuda] [--banks 1] [--jax]
"""

import argparse
import importlib.util
import os
import time
import warnings
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn

from dpxfin.models import dpsgd

NETWORKS = [(11, 64, 32), (48, 128, 64), (48, 256, 256)]
BATCHES = [64, 256, 1024, 4096]
ROWS = 40_000
MICROBATCH_SIZES = [32, 256]


def measure_throughputs(runs, options):
    """Return the steps per second of each of `runs`, in the fastest of its timings, each long enough to time."""

    def time_steps(run, steps):
        start = options.clock()
        run(steps)
        if options.device == "cuda":
            torch.cuda.synchronize()
        return options.clock() - start

    step_counts, rates = {}, {}
    for name, run in runs.items():
        time_steps(run, 1)
        steps = 1
        while (elapsed := time_steps(run, steps)) < options.seconds:
            steps = max(2 * steps, int(1.1 * steps * options.seconds / elapsed))
        step_counts[name], rates[name] = steps, steps / elapsed
    for _ in range(options.repeats - 1):
        for name, run in runs.items():
            rates[name] = max(rates[name], step_counts[name] / time_steps(run, step_counts[name]))
    return rates


def build_peer(mode, widths, batch, features, labels):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(widths[-1], 1), nn.Flatten(0)).to(features.device)
    optimizer, loss = torch.optim.SGD(model.parameters(), lr=0.1), nn.BCEWithLogitsLoss()
    private = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": batch}
    if mode == "hooks":
        model, optimizer = GradSampleModule(model), DPOptimizer(optimizer, **private)
    elif mode == "ghost":
        model = GradSampleModuleFastGradientClipping(model, max_grad_norm=1.0, use_ghost_clipping=True)
        optimizer = DPOptimizerFastGradientClipping(optimizer, **private)
        loss = DPLossFastGradientClipping(model, optimizer, loss)

    def run_steps(steps):
        for rows in torch.randint(ROWS, (steps, batch), device=features.device):
            optimizer.zero_grad()
            loss(model(features[rows]), labels[rows]).backward()
            optimizer.step()

    return run_steps


def build_jax_peer(widths, batch, microbatch_size, features, labels, options):
    """Return the function that runs JAX Privacy's jitted steps, and the seconds that compiling them took."""
    import jax
    import jax.numpy as jnp
    import optax
    from jax_privacy import clipping, noise_addition

    def compute_loss(layers, inputs, targets):
        for weights, biases in layers[:-1]:
            inputs = jax.nn.relu(inputs @ weights + biases)
        return optax.sigmoid_binary_cross_entropy((inputs @ layers[-1][0] + layers[-1][1])[:, 0], targets).sum()

    sum_gradients = clipping.clipped_grad(
        compute_loss, l2_clip_norm=1.0, batch_argnums=(1, 2), microbatch_size=microbatch_size
    )
    privatizer = noise_addition.gaussian_privatizer(stddev=1.0, prng_key=jax.random.key(0))

    def take_step(state, table, rows):
        sums, noise_state = privatizer.update(sum_gradients(state[0], table[0][rows], table[1][rows]), state[1])
        return jax.tree.map(lambda value, total: value - 0.1 / batch * total, state[0], sums), noise_state

    rng, table = np.random.default_rng(0), [jnp.asarray(part.cpu().numpy()) for part in (features, labels)]
    layers = [
        (jnp.asarray(rng.normal(0, inputs**-0.5, (inputs, outputs)), jnp.float32), jnp.zeros(outputs))
        for inputs, outputs in pairwise((*widths, 1))
    ]
    initial_state, start = (layers, privatizer.init(layers)), options.clock()
    compiled_step = jax.jit(take_step).lower(initial_state, table, np.zeros(batch, np.int32)).compile()

    def run_steps(steps):
        state = initial_state
        for rows in rng.integers(ROWS, size=(steps, batch), dtype=np.int32):
            state = compiled_step(state, table, rows)
        jax.block_until_ready(state)

    return run_steps, options.clock() - start


def measure_cell(widths, batch, options):
    """Return the rows per second of dpxfin, of each peer and at the limit, and JAX Privacy's compilation time."""
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(options.banks, ROWS, widths[0], generator=generator)
    labels = (features[:, :, 0] > 0.5).float()
    banks = list(zip(features.numpy(), labels.numpy(), strict=True))
    table = features[0].to(options.device), labels[0].to(options.device)
    settings = {"sample_rate": batch / ROWS, "expected_batch_size": batch, "noise_multiplier": 1.0, "clip_norm": 1.0}
    train = partial(dpsgd, banks, hidden=widths[1:], learning_rate=0.1, device=options.device, **settings)
    square = torch.randn((4096, 4096) if options.device == "cuda" else (768, 768), device=options.device)

    def multiply_squares(steps):
        for _ in range(steps):
            square @ square

    # Per-row gradients of a large batch take gigabytes and are far behind, so hooks run only where they may win.
    modes = ["ghost", "hooks"] if batch * widths[1] * widths[2] <= 2**24 or options.device == "cuda" else ["ghost"]
    runs = {"dpxfin": lambda steps: train(steps=steps), "limit": multiply_squares}
    runs |= {mode: build_peer(mode, widths, batch, *table) for mode in [*modes, "plain"]}
    compile_seconds = {}
    for size in {min(size, batch) for size in MICROBATCH_SIZES} if options.jax else ():
        runs[size], compile_seconds[size] = build_jax_peer(widths, batch, size, *table, options)

    rates, sizes = measure_throughputs(runs, options), [inputs * outputs for inputs, outputs in pairwise((*widths, 1))]
    peers = {"Opacus": batch * max(rates[mode] for mode in modes), "plain": batch * rates["plain"]}
    if options.jax:
        peers["JAX Privacy"] = batch * max(rates[size] for size in compile_seconds)
    limit = rates["limit"] * 2 * len(square) ** 3 / (6 * sum(sizes) - 2 * sizes[0])
    return options.banks * batch * rates["dpxfin"], peers, limit, min(compile_seconds.values(), default=0)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--banks", type=int, default=10)
    parser.add_argument("--jax", action="store_true", help="add JAX Privacy as a peer")
    parser.add_argument("--seconds", type=float, default=0.25, help="the minimum duration of one timed run")
    parser.add_argument("--repeats", type=int, default=3, help="the number of timed runs, of which the fastest counts")
    parser.add_argument("--cpu-time", dest="clock", action="store_const", const=time.process_time)
    parser.set_defaults(clock=time.perf_counter)
    options = parser.parse_args()
    if options.jax and not importlib.util.find_spec("jax_privacy"):
        parser.error("--jax needs JAX Privacy: pip install jax-privacy")
    return options


def main():
    options = parse_options()
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore")
    if options.jax:
        os.environ |= {"JAX_PLATFORMS": options.device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        if hasattr(os, "sched_setaffinity"):  # JAX takes its number of threads from the usable cores
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.threads :])
    names = ["Opacus", "plain", *["JAX Privacy"] * options.jax]
    headers = ["Network", "Batch", "dpxfin, thousand rows/s", *names, *(f"× {name}" for name in names), "Of the limit"]
    print(f"| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
    ratios, compile_times = [], []
    for widths in NETWORKS:
        for batch in BATCHES:
            throughput, peers, limit, compile_seconds = measure_cell(widths, batch, options)
            ratios.append([throughput / rate for rate in (*peers.values(), limit)])
            compile_times.append(compile_seconds)
            columns = [f"{rate / 1e3:,.0f}" for rate in (throughput, *peers.values())]
            columns += [*(f"{ratio:.2f}" for ratio in ratios[-1][:-1]), f"{ratios[-1][-1]:.0%}"]
            print(f"| {'-'.join(map(str, widths))} | {batch} | {' | '.join(columns)} |", flush=True)
    print()
    for title, summary in (
        ("Geometric mean", np.exp(np.log(ratios).mean(axis=0))),
        ("Worst cell", np.min(ratios, axis=0)),
    ):
        parts = [f"{ratio:.2f} × {name}" for ratio, name in zip(summary[:-1], names, strict=True)]
        print(f"{title}: {', '.join(parts)}, {summary[-1]:.0%} of the limit.")
    if options.jax:
        print(f"JAX Privacy compiles each shape in {min(compile_times):.1f} to {max(compile_times):.1f} s.")


if __name__ == "__main__":
    main()
