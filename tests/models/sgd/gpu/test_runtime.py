import re

import pytest

from dpxfin.models.sgd.gpu.runtime import CudaError, Program, compile_program
from dpxfin.models.sgd.gpu.sampler import SAMPLER_PROGRAM
from dpxfin.models.sgd.gpu.workspace import BankStruct, LayerStruct, LayoutStruct, create_network_program


@pytest.mark.parametrize("program", [SAMPLER_PROGRAM, create_network_program("float32")], ids=["samplers", "network"])
def test_nvidia_compiler_builds_every_kernel(program):
    pytest.importorskip("cuda.bindings")
    machine_code = compile_program(program, "sm_90")
    names = re.findall(r"^KERNEL (\w+)", program.read_source(), re.MULTILINE)
    assert names and all(f".text.{name}".encode() in machine_code for name in names)


def test_compiler_error_carries_log():
    pytest.importorskip("cuda.bindings")
    with pytest.raises(CudaError, match=r"(?s)cannot compile samplers\.cu for sm_90.*POSITION_BITS"):
        compile_program(Program("samplers.cu", ()), "sm_90")


@pytest.mark.parametrize("struct", [LayerStruct, BankStruct, LayoutStruct])
def test_python_struct_has_fields_of_kernel_struct(struct):
    source = create_network_program("float32").read_source()
    body = re.search(rf"^struct {struct.__name__.removesuffix('Struct')} {{(.*?)}}", source, re.MULTILINE | re.DOTALL)
    fields = [
        (name, {"double": float, "Index": int}.get(kind.strip())) for kind, name in re.findall(r"(.*?)(\w+);", body[1])
    ]
    assert fields == [(name, kind if kind in (int, float) else None) for name, kind in struct.__annotations__.items()]


def test_launch_rejects_more_threads_than_kernels_can_index(runtime):
    with pytest.raises(ValueError, match=r"above the limit of 2\*\*31"):
        runtime.launch(SAMPLER_PROGRAM, "sample_uniforms", 2**31 + 1)


def test_failed_capture_leaves_runtime_usable(runtime):
    uniforms, calls = runtime.allocate(1).zero_(), []

    def launch_kernels():
        calls.append(runtime.launch(SAMPLER_PROGRAM, "sample_uniforms", 1, bytes(32), 0, uniforms))
        if len(calls) == 2:
            raise KeyError("during the capture")

    with pytest.raises(KeyError):
        runtime.repeat_launches(launch_kernels, 3)
    uniforms.zero_()
    launch_kernels()
    assert uniforms.item()
