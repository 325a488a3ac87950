import json
import subprocess
import sys

import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from numpy.testing import assert_array_equal
from torch import nn

import dpxfin
from dpxfin.accounting import parse_ledger
from dpxfin.datasets.readers.sources import open_source
from dpxfin.spec import verifies

SHORT = {"rounds": 3}


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def test_train_command_writes_run_and_prints_summary(cli, tmp_path, payments_file):
    (tmp_path / "short.toml").write_text("rounds = 2\nbanks = 4\nsplit_date = 2022-09-07")
    result = cli("train", payments_file, "--out", tmp_path / "run", "--config", tmp_path / "short.toml", "--banks", 2)
    assert result.exit_code == 0
    assert "Round 1 of 2" in result.stderr
    assert all(part in result.stdout for part in ("bank-2: ε = ", "this run alone", "AUC", "report.html"))
    assert "bank-3" not in result.stdout
    assert sorted(read_files(tmp_path / "run")) == [
        *(f"internal/{name}" for name in ("baseline.json", "metrics.json", "report.html")),
        *(f"release/{name}" for name in ("SHA256SUMS", "ledger/bank-1.jsonl", "ledger/bank-2.jsonl")),
        *(f"release/{name}" for name in ("model.safetensors", "privacy-card.txt", "privacy.json")),
    ]
    assert "the split date 2022-09-07" in json.loads((tmp_path / "run/release/privacy.json").read_text())["public"]


def test_epsilon_is_recomputable_with_dp_accounting_alone(finished_run):
    bank = json.loads((finished_run.release / "privacy.json").read_text())["banks"][0]
    total = pld.identity()
    for event in bank["events"]:
        if event["kind"] == "poisson_gaussian":
            step = pld.from_gaussian_mechanism(event["noise_multiplier"], sampling_prob=event["sample_rate"])
        else:
            step = pld.from_discrete_gaussian_mechanism(event["noise_multiplier"])
        total = total.compose(step.self_compose(event["count"]))
    assert total.get_epsilon_for_delta(bank["delta"]) == pytest.approx(bank["epsilon"], rel=2e-3)
    assert 3.98 < bank["epsilon"] <= 4


def test_release_holds_no_exact_statistic_of_rows(finished_run, payments, tmp_path):
    """Beyond its model and hashes, the release of half the rows says the same."""
    other = dpxfin.train(payments.iloc[:3001], out=tmp_path / "run", epsilon=4, config={"rounds": 6})
    varying = {"run": True, "model_sha256": True, "ledger": {"heads"}}
    assert other.privacy.model_dump(exclude=varying) == finished_run.privacy.model_dump(exclude=varying)
    assert read_files(other.release)["privacy-card.txt"] == read_files(finished_run.release)["privacy-card.txt"]
    assert dpxfin.load(other.path).schema == dpxfin.load(finished_run.path).schema


def test_internal_files_start_with_notice(finished_run):
    assert "Internal: computed from raw rows" in (finished_run.path / "internal/metrics.json").read_text()[:60]
    page = finished_run.report.read_text()
    assert page.index("Internal: computed from raw rows") < page.index("Privacy card")
    assert all(part in page for part in ("AUPRC", "KS", "Minority F1", "Noise tier by round", "weight by round"))


@pytest.mark.parametrize("options", [{"seed": 1}, {"noise_multiplier": 0}, {"method": "fedavg"}], ids=str)
def test_seed_or_zero_noise_voids_guarantee(cli, tmp_path, payments, options):
    run = dpxfin.train(payments, out=tmp_path / "run", config=SHORT, **options)
    assert not json.loads((run.release / "privacy.json").read_text())["guarantee"]
    assert "No guarantee" in (run.release / "privacy-card.txt").read_text()
    assert "NO GUARANTEE" in cli("verify", run.path).stdout


def test_shared_ledger_composes_runs_with_different_banks(tmp_path, payments):
    options = {"ledger": tmp_path / "ledger", "config": SHORT}
    first = dpxfin.train(payments, out=tmp_path / "a", banks=2, epsilon=0.5, **options).privacy
    second = dpxfin.train(payments, out=tmp_path / "b", banks=3, **options).privacy
    assert second.banks[0].epsilon < second.ledger.epsilon < first.banks[0].epsilon + second.banks[0].epsilon
    assert (second.ledger.runs, second.ledger.delta) == (2, 2e-8)
    assert dpxfin.verify(tmp_path / "a").passed
    assert dpxfin.verify(tmp_path / "b").passed


def interrupt_second_round(message):
    if message == "Round 2 of 3":
        raise KeyboardInterrupt


@verifies("TRN-10")
def test_interrupted_run_resumes_to_same_release(tmp_path, payments):
    expected = dpxfin.train(payments, out=tmp_path / "whole", config=SHORT, seed=3)
    options = {"out": tmp_path / "run", "config": SHORT, "seed": 3}
    with pytest.raises(KeyboardInterrupt):
        dpxfin.train(payments, progress=interrupt_second_round, **options)
    with pytest.raises(ValueError, match="Add --resume"):
        dpxfin.train(payments, **options)
    with pytest.raises(ValueError, match="the settings and the rows changed"):
        dpxfin.train(payments.iloc[1:], resume=True, epsilon=2, **options)
    assert read_files(dpxfin.train(payments, resume=True, **options).release) == read_files(expected.release)


@verifies("TRN-10")
def test_resume_regains_no_budget(tmp_path, payments):
    options = {"out": tmp_path / "run", "config": SHORT, "ledger": tmp_path / "ledger"}
    with pytest.raises(KeyboardInterrupt):
        dpxfin.train(payments, progress=interrupt_second_round, **options)
    before = (tmp_path / "ledger/bank-1.jsonl").read_text()
    (tmp_path / "run/internal/unfinished/answers/bank-1/round-2").unlink()
    run = dpxfin.train(payments, resume=True, **options)
    after = (run.release / "ledger/bank-1.jsonl").read_text()
    assert after.startswith(before)
    assert list(parse_ledger(after, source="").charges[run.privacy.run])[2:] == [
        "round-1",
        "round-2",
        "round-3",
        "calibration",
    ]
    assert run.privacy.ledger.runs == 1


def test_custom_module_trains_and_scores(tmp_path, payments):
    def build_module(inputs):
        return nn.Sequential(nn.Linear(inputs, 4), nn.Tanh(), nn.Linear(4, 1))

    run = dpxfin.train(
        payments, out=tmp_path / "run", module=build_module, epsilon=8, banks=1, seed=0, config={"rounds": 5}
    )
    assert run.detection.auc.value > 0.8
    assert_array_equal(*(dpxfin.score(run.path, payments[:9], module=build_module) for _ in range(2)))
    with pytest.raises(ValueError, match="your own module"):
        dpxfin.score(run.path, payments)


def test_detection_is_unmeasured_for_single_class_test_rows(tmp_path, payments):
    test = payments[payments["Is Laundering"] == 0]
    run = dpxfin.train(payments, out=tmp_path / "run", test=test, config=SHORT)
    assert run.detection is None
    assert "not measured" in run.report.read_text()


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["--epsilon", "0"], "", "epsilon should be greater"),
        (["--epsilon", "nan"], "", "epsilon should be a finite number"),
        (["--delta", "1"], "", "delta should be less than or equal to 0.01"),
        (["--epsilon", "1", "--noise-multiplier", "1"], "", "not both"),
        (["--method", "fedavg", "--epsilon", "1"], "", "adds no noise"),
        (["--method", "best"], "", "method should be"),
        (["--banks", "200"], "", "more than the data allows"),
        (["--label", "fraud"], "", "no column 'fraud'"),
        (["--split-date", "1999-01-01"], "", "is outside"),
        (["--test", "absent.csv"], "", "absent.csv does not exist"),
        ([], "round = 3", "config.toml: 'round' is not a setting. Did you mean rounds?"),
        ([], "rounds = ", "not valid TOML"),
        ([], "a = " + "[" * 5000, "nested too deeply"),
        ([], "a." * 5000 + "a = 1", "nested too deeply"),
        ([], "[data]\npositive = 'never'", "Both classes are needed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_input_exits_2_and_writes_nothing(cli, tmp_path, payments, arguments, config, message):
    payments[:300].to_csv(tmp_path / "data.csv")
    (tmp_path / "config.toml").write_text(config)
    result = cli(
        "train", tmp_path / "data.csv", "--out", tmp_path / "run", "--config", tmp_path / "config.toml", *arguments
    )
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert len(list(tmp_path.iterdir())) == 2


def test_train_never_overwrites_existing_run(cli, finished_run, payments_file):
    before = read_files(finished_run.path)
    for arguments in [], ["--resume"]:
        assert cli("train", payments_file, "--out", finished_run.path, *arguments).exit_code == 2
    assert read_files(finished_run.path) == before


def test_core_and_scoring_import_no_torch(finished_run, payments_file):
    code = (
        "import sys, dpxfin.mechanisms, dpxfin.accounting, dpxfin.reference, dpxfin.cli;"
        "print('pandas' in sys.modules);"
        f"dpxfin.score({str(finished_run.path)!r}, {str(payments_file)!r}); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False"]


@verifies("ACC-21")
@pytest.mark.parametrize("damage", ["truncate", "delete"])
def test_train_rejects_rolled_back_ledger_until_recovery(cli, tmp_path, payments, damage):
    options = {"ledger": tmp_path / "ledger", "config": {"rounds": 1}}
    dpxfin.train(payments[:1000], out=tmp_path / "first", banks=3, **options)
    path = tmp_path / "ledger/bank-3.jsonl"
    header = path.read_bytes().splitlines(keepends=True)[0]
    path.unlink()
    if damage == "truncate":
        path.write_bytes(header)
    with pytest.raises(ValueError, match=r"ledger .*bank-3.jsonl .* `dpxfin recover-ledger"):
        dpxfin.train(payments[:1000], out=tmp_path / "second", banks=2, **options)
    assert not (tmp_path / "second").exists()
    assert cli("recover-ledger", tmp_path / "ledger").exit_code == 0
    assert dpxfin.train(payments[:1000], out=tmp_path / "second", banks=2, **options).privacy.ledger.runs == 2


def test_default_ledger_totals_runs_outside_release(cli, tmp_path, payments, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    options = {"config": SHORT, "banks": 1}
    for name, seed in [("private", None), ("seeded", 1), ("same-seed", 1)]:
        with pytest.raises(KeyboardInterrupt):
            dpxfin.train(payments[:1000], out=tmp_path / name, seed=seed, progress=interrupt_second_round, **options)
    dpxfin.train(payments[:1000], out=tmp_path / "seeded", seed=1, resume=True, **options)
    run = dpxfin.train(payments[:1000], out=tmp_path / "private", resume=True, **options)
    total = run.running_total
    assert (total.run_count, total.epsilon, total.unguaranteed_run_count) == (
        1,
        run.privacy.banks[0].epsilon,
        2,
    )

    payments[1000:2000].to_csv(tmp_path / "other.csv")
    (tmp_path / "short.toml").write_text("rounds = 1\nbanks = 1")
    summary = cli(
        "train", tmp_path / "other.csv", "--out", tmp_path / "last", "--config", tmp_path / "short.toml"
    ).stdout
    assert "Runs with a guarantee: 2, together ε = 1." in summary
    assert "Runs without a guarantee, which no ε covers: 2" in summary
    assert dpxfin.verify(tmp_path / "last").claims.ledger.runs == 1


def test_default_ledger_skips_simulator_and_unwritable_state_directory(tmp_path, payments, monkeypatch):
    options = {"config": {"rounds": 1}, "banks": 1}
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr("dpxfin.api.training_source.create_simulated_source", lambda: open_source(payments[:1000]))
    assert dpxfin.train(out=tmp_path / "demo", **options).running_total is None
    assert read_files(tmp_path / "state") == {"dpxfin/anchors/lock": b""}
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "demo/release/privacy.json"))
    assert dpxfin.train(payments[:1000], out=tmp_path / "run", **options).running_total is None
