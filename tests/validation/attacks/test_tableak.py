from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.spec import verifies
from dpxfin.validation.attacks import tableak
from dpxfin.validation.attacks.tableak import Layout, Victim, attack

CATEGORICAL = [True, False, True, False, True, False]
TRAININGS = [{}, {"clip_norm": 1.0}, {"epochs": 2, "batch_size": 3}, {"epochs": 3, "clip_norm": 1.0}]


@pytest.fixture(scope="module")
def table():
    rng, rows = np.random.default_rng(0), 2_000
    codes = [10 * rng.integers(levels, size=rows) for levels in (5, 2, 8)]
    numbers = [rng.normal(3, 2, rows), rng.integers(18, 80, rows), np.full(rows, 2022)]
    return np.stack([column for pair in zip(codes, numbers, strict=True) for column in pair], axis=1)


@pytest.fixture(scope="module")
def layout(table):
    return Layout.of(table, CATEGORICAL)


def compute_autograd_update(victim, inputs, labels):
    """Local training row by row in PyTorch, on inputs [epochs × rows, inputs]."""
    start = weights = [torch.tensor(layer, requires_grad=True) for layer in victim.weights]
    size = victim.batch_size or len(labels)
    for batch, classes in zip(inputs.split(size), torch.tensor(labels).repeat(victim.epochs).split(size), strict=True):
        steps = []
        for hidden, label in zip(batch, classes, strict=True):
            for depth, layer in enumerate(weights):
                hidden = (hidden.relu() if depth else hidden) @ layer[:-1] + layer[-1]
            gradient = torch.autograd.grad(-hidden.log_softmax(0)[label], weights, create_graph=True)
            norm = torch.cat([part.ravel() for part in gradient]).norm()
            factor = (victim.clip_norm / norm).clamp(max=1) if victim.clip_norm else 1
            steps.append([victim.learning_rate / size * factor * part for part in gradient])
        weights = [layer - sum(parts) for layer, *parts in zip(weights, *steps, strict=True)]
    return torch.cat([(old - new).ravel() for old, new in zip(start, weights, strict=True)])


def create_float64_victim(inputs, rng, hidden=(9, 7), **training):
    weights = Victim.untrained(inputs, rng, hidden=hidden).weights
    return Victim(tuple(layer.astype(np.float64) for layer in weights), learning_rate=0.5, **training)


@verifies("TAB-1")
def test_encode_standardizes_inputs_and_decode_inverts_it(table, layout):
    inputs = layout.encode(table)
    assert_allclose(inputs.mean(axis=0), 0, atol=1e-9)
    assert_allclose(inputs.std(axis=0), [1] * 17 + [0])
    assert_allclose(layout.decode(inputs * layout.moments[1] + layout.moments[0]), table, atol=1e-9)


@verifies("TAB-2", "TAB-4")
@pytest.mark.parametrize("hidden", [(), (9, 7)])
@pytest.mark.parametrize("training", TRAININGS, ids=str)
def test_update_and_loss_gradient_equal_autograd(training, hidden):
    rng, labels = np.random.default_rng(1), [0, 1, 1, 0, 0, 1]
    victim, rows = create_float64_victim(5, rng, hidden, **training), rng.normal(size=(6, 5))
    update = victim.update(rows, labels)
    assert_allclose(
        update,
        compute_autograd_update(victim, torch.tensor(rows).repeat(victim.epochs, 1), labels).detach(),
        atol=1e-12,
    )

    guesses = rng.normal(size=(2, 6 * victim.epochs, 5)) * rng.uniform(0.1, 2, (2, 6 * victim.epochs, 1))
    losses, slopes = victim.compute_loss_and_gradient(
        victim.append_bias_input(guesses), victim.encode_labels(labels), victim.unflatten_update(update)
    )
    for guess, loss, slope in zip(guesses, losses, slopes, strict=True):
        free = torch.tensor(guess, requires_grad=True)
        expected = 1 - torch.cosine_similarity(
            compute_autograd_update(victim, free, labels), torch.tensor(update), dim=0
        )
        assert loss == pytest.approx(expected.item())
        assert_allclose(slope[:, :-1], torch.autograd.grad(expected, free)[0], atol=1e-10)


@verifies("TAB-3", "TAB-5")
@pytest.mark.parametrize("epochs", [1, 2])
def test_descent_equals_adam_on_gradient_sign(table, epochs):
    rng, labels, rows = np.random.default_rng(2), [0, 1, 1], table[:, :5]
    layout = Layout.of(rows, CATEGORICAL[:5])
    victim = create_float64_victim(layout.inputs, rng, epochs=epochs)
    update, starts = victim.update(layout.encode(rows[:3]), labels), rng.uniform(-1, 1, (1, 3 * epochs, layout.inputs))
    means, deviations = map(torch.tensor, layout.moments)
    free, sizes = torch.tensor(starts[0], requires_grad=True), np.bincount(layout.column_indices).tolist()

    def relax_logits():
        blocks = zip(free.split(sizes, 1), (free * deviations + means).split(sizes, 1), CATEGORICAL, strict=False)
        return torch.cat([logits.softmax(1) if soft else raw.sigmoid() for raw, logits, soft in blocks], 1)

    optimizer = torch.optim.Adam([free], lr=0.06)
    for _ in range(10):
        inputs = (relax_logits() - means) / deviations
        centres = inputs.unflatten(0, (epochs, 3)).mean(1)
        penalty = (centres[:, None] - centres).square().sum() / (epochs**2 * layout.inputs)
        loss = 1 - torch.cosine_similarity(compute_autograd_update(victim, inputs, labels), torch.tensor(update), dim=0)
        free.grad = torch.autograd.grad(loss + 0.5 * penalty, free)[0].sign()
        optimizer.step()
    result = attack.run_signed_descent(
        victim, victim.unflatten_update(update), victim.encode_labels(labels), layout, starts, 10, 0.5
    )
    assert_allclose(result[0], relax_logits().detach(), atol=1e-6)


@verifies("TAB-3")
@pytest.mark.parametrize("training", [{}, {"clip_norm": 0.5}, {"epochs": 2, "batch_size": 2}], ids=str)
def test_reconstruct_recovers_only_rows_behind_update(table, layout, training):
    rng, labels = np.random.default_rng(3), [0, 1, 0, 1]
    victim = replace(Victim.untrained(layout.inputs, rng), **training)
    update = victim.update(layout.encode(table[:4]), labels)
    result = tableak.reconstruct(victim, update, labels, layout, rng, restarts=7, steps=400)
    assert tableak.score(layout, table[:4], result.rows).mean() > 0.9
    assert tableak.score(layout, table[4:8], result.rows).mean() < 0.65


@verifies("TAB-6")
def test_pool_restarts_returns_lower_median_and_entropy():
    layout = Layout.of([[0, 0.0], [1, 1.0]], [True, False])
    agreed, split = [[1, 0, 0.5]] * 4, [[0.9, 0.1, 0.0], [0.6, 0.4, 0.0], [0.4, 0.6, 1.0], [0.1, 0.9, 1.0]]
    pooled, entropy = attack.pool_restarts(layout, np.stack([agreed, split], axis=1))
    assert_allclose(pooled, [[1, 0, 0.5], [0.4, 0.4, 0]])
    assert_allclose(entropy[1], [1, 0.5 + 0.5 * np.log(2 * np.pi)])
    assert (entropy[0] < entropy[1]).all()


@verifies("TAB-7")
@pytest.mark.parametrize("training", [{}, {"clip_norm": 1.0}, {"epochs": 2, "batch_size": 16}], ids=str)
@pytest.mark.parametrize("positives", [0, 9, 40, 64])
def test_label_counts_are_recovered(table, layout, positives, training):
    rng, labels = np.random.default_rng(4), np.arange(64) < positives
    victim = replace(Victim.untrained(layout.inputs, rng), **training)
    update = victim.update(layout.encode(table[:64]), labels)
    assert abs(tableak.recover_labels(victim, update, 64, rng).sum() - positives) <= 3


@verifies("TAB-8")
def test_score_ignores_row_order_and_applies_tolerance(table, layout):
    guess = table[:5].copy()
    guess[0, 1] += 0.31 * table[:, 1].std()
    guess[1, 1] += 0.33 * table[:, 1].std()
    guess[2, 0] += 10
    assert_array_equal(np.argwhere(~tableak.score(layout, table[:5], guess[::-1])), [[1, 1], [2, 0]])


@verifies("TAB-9")
def test_baselines_use_only_column_marginals():
    table = np.array([[7, 1.0], [7, 2.0], [7, 3.0], [9, 40.0], [9, 50.0]])
    assert_array_equal(tableak.guess_constant_rows(Layout.of(table, [True, False]), table, 2), [[7, 3], [7, 3]])
    guess = tableak.guess_random_rows(table, 10_000, np.random.default_rng(5))
    # No real row pairs a 7 with a large number. Six standard errors, so a false alarm has a chance of 2e-9.
    assert np.mean((guess[:, 0] == 7) & (guess[:, 1] > 10)) == pytest.approx(0.6 * 0.4, abs=0.026)


def test_invalid_arguments_are_named(table, layout):
    rng = np.random.default_rng(6)
    victim = Victim.untrained(layout.inputs, rng, hidden=(3,))
    update = victim.update(layout.encode(table[:2]), [0, 1])
    for message, call in {
        "update must hold": lambda: tableak.reconstruct(victim, 0 * update, [0, 1], layout, rng),
        "labels must": lambda: tableak.reconstruct(victim, update, [0, 2], layout, rng),
        "past the limit": lambda: tableak.reconstruct(victim, update, [0] * 5_000, layout, rng),
        "must divide": lambda: tableak.reconstruct(replace(victim, batch_size=3), update, [0, 1], layout, rng),
        "network takes": lambda: tableak.reconstruct(victim, update, [0], Layout.of(table, [False] * 6), rng),
        "the limit is 2,000": lambda: Layout.of(table, [True] * 6),
        "column 0 has a missing": lambda: Layout.of([[np.nan]], [False]),
        "must chain": lambda: Victim((np.ones((3, 4)), np.ones((4, 2)))),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@verifies("TAB-3")
def test_only_heavy_tailed_column_starts_at_its_mean():
    rows = np.stack([np.arange(1000.0), np.append(np.zeros(999), 1e9)], axis=1)
    assert_allclose(attack.compute_initial_logits(Layout.of(rows, [False, False])), [0, np.log(1 / 999)])
