"""The DP-SGD loop on the device. It returns, bit for bit, what the host's loop returns with the same kernels.

Batches and noise are drawn for many steps at once. Those steps are then replayed from a CUDA graph, with no copy and
no synchronization between them. Banks whose threads wait for the device at the same time train together.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from dpxfin.mechanisms import NoiseStream
from dpxfin.models.sgd.account_batches import AccountSampling
from dpxfin.models.sgd.batches import TrainingRows
from dpxfin.models.sgd.gpu.runtime import CudaRuntime, get_runtime
from dpxfin.models.sgd.gpu.sampler import GpuSampler, upload_strata, upload_units
from dpxfin.models.sgd.gpu.workspace import BankStruct, Workspace, count_bank_entries, describe_clipping
from dpxfin.models.sgd.model import Clipping, Precision
from dpxfin.models.sgd.network import Network
from dpxfin.models.sgd.training import SgdSettings, choose_training_grid, compute_bias_corrections
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

_MAX_GROUP_ENTRY_COUNT = 1 << 28  # 2 GB of working memory
_MAX_CHUNK_ENTRY_COUNT = 1 << 27  # 1 GB of noise and batches
_MAX_CHUNK_STEP_COUNT = 4096


@dataclass(frozen=True)
class TrainingJob:
    """One bank's local training. The attributes are the arguments of `train_locally`."""

    network: Network
    rows: TrainingRows
    initial_parameters: Vector
    settings: SgdSettings
    stream: NoiseStream
    precision: Precision


class _DeviceBank:
    """One job's rows and randomness on the device."""

    def __init__(self, runtime: CudaRuntime, job: TrainingJob) -> None:
        rows, settings = job.rows, job.settings
        job.network.require_input_count(rows.values.shape[1] if rows.encoding is None else rows.encoding.width)
        grid = choose_training_grid(job.network, settings, job.precision, rows.rows_per_unit)
        self.job, self.clipping = job, Clipping(settings.clip_norm, rows.rows_per_unit, grid)
        self.result: Future[Vector] = Future()
        self._runtime, self._sampler = runtime, job.stream.use_device_sampler(partial(GpuSampler, runtime))

        strata, sampling = rows.plan_sampling(settings.sample_rates)
        table = rows.get_cached("device table", (runtime, job.precision), partial(_upload_table, runtime, job))
        version = runtime, None if sampling is None else settings.sample_rates
        units = rows.get_cached("device units", version, partial(upload_units, runtime, strata))
        self._table, self._strata = table, upload_strata(runtime, strata, units)
        self._sampling: Any = sampling and rows.get_cached(
            "device accounts", version, partial(_upload_sampling, runtime, sampling)
        )
        # Selecting an account's rows takes about ten temporary entries for each row.
        self.entries_per_step = job.network.size + self._strata.entries_per_step * (1 if sampling is None else 40)

    @property
    def group_key(self) -> Hashable:
        """Equal for banks that can share a workspace."""
        job, clipping = self.job, self.clipping
        kernels = job.network, job.precision, clipping.rows_per_unit, clipping.is_enabled, clipping.grid is None
        return kernels, job.settings.step_count, job.settings.optimizer

    def draw_steps(self, step_count: int, bias_corrections: torch.Tensor | None) -> tuple[BankStruct, int]:
        """Draw the batches and the noise of the next steps. Also return the number of rows in the largest batch."""
        job, grid, row_weights = self.job, self.clipping.grid, None
        rows, bounds = self._sampler.draw_batches(self._strata, step_count)
        if self._sampling is not None:
            rows, row_weights = self._sampling.select_rows(rows, self._sampler.draw_uniforms(len(rows)), torch)
            bounds *= self.clipping.rows_per_unit
        bank = BankStruct(
            *self._table,
            rows,
            row_weights,
            self._runtime.upload(bounds, np.int64),
            *describe_clipping(self.clipping, job.precision),
            None if grid is None else self._sampler.draw_noise(grid.log2_std, job.network.size, step_count),
            bias_corrections,
            float(job.settings.compute_gradient_scale(grid)),
            float(job.settings.learning_rate),
        )
        return bank, int(np.diff(bounds).max())


_waiting_banks: deque[_DeviceBank] = deque()


@implements("TRN-18")
def train_on_device(jobs: Sequence[TrainingJob]) -> list[Vector]:
    """Run the `jobs`, together with those that other threads are waiting for, and return their trained parameters."""
    runtime = get_runtime()
    banks = [_DeviceBank(runtime, job) for job in jobs]
    _waiting_banks.extend(banks)
    with runtime.activate():
        taken_banks = [_waiting_banks.popleft() for _ in range(len(_waiting_banks))]
        try:
            groups: dict[Hashable, list[_DeviceBank]] = defaultdict(list)
            for bank in taken_banks:
                groups[bank.group_key].append(bank)
            for group in groups.values():
                max_bank_count = max(1, _MAX_GROUP_ENTRY_COUNT // count_bank_entries(group[0].job.network))
                for members in batched(group, max_bank_count):
                    _train_group(runtime, members)
        except BaseException as error:  # the other threads would otherwise block indefinitely
            for bank in taken_banks:
                if not bank.result.done():
                    bank.result.set_exception(error)
            raise
    return [bank.result.result() for bank in banks]


def _train_group(runtime: CudaRuntime, banks: Sequence[_DeviceBank]) -> None:
    job, initial_parameters = banks[0].job, np.stack([bank.job.initial_parameters for bank in banks])
    workspace = Workspace(runtime, job.network, banks[0].clipping, job.precision, initial_parameters)
    chunk_size = int(_MAX_CHUNK_ENTRY_COUNT / sum(bank.entries_per_step for bank in banks))
    for steps in batched(range(1, job.settings.step_count + 1), min(max(chunk_size, 1), _MAX_CHUNK_STEP_COUNT)):
        corrections = None
        if job.settings.optimizer == "adam":
            corrections = runtime.upload([compute_bias_corrections(step) for step in steps], np.float64)
        structs, max_row_counts = zip(*(bank.draw_steps(len(steps), corrections) for bank in banks), strict=True)
        workspace.run_steps(structs, len(steps), max(max_row_counts))
        del structs  # so that the next chunk reuses the memory
    for bank, parameters in zip(banks, workspace.parameters.cpu().numpy(), strict=True):
        bank.result.set_result(parameters.copy())  # a view would keep the other banks' parameters reachable


def _upload_table(
    runtime: CudaRuntime, job: TrainingJob
) -> tuple[torch.Tensor, torch.Tensor, int, torch.Tensor | None, torch.Tensor | None]:
    """Return the fields of `BankStruct` from `values` to `shapes`. The kernels check no index, so this does."""
    rows, encoding = job.rows, job.rows.encoding
    if rows.labels.shape != rows.values.shape[:1]:
        raise ValueError(f"labels must have shape ({len(rows.values)},), got {rows.labels.shape}")
    labels, value_count = runtime.upload(rows.labels, np.bool_), rows.values.shape[1]
    if encoding is None:
        return runtime.upload(rows.values, job.precision), labels, value_count, None, None
    if encoding.sources.max() >= value_count:
        raise ValueError(f"each encoding source must be below {value_count}, got {encoding.sources.max()}")
    sources, shapes = runtime.upload(encoding.sources, np.int64), runtime.upload(encoding.shapes, np.float32)
    return runtime.upload(rows.values, np.float32), labels, value_count, sources, shapes


def _upload_sampling(runtime: CudaRuntime, sampling: AccountSampling) -> Any:
    """Return `sampling` with tensors in place of the arrays that `select_rows` reads."""
    names = "starts", "negative_counts", "positive_counts"
    arrays: dict[str, Any] = {
        "accounts": SimpleNamespace(
            **{name: runtime.upload(getattr(sampling.accounts, name), np.int64) for name in names}
        ),
        "negative_slot_counts": runtime.upload(sampling.negative_slot_counts, np.int64),
        "class_weights": runtime.upload(sampling.class_weights, np.float64),
    }
    return replace(sampling, **arrays)
