from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dpxfin.accounting import Gaussian, Ledger, PoissonGaussian
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.federation.bank import Bank
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.messages import CountRequest, HistogramRequest, RequestRejectedError, TrainRequest
from dpxfin.federation.plan import make_plan
from dpxfin.federation.responses import ResponseLostError, ResponseStore
from dpxfin.federation.settings import TrainingSettings
from dpxfin.spec import verifies

WIDTH = 4000
ENCODING = Encoding(np.zeros(WIDTH, dtype=np.int64), np.zeros((5, WIDTH), dtype=np.float32))  # every feature is 0
REQUEST = TrainRequest(0, np.zeros(WIDTH + 1), ENCODING, 1.0, (0.1, 0.2), 1.0, 1.0)


def create_plan(**settings):
    defaults = {"rounds": 2, "local_steps": 1, "model": "logistic", "noise_multiplier": 7.0}
    return make_plan(TrainingSettings(**defaults | settings), [1])


def create_bank(plan, ledger=None, directory=None):
    rows = BankRows(np.zeros((10, 1), dtype=np.float32), np.arange(10) < 7)
    return Bank(rows, plan, ResponseStore(ledger or Ledger(None, "north"), "run", directory))


@verifies("TRN-9", "TRN-11")
@pytest.mark.parametrize("noise_on", ["gradients", "update"])
@pytest.mark.parametrize("factor", [0.2, 0.5, 1.0])
def test_noise_scales_with_requested_factor(noise_on, factor):
    bank = create_bank(create_plan(method="dpxfin", clip_norm=2.0, noise_on=noise_on))
    noise = bank.respond(replace(REQUEST, noise_factor=factor))[:-1]
    assert noise.std() == pytest.approx(factor * 7 * 2, rel=0.06)  # five standard errors


@verifies("TRN-9", "TRN-11", "TRE-4")
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"local_steps": 3}, PoissonGaussian(sample_rate=0.2, noise_multiplier=7.0, count=3)),
        ({"noise_on": "update"}, Gaussian(noise_multiplier=3.5)),
        ({"model": "trees"}, Gaussian(noise_multiplier=7.0, count=8)),
        ({"noise_multiplier": 0}, None),
    ],
)
def test_round_event_matches_mechanism(settings, expected):
    assert create_plan(method="dp-fedavg", **settings).mechanism.event == expected


@verifies("TRN-4", "TRN-11")
@pytest.mark.parametrize(
    ("settings", "expected_bias_update"),
    [
        ({"method": "dp-fedavg", "noise_multiplier": 0}, 0.01 * (7 - 3)),
        ({"method": "dp-fedavg", "noise_multiplier": 0, "noise_on": "update"}, 0.01),
        ({"method": "fedavg", "noise_multiplier": None}, 0.5 * (7 - 3)),
        ({"method": "fedavg", "noise_multiplier": None, "noise_on": "update"}, 0.5 * (7 - 3)),
    ],
)
def test_mechanism_clips_rows_or_update_or_nothing(settings, expected_bias_update):
    bank = create_bank(create_plan(clip_norm=0.01, sample_rate=1, **settings))
    parameters = np.append(np.ones(WIDTH), 0)
    response = bank.respond(replace(REQUEST, sample_rates=(1, 1), parameters=parameters))
    assert_allclose(response, np.append(np.ones(WIDTH), expected_bias_update), rtol=1e-6)


@verifies("TRN-9", "TRN-7")
@pytest.mark.parametrize("noise_on", ["gradients", "update"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *(({"noise_factor": factor}, "noise_factor") for factor in (0, 0.19, 1.1e6, np.nan)),
        *(({"round": index}, "round must") for index in (-1, 2)),
        *(({"sample_rates": rates}, "sample rate") for rates in ((0.21, 0.1), (0.1, np.nan), (-0.1, 0.1))),
        *(({"expected_batch_size": size}, "expected_batch_size") for size in (0, 2e12)),
        *(({"learning_rate": rate}, "learning_rate") for rate in (-1, 2e6, np.nan)),
        ({"parameters": np.append(np.zeros(WIDTH), np.nan)}, "parameters"),
        ({"parameters": np.zeros(3)}, "parameters"),
        ({"encoding": replace(ENCODING, sources=ENCODING.sources + 1)}, "encoding"),
    ],
)
def test_request_outside_plan_is_rejected_without_charge(noise_on, change, cause):
    bank = create_bank(create_plan(noise_on=noise_on))
    head = bank.response_store.ledger.head
    with pytest.raises(RequestRejectedError, match=f"'north'.*{cause}"):
        bank.respond(replace(REQUEST, **change))
    assert bank.response_store.ledger.head == head


@pytest.mark.parametrize(
    "change",
    [
        {"round": 1, "noise_factor": 0.2, "sample_rates": (0, 0.2), "expected_batch_size": 1e-6, "learning_rate": 0},
        {"noise_factor": 1e6, "expected_batch_size": 1e12, "learning_rate": 1e6},
    ],
)
def test_request_at_limits_is_accepted(change):
    assert np.isfinite(create_bank(create_plan()).respond(replace(REQUEST, **change))).all()


@verifies("TRN-11")
def test_noise_beyond_grid_resolution_is_rejected():
    with pytest.raises(RequestRejectedError, match="too large for 4,001 values"):
        create_bank(create_plan(noise_on="update", noise_multiplier=9)).validate_request(
            replace(REQUEST, noise_factor=1e6)
        )


@pytest.mark.parametrize(
    ("stage", "edges"),
    [(1, {0: [0]}), (-1, {0: [0]}), (0, {1: [0]}), (0, {-1: [0]}), (0, {}), (0, {0: [[0]]}), (0, {0: [0] * 4097})],
)
def test_histogram_request_outside_plan_is_rejected(stage, edges):
    with pytest.raises(RequestRejectedError):
        create_bank(create_plan()).respond(HistogramRequest(stage, {key: np.array(row) for key, row in edges.items()}))


@verifies("TRN-2")
def test_counts_and_histograms_get_planned_noise():
    plan = create_plan()
    response = create_bank(plan).respond(HistogramRequest(0, {0: np.arange(1.0, 4001)}))
    assert response.std() == pytest.approx(plan.histogram_noise, rel=0.06)  # five standard errors
    counts = np.array([create_bank(plan).respond(CountRequest()) for _ in range(200)])
    assert counts.std() == pytest.approx(plan.count_noise, rel=0.2)


@verifies("TRN-10")
def test_restarted_bank_repeats_stored_response_and_never_recomputes_it(tmp_path):
    def restart_and_respond():
        with Ledger(tmp_path / "north.jsonl", "north") as ledger:
            return create_bank(create_plan(), ledger, tmp_path / "responses").respond(REQUEST), ledger.head

    (first, head), (repeated, repeated_head) = restart_and_respond(), restart_and_respond()
    assert_array_equal(first, repeated)
    assert head == repeated_head
    (tmp_path / "responses" / "round-1").write_bytes(b"torn")
    with pytest.raises(ResponseLostError, match="round-1"):
        restart_and_respond()


@verifies("TRN-10")
def test_response_is_withheld_if_charge_fails(tmp_path, monkeypatch):
    def fail_charge(*arguments):
        raise OSError("disk full")

    bank = create_bank(create_plan(), directory=tmp_path)
    monkeypatch.setattr(bank.response_store.ledger, "charge", fail_charge)
    with pytest.raises(OSError, match="disk full"):
        bank.respond(REQUEST)
    assert bank.response_store.load_response("round-1") is None
