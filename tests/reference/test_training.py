import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from dpxfin.reference import compute_margins, initialize_parameters, run_local_training
from dpxfin.spec import verifies


def create_problem(hidden):
    rng = np.random.default_rng(0)
    start = initialize_parameters(4, hidden=hidden, generator=rng)
    batches = [np.arange(7), [], np.array([3, 9, 11]), np.arange(12)]
    settings = {"hidden": hidden, "batches": batches, "noise": rng.normal(size=(4, len(start)))}
    settings |= {"noise_multiplier": 0.7, "clip_norm": 0.8, "expected_batch_size": 5.5, "learning_rate": 0.1}
    return start, 2 * rng.normal(size=(12, 4)), rng.integers(2, size=12).astype(float), settings


def compute_torch_margins(parameters, features, hidden):
    active, offset = torch.tensor(features), 0
    for width in (*hidden, 1):
        layer = parameters[offset : (offset := offset + (active.shape[1] + 1) * width)].view(-1, width)
        output = active @ layer[:-1] + layer[-1]
        active = output.relu()
    return output[:, 0]


@verifies("DPX-16")
@pytest.mark.parametrize("hidden", [(), (5,), (6, 3)])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(("clip_norm", "noise_multiplier"), [(0.8, 0.7), (None, 0.0)])
def test_local_training_matches_autograd(hidden, optimizer, clip_norm, noise_multiplier):
    start, features, labels, settings = create_problem(hidden)
    settings |= {"clip_norm": clip_norm, "noise_multiplier": noise_multiplier, "optimizer": optimizer}
    actual = run_local_training(start, features, labels, **settings)

    expected = torch.tensor(start, requires_grad=True)
    stepper = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer]([expected], lr=0.1)
    for batch, normals in zip(settings["batches"], settings["noise"], strict=True):
        total = torch.tensor(normals) * noise_multiplier * (clip_norm or 0)
        for row in batch:
            logit = compute_torch_margins(expected, features[[row]], hidden)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logit, torch.tensor(labels[[row]]))
            (gradient,) = torch.autograd.grad(loss, expected)
            total += gradient * (min(1, clip_norm / gradient.norm()) if clip_norm else 1)
        expected.grad = total / 5.5
        stepper.step()
    assert_allclose(actual, expected.detach(), rtol=0, atol=1e-12)
    assert_allclose(
        compute_margins(actual, features, hidden=hidden), compute_torch_margins(expected, features, hidden).detach()
    )


@verifies("DPX-16")
@pytest.mark.filterwarnings("error")
def test_outlying_row_moves_sum_by_clip_norm():
    start, features, labels, settings = create_problem((5,))
    features[0] = 1e20
    labels[0] = compute_margins(start, features, hidden=(5,))[0] < 0
    settings |= {"noise": settings["noise"][:1], "expected_batch_size": 1.0, "learning_rate": 1.0}
    both = [run_local_training(start, features, labels, **settings | {"batches": [np.arange(i, 12)]}) for i in (0, 1)]
    assert np.linalg.norm(both[0] - both[1]) == pytest.approx(0.8)


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": "lion"},
        {"clip_norm": None},
        {"clip_norm": 0},
        {"noise_multiplier": np.nan},
        {"expected_batch_size": 0},
        {"noise": np.zeros((4, 1))},
        {"hidden": (2,)},
    ],
)
def test_local_training_rejects_invalid_argument_by_name(change):
    *data, settings = create_problem(())
    with pytest.raises(ValueError, match=next(iter(change))):
        run_local_training(*data, **settings | change)
