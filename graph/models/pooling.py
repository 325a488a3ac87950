"""Autograd bindings of the fused kernels. At most one cache-sized block of messages exists at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from dpxfin.graph.models import kernels
from dpxfin.graph.models.batches import Messages

_BLOCK_FLOATS = 1 << 17


@dataclass(frozen=True)
class FusedPooling:
    """A differentiable pooling operation for float32 tensors on the CPU.

    Attributes:
        forward_kernel: The kernel that pools a block of messages.
        backward_kernel: The kernel that computes its gradients.
        width_factor: The output width divided by the message width.
    """

    forward_kernel: Callable[..., None]
    backward_kernel: Callable[..., None]
    width_factor: int = 1

    def __call__(
        self, messages: Messages, edges: Tensor, edge_weight: Tensor, source_terms: Tensor, receiver_terms: Tensor
    ) -> Tensor:
        """Pool each receiving node's messages.

        Args:
            messages: The receiving nodes, and the source and edge of each of their messages.
            edges: All edge states of the batch.
            edge_weight: The matrix that maps an edge state to its term of the message.
            source_terms: One row for each node of the batch, in the kernel's layout.
            receiver_terms: One row for each receiving node, in the kernel's layout.

        Returns:
            Shape [len(messages.nodes), width_factor * len(edge_weight)].
        """
        tensors = edges, edge_weight, source_terms.contiguous(), receiver_terms.contiguous()
        return cast(Tensor, _PoolingFunction.apply(self, messages, *tensors))


pool_statistics = FusedPooling(kernels.pool_statistics, kernels.backpropagate_statistics, width_factor=4)
pool_attention = FusedPooling(kernels.pool_attention, kernels.backpropagate_attention)


class _PoolingFunction(torch.autograd.Function):
    """The backward pass recomputes each block's messages, which is faster than reading them from memory."""

    @staticmethod
    def forward(ctx: Any, pooling: FusedPooling, messages: Messages, *tensors: Tensor) -> Tensor:
        ctx.pooling, ctx.messages = pooling, messages
        ctx.save_for_backward(*tensors)
        edges, weight = tensors[:2]
        source_terms, receiver_terms = (tensor.detach().numpy() for tensor in tensors[2:])
        output = _allocate_zeros(len(receiver_terms), pooling.width_factor * len(weight))
        transposed = weight.T.contiguous()
        for nodes, edge_indices, pointers, sources in _iterate_blocks(messages, len(weight)):
            edge_terms = torch.mm(edges.index_select(0, edge_indices), transposed).numpy()
            pooling.forward_kernel(pointers, sources, edge_terms, source_terms, receiver_terms[nodes], output[nodes])
        return torch.from_numpy(output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        edges, weight, *node_terms = ctx.saved_tensors
        source_terms, receiver_terms = (tensor.detach().numpy() for tensor in node_terms)
        edge_grad, source_grad, receiver_grad = (_allocate_zeros(*tensor.shape) for tensor in (edges, *node_terms))
        output_grad, weight_grad = gradient.contiguous().numpy(), torch.zeros_like(weight)
        weight, transposed = weight.contiguous(), weight.T.contiguous()
        for nodes, edge_indices, pointers, sources in _iterate_blocks(ctx.messages, len(weight)):
            block = edges.index_select(0, edge_indices)
            edge_terms = torch.mm(block, transposed)
            inputs = pointers, sources, edge_terms.numpy(), source_terms, receiver_terms[nodes]
            ctx.pooling.backward_kernel(*inputs, output_grad[nodes], source_grad, receiver_grad[nodes])
            weight_grad.addmm_(edge_terms.T, block)  # the kernel overwrote edge_terms with their gradient
            kernels.add_rows(torch.mm(edge_terms, weight).numpy(), edge_indices.numpy().view(np.uint64), edge_grad)
        node_grads = map(torch.from_numpy, (source_grad, receiver_grad))
        return None, None, torch.from_numpy(edge_grad), weight_grad, *node_grads


def _allocate_zeros(*shape: int) -> kernels.FloatArray:
    """Allocate through NumPy, whose huge pages make the first write several times faster than PyTorch's pages."""
    return np.zeros(shape, dtype=np.float32)


def _iterate_blocks(
    messages: Messages, width: int
) -> Iterator[tuple[slice, Tensor, kernels.IndexArray, kernels.IndexArray]]:
    """Yield node ranges with about equally many messages, each with its edges, pointers and sources."""
    pointers, sources = messages.pointers.numpy(), messages.sources.numpy().view(np.uint64)
    boundaries = np.searchsorted(pointers, np.arange(0, len(sources), max(1, _BLOCK_FLOATS // width)))
    for first, last in pairwise(dict.fromkeys([*boundaries.tolist(), len(pointers) - 1])):
        start, stop = int(pointers[first]), int(pointers[last])
        block_pointers = (pointers[first : last + 1] - start).view(np.uint64)
        yield slice(first, last), messages.edges[start:stop], block_pointers, sources[start:stop]
