import pytest
import torch

from dpxfin.graph.models.layers import EndpointLinear


@pytest.mark.parametrize("edges", [3, 30])
def test_endpoint_linear_equals_linear_map_of_concatenation(edges):
    layer, nodes, states, (senders, receivers) = (
        EndpointLinear(4, 5),
        torch.randn(9, 4),
        torch.randn(edges, 4),
        torch.randint(9, (2, edges)),
    )
    expected = layer.linear(torch.cat([nodes[senders], nodes[receivers], states], dim=1))
    torch.testing.assert_close(layer(nodes, states, senders, receivers), expected)
