"""Secret sampling, integer noise and a ledger for an existing Opacus training loop."""

from collections.abc import Iterator
from typing import Any

import torch
from opacus.data_loader import DPDataLoader
from opacus.optimizers import DPOptimizer
from opacus.optimizers.optimizer import _check_processed_flag, _mark_as_processed
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch.utils.data import DataLoader

from dpxfin.accounting import PoissonGaussian, Reservation
from dpxfin.accounting.queries import PrivacyBudget
from dpxfin.accounting.queries.runs import PoissonSumRun
from dpxfin.mechanisms import require_count

__all__ = ["PrivacyBudget", "SecureDPOptimizer", "secure_training"]

_CHUNK_SIZE = 1 << 18  # gradient entries that are copied to the CPU at once
_LOADER_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class SecureDPOptimizer(DPOptimizer):  # type: ignore[misc]
    """An Opacus `DPOptimizer` that sums clipped gradients in integers and adds integer noise from a secret key.

    Create it with `secure_training`. Its `step` raises `BudgetExceeded` after the last step that was charged.
    """

    def __init__(self, optimizer: DPOptimizer, run: PoissonSumRun) -> None:
        super().__init__(
            optimizer.original_optimizer,
            noise_multiplier=optimizer.noise_multiplier,
            max_grad_norm=optimizer.max_grad_norm,
            expected_batch_size=optimizer.expected_batch_size,
            loss_reduction=optimizer.loss_reduction,
            secure_mode=True,
        )
        self.attach_step_hook(optimizer.step_hook)  # keeps the accountant of the `PrivacyEngine` current
        self._run, self._charged_settings = run, (self.noise_multiplier, self.max_grad_norm)

    @property
    def reservation(self) -> Reservation:
        """The training as the ledger records it, with its `epsilon`, `delta` and `events`."""
        return self._run.reservation

    def clip_and_accumulate(self) -> None:
        """Add the current per-sample gradients to the step's integer sum."""
        if (self.noise_multiplier, self.max_grad_norm) != self._charged_settings:
            raise ValueError(
                f"noise_multiplier and max_grad_norm were charged as {self._charged_settings}, and are now "
                f"{(self.noise_multiplier, self.max_grad_norm)}: call secure_training again for each new setting"
            )
        parameters, gradients = self.params, [gradient.detach() for gradient in self.grad_samples]
        for parameter in parameters:
            _check_processed_flag(parameter.grad_sample)
            _mark_as_processed(parameter.grad_sample)
        chunk_size = max(1, _CHUNK_SIZE // sum(parameter.numel() for parameter in parameters))
        for start in range(0, len(gradients[0]), chunk_size):
            parts = [gradient[start : start + chunk_size] for gradient in gradients]
            vectors = torch.cat([part.reshape(len(part), -1).cpu() for part in parts], dim=1)
            self._run.accumulate_vectors(vectors.to(torch.promote_types(vectors.dtype, torch.float32)).numpy())

    def add_noise(self) -> None:
        """Replace each parameter's `grad` with its part of the noised sum."""
        parameters = self.params
        noised_parts = torch.split(
            torch.from_numpy(self._run.release()), [parameter.numel() for parameter in parameters]
        )
        for parameter, part in zip(parameters, noised_parts, strict=True):
            parameter.grad = part.to(parameter).view(parameter.shape)


class _SecureSampler(UniformWithReplacementSampler):  # type: ignore[misc]
    """Draws the run's batches. `BatchMemoryManager` recognizes it by its base class."""

    def __init__(self, sampler: UniformWithReplacementSampler, run: PoissonSumRun) -> None:
        super().__init__(num_samples=sampler.num_samples, sample_rate=sampler.sample_rate, steps=len(sampler))
        self._run = run

    def __iter__(self) -> Iterator[list[int]]:
        return (indices.tolist() for indices in self._run.sample_batches(self.num_samples, self.steps))


def secure_training(
    optimizer: DPOptimizer, data_loader: DataLoader[Any], *, budget: PrivacyBudget, epochs: int, delta: float
) -> tuple[SecureDPOptimizer, DataLoader[Any]]:
    """Charge a whole Opacus training to a budget, and return the optimizer and the data loader to run it with.

    As in Opacus, one unit is one element of the data set, whose length is public. The guarantee also assumes that a
    per-sample gradient depends on no other element of its batch.

    Args:
        optimizer: The optimizer from `PrivacyEngine.make_private` or `make_private_with_epsilon`, with flat clipping.
        data_loader: The data loader from the same call, with Poisson sampling.
        budget: The budget, which is charged for every epoch before this returns.
        epochs: The number of passes over the returned data loader.
        delta: The δ at which the training's ε is recorded.

    Returns:
        The optimizer and the data loader that replace the two arguments.

    Raises:
        BudgetExceeded: If the training does not fit the budget.
        ValueError: If it uses per-layer, adaptive or ghost clipping, several processes, or other sampling.
    """
    if type(optimizer) not in (DPOptimizer, SecureDPOptimizer):
        raise ValueError(
            f"optimizer must be the DPOptimizer that make_private returns for clipping='flat', without ghost clipping "
            f"and in one process, got {type(optimizer).__name__}"
        )
    sampler = data_loader.batch_sampler
    is_poisson = isinstance(sampler, _SecureSampler) or (
        isinstance(data_loader, DPDataLoader) and type(sampler) is UniformWithReplacementSampler
    )
    if not is_poisson or getattr(data_loader.collate_fn, "rand_on_empty", False):
        raise ValueError(
            "data_loader must be the one that make_private returns for poisson_sampling=True and rand_on_empty=False"
        )
    return _charge_training(optimizer, data_loader, budget, require_count("epochs", epochs), delta)


def _charge_training(
    optimizer: DPOptimizer, data_loader: Any, budget: PrivacyBudget, epochs: int, delta: float
) -> tuple[SecureDPOptimizer, DataLoader[Any]]:
    sampler = data_loader.batch_sampler
    steps = PoissonGaussian(
        sample_rate=sampler.sample_rate, noise_multiplier=optimizer.noise_multiplier, count=epochs * len(sampler)
    )
    dimension = sum(parameter.numel() for parameter in optimizer.params)
    run = PoissonSumRun(steps, dimension=dimension, clip_norm=optimizer.max_grad_norm, delta=delta, budget=budget)
    options = {name: getattr(data_loader, name) for name in _LOADER_OPTIONS}
    secure_loader = DataLoader(data_loader.dataset, batch_sampler=_SecureSampler(sampler, run), **options)
    return SecureDPOptimizer(optimizer, run), secure_loader
