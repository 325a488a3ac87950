"""Small models of every family, unit and origin, which are trained on first use."""

import shutil
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pandas as pd
import pytest

import dpxfin
from dpxfin.datasets.simulator import simulate
from dpxfin.datasets.simulator.exports import EXPORT_ROLES

TRAINING = {"banks": 1, "seed": 0, "noise_multiplier": 0.3}
CASE_NAMES = ("release", "account", "two-sided", "exports", "table", "personalized", "module")


@dataclass
class Case:
    """A model, labelled rows, the keyword arguments that scoring them takes, and the columns that group them."""

    path: object
    frame: pd.DataFrame
    label: str
    time: str
    unit_columns: list
    options: dict = field(default_factory=dict)

    def compute_scores(self, frame=None):
        return dpxfin.score(self.path, self.frame if frame is None else frame, **self.options)


def build_module(feature_count):
    from torch import nn

    return nn.Sequential(nn.Linear(feature_count, 4), nn.Tanh(), nn.Linear(4, 1))


def generate_table(row_count):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "booked": pd.Timestamp("2024-03-01") + pd.to_timedelta(rng.integers(0, 4 * 86_400, row_count), unit="s"),
            "amount": np.where(rng.random(row_count) < 0.1, np.nan, rng.lognormal(3, 1, row_count).round(2)),
            "merchant": rng.choice(["0742", "5411", "München", "東京", "none.", ""], row_count),
            "country": rng.choice(["DE", "FR", "US"], row_count),
            "online": rng.choice(["yes", "no"], row_count),
        }
    )
    risks = (frame["merchant"] == "0742") * 0.5 + (frame["amount"] > 60) * 0.3 + (frame["country"] == "US") * 0.1
    return frame.assign(fraud=(rng.random(row_count) < risks + 0.02).astype(int))


@pytest.fixture(scope="session")
def get_case(tmp_path_factory):
    directory, simulation = tmp_path_factory.mktemp("models"), simulate(2000, seed=0, prevalence=0.2)

    def train_release(name, frame, config, **options):
        options = {key: value for key, value in (TRAINING | options).items() if value is not None}
        run = dpxfin.train(frame, out=directory / f"{name}-run", config={"rounds": 3} | config, **options)
        return shutil.move(run.release, directory / name)

    @cache
    def build_case(name):
        if name == "personalized":
            pytest.importorskip("xgboost")
            shared = build_case("exports")
            path = dpxfin.personalize_model(shared.path, shared.frame, out=directory / name, label_delay_days=1).path
            return Case(**vars(shared) | {"path": path})
        if name == "exports":
            frame, config = simulation.to_exports(1), {"data": EXPORT_ROLES | {"bank_names": ["bank-0"]}}
            path = train_release(name, frame, config, unit="customer", banks=None)
            return Case(path, frame, "sar_filed", "booked_at", ["institution", "customer_id"], {"history": False})
        if name == "table":
            data = {"label": "fraud", "categories": {"country": ["DE", "US"]}, "values": {"country": {"n/a": "US"}}}
            return Case(
                train_release(name, frame := generate_table(2000), {"data": data}), frame, "fraud", "booked", []
            )
        training, scoring = {
            "release": ({}, {}),
            "account": ({"unit": "account", "model": "logistic"}, {"history": False}),
            "two-sided": ({"unit": "customer", "model": "trees"}, {"history": False}),
            "module": ({"module": build_module}, {"module": build_module}),
        }[name]
        path = train_release(name, frame := simulation.to_frame(), {}, **training)
        return Case(path, frame, "Is Laundering", "Timestamp", ["From Bank", "Account"], scoring)

    return build_case


@pytest.fixture(params=CASE_NAMES)
def case(request, get_case):
    return get_case(request.param)


@pytest.fixture
def small_batches(monkeypatch):
    """Split a DataFrame into batches of a few hundred rows, and history features at other rows."""
    monkeypatch.setattr("dpxfin.datasets.readers.sources._BATCH_CELLS", 5_000)
    monkeypatch.setattr("dpxfin.datasets.readers.joining._BATCH_FLOAT_COUNT", 17_000)
