import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from opacus.layers import DPLSTM
from torch import nn

import dpxfin
from dpxfin.models import dpsgd
from dpxfin.models.sgd.custom import CustomModel
from dpxfin.spec import verifies

FEATURES = np.random.default_rng(0).normal(size=(11, 6))
LABELS = FEATURES[:, 0] > 0
ONE_STEP = {"sample_rate": 1, "expected_batch_size": 1, "steps": 1, "clip_norm": 0.5, "learning_rate": 1, "seed": 0}


class Composed(nn.Module):
    def __init__(self, compute_logits, **children):
        super().__init__()
        self.compute_logits, self.linear = compute_logits, nn.Linear(6, 1)
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, inputs):
        return self.compute_logits(self, inputs)


def count_calls(module, inputs):
    module.call_count += 1
    return module.linear(inputs)


def constrain_weights(module, inputs):
    module.linear.weight.data.clamp_(-3, 3)
    return module.linear(inputs)


def track_maximum(module, inputs):
    module.state["maximum"] = max(module.state["maximum"], float(inputs.abs().max()))
    return module.linear(inputs / module.state["maximum"])


def write_on_rare_row(module, inputs):
    if (inputs > 50).any():
        module.linear.weight.data.fill_(7)
    return module.linear(inputs)


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@torch.library.custom_op("dpxfin_test::copy", mutates_args=())
def copy_in_python(inputs: torch.Tensor) -> torch.Tensor:
    return inputs.clone()


copy_in_python.register_fake(torch.empty_like)

SUPPORTED_MODULES = {
    "functional": lambda: Composed(lambda m, x: nn.functional.linear(x, m.linear.weight, m.linear.bias)),
    "reused layer": lambda: Composed(lambda m, x: m.linear(x * m.linear(x))),
    "bare parameter": lambda: Composed(lambda m, x: m.linear(x * m.scale), scale=nn.Parameter(torch.ones(6))),
    "unused parameter": lambda: Composed(lambda m, x: m.linear(x), unused=nn.Linear(2, 2)),
    "embedding": lambda: Composed(lambda m, x: m.linear(m.table((x[:, 0] > 0).long())), table=nn.Embedding(2, 6)),
    "where": lambda: Composed(lambda m, x: m.linear(torch.where(x > 0, x, 0.1 * x))),
    "tensor constant": lambda: Composed(lambda m, x: m.linear(x * m.scale * torch.tensor(3.0)), scale=torch.ones(6)),
    "custom backward": lambda: Composed(lambda m, x: ReverseGradient.apply(m.linear(x))),
    "attention": lambda: Composed(
        lambda m, x: m.linear(m.encoder(x.view(-1, 3, 2)).flatten(1)),
        encoder=nn.TransformerEncoderLayer(2, 1, 4, dropout=0, batch_first=True),
    ),
    "lstm": lambda: Composed(lambda m, x: m.linear(m.lstm(x[None])[0][0]), lstm=nn.LSTM(6, 6)),
    "opacus lstm": lambda: Composed(lambda m, x: m.linear(m.lstm(x[None])[0][0]), lstm=DPLSTM(6, 6)),
    "convolution": lambda: nn.Sequential(nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 1, 6), nn.Flatten()),
    "layer norm": lambda: nn.Sequential(nn.Linear(6, 4), nn.LayerNorm(4), nn.ReLU(inplace=True), nn.Linear(4, 1)),
}
REJECTED_MODULES = {
    "table.weight": lambda: Composed(
        lambda m, x: m.linear(m.table((x[:, 0] > 0).long())), table=nn.Embedding(2, 6, max_norm=10.0)
    ),
    "linear.weight": lambda: Composed(constrain_weights),
    "fixed sequence": lambda: Composed(track_maximum, state={"maximum": 100.0}),
    "torch.where": lambda: Composed(write_on_rare_row),
    "numpy": lambda: Composed(lambda m, x: m.linear(torch.tensor(np.abs(x.numpy())))),
    "built-in operator": lambda: Composed(lambda m, x: m.linear(copy_in_python(x))),
    "call_count": lambda: Composed(count_calls, call_count=0),
    "running_mean": lambda: Composed(lambda m, x: m.linear(m.norm(x)), norm=nn.BatchNorm1d(6)),
    "other rows": lambda: Composed(lambda m, x: m.linear(x - x.mean(0).detach() if m.training else x)),
    "each row on its own": lambda: Composed(lambda m, x: m.linear(x.cumsum(0))),
    "frozen": lambda: Composed(lambda m, x: m.linear(x)).requires_grad_(False),
    "no gradient": lambda: Composed(lambda m, x: m.linear(x).detach()),
    "one logit": lambda: Composed(lambda m, x: m.linear(x).expand(-1, 2)),
}


def compute_expected_sum(module):
    module, total = copy.deepcopy(module).double(), 0
    for features, label in zip(torch.tensor(FEATURES), LABELS, strict=True):
        logit = module(features[None]).reshape(())
        loss = nn.functional.binary_cross_entropy_with_logits(logit, torch.tensor(float(label), dtype=torch.float64))
        parts = torch.autograd.grad(loss, list(module.parameters()), materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts])
        total += gradient * min(1, 0.5 / gradient.norm())
    return total.numpy()


@verifies("TRN-4")
@pytest.mark.parametrize("name", SUPPORTED_MODULES)
def test_every_parameter_gets_its_per_row_gradient(device, name):
    module = SUPPORTED_MODULES[name]()
    initial = nn.utils.parameters_to_vector(module.parameters()).detach().double().numpy()
    options = ONE_STEP | {"noise_multiplier": 1e-12, "dtype": torch.float64, "device": device}
    (trained,) = dpsgd([(FEATURES, LABELS)], hidden=module, **options)
    assert_allclose(initial - trained, compute_expected_sum(module), atol=1e-9)


@pytest.mark.parametrize("cause", REJECTED_MODULES)
def test_unsuitable_module_is_rejected_by_name(cause):
    with pytest.raises(ValueError, match=f"Composed .*{cause}"):
        dpsgd([(FEATURES, LABELS)], hidden=REJECTED_MODULES[cause](), noise_multiplier=1, **ONE_STEP)


@pytest.mark.parametrize("name", SUPPORTED_MODULES)
def test_captured_scorer_matches_module(name):
    module, inputs = SUPPORTED_MODULES[name]().double().eval(), np.random.default_rng(0).normal(size=(1030, 6))
    model = CustomModel(module, 6)
    actual = model.create_scorer(model.initialize_parameters(None))(inputs)
    assert_allclose(actual, module(torch.tensor(inputs)).detach().ravel(), atol=1e-12)


def test_stored_module_with_control_flow_still_scores():
    scorer = CustomModel(Composed(write_on_rare_row), 6).create_scorer(np.ones(7))
    assert_allclose(scorer(FEATURES), FEATURES.sum(axis=1) + 1)


@verifies("TRN-15")
@pytest.mark.parametrize("storage", ["attribute", "shared tensor"])
def test_tensor_state_cannot_carry_row_to_other_rows(storage):
    shared_maximum = torch.tensor(100.0)

    def scale_by_maximum(module, inputs):
        if storage == "attribute":
            module.maximum = torch.maximum(module.maximum, inputs.abs().max())
            return module.linear(inputs / module.maximum)
        return module.linear(inputs / shared_maximum.copy_(torch.maximum(shared_maximum, inputs.abs().max())))

    module, features = Composed(scale_by_maximum, maximum=torch.tensor(100.0)), np.tile([100.0, 0, 0, 0, 0, 0], (31, 1))
    features[0] = [0, 1e6, 0, 0, 0, 0]
    options = ONE_STEP | {"noise_multiplier": 0, "start": np.zeros(7)}
    with_row, without_row = (
        dpsgd([(rows, np.ones(len(rows)))], hidden=module, **options) for rows in (features, features[1:])
    )
    assert np.linalg.norm(with_row - without_row) <= 0.5 + 1e-6
    assert shared_maximum == 100


def test_module_code_never_receives_row():
    arguments = []
    model = CustomModel(Composed(lambda m, x: arguments.append(x) or m.linear(x)), 6)
    dpsgd([(FEATURES + 1000, LABELS)], hidden=model.module, noise_multiplier=1, **ONE_STEP)
    model.create_scorer(np.ones(7))(FEATURES + 1000)
    assert max(argument.max() for argument in arguments if type(argument) is torch.Tensor) <= 1


@verifies("TRN-15")
@pytest.mark.parametrize("has_row_table", [False, True])
def test_row_that_raises_error_contributes_zero(device, has_row_table):
    def embed_first_feature(module, inputs):
        weight = module.table.weight * inputs[:1, 1:2].detach() ** 0 if has_row_table else module.table.weight
        return module.linear(nn.functional.embedding(inputs[:, 0].long(), weight))

    module, features = Composed(embed_first_feature, table=nn.Embedding(4, 6)), np.abs(FEATURES)
    features[[0, 7], 0], is_valid = [5, -2], ~np.isin(np.arange(11), [0, 7])
    options = ONE_STEP | {"noise_multiplier": 1e-6, "device": device}
    actual, expected, untrained = (
        dpsgd([(features[rows], LABELS[rows])], hidden=module, **options) for rows in (slice(None), is_valid, ~is_valid)
    )
    assert_array_equal(actual, expected)
    assert np.linalg.norm(actual - untrained) > 0.1


@pytest.mark.parametrize("name", ["lstm", "convolution", "attention"])
def test_float32_gradient_matches_float64(name):
    module = SUPPORTED_MODULES[name]()
    initial = nn.utils.parameters_to_vector(module.parameters()).detach().numpy()
    (trained,) = dpsgd([(FEATURES, LABELS)], hidden=module, noise_multiplier=0, **ONE_STEP)
    assert_allclose(initial - trained, compute_expected_sum(module), atol=1e-3)


def test_dropout_is_accepted_and_leaves_global_generator_unchanged():
    module = nn.Sequential(nn.Linear(6, 4), nn.Dropout(), nn.LayerNorm(4), nn.Linear(4, 1))
    state = torch.get_rng_state()
    assert np.isfinite(dpsgd([(FEATURES, LABELS)], hidden=module, noise_multiplier=1, **ONE_STEP)).all()
    assert torch.equal(torch.get_rng_state(), state)


def build_random_projection(feature_count):
    module = nn.Linear(feature_count, 1)
    module.register_buffer("projection", torch.randn(feature_count))
    return module


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (build_random_projection, "projection"),
        (lambda count: Composed(write_on_rare_row, linear=nn.Linear(count, 1)), "fixed sequence"),
        (lambda count: nn.Sequential(nn.BatchNorm1d(count), nn.Linear(count, 1)), "running_mean"),
    ],
)
def test_train_rejects_module_before_reserving_budget(tmp_path, payments, factory, cause):
    with pytest.raises(ValueError, match=cause):
        dpxfin.train(payments, out=tmp_path / "run", ledger=tmp_path / "ledger", module=factory)
    assert not any("reserve" in path.read_text() for path in tmp_path.rglob("*.jsonl"))
