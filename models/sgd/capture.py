"""Capture of a user's PyTorch code as a pure function, so that the code itself never runs on a row."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_VALUE_CHECKS = ("_assert_async", "_linalg_check_errors", "bernoulli", "binary_cross_entropy", "poisson")


class CaptureError(ValueError):
    """A function is not a fixed sequence of PyTorch's own operators."""


def capture_graph(module_name: str, function: Callable[..., Tensor], *examples: Tensor) -> fx.GraphModule:
    """Run `function` once on tensors that hold no values, and record its operators.

    Python state, such as attributes and globals, is read once, here. The graph owns a copy of each tensor constant,
    and each call starts from a fresh copy of it and from zeroed memory. So no call can affect a later one, except
    through PyTorch's default generator or by writing to its arguments.

    Args:
        module_name: The name in error messages.
        function: Maps tensors to one tensor.
        examples: Give the shape, type and device of each argument. Their values are not read.

    Returns:
        The graph, for arguments of exactly those shapes.

    Raises:
        CaptureError: If `function` converts a tensor to a Python value, or calls an operator that may keep state.
    """
    prefix = f"the module {module_name} cannot be trained privately"
    decompositions = {torch.ops.aten.embedding.default: _select_embeddings}
    try:
        module: fx.GraphModule = make_fx(function, decompositions, "fake", _allow_non_fake_inputs=True)(*examples)
    except Exception as error:  # the user's code and the tracer raise many types
        cause = str(error).strip().partition("\n")[0][:200]
        raise CaptureError(
            f"{prefix}: it is not a fixed sequence of tensor operations. Replace `if` on a tensor by torch.where, "
            f"and remove float(), .item() and .numpy(), which could store a row ({type(error).__name__}: {cause})"
        ) from None
    for node in list(module.graph.nodes):
        if node.op == "get_attr":
            constant = getattr(module, node.target)
            if type(constant) not in (Tensor, torch.nn.Parameter):
                raise CaptureError(f"{prefix}: it uses a {type(constant).__name__}, which may keep state")
            delattr(module, node.target)
            module.register_buffer(node.target, constant.detach().clone())
            _apply_to_result(node, torch.ops.aten.clone.default)
        elif node.op not in ("placeholder", "output") and not _is_builtin_operator(node.target):
            raise CaptureError(f"{prefix}: {node.target} is not a built-in operator, and may keep state")
        elif _get_operator_name(node) in _ALLOCATIONS:
            _apply_to_result(node, torch.ops.aten.zero_.default)
    module.recompile()
    return module


def has_value_checks(module: fx.GraphModule) -> bool:
    """Return whether an operator of the graph `module` may reject a value, such as an index that is out of range."""
    return any(
        getattr(node.meta.get("val"), "dtype", None) in (torch.int32, torch.int64)
        or _get_operator_name(node) in _VALUE_CHECKS
        for node in module.graph.nodes
    )


def _select_embeddings(weight: Tensor, indices: Tensor, *_: object) -> Tensor:
    """Under vmap, `embedding` offsets the indices, so one that is out of range could read another row's table."""
    return weight.index_select(0, indices.reshape(-1)).reshape(*indices.shape, weight.shape[1])


def _is_builtin_operator(target: Any) -> bool:
    is_python_operator = getattr(operator, getattr(target, "__name__", ""), None) is target
    return is_python_operator or getattr(target, "namespace", None) in ("aten", "prims")


def _get_operator_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _apply_to_result(node: fx.Node, function: Callable[..., Tensor]) -> None:
    with node.graph.inserting_after(node):
        result = node.graph.call_function(function, (node,))
    node.replace_all_uses_with(result, delete_user_cb=lambda user: user is not result)
