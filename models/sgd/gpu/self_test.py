"""Known-answer tests that a device must pass before it trains. They read no private row and no secret key."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product

import numpy as np

from dpxfin import reference
from dpxfin.datasets.accounts import AccountIndex
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.mechanisms import NoiseStream, keyed_generator
from dpxfin.mechanisms.word_samplers import (
    NOISE_GROUP_SIZE,
    WORD_BITS,
    Purpose,
    generate_chacha_words,
    sample_bernoulli_mask,
    sample_noise_group,
)
from dpxfin.models.sgd.batches import Batch, TrainingRows
from dpxfin.models.sgd.gpu.runtime import CudaRuntime, get_runtime
from dpxfin.models.sgd.gpu.sampler import SAMPLER_PROGRAM, GpuSampler
from dpxfin.models.sgd.gpu.trainer import TrainingJob, train_on_device
from dpxfin.models.sgd.gpu.workspace import GpuSummer
from dpxfin.models.sgd.model import Clipping, Execution, Precision
from dpxfin.models.sgd.network import Network
from dpxfin.models.sgd.training import Optimizer, SgdSettings, choose_training_grid, train_stepwise
from dpxfin.spec import implements

_KEY = bytes(range(32))
_RFC_8439_NONCE = 0x09000000, 0x4A000000, 0
_RFC_8439_BLOCK = bytes.fromhex(  # section 2.3.2, block 1
    "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
    "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
)
_PRECISIONS: tuple[Precision, ...] = ("float32", "float64")
_OPTIMIZERS: tuple[Optimizer, ...] = ("sgd", "adam")
_NETWORK = Network(19, (33, 7))


@implements("TRN-18")
def require_working_device() -> None:
    """Run the self-test, unless the device has passed it already.

    Raises:
        ValueError: With the first test that fails, or the error of the driver or the compiler.
    """
    try:
        failure = _find_failure(get_runtime())
    except RuntimeError as error:
        failure = str(error)
    if failure is not None:
        raise ValueError(f"device cuda failed its self-test ({failure}). Use device cpu.")


@cache
def _find_failure(runtime: CudaRuntime) -> str | None:
    return next((name for name, has_passed in run_self_tests(runtime) if not has_passed), None)


def run_self_tests(runtime: CudaRuntime) -> Iterator[tuple[str, bool]]:
    """Yield the name of each known-answer test, and whether `runtime` passes it."""
    tests: dict[str, Callable[[CudaRuntime], bool]] = {
        "ChaCha20 against RFC 8439": _test_key_stream,
        "noise against exact arithmetic": _test_noise,
        "Poisson batches against exact arithmetic": _test_batches,
        "gradient sums against the reference": _test_sums,
        "replayed steps against the host's loop": _test_replayed_steps,
    }
    for name, test in tests.items():
        yield name, test(runtime)


def _test_key_stream(runtime: CudaRuntime) -> bool:
    words = runtime.allocate(16)
    runtime.launch(SAMPLER_PROGRAM, "generate_words", 1, _KEY, *_RFC_8439_NONCE, len(words), words)
    return words[8:].cpu().numpy().tobytes() == _RFC_8439_BLOCK


def _test_noise(runtime: CudaRuntime) -> bool:
    """Compare the first groups, and those that reach the tail. A wide tolerance sends many groups to the host."""
    for log2_std, size, tolerance in ((15, 1 << 16, 2.0**-30), (50, 1 << 9, 0.5)):
        sampler = GpuSampler(runtime, _KEY, tolerance)
        for step in range(2):
            groups = sampler.sample_noise(log2_std, size).reshape(-1, NOISE_GROUP_SIZE)
            for index in (*range(128), *np.argsort(np.abs(groups).max(axis=1))[-8:].tolist()):
                if groups[index].tolist() != sample_noise_group(_KEY, step, index, log2_std):
                    return False
    return True


def _test_batches(runtime: CudaRuntime) -> bool:
    strata = [(np.arange(100) * 3, 0.3), (np.arange(0), 0.5), (np.arange(2000) + 500, 0.01), (np.arange(3) + 400, 1.0)]
    masks = [(units[start:][:WORD_BITS], rate) for units, rate in strata for start in range(0, len(units), WORD_BITS)]
    for step, batch in enumerate(GpuSampler(runtime, _KEY).sample_batches(strata, 3)):
        expected = []
        for index, (units, rate) in enumerate(masks):
            mask = sample_bernoulli_mask(generate_chacha_words(_KEY, (Purpose.BATCH, step, index)), rate)
            expected += [unit for bit, unit in enumerate(units.tolist()) if mask >> bit & 1]
        if batch.tolist() != expected:
            return False
    return True


def _test_sums(runtime: CudaRuntime) -> bool:
    """Each unit must be near the reference and within the sensitivity, and a batch their exact total."""
    rng, settings = np.random.default_rng(0), SgdSettings(1, (1, 1), 1, 1, clip_norm=0.7, noise_multiplier=3.0)
    features, labels = rng.normal(size=(24, _NETWORK.inputs)).astype(np.float32), rng.random(24) < 0.5
    parameters = rng.normal(0, 0.3, _NETWORK.size)
    inputs, targets = features.astype(np.float64), labels.astype(np.float64)
    gradients = reference.compute_row_gradients(parameters, inputs, targets, hidden=_NETWORK.hidden)
    features[-1, 0], gradients[-1] = np.nan, np.nan
    for precision, rows_per_unit in product(_PRECISIONS, (1, 4)):
        grid = choose_training_grid(_NETWORK, settings, precision, rows_per_unit)
        assert grid is not None
        summer = GpuSummer(runtime, _NETWORK, Clipping(settings.clip_norm, rows_per_unit, grid), precision)
        units = np.arange(len(labels)).reshape(-1, rows_per_unit)
        sample = rng.integers(len(units), size=300)
        *contributions, total = (
            summer.sum_gradients(parameters, Batch(features, labels, np.empty(0), rows))
            for rows in (*units, units[sample].ravel())
        )
        expected = reference.clip_update(np.nan_to_num(gradients[units].sum(axis=1)), clip_norm=settings.clip_norm)
        max_error = 0.5 + grid.clip_bound * math.sqrt(np.finfo(precision).eps) / 8
        if not (
            np.abs(np.array(contributions) - expected / grid.step).max() <= max_error
            and np.linalg.norm(contributions, axis=1).max() <= grid.sensitivity
            and np.array_equal(total, np.sum([contributions[index] for index in sample], axis=0))
        ):
            return False
    return True


def _test_replayed_steps(runtime: CudaRuntime) -> bool:
    """The host's loop draws new noise and a new batch for each step, so a graph that repeated either would differ."""
    rng = np.random.default_rng(0)
    values, labels = rng.random((400, 3), dtype=np.float32), np.arange(400) % 5 == 4
    encoding = Encoding(rng.integers(3, size=_NETWORK.inputs), rng.random((5, _NETWORK.inputs), dtype=np.float32))
    accounts = AccountIndex.from_sorted_rows(np.arange(400, dtype=np.uint64) // 5, labels)
    tables = [TrainingRows(values, labels, encoding), TrainingRows(encoding.compute_features(values), labels)]
    tables.append(TrainingRows(values, labels, encoding, accounts))
    initial_parameters = rng.normal(0, 0.3, _NETWORK.size)

    def open_stream(index: int) -> NoiseStream:
        return NoiseStream((), keyed_generator(_KEY, index))

    for precision, optimizer in zip(_PRECISIONS, _OPTIMIZERS, strict=True):
        jobs = []
        for index, rows in enumerate(tables):
            settings = SgdSettings(4, (0.3, 0.6), 100.0, 0.1, 0.7, 1.0 + index, optimizer)
            jobs.append(TrainingJob(_NETWORK, rows, initial_parameters, settings, open_stream(index), precision))
        for index, (job, actual) in enumerate(zip(jobs, train_on_device(jobs), strict=True)):
            arguments = job.rows, initial_parameters, job.settings, open_stream(index), Execution("cuda", precision)
            if not np.array_equal(actual, train_stepwise(_NETWORK, *arguments)):
                return False
    return True
