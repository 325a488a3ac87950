"""Simulation with shared noise. Each statistical test is seeded, and has an error rate below 1e-6."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats
from typer.testing import CliRunner

import dpxfin
from dpxfin.accounting import DiscreteGaussian, Ledger, epsilon_of, list_collusion_events
from dpxfin.cli import app
from dpxfin.datasets.features.encoding import Encoding
from dpxfin.datasets.simulator import simulate
from dpxfin.federation.bank import Bank
from dpxfin.federation.bank_rows import BankRows
from dpxfin.federation.messages import CountRequest, HistogramRequest, RequestRejectedError, TrainRequest
from dpxfin.federation.plan import make_plan
from dpxfin.federation.responses import ResponseLostError, ResponseStore
from dpxfin.federation.settings import TrainingSettings
from dpxfin.federation.shared_totals import TOTAL_NAME, SummedBanks
from dpxfin.federation.simulation import LocalBanks
from dpxfin.models.sgd.network import Network
from dpxfin.releases.manifest import CHECKSUMS, format_checksums
from dpxfin.spec import verifies

SETTINGS = TrainingSettings(min_honest_banks=4, noise_multiplier=6.0, rounds=2, local_steps=3, hidden=(999,), seed=1)
PLAN = make_plan(SETTINGS, (1,))
ENCODING = Encoding(np.array([0]), np.array([[0], [0.1], [100], [0], [1]], dtype=np.float32))
REQUEST = TrainRequest(0, np.zeros(Network(1, (999,)).size), ENCODING, 1.0, (0.0, 0.0), 10.0, 0.5)
SHORT_RUN = {"rounds": 3, "local_steps": 2}


def create_banks(count=4):
    rows = BankRows(np.zeros((10, 1), np.float32), np.arange(10) < 3, None)
    return [Bank(rows, PLAN, ResponseStore(Ledger(None, f"bank-{index}"), "run")) for index in range(count)]


@pytest.fixture(scope="module")
def table_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.parquet"
    simulate(4000, seed=0, prevalence=0.2).write(path)
    return path


@pytest.fixture(scope="module")
def shared_run(table_file):
    return dpxfin.train(table_file, out=table_file.parent / "run", min_honest_banks=4, config=SHORT_RUN)


@verifies("DDP-1", "DDP-7")
def test_round_of_the_honest_banks_has_the_noise_of_one_curator():
    summed = SummedBanks(LocalBanks(create_banks()), PLAN, lambda width: Network(width, (999,)), "float32")
    parameters = summed.request_round({TOTAL_NAME: REQUEST})[TOTAL_NAME]
    expected_std = 0.5 / 10 * 6.0 * SETTINGS.clip_norm * math.sqrt(3)
    assert stats.kstest(parameters, stats.norm(0, expected_std).cdf).pvalue > 1e-6
    assert parameters.std() == pytest.approx(expected_std, rel=0.07)


@verifies("DDP-1")
def test_histogram_total_of_the_honest_banks_has_the_planned_noise():
    total = LocalBanks(create_banks()).request_total(HistogramRequest(0, {0: np.arange(1.0, 4000)}))
    assert total.values[1:].std() == pytest.approx(PLAN.histogram_noise, rel=0.06)


@verifies("DDP-7")
def test_one_charge_covers_each_step_of_a_round_once_and_in_order():
    (bank,) = create_banks(1)
    shares = [bank.compute_share(replace(REQUEST, local_step=index)) for index in (0, 2)]
    assert abs(np.corrcoef(shares)[0, 1]) < 0.1
    assert not bank.response_store.ledger.allows("run", PLAN.list_events()[0])
    for index in range(3):
        with pytest.raises(ResponseLostError):
            bank.compute_share(replace(REQUEST, local_step=index))
    with pytest.raises(RequestRejectedError, match=r"local_step must be in \[0, 2\]"):
        bank.compute_share(replace(REQUEST, local_step=3))
    bank.compute_share(replace(REQUEST, round=1))


@pytest.mark.parametrize("bank_request", [REQUEST, CountRequest()])
def test_share_never_leaves_as_a_plain_response(bank_request):
    with pytest.raises(RequestRejectedError, match="only within a sum"):
        create_banks(1)[0].respond(bank_request)


@verifies("DDP-6")
def test_collusion_divides_only_the_shared_noise():
    events = PLAN.list_events()
    ratios = [
        a.noise_multiplier / b.noise_multiplier for a, b in zip(events, list_collusion_events(events, 4), strict=True)
    ]
    assert ratios == [2, 2, 2, 2, 1] and isinstance(events[-1], DiscreteGaussian)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "dpxfin-robust"}, "needs each bank's own update"),
        ({"noise_on": "update"}, "one gradient step at a time"),
        ({"participation": 0.9}, "participation = 1"),
        ({"noise_multiplier": 0}, "adds none"),
        ({"banks": 3}, "at most the number of banks, 3"),
        ({"min_honest_banks": 6}, "at most the number of banks, 5"),
    ],
)
def test_combination_that_cannot_work_is_rejected_before_anything_is_reserved(table_file, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        dpxfin.train(
            table_file, out=tmp_path / "run", ledger=tmp_path / "ledger", config={"min_honest_banks": 4} | settings
        )
    assert not (tmp_path / "run").exists() and not (tmp_path / "ledger").exists()


@verifies("DDP-6")
def test_release_states_and_verifies_both_epsilons(shared_run):
    bank = shared_run.privacy.banks[0]
    assert 0.99 < bank.epsilon <= 1 and 2 < bank.collusion_epsilon < 3
    assert epsilon_of(bank.collusion_events, delta=bank.delta).epsilon == bank.collusion_epsilon
    card = " ".join((shared_run.release / "privacy-card.txt").read_text().split())
    assert "at least 4 honest banks in every sum. If every other bank colludes, the guarantee is: ε = 2." in card
    assert '"collusion_epsilon":2.' in (shared_run.release / "ledger" / f"{bank.name}.jsonl").read_text()
    result = CliRunner().invoke(app, ["verify", str(shared_run.path)])
    assert result.exit_code == 0 and f"recomputed {bank.collusion_epsilon:.4f}" in result.output


@verifies("DDP-6")
@pytest.mark.parametrize(
    "edit",
    [
        lambda statement: statement.pop("min_honest_banks"),
        lambda statement: statement["settings"].pop("min_honest_banks"),
        lambda statement: statement["banks"][0].update(collusion_epsilon=1.0),
        lambda statement: statement["banks"][0].pop("collusion_events"),
        lambda statement: statement["ledger"].pop("collusion_epsilon"),
    ],
)
def test_hidden_or_understated_assumption_fails_verification(shared_run, tmp_path, edit):
    release = shared_run.release
    files = {path.relative_to(release).as_posix(): path.read_bytes() for path in release.rglob("*") if path.is_file()}
    edit(statement := json.loads(files["privacy.json"]))
    files["privacy.json"] = json.dumps(statement).encode()
    (tmp_path / "ledger").mkdir()
    for name, content in (files | {CHECKSUMS: format_checksums(files)}).items():
        (tmp_path / name).write_bytes(content)
    problems = " ".join(dpxfin.verify(tmp_path).problems)
    assert "min_honest_banks" in problems or "collu" in problems


@verifies("DDP-6")
def test_later_run_without_the_assumption_states_the_total_without_it(table_file, tmp_path):
    for index, count in enumerate((4, 1)):
        run = dpxfin.train(
            table_file, out=tmp_path / str(index), ledger=tmp_path / "ledger", min_honest_banks=count, config=SHORT_RUN
        )
    total = run.privacy.ledger
    assert total.collusion_epsilon > total.epsilon and run.privacy.banks[0].collusion_epsilon is None
    assert run.running_total.collusion_epsilon > run.running_total.epsilon
    assert "If every other bank colludes" in " ".join((run.release / "privacy-card.txt").read_text().split())
    assert dpxfin.verify(run.path).passed


@pytest.mark.parametrize(
    "settings", [{}, {"model": "trees", "unit": "customer"}, {"model": "logistic", "unit": "customer"}]
)
def test_interrupted_run_resumes_from_the_stored_totals(table_file, tmp_path, settings):
    def interrupt_run(message):
        if message == "Round 2 of 3":
            raise KeyboardInterrupt

    options = {"min_honest_banks": 4, "seed": 3, "config": SHORT_RUN | settings}
    with pytest.raises(KeyboardInterrupt):
        dpxfin.train(table_file, out=tmp_path / "resumed", progress=interrupt_run, **options)
    dpxfin.train(table_file, out=tmp_path / "resumed", resume=True, **options)
    dpxfin.train(table_file, out=tmp_path / "whole", **options)
    assert_array_equal(dpxfin.load(tmp_path / "resumed").parameters, dpxfin.load(tmp_path / "whole").parameters)
