"""Compiling, launching and replaying the CUDA kernels. PyTorch owns the memory, and NVIDIA's bindings do the rest."""

import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from threading import RLock
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

BLOCK_THREAD_COUNT = 128
MAX_THREAD_COUNT = 2**31
# No operation is fused, approximated or flushed to zero unless the source says so.
_COMPILER_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_STREAM_NON_BLOCKING = 1

type Argument = Tensor | int | float | bytes | tuple[Argument, ...] | list[Any] | None


class CudaError(RuntimeError):
    """A call to the CUDA driver or compiler failed."""


@dataclass(frozen=True)
class Program:
    """One source file of kernels.

    Attributes:
        file_name: The name of the file in this package.
        definitions: The name and the value of each macro that it needs.
    """

    file_name: str
    definitions: tuple[tuple[str, str | int | float], ...]

    def read_source(self) -> str:
        """Return the complete CUDA C++ source."""
        macros = [f"#define {name} {value}" for name, value in self.definitions]
        texts = [files(__package__).joinpath(name).read_text("utf-8") for name in ("common.cu", self.file_name)]
        return "\n".join([*macros, *texts])


def pack_values(value: Argument) -> bytes:
    """Pack a kernel's argument. A tensor becomes its address, None a null pointer, and a sequence a C struct.

    >>> pack_values((1, None)).hex(" ", 8)
    '0100000000000000 0000000000000000'
    """
    if isinstance(value, tuple | list):
        return b"".join(map(pack_values, value))
    if isinstance(value, Tensor):
        return struct.pack("<Q", value.data_ptr())
    if isinstance(value, bytes):
        return value
    return struct.pack("<d", value) if isinstance(value, float) else struct.pack("<q", value or 0)


def compile_program(program: Program, architecture: str) -> bytes:
    """Compile `program` to machine code for an `architecture` such as "sm_90". That needs no GPU.

    Raises:
        CudaError: With the compiler's log.
    """
    from cuda.bindings import nvrtc

    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *_COMPILER_OPTIONS)]
    handle = _call(nvrtc.nvrtcCreateProgram, program.read_source().encode(), program.file_name.encode(), 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(handle, len(options), options)[0]:
            log = bytearray(_call(nvrtc.nvrtcGetProgramLogSize, handle))
            _call(nvrtc.nvrtcGetProgramLog, handle, log)
            raise CudaError(f"cannot compile {program.file_name} for {architecture}: {log[:-1].decode().strip()}")
        machine_code = bytearray(_call(nvrtc.nvrtcGetCUBINSize, handle))
        _call(nvrtc.nvrtcGetCUBIN, handle, machine_code)
        return bytes(machine_code)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


class CudaRuntime:
    """One CUDA device. Kernels are launched in the order of PyTorch's current stream, by one thread at a time.

    Args:
        driver: The module `cuda.bindings.driver`.
        device: The device that holds the tensors.
        compile_for_device: Compiles a program for that device.
        get_stream: Returns the handle of PyTorch's current stream.
    """

    def __init__(
        self,
        driver: Any,
        device: torch.device,
        compile_for_device: Callable[[Program], bytes],
        get_stream: Callable[[], int],
    ) -> None:
        self.device, self._driver, self._get_stream, self._lock = device, driver, get_stream, RLock()
        _call(driver.cuInit, 0)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, device.index or 0))
        self._load_module = cache(lambda program: _call(driver.cuModuleLoadData, compile_for_device(program)))
        self._load_kernel = cache(
            lambda program, name: _call(driver.cuModuleGetFunction, self._load_module(program), name.encode())
        )
        self._capture_stream: Any = None

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Give the calling thread exclusive use of the device. Calls may nest."""
        with self._lock:
            _call(self._driver.cuCtxPushCurrent, self._context)
            try:
                yield
            finally:
                _call(self._driver.cuCtxPopCurrent)

    def allocate(self, size: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Return an uninitialized vector on the device."""
        return torch.empty(size, dtype=dtype, device=self.device)

    def upload(self, array: ArrayLike, dtype: DTypeLike) -> Tensor:
        """Return a contiguous copy of `array` on the device, converted to `dtype`."""
        with np.errstate(over="ignore"):
            return torch.from_numpy(np.require(array, dtype, ["C", "W", "A"])).to(self.device, copy=True)

    def upload_structs(self, structs: Argument) -> Tensor:
        """Copy `pack_values(structs)` to the device. The caller must keep alive the tensors that they point to."""
        return self.upload(np.frombuffer(pack_values(structs), np.int64), np.int64)

    def launch(self, program: Program, name: str, thread_count: int, *arguments: Argument) -> None:
        """Run the kernel `name` on `thread_count` threads. It receives that count before the `arguments`."""
        if thread_count > MAX_THREAD_COUNT:
            raise ValueError(f"{name} needs {thread_count:,} threads, above the limit of 2**31. Use device cpu.")
        if not thread_count:
            return
        values = [np.frombuffer(pack_values(value), np.int64) for value in (thread_count, *arguments)]
        addresses = np.array([value.ctypes.data for value in values], dtype=np.uint64)
        shape = -(-thread_count // BLOCK_THREAD_COUNT), 1, 1, BLOCK_THREAD_COUNT, 1, 1
        with self.activate():
            stream = self._get_stream() if self._capture_stream is None else self._capture_stream
            kernel = self._load_kernel(program, name)
            _call(self._driver.cuLaunchKernel, kernel, *shape, 0, stream, addresses.ctypes.data, 0)

    def repeat_launches(self, launch_kernels: Callable[[], None], count: int) -> None:
        """Do as `count` calls of `launch_kernels` would, which may only call `launch`, with constant arguments.

        The first call runs directly, which also loads the kernels. The others are replayed from one CUDA graph.
        """
        driver = self._driver
        with self.activate(), ExitStack() as stack:
            if count:
                launch_kernels()
            if count <= 1:
                return
            stream = _call(driver.cuStreamCreate, _STREAM_NON_BLOCKING)
            stack.callback(driver.cuStreamDestroy, stream)
            _call(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            self._capture_stream = stream
            try:
                launch_kernels()
            finally:
                self._capture_stream = None
                graph = _call(driver.cuStreamEndCapture, stream)
                stack.callback(driver.cuGraphDestroy, graph)
            executable, stream = _call(driver.cuGraphInstantiate, graph, 0), self._get_stream()
            stack.callback(driver.cuGraphExecDestroy, executable)  # the driver frees it once its launches finish
            for _ in range(count - 1):
                _call(driver.cuGraphLaunch, executable, stream)


def get_runtime() -> CudaRuntime:
    """Return the runtime of PyTorch's current CUDA device.

    Raises:
        ValueError: If NVIDIA's Python bindings are not installed.
    """
    with _CREATION_LOCK:
        return _create_runtime()


_CREATION_LOCK = RLock()


@cache
def _create_runtime() -> CudaRuntime:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise ValueError("device cuda needs NVIDIA's Python bindings: pip install cuda-bindings") from None
    device = torch.device("cuda", torch.cuda.current_device())
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    return CudaRuntime(
        driver,
        device,
        lambda program: compile_program(program, architecture),
        lambda: torch.cuda.current_stream(device).cuda_stream,
    )


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of the bindings, which returns a status and then its result, if it has one."""
    status, *results = function(*arguments)
    if status:
        raise CudaError(f"{function.__name__} returned {status!r}")
    return results[0] if results else None
