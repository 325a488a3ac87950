import numpy as np

from dpxfin.graph.models import Adjacency
from dpxfin.spec import verifies


@verifies("XBK-9")
def test_select_nodes_samples_fan_out_edges_uniformly():
    """Each count is Binomial(2000, 0.3). Six deviations wrongly fail one of ten with probability 2e-8."""
    adjacency, rng, nodes = (
        Adjacency.from_endpoints(np.array([0] * 10 + [1] * 2), 3),
        np.random.default_rng(0),
        np.arange(3),
    )
    samples = [adjacency.select_nodes(nodes, 3, rng) for _ in range(2000)]
    assert all(sample.pointers.tolist() == [0, 3, 5, 5] and len(set(sample.edges)) == 5 for sample in samples)

    def is_uniform(draws):
        return np.abs(np.bincount(np.concatenate(draws), minlength=12)[:10] - 600).max() < 6 * 20.5

    assert is_uniform([sample.edges for sample in samples])
    assert not is_uniform([samples[0].edges] * 2000)
