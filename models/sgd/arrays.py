"""DP-SGD on arrays that the caller has encoded and accounts for."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from dpxfin.mechanisms import NoiseSource, keyed_generator, new_key
from dpxfin.mechanisms.arguments import require_count, require_non_negative, require_positive, require_rate
from dpxfin.models.sgd import training
from dpxfin.models.sgd.batches import TrainingRows
from dpxfin.models.sgd.custom import CustomModel
from dpxfin.models.sgd.devices import select_training_device
from dpxfin.models.sgd.model import Execution, Model, Precision
from dpxfin.models.sgd.network import Network
from dpxfin.models.sgd.training import Optimizer, SgdSettings, train_locally

_PRECISIONS: dict[torch.dtype, Precision] = {torch.float32: "float32", torch.float64: "float64"}


def dpsgd(
    banks: Sequence[tuple[ArrayLike, ArrayLike]],
    *,
    hidden: Sequence[int] | torch.nn.Module,
    sample_rate: float | Sequence[float],
    expected_batch_size: float,
    steps: int,
    noise_multiplier: float,
    clip_norm: float,
    learning_rate: float,
    optimizer: Optimizer = "sgd",
    start: ArrayLike | None = None,
    device: str = "auto",
    dtype: torch.dtype = torch.float32,
    seed: int | None = None,
) -> NDArray[np.float64]:
    """Train one model at each bank by DP-SGD, from common initial parameters.

    Nothing is charged to a ledger: compute ε with `dpxfin.accounting.dpsgd_epsilon`. PyTorch's thread count sets the
    number of threads.

    Args:
        banks: For each bank, its features, shape [rows, columns], and its labels of 0 and 1, shape [rows].
        hidden: The widths of the hidden layers, () for the logistic model, or a module with one output logit.
        sample_rate: The Poisson rate, or the rates of negative and positive rows. Account for the larger.
        expected_batch_size: The divisor of each noised sum. It must not depend on the real number of rows.
        steps: The number of steps.
        noise_multiplier: The standard deviation of the noise divided by the sensitivity. 0 adds no noise.
        clip_norm: The largest L2 norm of a row's gradient, from 1e-12 to 1e12.
        learning_rate: The step size.
        optimizer: "sgd" or "adam".
        start: The initial parameters, shape [parameters]. For each layer in turn, it holds the weights [inputs,
            outputs] in row-major order, then the biases. For a module, it follows `parameters_to_vector`. By default
            they are the module's own, or are drawn without reading a row.
        device: "auto", "cpu" or "cuda".
        dtype: The precision of the gradients, torch.float32 or torch.float64.
        seed: Makes the batches and the noise repeatable, which voids the guarantee.

    Returns:
        The trained parameters, shape [banks, parameters]. Each row has the layout of `start`.

    Raises:
        ValueError: If an argument is out of range, or the module cannot be trained privately.

    >>> rows = np.random.default_rng(0).normal(size=(500, 3))
    >>> dpsgd([(rows, rows[:, 0] > 0)] * 2, hidden=(), sample_rate=0.1, expected_batch_size=50, steps=20,
    ...       noise_multiplier=1.0, clip_norm=1.0, learning_rate=0.5).shape
    (2, 4)
    """
    rates = np.ravel(np.asarray(sample_rate, dtype=object))
    if len(rates) not in (1, 2):
        raise ValueError(f"sample_rate must be one rate, or two for negatives and positives, got {len(rates)} rates")
    if not 1e-12 <= require_positive("clip_norm", clip_norm) <= 1e12:
        raise ValueError(f"clip_norm must be in [1e-12, 1e12], got {clip_norm}")
    if optimizer not in ("sgd", "adam"):
        raise ValueError(f"optimizer must be sgd or adam, got {optimizer!r}")
    if dtype not in _PRECISIONS:
        raise ValueError(f"dtype must be torch.float32 or torch.float64, got {dtype}")
    settings = SgdSettings(
        step_count=require_count("steps", steps),
        sample_rates=(require_rate("sample_rate", rates[0]), require_rate("sample_rate", rates[-1])),
        expected_batch_size=require_positive("expected_batch_size", expected_batch_size),
        learning_rate=require_non_negative("learning_rate", learning_rate),
        clip_norm=float(clip_norm),
        noise_multiplier=require_non_negative("noise_multiplier", noise_multiplier),
        optimizer=optimizer,
    )
    bank_rows = [_convert_rows(index, *bank, _PRECISIONS[dtype]) for index, bank in enumerate(banks)]
    if len(widths := {rows.values.shape[1] for rows in bank_rows}) != 1:
        raise ValueError(f"banks must hold at least one bank, all with the same columns; got widths {sorted(widths)}")

    model, key = _build_model(widths.pop(), hidden), new_key(seed)
    initial = (
        model.initialize_parameters(keyed_generator(key, "start"))
        if start is None
        else np.asarray(start, dtype=np.float64)
    )
    if initial.shape != (model.size,) or not np.isfinite(initial).all():
        raise ValueError(f"start must hold {model.size} finite parameters, got shape {initial.shape}")

    worker_count, source = min(torch.get_num_threads(), len(bank_rows)), NoiseSource(key)
    execution = Execution(select_training_device(device), _PRECISIONS[dtype], torch.get_num_threads() // worker_count)

    streams = [source.open_stream("bank", index) for index in range(len(bank_rows))]
    if isinstance(model, Network) and training.is_device_resident(streams[0], execution):
        from dpxfin.models.sgd.gpu.trainer import TrainingJob, train_on_device

        pairs = zip(bank_rows, streams, strict=True)
        jobs = [TrainingJob(model, rows, initial, settings, stream, execution.precision) for rows, stream in pairs]
        return np.stack(train_on_device(jobs))

    def train_bank(index: int) -> NDArray[np.float64]:
        return train_locally(model, bank_rows[index], initial, settings, streams[index], execution)

    with ThreadPoolExecutor(worker_count) as pool:
        return np.stack(list((pool.map if worker_count > 1 else map)(train_bank, range(len(bank_rows)))))


def _build_model(input_count: int, hidden: Sequence[int] | torch.nn.Module) -> Model:
    if isinstance(hidden, torch.nn.Module):
        return CustomModel(hidden, input_count)
    return Network(input_count, tuple(require_count("each width in hidden", width) for width in hidden))


def _convert_rows(bank_index: int, features: ArrayLike, labels: ArrayLike, precision: Precision) -> TrainingRows:
    values, classes = (part.detach().cpu() if isinstance(part, torch.Tensor) else part for part in (features, labels))
    with np.errstate(over="ignore"):  # a row that overflows contributes nothing
        values, classes = np.require(np.asarray(values), precision, ["C", "W", "A"]), np.asarray(classes)
    if values.ndim != 2 or not values.shape[1] or classes.shape not in ((len(values),), (len(values), 1)):
        raise ValueError(
            f"banks[{bank_index}] must be features [rows, columns] and labels [rows], "
            f"got shapes {values.shape} and {classes.shape}"
        )
    is_positive = classes == 1
    if not (is_positive | (classes == 0)).all():
        raise ValueError(f"banks[{bank_index}] has labels other than 0 and 1")
    return TrainingRows(values, is_positive.ravel())
