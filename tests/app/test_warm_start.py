"""`train --warm-start`: the initial model, the plan, and the lineage in the release."""

import json
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import dpxfin
from dpxfin.releases.manifest import format_checksums
from dpxfin.spec import verifies

STORED_RUNS = Path(__file__).parents[1] / "stored" / "format-1"
QUICK = {"rounds": 2}


def read_card(run):
    return " ".join((run.release / "privacy-card.txt").read_text().split())


@pytest.fixture(scope="module")
def warm_run(tmp_path_factory, finished_run, payments):
    out = tmp_path_factory.mktemp("warm") / "run"
    return dpxfin.train(payments, out=out, warm_start=finished_run.release, epsilon=0.5, config=QUICK)


@verifies("WRM-1")
@pytest.mark.parametrize(
    "options",
    [
        {"hidden": [4, 3], "unit": "account", "history": False},
        {"model": "logistic", "unit": "customer"},
        {"model": "trees"},
    ],
    ids=str,
)
def test_run_that_cannot_learn_keeps_the_earlier_scores(payments, tmp_path, monkeypatch, options):
    monkeypatch.setattr("dpxfin.federation.coordination.query_bias_correction", lambda *_: 0.0)
    first = dpxfin.train(payments, out=tmp_path / "first", method="fedavg", config=QUICK | options)
    rarer = payments[(payments["Is Laundering"] == 0) | (payments.index % 8 == 0)]
    config = QUICK | {"learning_rate": 1e-12}
    second = dpxfin.train(rarer, out=tmp_path / "second", method="fedavg", warm_start=first.path, config=config)
    assert all(second.privacy.settings[key] == value for key, value in options.items())
    expected, actual = (dpxfin.score(run.path, payments, history=False) for run in (first, second))
    assert_allclose(actual, expected, rtol=1e-4)


@verifies("WRM-1", "WRM-2")
def test_release_spends_nothing_on_histograms_and_states_the_total(warm_run, finished_run, cli):
    privacy = warm_run.privacy
    assert "survey" not in (warm_run.release / "ledger/bank-1.jsonl").read_text()
    assert len(privacy.banks[0].events) == len(finished_run.privacy.banks[0].events) - 1
    assert privacy.banks[0].epsilon == pytest.approx(0.5, rel=0.01)
    assert [run.model_sha256 for run in privacy.lineage.runs] == [finished_run.privacy.model_sha256]
    assert 4 < privacy.lineage.epsilon <= 4.5 and privacy.lineage.delta == 2e-8
    for text in read_card(warm_run), " ".join(cli("verify", warm_run.path).output.split()):
        assert "earlier runs, the total is: ε = 4." in text
    assert dpxfin.verify(warm_run.path).guarantee


@verifies("WRM-2")
@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda privacy: privacy.pop("lineage"), "has no lineage"),
        (lambda privacy: privacy["lineage"].update(epsilon=4.0), "misstates the lineage's total"),
        (lambda privacy: privacy["lineage"]["runs"][0]["banks"][0].update(epsilon=3.0), "earlier run understates ε"),
        (lambda privacy: privacy["lineage"]["runs"][0]["banks"][0].update(events=[]), "contradict each other"),
        (lambda privacy: privacy["lineage"]["runs"][0].update(guarantee=False), "guarantee = True"),
    ],
)
def test_verify_rejects_an_edited_lineage(warm_run, tmp_path, edit, problem):
    release = shutil.copytree(warm_run.release, tmp_path / "release")
    privacy = json.loads((release / "privacy.json").read_text())
    edit(privacy)
    (release / "privacy.json").write_text(json.dumps(privacy))
    files = {path.relative_to(release).as_posix(): path.read_bytes() for path in release.rglob("*") if path.is_file()}
    (release / "SHA256SUMS").write_bytes(format_checksums(files))
    with pytest.raises(ValueError, match="does not pass `dpxfin verify`"):
        dpxfin.train(out=tmp_path / "run", warm_start=release)
    assert problem in " ".join(dpxfin.verify(release).problems)


@verifies("WRM-2")
def test_model_without_guarantee_voids_that_of_its_descendants(payments_file, tmp_path, cli):
    dpxfin.train(payments_file, out=tmp_path / "0", method="fedavg", config=QUICK)
    (tmp_path / "quick.toml").write_text("rounds = 2\nnoise_multiplier = 5")
    for index in (1, 2):
        out, options = tmp_path / str(index), ["--config", tmp_path / "quick.toml", "--ledger", tmp_path / "ledger"]
        output = cli("train", payments_file, "--out", out, "--warm-start", tmp_path / str(index - 1), *options).output
        result, card = dpxfin.verify(out), (out / "release/privacy-card.txt").read_text()
        assert result.passed and not result.guarantee and len(result.claims.lineage.runs) == index
        assert "started from a model that has none" in output and "NOT private" in output and "ε =" not in card


@verifies("WRM-2")
def test_format_1_release_and_shared_noise_keep_their_caveats(payments, tmp_path):
    options = {"noise_multiplier": 5, "min_honest_banks": 3, "config": QUICK}
    run = dpxfin.train(payments, out=tmp_path / "run", warm_start=STORED_RUNS / "mlp", **options)
    assert run.privacy.lineage.collusion_epsilon > run.privacy.lineage.epsilon
    assert "An earlier run predates integer noise" in read_card(run) and "colludes, the total is" in read_card(run)
    assert dpxfin.verify(run.path).guarantee


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "trees"}, "has model = 'mlp', but this run has 'trees'"),
        ({"unit": "account"}, "has unit = 'transaction', but 'account' is set"),
        ({"label": "y"}, "has label = 'Is Laundering', but 'y' is set"),
        ({"module": object}, "holds a built-in model"),
    ],
)
def test_contradicting_setting_is_rejected_before_anything_is_written(
    finished_run, payments, tmp_path, options, message
):
    with pytest.raises(ValueError, match=message):
        dpxfin.train(payments, out=tmp_path / "run", warm_start=finished_run.path, **options)
    assert not list(tmp_path.iterdir())


def test_resume_needs_the_same_warm_start(finished_run, warm_run, payments, tmp_path):
    def interrupt(message):
        if message.startswith("Round 1"):
            raise KeyboardInterrupt

    options = {"out": tmp_path / "run", "epsilon": 0.5, "config": QUICK}
    with pytest.raises(KeyboardInterrupt):
        dpxfin.train(payments, warm_start=finished_run.path, progress=interrupt, **options)
    with pytest.raises(ValueError, match="--warm-start changed"):
        dpxfin.train(payments, warm_start=warm_run.path, resume=True, **options)
    assert dpxfin.train(payments, warm_start=finished_run.path, resume=True, **options).guarantee
