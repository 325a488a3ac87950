"""Without a GPU, "cuda" is an emulator: the kernels' own source, compiled for the host, behind a mock of the driver."""

import ctypes
import re
import shutil
import subprocess
from functools import cache
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from dpxfin.models.sgd import devices
from dpxfin.models.sgd.custom import CustomModel
from dpxfin.models.sgd.gpu import runtime as runtime_module
from dpxfin.models.sgd.gpu.runtime import CudaRuntime

HOST_PRELUDE = r"""
#include <math.h>
#include <string.h>
#include <functional>
#include <tuple>
#define __global__
#define __device__
#define __forceinline__ inline
#define __ffsll __builtin_ffsll
#define __popcll __builtin_popcountll
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
using Launch = std::function<void()>;

// Copies the arguments, as the driver does.
template <class... Types> Launch *bind_arguments(void (*kernel)(Types...), void **addresses) {
    std::tuple<Types...> arguments{*(Types *)*addresses++...};
    return new Launch([=] { std::apply(kernel, arguments); });
}

// Runs the threads in a scattered order, so that a kernel which relied on their order would fail.
extern "C" void run_threads(Launch *launch, unsigned block_count, unsigned thread_count) {
    blockDim.x = thread_count;
    for (blockIdx.x = block_count; blockIdx.x--;)
        for (unsigned i = 0; i < thread_count; i++) threadIdx.x = (37 * i + 11) % thread_count, (*launch)();
}
"""


class MockDriver:
    """The functions of `cuda.bindings.driver` that the runtime calls. Each returns a status, and then its result."""

    CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=2)

    def __init__(self):
        self.captured_launches, self.replay_count = {}, 0
        for name in ("Init", "DeviceGet", "DevicePrimaryCtxRetain", "CtxPushCurrent", "CtxPopCurrent"):
            setattr(self, f"cu{name}", lambda *_: (0, None))
        self.cuStreamDestroy = self.cuGraphDestroy = self.cuGraphExecDestroy = lambda _: (0,)

    def cuModuleLoadData(self, path):
        return 0, ctypes.CDLL(path)

    def cuModuleGetFunction(self, library, name):
        bind = getattr(library, f"bind_{name.decode()}")
        bind.restype = ctypes.c_void_p
        return 0, (library, bind)

    def cuLaunchKernel(self, kernel, block_count, _y, _z, thread_count, _ty, _tz, _shared, stream, addresses, _extra):
        library, bind = kernel
        launch = library, ctypes.c_void_p(bind(ctypes.c_void_p(addresses))), block_count, thread_count
        if stream in self.captured_launches:
            self.captured_launches[stream].append(launch)
        else:
            library.run_threads(*launch[1:])
        return (0,)

    def cuStreamCreate(self, flags):
        return 0, object()

    def cuStreamBeginCapture(self, stream, mode):
        self.captured_launches[stream] = []
        return (0,)

    def cuStreamEndCapture(self, stream):
        return 0, self.captured_launches.pop(stream)

    def cuGraphInstantiate(self, graph, flags):
        return 0, graph

    def cuGraphLaunch(self, graph, stream):
        self.replay_count += 1
        for library, *arguments in graph:
            library.run_threads(*arguments)
        return (0,)


class EmulatedRuntime(CudaRuntime):
    def allocate(self, size, dtype=torch.int64):
        """Poison new memory, so that a kernel which read it before writing it would fail."""
        return super().allocate(size, dtype).fill_(torch.nan if dtype.is_floating_point else -(2**40))


def create_host_compiler(directory):
    """Return the function from a kernel source to the path of its shared library."""
    indices = count()

    @cache
    def compile_source(source):
        path = directory / f"kernels-{next(indices)}.so"
        binders = [
            f'extern "C" Launch *bind_{name}(void **addresses) {{ return bind_arguments({name}, addresses); }}'
            for name in re.findall(r"^KERNEL (\w+)", source, re.MULTILINE)
        ]
        command = ["g++", "-O1", "-std=c++17", "-ffp-contract=off", "-shared", "-fPIC", "-xc++", "-", "-o", path]
        subprocess.run(command, input="\n".join([HOST_PRELUDE, source, *binders]), text=True, check=True)
        return str(path)

    return compile_source


def install_runtime(monkeypatch, runtime):
    create_summer = CustomModel.create_summer

    def create_host_summer(model, clipping, execution):
        if execution.device == "cuda":
            pytest.skip("a user's module needs PyTorch's own CUDA support")
        return create_summer(model, clipping, execution)

    monkeypatch.setattr(CustomModel, "create_summer", create_host_summer)
    monkeypatch.setattr(runtime_module, "_create_runtime", lambda: runtime)
    monkeypatch.setattr(devices, "resolve_device", lambda name: torch.device(name))
    return runtime


@pytest.fixture(scope="session")
def create_emulator(tmp_path_factory):
    """Returns a function that creates an emulated runtime, whose source first goes through `edit_source`."""
    if not shutil.which("g++"):
        pytest.skip("the CUDA emulator needs g++")
    compile_source = create_host_compiler(tmp_path_factory.mktemp("kernels"))

    @cache
    def create_runtime(edit_source=str):
        return EmulatedRuntime(
            MockDriver(), torch.device("cpu"), lambda program: compile_source(edit_source(program.read_source())), int
        )

    return create_runtime


@pytest.fixture
def install_emulator(monkeypatch, create_emulator):
    """Returns a function that makes `create_emulator(*arguments)` the device "cuda", even where there is a GPU."""
    return lambda *arguments: install_runtime(monkeypatch, create_emulator(*arguments))


@pytest.fixture
def runtime(request):
    """The GPU if there is one, and the emulator otherwise."""
    return runtime_module.get_runtime() if torch.cuda.is_available() else request.getfixturevalue("install_emulator")()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("runtime")
    return request.param
