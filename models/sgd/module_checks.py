"""The checks that a user's module must pass before any budget is reserved. They read synthetic rows only.

They find modules that would not train as their author intends. The guarantee rests on `capture_graph`, not on them.
"""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dpxfin.models.sgd.devices import isolate_torch

_ROW_COUNT = 7
_PARAMETER_SCALES = (0.1, 100.0)  # the larger one triggers constraints such as `max_norm`


def require_trainable_module(module: nn.Module, input_count: int) -> None:
    """Check that a module can be trained one row at a time, and then scored in batches with the same result.

    Args:
        module: The module. It is not modified.
        input_count: The number of features.

    Raises:
        ValueError: With the module's name, and that of the parameter, buffer or attribute at fault.
    """
    name = type(module).__name__
    try:
        with isolate_torch(torch.device("cpu")):
            problem = next(_find_problems(module, input_count), None)
    except (RuntimeError, IndexError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"the module {name} must map [rows, {input_count}] to one logit per row: {error}") from None
    if problem is not None:
        raise ValueError(f"the module {name} cannot be trained privately: {problem}")


def _find_problems(original: nn.Module, input_count: int) -> Iterator[str]:
    if not list(original.parameters()):
        yield "it has no parameters"
    for name, parameter in original.named_parameters():
        if not parameter.requires_grad:
            yield f"its parameter {name!r} is frozen. Register a constant as a buffer."

    torch.default_generator.manual_seed(0)
    for scale in _PARAMETER_SCALES:
        module = copy.deepcopy(original).cpu().double().train()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=scale)
        inputs = torch.rand(_ROW_COUNT, input_count, dtype=torch.float64)
        state = _copy_state(module)
        expected = _compute_logits(module, inputs)
        for name, value in _copy_state(module).items():
            if name in state and not _are_equal(state[name], value):
                yield (
                    f"its forward pass changes {name!r}, which would reveal rows without noise. Remove batch "
                    "normalization, max_norm and any other state."
                )
        for row in (0, _ROW_COUNT // 2, _ROW_COUNT - 1):
            other_rows = torch.arange(_ROW_COUNT) != row
            actual = _compute_logits(module, torch.where(other_rows[:, None], inputs, torch.rand_like(inputs)))
            if not torch.allclose(actual[other_rows], expected[other_rows], rtol=1e-9, atol=1e-12, equal_nan=True):
                yield "one row changes the outputs of other rows. Make it treat each row on its own."
        if not _compute_logits(module, inputs[:1]).requires_grad:
            yield "its output has no gradient"


def _compute_logits(module: nn.Module, inputs: Tensor) -> Tensor:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(1)  # the same dropout masks in every call
        logits: Tensor = module(inputs.clone()).reshape(len(inputs))
    return logits


def _copy_state(module: nn.Module) -> dict[str, object]:
    """Copy the parameters and buffers, and summarize the plain attributes that could carry a row to the next call."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    state: dict[str, object] = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    for prefix, child in module.named_modules():
        for name, value in vars(child).items():
            if isinstance(value, int | float | list | dict | set):
                state[f"{prefix}.{name}".lstrip(".")] = value if isinstance(value, int | float) else len(value)
    return state


def _are_equal(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
    return first == second
