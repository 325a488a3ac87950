import torch

from dpxfin.graph.models.segments import compute_segment_extremes, compute_segment_softmax


def test_segment_softmax_does_not_overflow():
    weights = compute_segment_softmax(torch.tensor([[1e4], [1e4], [-1e4]]), torch.tensor([0, 0, 2]), 3)
    assert weights.tolist() == [[0.5], [0.5], [1.0]]


def test_segment_extreme_of_zero_gets_whole_gradient():
    values = torch.tensor([[0.0], [-1.0]], requires_grad=True)
    compute_segment_extremes(values, torch.tensor([0, 0]), 2, "amax").sum().backward()
    assert values.grad.tolist() == [[1.0], [0.0]]
