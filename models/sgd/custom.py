"""A user's own `nn.Module` as a model for DP-SGD."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, func, fx, nn

from dpxfin.models.sgd.capture import CaptureError, capture_graph, has_value_checks
from dpxfin.models.sgd.devices import isolate_torch
from dpxfin.models.sgd.model import Clipping, Execution, GradientSummer, Precision
from dpxfin.models.sgd.module_checks import require_trainable_module
from dpxfin.models.sgd.tensor_summer import ROW_ERRORS, TensorSummer, compute_row_loss
from dpxfin.spec import implements
from dpxfin.spec.arrays import Vector

_SCORING_TILE_ROW_COUNT = 1024


@dataclass(frozen=True)
class CustomModel:
    """A module that maps [rows, inputs] to one logit for each row.

    Training and scoring run graphs that are captured from the module without any row, so the module's own code never
    sees one. Every parameter gets its true per-row gradient, and nothing but the noised sum changes one.

    Attributes:
        module: The module. It is never modified.
        inputs: The number of features.

    Raises:
        ValueError: If the module has frozen parameters, keeps state, or lets one row change the output of another.
    """

    module: nn.Module
    inputs: int
    _summers: dict[tuple[Clipping, Execution], GradientSummer] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        require_trainable_module(self.module, self.inputs)

    @property
    def size(self) -> int:
        """The number of parameters."""
        return sum(parameter.numel() for parameter in self.module.parameters())

    def initialize_parameters(self, rng: np.random.Generator) -> Vector:
        """Return the module's present parameters, which must not have been fitted on private rows."""
        return nn.utils.parameters_to_vector(self.module.parameters()).detach().cpu().double().numpy()

    @implements("TRN-15")
    def bound_clipping_error(self, precision: Precision, rows_per_unit: int) -> float:
        """Bound the fraction by which a clipped gradient can be too long. Norms are computed in float64."""
        return (self.size + 32) * float(np.finfo(np.float64).eps)

    def create_summer(self, clipping: Clipping, execution: Execution) -> GradientSummer:
        """Prepare to compute gradient sums. A `TensorSummer` keeps no state, so its self-test runs only once."""
        key = clipping, replace(execution, thread_count=1)
        if key not in self._summers:
            graph = self._capture_gradient_graph(execution)
            if execution.device != "cpu" and has_value_checks(graph):  # a failed check on a GPU ends the process
                execution = replace(execution, device="cpu")
                graph = self._capture_gradient_graph(execution)
            self._summers[key] = TensorSummer(graph.forward, self.inputs, self.size, clipping, execution)
        return self._summers[key]

    def create_scorer(self, parameters: Vector) -> Callable[[NDArray[np.floating]], Vector]:
        """Return the function from model inputs, shape [rows, inputs], to logits under `parameters`.

        Raises:
            ValueError: If the number of `parameters` is not the module's.
        """
        if parameters.shape != (self.size,):
            raise ValueError(f"the module has {self.size} parameters, but the run trained {parameters.size}")
        weights = torch.tensor(parameters).double()
        try:
            forward = self._capture_scoring_graph().forward
        except CaptureError:  # such a module cannot be trained, but version 0.1.0 may have stored a run of it
            forward = partial(_call_module, copy.deepcopy(self.module).cpu().double().eval())

        def compute_logits(inputs: NDArray[np.floating]) -> Vector:
            logits = np.empty(len(inputs))
            for start in range(0, len(inputs), _SCORING_TILE_ROW_COUNT):
                rows = inputs[start : start + _SCORING_TILE_ROW_COUNT]
                tile = torch.tensor(np.resize(rows, (_SCORING_TILE_ROW_COUNT, self.inputs)), dtype=torch.float64)
                try:
                    logits[start : start + len(rows)] = forward(weights, tile).reshape(len(tile))[: len(rows)].numpy()
                except ROW_ERRORS as error:
                    raise ValueError(f"the module {type(self.module).__name__} cannot score a row: {error}") from None
            return logits

        return compute_logits

    def require_capture(self) -> None:
        """Raise `CaptureError`, a `ValueError`, unless both training and scoring can be captured."""
        self._capture_gradient_graph(Execution())
        self._capture_scoring_graph()

    @implements("TRN-15")
    def _capture_gradient_graph(self, execution: Execution) -> fx.GraphModule:
        """Capture the forward and backward pass of one row."""
        device, dtype = torch.device(execution.device), getattr(torch, execution.precision)
        module = copy.deepcopy(self.module).to(device, dtype).train()

        def compute_gradient(parameters: Tensor, row: Tensor) -> Tensor:
            leaf = parameters.detach().requires_grad_()
            return torch.autograd.grad(compute_row_loss(partial(_call_module, module), leaf, row), leaf)[0]

        examples = [torch.zeros(size, dtype=dtype, device=device) for size in (self.size, self.inputs + 2)]
        with isolate_torch(device), torch.enable_grad(), _disable_fused_kernels():
            return capture_graph(type(module).__name__, compute_gradient, *examples)

    def _capture_scoring_graph(self) -> fx.GraphModule:
        """Capture the forward pass of one tile. Module code that scored rows could carry them into a later run."""
        module = copy.deepcopy(self.module).cpu().double().eval()

        def compute_logits(parameters: Tensor, tile: Tensor) -> Tensor:
            return _call_module(module, parameters, tile)

        examples = [torch.zeros(shape).double() for shape in ((self.size,), (_SCORING_TILE_ROW_COUNT, self.inputs))]
        with isolate_torch(torch.device("cpu")), torch.no_grad():
            return capture_graph(type(module).__name__, compute_logits, *examples)


def _call_module(module: nn.Module, parameters: Tensor, features: Tensor) -> Tensor:
    """Apply `module` to `features`, with copies of the flat `parameters` and of its buffers."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    parts = torch.split(parameters, [shape.numel() for shape in shapes.values()])
    state = {name: part.view(shapes[name]).clone() for name, part in zip(shapes, parts, strict=True)}
    state |= {name: buffer.clone() for name, buffer in module.named_buffers()}
    logits: Tensor = func.functional_call(module, state, (features,))
    return logits


@contextmanager
def _disable_fused_kernels() -> Iterator[None]:
    """Make recurrent layers use plain operators, since the fused ones pass opaque workspaces that vmap cannot batch."""
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        yield


def build_custom_model(module_factory: Callable[[int], nn.Module], input_count: int, *, seed: int) -> CustomModel:
    """Build and check a user's module.

    Args:
        module_factory: Builds the module from the number of features.
        input_count: The number of features.
        seed: Seeds PyTorch's generator while the module draws its initial parameters.

    Raises:
        ValueError: If the module cannot be trained privately, or could not be rebuilt for scoring.
    """
    if isinstance(module_factory, nn.Module):
        raise ValueError("module must be a function from the number of features to a new nn.Module")
    with isolate_torch(torch.device("cpu")):
        torch.default_generator.manual_seed(seed)
        module, rebuilt_module = module_factory(input_count), module_factory(input_count)
    model = CustomModel(module, input_count)
    model.require_capture()
    for (name, buffer), rebuilt_buffer in zip(module.named_buffers(), rebuilt_module.buffers(), strict=True):
        if not torch.equal(buffer, rebuilt_buffer):
            raise ValueError(
                f"the module {type(module).__name__} draws its buffer {name!r} at random. A release holds only the "
                "parameters, so scoring would use another one. Draw it from a generator with a fixed seed."
            )
    return model
