import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from opacus import GradSampleModule
from torch import nn

from dpxfin.models import dpsgd
from dpxfin.models.sgd.network import Network
from dpxfin.spec import verifies

ONE_FULL_STEP = {
    "sample_rate": 1.0,
    "expected_batch_size": 1,
    "steps": 1,
    "noise_multiplier": 0.0,
    "clip_norm": 1.0,
    "learning_rate": 1.0,
    "seed": 0,
}


def generate_bank(rows, seed=0, columns=5):
    features = np.random.default_rng(seed).normal(size=(rows, columns))
    return features, features[:, 0] > 0.5


def compute_clipped_sum(features, labels, hidden, start, **changes):
    return start - dpsgd([(features, labels)], hidden=hidden, start=start, **ONE_FULL_STEP | changes)[0]


def generate_parameters(hidden, columns=5):
    return np.random.default_rng(9).normal(0, 0.5, Network(columns, hidden).size)


@verifies("TRN-4", "TRN-5")
def test_clipped_sums_equal_opacus(device):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 1)).double()

    def as_network(flat):
        first, bias, second = np.split(flat, [20, 24])
        return np.concatenate([first.reshape(4, 5).T.ravel(), bias, second])

    start = nn.utils.parameters_to_vector(module.parameters()).detach().numpy()
    options = {"dtype": torch.float64, "device": device, "clip_norm": 0.8}
    features, labels = generate_bank(60)
    wrapped = GradSampleModule(module, loss_reduction="sum")
    logits = wrapped(torch.tensor(features, requires_grad=True))[:, 0]
    nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(labels).double(), reduction="sum").backward()
    gradients = torch.cat([parameter.grad_sample.flatten(1) for parameter in module.parameters()], dim=1).detach()
    expected = (gradients * (0.8 / gradients.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0).numpy()
    assert_allclose(
        compute_clipped_sum(features, labels, (4,), as_network(start), **options), as_network(expected), atol=1e-9
    )


@verifies("TRN-4")
@pytest.mark.parametrize("hidden", [(), (8, 4)])
@pytest.mark.parametrize("cell", [np.nan, np.inf, -np.inf, 1e38, 1e20, 1e18, 100.0])
def test_extreme_cell_moves_sum_by_at_most_clip_norm(device, hidden, cell):
    features, labels = generate_bank(30)
    features[0, 1] = cell
    start = generate_parameters(hidden)
    for label in (False, True):
        labels[0] = label
        sums = [compute_clipped_sum(features[skip:], labels[skip:], hidden, start, device=device) for skip in (0, 1)]
        assert np.linalg.norm(sums[0] - sums[1]) <= 1 + 1e-4


def test_overflowing_model_gives_finite_sum():
    assert np.isfinite(compute_clipped_sum(*generate_bank(30), (8, 4), 1e30 * generate_parameters((8, 4)))).all()


def test_large_gradient_contributes_exactly_clip_norm():
    total = compute_clipped_sum(np.array([[100.0]]), np.array([1]), (), np.zeros(2), clip_norm=0.1)
    assert np.linalg.norm(total) == pytest.approx(0.1)


@verifies("TRN-4")
@pytest.mark.parametrize("rows", [0, 100])
def test_empty_batch_gets_full_noise(rows):
    options = {"sample_rate": 1e-9, "noise_multiplier": 3.0, "clip_norm": 2.0, "expected_batch_size": 4}
    total = compute_clipped_sum(*generate_bank(rows, columns=9999), (), np.zeros(10_000), **options)
    assert total.std() == pytest.approx(3 * 2 / 4, rel=0.04)  # over five standard errors


def test_noise_is_fresh_unless_seeded_and_differs_between_banks():
    def train_banks(seed):
        return dpsgd([generate_bank(20)] * 2, hidden=(), **ONE_FULL_STEP | {"noise_multiplier": 1.0, "seed": seed})

    assert_array_equal(train_banks(1), train_banks(1))
    assert len(np.unique(np.concatenate([train_banks(None), train_banks(None)]), axis=0)) == 4


def test_global_reduced_precision_does_not_reach_gradients(device):
    features, labels = generate_bank(300, columns=64)
    module, start = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)), generate_parameters((64,), 64)
    expected = compute_clipped_sum(features, labels, module, start, device=device)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device):
            assert_array_equal(compute_clipped_sum(features, labels, module, start, device=device), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "change",
    [
        *({name: np.nan} for name in ("sample_rate", "noise_multiplier", "clip_norm", "learning_rate", "steps")),
        {"sample_rate": 1.5},
        {"sample_rate": (0.1, 0.1, 0.1)},
        {"noise_multiplier": -1},
        {"expected_batch_size": 0},
        {"dtype": torch.float16},
        {"hidden": (0,)},
        {"hidden": nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 1))},
        {"hidden": nn.Linear(5, 2)},
        {"banks": []},
        {"banks": [(np.zeros((2, 5)), [0, 2])]},
        {"banks": [generate_bank(3), generate_bank(3, columns=4)]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_dpsgd_rejects_invalid_arguments(change):
    with pytest.raises(ValueError, match=r"\w+ \w+"):
        dpsgd(**{"banks": [generate_bank(3)], "hidden": ()} | ONE_FULL_STEP | change)
