"""The neighbouring files that are replayed, and a pipeline in which the server chooses adversarial weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa

from dpxfin.datasets.accounts import hash_names
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.simulator import simulate
from dpxfin.datasets.table import Table
from dpxfin.federation.messages import TrainRequest
from dpxfin.federation.settings import TrainingSettings
from dpxfin.models.sgd.network import Network
from dpxfin.validation.checks.recording import record_federation
from dpxfin.validation.checks.reference_runs import NoiseTarget
from dpxfin.validation.checks.replay import REPLAY_NOISE_SOURCE, Neighbours

_ROW_COUNT = 4000
_ADDED_PAYMENT_COUNT = 300
_HOSTILE_SCALES = (1.0, 1e3, 1e7, 1e18, 1e37, 1e300)  # of the first layer's weights, for two rounds each


def list_replay_cases(device: str) -> dict[str, Callable[[], Neighbours]]:
    """Return the function that builds each replayed pair of files for `device`, by the id of its check."""
    cases: dict[str, Callable[[], Neighbours]] = {}
    for noise_on in ("gradients", "update"):
        cases[f"replay.amlworld.{noise_on}"] = partial(create_amlworld_neighbours, noise_on, device)
        cases[f"replay.table.{noise_on}"] = partial(create_table_neighbours, noise_on, device)
    for name, create in (("accounts", _create_account_neighbours), ("customers", _create_customer_neighbours)):
        cases[f"replay.{name}"] = partial(create, device)
        cases[f"replay.{name}.hostile"] = partial(_use_hostile_weights, cases[f"replay.{name}"])
        cases[f"replay.{name}.trees"] = partial(_use_trees, cases[f"replay.{name}"])
    return cases | {
        "replay.customers.amlworld": partial(_create_amlworld_customer_neighbours, device),
        "replay.table.gradients.hostile": partial(_use_hostile_weights, cases["replay.table.gradients"]),
        "replay.trees": lambda: replace(_use_trees(cases["replay.table.gradients"]), name="replay.trees"),
    }


def create_amlworld_neighbours(noise_on: NoiseTarget, device: str) -> Neighbours:
    """Create simulated AMLworld files that differ by one extreme payment, for `noise_on` and `device`."""
    with TemporaryDirectory() as directory:
        path = Path(directory) / "rows.csv"
        simulate(_ROW_COUNT, seed=0, prevalence=0.1).write(path)
        text = path.read_text(encoding="utf-8")
    return Neighbours(
        f"replay.amlworld.{noise_on}",
        f"Replay of neighbouring AMLworld files, with noise on the {noise_on}",
        "a laundering payment of 10,000,000,000 in a new currency and format, from a new bank, decades after the rest",
        text,
        "2071/12/31 23:59,987654,FFFFFFFF0,987655,FFFFFFFF1,10000000000.00,Doubloon,10000000000.00,Doubloon,Barter,1\n",
        _create_settings(noise_on, device),
    )


def create_table_neighbours(noise_on: NoiseTarget, device: str) -> Neighbours:
    """Create generic tables that differ by one extreme row, for `noise_on` and `device`."""
    rng = np.random.default_rng(0)
    lines = [
        f"{rng.lognormal(5, 2):.2f},{rng.normal():.4f},{rng.integers(18, 90)},{rng.choice(['web', 'branch', 'phone'])},"
        f"2024-03-{rng.integers(1, 29):02} {rng.integers(24):02}:00,{int(rng.random() < 0.2)}\n"
        for _ in range(_ROW_COUNT // 2)
    ]
    return Neighbours(
        f"replay.table.{noise_on}",
        f"Replay of neighbouring generic tables, with noise on the {noise_on}",
        "a row with an amount of 1e10, a balance of -1e300, the only empty cell, and a new category and date",
        "amount,balance,age,channel,when,flag\n" + "".join(lines),
        "1e10,-1e300,,carrier pigeon,1970-01-01 00:00,1\n",
        _create_settings(noise_on, device),
        DataSettings(label="flag"),
    )


def _create_account_neighbours(device: str) -> Neighbours:
    """Add an account that pays other accounts' counterparties, in the same minutes as they do."""
    neighbours = create_amlworld_neighbours("gradients", device)
    account = _find_last_unit_name("987654\x1f")
    other_rows = [line.split(",") for line in neighbours.text.splitlines()[1 : 1 + _ADDED_PAYMENT_COUNT]]
    added = [
        ",".join([cells[0], "987654", account, *cells[3:7], "1e10", *cells[8:10], str(index % 2)]) + "\n"
        for index, cells in enumerate(other_rows)
    ]
    return replace(
        neighbours,
        name="replay.accounts",
        title="Replay of neighbouring AMLworld files that differ by one account, with history features",
        unit=f"an account with {_ADDED_PAYMENT_COUNT} huge payments to other accounts' counterparties",
        added="".join(added),
        settings=neighbours.settings.model_copy(update={"unit": "account"}),
    )


def _create_customer_neighbours(device: str) -> Neighbours:
    """Add a customer whose rows have other customers' account ids, counterparties and times, in both directions."""
    rng = np.random.default_rng(0)
    customers, seconds = rng.integers(_ROW_COUNT // 20, size=_ROW_COUNT), rng.integers(20 * 86_400, size=_ROW_COUNT)
    frame = pd.DataFrame(
        {
            "customer": [f"c{index}" for index in customers],
            "account": [f"a{index}" for index in 2 * customers + rng.integers(2, size=_ROW_COUNT)],
            "counterparty": [f"a{index}" for index in rng.integers(_ROW_COUNT // 10, size=_ROW_COUNT)],
            "direction": rng.choice(["in", "out"], _ROW_COUNT),
            "amount": rng.lognormal(5, 2, _ROW_COUNT).round(2),
            "currency": rng.choice(["USD", "EUR"], _ROW_COUNT),
            "channel": rng.choice(["web", "branch", "phone"], _ROW_COUNT),
            "time": np.datetime64("2024-03-01T00:00:00") + seconds,
            "label": (rng.random(_ROW_COUNT) < 0.1).astype(int),
        }
    )
    labels = np.arange(_ADDED_PAYMENT_COUNT) % 2
    added = frame[:_ADDED_PAYMENT_COUNT].assign(customer=_find_last_unit_name(""), amount=1e10, label=labels)
    return Neighbours(
        "replay.customers",
        "Replay of neighbouring tables that differ by one customer, with history features",
        f"a customer with {_ADDED_PAYMENT_COUNT} huge payments, in and out, on other customers' account ids",
        frame.to_csv(index=False),
        added.to_csv(index=False, header=False),
        _create_settings("gradients", device).model_copy(update={"unit": "customer"}),
        DataSettings.model_validate({role: role for role in frame.columns}),
    )


def _create_amlworld_customer_neighbours(device: str) -> Neighbours:
    """Add self-payments: the incoming row of any other AMLworld payment is in a second unit."""
    neighbours = _create_account_neighbours(device)
    rows = [line.split(",") for line in neighbours.added.splitlines(keepends=True)]
    return replace(
        neighbours,
        name="replay.customers.amlworld",
        title="Replay of neighbouring AMLworld files that differ by one customer, with history features",
        unit=f"a customer with {_ADDED_PAYMENT_COUNT} huge self-payments, each of which gives a row in each direction",
        added="".join(",".join([*cells[:3], *cells[1:3], *cells[5:]]) for cells in rows),
        settings=neighbours.settings.model_copy(update={"unit": "customer"}),
    )


@cache
def _find_last_unit_name(prefix: str) -> str:
    """Find a name with a very large hash after `prefix`: units are ordered by hash, and the added one must be last."""
    names = [f"f{number}" for number in range(200_000)]
    return names[int(hash_names(pa.array([prefix + name for name in names])).argmax())]


def _use_trees(create_neighbours: Callable[[], Neighbours]) -> Neighbours:
    neighbours = create_neighbours()
    settings = TrainingSettings(
        model="trees", rounds=24, trees_per_round=1, noise_multiplier=5, unit=neighbours.settings.unit, device="cpu"
    )
    return replace(
        neighbours, name=f"{neighbours.name}.trees", title=f"{neighbours.title}, for boosted trees", settings=settings
    )


def _use_hostile_weights(create_neighbours: Callable[[], Neighbours]) -> Neighbours:
    neighbours = create_neighbours()
    return replace(
        neighbours,
        name=f"{neighbours.name}.hostile",
        title=f"{neighbours.title}, at huge weights that put rows on ReLU breakpoints",
        settings=neighbours.settings.model_copy(update={"rounds": 2 * len(_HOSTILE_SCALES)}),
        pipeline=_run_with_hostile_weights,
    )


def _run_with_hostile_weights(banks: Mapping[str, Table], settings: TrainingSettings) -> list[bytes]:
    """Each hidden unit's bias cancels one real row's weighted sum, so that rounding decides that row's ReLU."""
    (hidden_count,) = settings.hidden
    rows = np.concatenate([table.values[: -(-hidden_count // len(banks))] for table in banks.values()])[:hidden_count]

    def rewrite_request(request: TrainRequest) -> TrainRequest:
        rng, width = np.random.default_rng(request.round), request.encoding.width
        parameters = rng.normal(0, 0.1, Network(width, settings.hidden).size)
        first_layer = parameters[: (width + 1) * hidden_count].reshape(width + 1, hidden_count)
        first_layer *= _HOSTILE_SCALES[request.round // 2]
        first_layer[-1] = -np.vecdot(request.encoding.compute_features(rows), first_layer[:-1].T)
        # The output weights undo the scale, or every row's error would be exactly 0 or 1 in each round.
        parameters[first_layer.size :] /= min(_HOSTILE_SCALES[request.round // 2], 1e7)
        return replace(request, parameters=parameters, sample_rates=(1.0, 1.0), learning_rate=0.0)

    return record_federation(
        banks,
        settings.model_copy(update={"sample_rate": 1.0}),
        REPLAY_NOISE_SOURCE.get(),
        rewrite_request=rewrite_request,
    ).serialize_outputs()


def _create_settings(noise_on: NoiseTarget, device: str) -> TrainingSettings:
    """The clip norm is small, so that the added row is clipped and reaches the sensitivity."""
    changes = {"noise_on": noise_on, "noise_multiplier": 5 if noise_on == "gradients" else 1, "device": device}
    return TrainingSettings(rounds=4, local_steps=3, clip_norm=0.1, learning_rate=1.0).model_copy(update=changes)
