"""A builder of ONNX graphs."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

OPSET = 20  # the first with regular expressions
IR_VERSION = 10
_DOMAIN_VERSIONS = {"": OPSET, "ai.onnx.ml": 3, "com.microsoft": 1}

type Tensor = str  # its name in the graph
type Operand = Tensor | NDArray[Any] | np.generic | int | float | list[int]


class GraphBuilder:
    """Collects the inputs, nodes and constants of one graph.

    Args:
        prefix: Starts the name of every intermediate tensor. No input's name may start with it.
    """

    def __init__(self, prefix: str) -> None:
        self._names = (f"{prefix}{number}" for number in count())
        self.inputs: list[onnx.ValueInfoProto] = []
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def create_name(self) -> Tensor:
        """Return an unused tensor name."""
        return next(self._names)

    def add_input(
        self, name: str, dtype: DTypeLike, shape: Sequence[int | str] | None, description: str = ""
    ) -> Tensor:
        """Declare the input `name` with its `dtype`, `shape` and `description`. The dtype `object` is a string."""
        self.inputs.append(describe_tensor(name, dtype, shape, description))
        return name

    def add_node(self, operator: str, *operands: Operand, domain: str = "", **attributes: Any) -> Tensor:
        """Apply `operator` of `domain`, and return its one output.

        Args:
            operator: The ONNX operator's name.
            *operands: Tensors or constants. A Python integer is an int64, and a Python float is a double.
            domain: The operator set.
            **attributes: The operator's attributes.
        """
        inputs = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(operator, inputs, [name := self.create_name()], domain=domain, **attributes))
        return name

    def add_cast(self, tensor: Tensor, dtype: DTypeLike) -> Tensor:
        """Convert `tensor` to `dtype`."""
        return self.add_node("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def build_graph(self, name: str, output: onnx.ValueInfoProto, tensor: Tensor) -> onnx.GraphProto:
        """Build the graph `name`, whose one `output` is `tensor`."""
        nodes = [*self.nodes, helper.make_node("Identity", [tensor], [output.name])]
        return helper.make_graph(nodes, name, self.inputs, [output], self.constants)

    def _add_constant(self, value: Operand) -> Tensor:
        self.constants.append(numpy_helper.from_array(np.asarray(value), self.create_name()))
        return self.constants[-1].name


def describe_tensor(
    name: str, dtype: DTypeLike, shape: Sequence[int | str] | None, description: str = ""
) -> onnx.ValueInfoProto:
    """Describe the input or output `name` by its `dtype`, `shape` and `description`."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape, description)


def build_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    """Wrap `graph` in a model that imports only the operator sets that it uses."""
    domains = sorted({node.domain for node in graph.node})
    opsets = [helper.make_opsetid(domain, _DOMAIN_VERSIONS[domain]) for domain in domains]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="dpxfin")
