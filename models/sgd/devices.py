"""Selecting a device, and isolating gradient computations from PyTorch's global settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock
from typing import TYPE_CHECKING, Any, Literal

import pyarrow

if TYPE_CHECKING:
    import torch

_TORCH_LOCK = RLock()  # the settings and generators that `isolate_torch` changes belong to the whole process


def resolve_device(name: str) -> "torch.device":
    """Return the PyTorch device that `name` selects. "auto" selects the CPU, since CUDA is unmeasured.

    Raises:
        ValueError: If `name` is not "auto", "cpu" or "cuda", or is "cuda" on a machine without it.
    """
    import torch

    if name not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device must be auto, cpu or cuda, got {name!r}")
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is cuda, but PyTorch finds no CUDA device. Use cpu or auto.")
    return torch.device("cuda" if name == "cuda" else "cpu")


def select_training_device(name: str) -> Literal["cpu", "cuda"]:
    """Return the device for DP-SGD. "auto" selects the CPU, whose compiled kernel needs no PyTorch.

    Raises:
        ValueError: As `resolve_device` does, or if the CUDA device fails its known-answer self-test.
    """
    if name in ("auto", "cpu"):
        return "cpu"
    resolve_device(name)
    from dpxfin.models.sgd.gpu.self_test import require_working_device

    require_working_device()
    return "cuda"


@contextmanager
def isolate_torch(device: "torch.device") -> Iterator[None]:
    """Run PyTorch on one thread, in full precision and with generators of its own, then restore its settings.

    A thread's remainder loop would round some rows differently from others, and TF32 or autocast would round all of
    them more coarsely than the requested precision.
    """
    import torch

    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    with _TORCH_LOCK, ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        for backend in backends:
            if backend.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


def count_threads() -> int:
    """Return the number of threads to train with: the usable cores, or `OMP_NUM_THREADS` if that is set."""
    return int(pyarrow.cpu_count())
