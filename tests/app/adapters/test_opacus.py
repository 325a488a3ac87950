import pytest
import torch
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dpxfin.accounting import BudgetExceeded, PoissonGaussian
from dpxfin.accounting.queries import PrivacyBudget
from dpxfin.adapters.opacus import secure_training
from dpxfin.spec import verifies

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


@pytest.fixture
def budget(tmp_path):
    return PrivacyBudget(tmp_path / "table.jsonl", epsilon=1e15, delta=0.1)


def create_training(row_count=400, batch_size=100, width=8, **options):
    torch.manual_seed(0)
    features = torch.randn(row_count, 4)
    loader = DataLoader(TensorDataset(features, (features[:, 0] > 0).long()), batch_size=batch_size)
    model, engine = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2)), PrivacyEngine(accountant="rdp")
    options = {"noise_multiplier": 1.0, "max_grad_norm": 0.5, **options}
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
    return engine, *engine.make_private(module=model, optimizer=optimizer, data_loader=loader, **options)


def take_step(model, optimizer, batch):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@verifies("QRY-6")
def test_loop_learns_and_stops_after_the_charged_epochs(budget):
    engine, model, optimizer, loader = create_training()
    optimizer, loader = secure_training(optimizer, loader, budget=budget, epochs=8, delta=1e-6)
    assert optimizer.reservation.events == (PoissonGaussian(sample_rate=0.25, noise_multiplier=1.0, count=32),)
    assert budget.read_total().epsilon == optimizer.reservation.epsilon
    for batch in (batch for _ in range(8) for batch in loader):
        take_step(model, optimizer, batch)
    assert engine.accountant.history == [(1.0, 0.25, 32)]
    weights = nn.utils.parameters_to_vector(model.parameters())
    with pytest.raises(BudgetExceeded):
        take_step(model, optimizer, next(iter(loader)))
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), weights)
    features, labels = loader.dataset.tensors
    assert (model(features).argmax(dim=1) == labels).float().mean() > 0.85


@verifies("QRY-2", "QRY-6")
@pytest.mark.parametrize("max_physical_batch_size", [400, 64])
def test_gradient_equals_opacus_at_negligible_noise(budget, max_physical_batch_size):
    _, model, optimizer, loader = create_training(batch_size=400, noise_multiplier=0.0)
    expected = take_step(model, optimizer, next(iter(loader)))
    _, model, optimizer, loader = create_training(batch_size=400, noise_multiplier=1e-5)
    optimizer, loader = secure_training(optimizer, loader, budget=budget, epochs=1, delta=1e-6)
    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=max_physical_batch_size, optimizer=optimizer
    ) as parts:
        *_, actual = (take_step(model, optimizer, batch) for batch in parts)
    torch.testing.assert_close(actual, expected, atol=2e-6, rtol=1e-4)


@verifies("QRY-6")
def test_noise_has_its_scale_and_ignores_the_torch_seed(budget):
    """The tolerance is 8 standard errors."""
    gradients, batches = [], []
    for _ in range(2):
        _, model, optimizer, loader = create_training(width=5000, noise_multiplier=50.0, loss_reduction="sum")
        optimizer, loader = secure_training(optimizer, loader, budget=budget, epochs=1, delta=1e-6)
        batches.append(next(iter(loader)))
        gradients.append(take_step(model, optimizer, batches[-1]))
    assert not torch.equal(batches[0][0], batches[1][0])
    assert (gradients[0] - gradients[1]).std().item() == pytest.approx(25 * 2**0.5, rel=0.03)


def test_empty_batches_are_noised_steps(budget):
    """A batch is empty with probability 0.36, so 64 have none with a probability below 1e-12."""
    _, model, optimizer, loader = create_training(row_count=64, batch_size=1)
    optimizer, loader = secure_training(optimizer, loader, budget=budget, epochs=1, delta=1e-6)
    steps = [(len(batch[0]), take_step(model, optimizer, batch)) for batch in loader]
    assert min(size for size, _ in steps) == 0
    assert all(gradient.isfinite().all() and gradient.std() > 0 for _, gradient in steps)


def test_row_with_nan_does_not_reach_the_model(budget):
    _, model, optimizer, loader = create_training(batch_size=400)
    optimizer, loader = secure_training(optimizer, loader, budget=budget, epochs=1, delta=1e-6)
    loader.dataset.tensors[0][7] = torch.nan
    assert take_step(model, optimizer, next(iter(loader))).isfinite().all()


def test_misuse_in_the_loop_is_rejected(budget):
    _, model, optimizer, insecure_loader = create_training()
    optimizer, loader = secure_training(optimizer, insecure_loader, budget=budget, epochs=1, delta=1e-6)
    with pytest.raises(ValueError, match="secure data loader"):
        take_step(model, optimizer, next(iter(insecure_loader)))
    take_step(model, optimizer, next(iter(loader)))
    with pytest.raises(ValueError, match="haven't been cleared"):
        optimizer.step()
    optimizer.noise_multiplier = 0.5
    with pytest.raises(ValueError, match="call secure_training again"):
        take_step(model, optimizer, next(iter(loader)))
    optimizer, loader = secure_training(optimizer, loader, budget=budget, epochs=1, delta=1e-6)
    take_step(model, optimizer, next(iter(loader)))
    assert (budget.read_total().run_count, optimizer.reservation.events[0].noise_multiplier) == (2, 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"poisson_sampling": False}, "poisson_sampling=True"),
        ({"rand_on_empty": True}, "rand_on_empty=False"),
        ({"clipping": "per_layer", "max_grad_norm": [1.0] * 4}, "DPPerLayerOptimizer"),
        ({"noise_multiplier": 0.0}, "noise_multiplier"),
    ],
)
def test_unsupported_training_is_rejected_without_a_charge(budget, options, message):
    _, _, optimizer, loader = create_training(**options)
    with pytest.raises(ValueError, match=message):
        secure_training(optimizer, loader, budget=budget, epochs=1, delta=1e-6)
    assert budget.read_total().run_count == 0
