"""The canary games of the shipped code: a training step, a unit of several rows, leaf sums and a whole federation."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dpxfin import accounting
from dpxfin.datasets.accounts import AccountIndex, Hashes
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.schema import Column, Schema, Unit
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import Table, read_table
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.messages import TrainRequest
from dpxfin.federation.plan import TOP_TIER, make_plan
from dpxfin.federation.settings import TrainingSettings
from dpxfin.models.sgd.arrays import dpsgd
from dpxfin.models.sgd.batches import TrainingRows
from dpxfin.models.sgd.devices import select_training_device
from dpxfin.models.sgd.model import Execution
from dpxfin.models.sgd.network import Network
from dpxfin.models.sgd.training import SgdSettings, train_locally
from dpxfin.models.trees.bins import MAX_BINS
from dpxfin.models.trees.forest import Forest
from dpxfin.models.trees.growing import build_constant_tree
from dpxfin.spec.arrays import Indices, Vector
from dpxfin.validation.checks.canaries import Game, create_one_hot_encoding
from dpxfin.validation.checks.recording import create_bank, create_noise_source, draw_seed, record_federation
from dpxfin.validation.checks.reference_runs import MODELS, NetworkName

_CANARY_VALUE = 1e4  # so large that a canary's gradient is always clipped, and points along its feature
_SLOT_COUNT = 250  # canaries that one bank may hold
_ROWS_PER_CANARY = 6  # with the account or customer unit


def create_training_step_game(model: NetworkName, device: str) -> Game:
    """Create the game of one float32 step of `model` on `device`, at 20 banks."""
    epsilon, delta, clip_norm, bank_count, learning_rate = 4.0, 1e-5, 0.5, 20, 0.25
    noise_multiplier = accounting.gaussian_noise_std(epsilon=epsilon, delta=delta, sensitivity=1.0)
    # The MLP's one hidden unit is activated by its bias, and passes the gradient back unchanged.
    start = np.append(np.zeros(_SLOT_COUNT), [0.0] if model == "logistic" else [1.0, 1.0, -1.0])
    canaries = np.eye(_SLOT_COUNT, dtype=np.float32) * _CANARY_VALUE

    def play(present: NDArray[np.bool_], rng: np.random.Generator) -> Vector:
        trained = dpsgd(
            [(canaries[mask], np.ones(mask.sum())) for mask in present.reshape(_SLOT_COUNT, bank_count).T],
            hidden=() if model == "logistic" else (1,),
            sample_rate=1.0,
            expected_batch_size=_SLOT_COUNT / 2,
            steps=1,
            noise_multiplier=noise_multiplier,
            clip_norm=clip_norm,
            learning_rate=learning_rate,
            start=start,
            device=device,
            seed=draw_seed(rng),
        )
        return trained[:, :_SLOT_COUNT].T.ravel() * (_SLOT_COUNT / 2) / (learning_rate * clip_norm)

    return Game(
        f"audits.training_step.{model}",
        f"Gradient canaries through the training step: {MODELS[model]}",
        "Each canary is a real row whose clipped gradient lies along one weight. The attacker sees the model after one "
        "step, and guesses that the row was there if that weight moved by more than half of what the row would add. "
        "The bound assumes Gaussian-shaped noise, which the sampler checks test.",
        ("VAL-6", "TRN-4", "TRN-5"),
        epsilon,
        delta,
        bank_count * _SLOT_COUNT,
        play,
    )


def create_federation_game(device: str) -> Game:
    """Create the game of real banks on `device`, with their plans and ledgers, against an adversarial server."""
    bank_count, epsilon = 32, 3.0
    settings = TrainingSettings(
        epsilon=epsilon, method="dpxfin", model="logistic", rounds=25, local_steps=2, device=device
    )
    schema = Schema(
        layout="table", label="label", columns=(Column(name="slot", kind="number", knots=(0, _SLOT_COUNT)),)
    )
    encoding, rates = create_one_hot_encoding(_SLOT_COUNT), (settings.sample_rate, settings.sample_rate)

    def rewrite_request(request: TrainRequest) -> TrainRequest:
        # The tiny learning rate keeps the model near zero, where every canary's gradient is clipped.
        return TrainRequest(request.round, np.zeros(_SLOT_COUNT + 1), encoding, TOP_TIER, rates, 1.0, 1e-6)

    def play(present: NDArray[np.bool_], rng: np.random.Generator) -> Vector:
        slots = [np.flatnonzero(mask).astype(np.float32) for mask in present.reshape(bank_count, _SLOT_COUNT)]
        tables = {
            f"bank-{index}": Table("canaries", schema, values[:, None], np.ones(len(values), dtype=bool))
            for index, values in enumerate(slots)
        }
        seeded = settings.model_copy(update={"seed": draw_seed(rng)})
        responses = record_federation(tables, seeded, rewrite_request=rewrite_request).local_models
        return np.asarray(responses[:, :_SLOT_COUNT].reshape(settings.rounds, -1).sum(axis=0))

    return Game(
        "audits.federation",
        "One-run audit of a whole federation",
        f"Each canary row joins one of {bank_count} banks independently, for {settings.rounds} rounds. The server sees "
        "every message and requests the worst case: the least noise, the highest sampling rate, and an "
        "encoding that gives each canary its own weight. The bound assumes nothing about the noise, and is loose.",
        ("VAL-7", "TRN-9"),
        epsilon,
        settings.delta,
        bank_count * _SLOT_COUNT,
        play,
    )


def create_unit_game(unit: Unit, device: str) -> Game:
    """Create the game of one step on `device`, in which each row of a canary `unit` alone reaches the clip norm."""
    epsilon, delta, clip_norm = 4.0, 1e-5, 0.5
    noise_multiplier = accounting.gaussian_noise_std(epsilon=epsilon, delta=delta, sensitivity=1.0)
    settings, model = SgdSettings(1, (1.0, 1.0), 1.0, 1.0, clip_norm, noise_multiplier), Network(_SLOT_COUNT, ())
    canaries = np.eye(_SLOT_COUNT, dtype=np.float32) * _CANARY_VALUE
    execution = Execution(select_training_device(device))
    slots, hashes = _read_canary_units(unit, _SLOT_COUNT)

    def play(present: NDArray[np.bool_], rng: np.random.Generator) -> Vector:
        mask = present[slots]
        labels = np.ones(mask.sum(), dtype=bool)
        rows = TrainingRows(canaries[slots[mask]], labels, accounts=AccountIndex.from_sorted_rows(hashes[mask], labels))
        stream = create_noise_source(rng).open_stream("canaries")
        return train_locally(model, rows, np.zeros(model.size), settings, stream, execution)[:-1] / clip_norm

    return Game(
        f"audits.{unit}s",
        f"Canary {unit}s through the training step",
        f"{_describe_canary(unit)} Its gradients all lie along one weight. The attacker sees the model after one step, "
        "and guesses from that weight whether the canary was present.",
        ("VAL-6", "UNI-3", "UNI-4"),
        epsilon,
        delta,
        _SLOT_COUNT,
        play,
    )


def create_tree_game(unit: Unit) -> Game:
    """Create the game of a bank's leaf sums. Each tree reads one feature, so each canary `unit` is alone in a leaf."""
    tree_count, canary_count, delta = 64, MAX_BINS - 1, 1e-5
    settings = TrainingSettings(
        model="trees", noise_multiplier=1.0, rounds=1, trees_per_round=tree_count, unit=unit, device="cpu"
    )
    plan, codes = make_plan(settings, (tree_count,)), np.tile(np.arange(canary_count), tree_count)
    sources = np.repeat(np.arange(tree_count), canary_count)
    values = np.where(sources[:, None] == np.arange(tree_count), codes[:, None], -1).astype(np.float32)
    encoding = Encoding(sources, np.stack(np.broadcast_arrays(codes, 1, codes + 1, 0, 1)).astype(np.float32))
    branches = np.zeros((tree_count, 2, MAX_BINS), dtype=np.uint8)
    branches[:, 0] = np.arange(MAX_BINS)
    shapes = Forest(np.arange(tree_count).repeat(2).reshape(tree_count, 2), branches, np.zeros((tree_count, MAX_BINS)))
    # The constant tree maximizes every canary's error.
    forest = np.concatenate([build_constant_tree(-1000.0).to_flat(), shapes.to_flat()])
    request = TrainRequest(0, forest, encoding, plan.min_noise_factor, (1.0, 1.0), 1.0, 1.0)
    slots, hashes = (np.arange(len(values)), None) if unit == "transaction" else _read_canary_units(unit, len(values))

    def play(present: NDArray[np.bool_], rng: np.random.Generator) -> Vector:
        mask = present[slots]
        rows = BankRows(values[slots[mask]], np.ones(mask.sum(), dtype=bool), None if hashes is None else hashes[mask])
        bank = create_bank(rows, plan, create_noise_source(rng))
        return -bank.respond(request).reshape(tree_count, 2, MAX_BINS)[:, 0, 1:].ravel()

    event = plan.mechanism.event
    assert event is not None
    return Game(
        f"audits.trees.{unit}",
        f"Canary {unit}s through a bank's leaf sums",
        f"{_describe_canary(unit)} The server sends a forest that maximizes every canary's gradient, and trees that "
        "give each canary its own leaf. It guesses that a canary was present if that leaf's noised sum exceeds 1/2. "
        "The claim is the ledger's charge for one tree. The bound assumes Gaussian-shaped noise.",
        ("VAL-6", "TRE-3", "TRE-4", "UNI-8"),
        accounting.epsilon_of([event.with_count(event.count // tree_count)], delta=delta).epsilon,
        delta,
        tree_count * canary_count,
        play,
    )


def _read_canary_units(unit: Unit, slot_count: int) -> tuple[Indices, Hashes]:
    """Return each row's slot and unit hash, sorted by hash. The shipped reader decides which rows form a unit."""
    slots, offsets = np.divmod(np.arange(slot_count * _ROWS_PER_CANARY), _ROWS_PER_CANARY)
    accounts = slots if unit == "account" else slots * _ROWS_PER_CANARY + offsets // 2
    directions = np.take(["in", "out"], offsets % 2)
    frame = pd.DataFrame({"customer": slots, "account": accounts, "direction": directions, "label": 1})
    settings = DataSettings(label="label", customer="customer", account="account", direction="direction")
    hashes = read_table(frame, settings, unit=unit, history=False).accounts
    assert hashes is not None
    order = np.argsort(hashes, kind="stable")
    return slots[order], hashes[order]


def _describe_canary(unit: Unit) -> str:
    return {
        "transaction": "Each canary is one row.",
        "account": f"Each canary is an account of {_ROWS_PER_CANARY} rows.",
        "customer": f"Each canary is a customer of {_ROWS_PER_CANARY} rows, in both directions of several accounts.",
    }[unit]
