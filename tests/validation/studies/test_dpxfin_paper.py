import json
from dataclasses import astuple, replace

import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import SMOTE
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.preprocessing import LabelEncoder, StandardScaler

from dpxfin import accounting, reference
from dpxfin.datasets.readers.sources import DataError, open_source
from dpxfin.datasets.simulator import simulate
from dpxfin.datasets.table import read_table
from dpxfin.mechanisms import new_key
from dpxfin.models.sgd.batches import TrainingRows
from dpxfin.spec import verifies
from dpxfin.validation.reporting import render, to_json
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.dpxfin_paper import claims, corrected_protocol, preprocessing, printed_protocol, run
from dpxfin.validation.studies.dpxfin_paper.printed_protocol import ConfusionMatrix, PrintedHyperparameters
from dpxfin.validation.studies.dpxfin_paper.settings import TABLE_4, PaperSetting

NON_IID = PaperSetting("dirichlet", 5)
HYPERPARAMETERS = PrintedHyperparameters(batch_size=64, learning_rate=0.02, rounds=3)


def read_paper_table(data):
    table = read_table(data)
    return replace(table, values=preprocessing.read_features(open_source(data), table.schema), times=None, senders=None)


@pytest.fixture(scope="module")
def simulation():
    return simulate(2_000, seed=0, prevalence=0.1)


@pytest.fixture(scope="module")
def frame(simulation):
    return simulation.to_frame()


@pytest.fixture(scope="module")
def prepared(frame):
    return preprocessing.prepare_table(read_paper_table(frame), np.random.default_rng(0))


@pytest.fixture(scope="module")
def splits(prepared):
    return preprocessing.partition_rows(prepared, NON_IID, np.random.default_rng(0))


@pytest.fixture(scope="module")
def completed_run(frame, tmp_path_factory):
    source = replace(open_source(frame), name="<script>.csv")
    context = StudyContext(
        data=source, quick=True, seeds=1, negative_weight=10, checkpoint_directory=tmp_path_factory.mktemp("s")
    )
    return context, run(context)


@verifies("REP-4")
def test_read_features_matches_pandas_and_label_encoder(simulation, tmp_path):
    simulation.write(tmp_path / "payments.csv")
    table = pd.read_csv(tmp_path / "payments.csv")
    timestamps = pd.to_datetime(table["Timestamp"]).dt
    table = table.assign(Year=timestamps.year, Month=timestamps.month, Day=timestamps.day, Hour=timestamps.hour)
    table["Day of week"] = timestamps.day_of_week
    for name in ("Receiving Currency", "Payment Currency", "Payment Format"):
        table[name] = LabelEncoder().fit_transform(table[name].str.lower())
    assert_allclose(read_paper_table(tmp_path / "payments.csv").values, table[list(preprocessing.FEATURES)], rtol=1e-6)


@verifies("REP-4")
def test_oversample_positives_matches_imbalanced_learn(frame):
    table = read_paper_table(frame)
    types = {name: "int64" for name in preprocessing.FEATURES if not name.startswith("Amount")}
    typed = pd.DataFrame(table.values, columns=preprocessing.FEATURES).astype(types)
    expected, labels = SMOTE(sampling_strategy=0.5, random_state=3).fit_resample(typed, table.labels)
    actual = preprocessing.oversample_positives(table, 3)
    assert (actual.labels.sum(), len(actual), preprocessing.count_synthetic_rows(table)) == (900, 2_700, 700)
    assert_array_equal(actual.labels, labels)
    # Rounding in float32 can move an interpolated value across an integer.
    assert np.isclose(actual.values, expected, rtol=1e-5).mean() > 0.999
    assert preprocessing.oversample_positives(actual, 3) is actual


@verifies("REP-4")
def test_prepare_table_standardizes_and_splits_after_smote(frame, prepared, splits):
    raw = read_paper_table(frame).values
    assert_allclose(
        preprocessing.fit_standardization(raw).compute_features(raw), StandardScaler().fit_transform(raw), atol=1e-4
    )
    assert prepared.held_out.sum() == 540 and prepared.held_out[len(raw) :].any()
    assigned_indices = np.concatenate([part for split in splits.values() for part in astuple(split)])
    assert_array_equal(np.sort(assigned_indices), np.flatnonzero(~prepared.held_out))


@verifies("REP-5")
@pytest.mark.parametrize(
    ("method", "clip_norm", "noise_multipliers"),
    [("fedavg", np.inf, [0.0]), ("dp-fedavg", 1.0, [1.0]), ("dpxfin", 1.0, [0.2, 0.5, 1.0])],
)
def test_train_as_printed_runs_one_epoch_per_round_at_printed_noise(
    prepared, splits, monkeypatch, method, clip_norm, noise_multipliers
):
    calls, train_locally = [], printed_protocol.train_locally

    def record_call(model, bank_rows, parameters, settings, *arguments):
        calls.append((len(bank_rows.labels), settings))
        return train_locally(model, bank_rows, parameters, settings, *arguments)

    monkeypatch.setattr(printed_protocol, "train_locally", record_call)
    printed_protocol.train_as_printed(prepared, splits, method, HYPERPARAMETERS, new_key(0), "cpu")
    assert len(calls) == 5 * 3 and len({settings.step_count for _, settings in calls}) > 1
    for row_count, settings in calls:
        steps = settings.step_count
        assert (steps - 1) * 64 < row_count <= steps * 64 and settings.clip_norm == clip_norm
        assert_allclose(
            [*settings.sample_rates, settings.expected_batch_size], [1 / steps, 1 / steps, row_count / steps]
        )
    assert {settings.noise_multiplier for _, settings in calls[:5]} == {noise_multipliers[-1]}
    assert_allclose(sorted({settings.noise_multiplier for _, settings in calls}), noise_multipliers)


@verifies("REP-5")
def test_choose_hyperparameters_scales_with_row_count():
    assert printed_protocol.choose_hyperparameters(7_500_000, 10) == PrintedHyperparameters(1024, 0.005, 10)
    assert printed_protocol.choose_hyperparameters(15_531, 10) == PrintedHyperparameters(64, 0.02, 10)


@verifies("REP-6")
def test_train_as_printed_scores_best_round(prepared, splits, monkeypatch):
    flags_none, flags_all = (np.r_[np.zeros(HYPERPARAMETERS.network.size - 1), bias] for bias in (-1.0, 1.0))
    monkeypatch.setattr(
        printed_protocol, "run_rounds", lambda *_: [(flags_all, None), (flags_none, None), (flags_all, None)]
    )
    result = printed_protocol.train_as_printed(prepared, splits, "fedavg", HYPERPARAMETERS, new_key(0), "cpu")
    labels = prepared.table.labels
    prevalence = labels[np.concatenate([split.local_test for split in splits.values()])].mean()
    assert_allclose(result.curve, [prevalence, 1 - prevalence, prevalence])
    assert result.held_out == ConfusionMatrix(0, (~labels[prepared.held_out]).sum(), 0, labels[prepared.held_out].sum())


@verifies("REP-6")
def test_confusion_matrix_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    features, parameters = rng.normal(size=(5_000, 12)), rng.normal(size=HYPERPARAMETERS.network.size)
    margins = reference.compute_margins(parameters, features, hidden=HYPERPARAMETERS.hidden)
    parameters[-1] -= np.median(margins)
    predictions = margins > np.median(margins)
    labels = predictions & (rng.random(5_000) < 0.6) | (rng.random(5_000) < 0.1)
    actual = printed_protocol.compute_confusion_matrix(
        HYPERPARAMETERS.network, parameters, TrainingRows(features, labels)
    )
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(labels, predictions, average="weighted")
    assert_allclose(
        astuple(actual.compute_weighted_metrics()), [metrics.accuracy_score(labels, predictions), f1, precision, recall]
    )
    weights = np.where(labels, 0.001 / labels.sum(), 0.999 / (~labels).sum())
    assert actual.compute_minority_f1(0.001) == pytest.approx(
        metrics.f1_score(labels, predictions, sample_weight=weights)
    )


@verifies("REP-7")
def test_compute_dpsgd_epsilon_matches_gaussian_curve_without_sampling():
    for method, squared_mu in ("dp-fedavg", 3), ("dpxfin", 1 + 2 / 0.2**2):
        exact = accounting.gaussian_epsilon(mu=squared_mu**0.5, delta=1e-8)
        assert printed_protocol.compute_dpsgd_epsilon(HYPERPARAMETERS.build_plan(method), 1) == pytest.approx(exact)


@verifies("REP-7")
def test_run_reports_max_epsilon_over_banks(completed_run):
    study = completed_run[1].results.study
    cell = study.get_cell(NON_IID, "dp-fedavg")
    steps = study.choices.count_steps(min(map(sum, cell.printed[0].class_counts)))
    expected = accounting.dpsgd_epsilon(
        sample_rate=1 / steps, schedule=[(1.0, steps * study.choices.rounds)], delta=1e-8
    )
    assert cell.dpsgd_epsilon == pytest.approx(expected) and study.get_cell(NON_IID, "fedavg").dpsgd_epsilon is None


@verifies("REP-8")
def test_train_corrected_uses_equal_epsilon_and_stated_prevalence(frame, completed_run):
    study = completed_run[1].results.study
    assert study.data.prevalence == pytest.approx(200 / (200 + 10 * 1_800))
    assert all(0.99 < cell.corrected[0].epsilon <= 1 for cell in study.cells if cell.method != "fedavg")
    unweighted, weighted = (
        corrected_protocol.train_corrected(
            read_table(frame), NON_IID, "fedavg", rounds=5, negative_weight=weight, seed=0, device="cpu"
        )
        for weight in (1, 100)
    )
    assert (
        unweighted.auc == pytest.approx(weighted.auc) and unweighted.auc > 0.8 and weighted.auprc < unweighted.auprc / 2
    )


@verifies("REP-8")
def test_infer_negative_weight_detects_only_published_sample(public_data):
    table = read_table(public_data("amlworld/HI-Small_sample.csv"))
    assert corrected_protocol.infer_negative_weight(table) == pytest.approx(490, abs=0.1)
    assert corrected_protocol.infer_negative_weight(table.select(np.arange(15_000))) == 1


@verifies("REP-9")
@pytest.mark.parametrize(("sign", "expected_verdict"), [(1, "held"), (-1, "did not hold")])
def test_evaluate_claims_follows_measurements(completed_run, sign, expected_verdict):
    def create_synthetic_cell(cell):
        is_dpxfin, is_non_iid = cell.method == "dpxfin", cell.setting.partition == "dirichlet"
        base_accuracy = TABLE_4[cell.setting, "dp-fedavg" if is_dpxfin else cell.method].accuracy
        accuracy = base_accuracy + sign * is_dpxfin * (0.027 if is_non_iid else 0.02)
        correct, incorrect = round(1e4 * accuracy), round(1e4 * (1 - accuracy))
        return replace(
            cell,
            dpsgd_epsilon=2.0 - sign * is_dpxfin,
            printed=(
                printed_protocol.PrintedRun((accuracy,), ConfusionMatrix(correct, correct, incorrect, incorrect), ()),
            )
            * 3,
            corrected=(corrected_protocol.CorrectedRun(0.8 + sign * is_dpxfin * 0.01, 0.1, 0.5, 1.0),) * 3,
        )

    study = completed_run[1].results.study
    study = replace(
        study, cells=tuple(map(create_synthetic_cell, study.cells)), data=replace(study.data, prevalence=0.5)
    )
    assert [claim.verdict for claim in claims.evaluate_claims(study)] == [expected_verdict] * 8


def test_report_contains_all_sections_and_escapes_table_name(completed_run, parse_page):
    result = completed_run[1]
    page = parse_page(render(result.report))
    assert "Privacy card" in page.text and "the corrected protocol alone" in page.text
    assert "script" not in page.tags and "<script>.csv" in page.text
    for expected_text in ("Table 4", "Figure 2", "Figure 3", "Figure 4", "no guarantee", "One seed gives no interval"):
        assert expected_text in page.text
    assert len(json.loads(to_json(result.results))["study"]["cells"]) == 18


def test_resume_recomputes_only_missing_step(completed_run, monkeypatch):
    context, first_result = completed_run
    next(path for path in sorted(context.checkpoint_directory.iterdir()) if "curve" in path.read_text()).unlink()
    computed_steps, original_method = [], StudyContext.load_or_compute

    def record_step(context, name, value_type, compute):
        return original_method(context, name, value_type, lambda: computed_steps.append(name) or compute())

    monkeypatch.setattr(StudyContext, original_method.__name__, record_step)
    assert run(context).results == first_result.results
    assert len(computed_steps) == 1 and computed_steps[0].startswith("As printed")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": 5_000}, "5 laundering rows. SMOTE .* at least 6"),
        ({"rows": 10**8}, "at most 40,000,000 rows"),
        ({"negative_weight": 0.5}, "negative_weight must be finite and at least 1, got 0.5"),
        ({"seeds": 0}, "seeds"),
    ],
)
def test_run_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        run(StudyContext(**options))


def test_run_names_partition_with_empty_bank():
    small_source = open_source(simulate(100, seed=0, prevalence=0.5).to_frame().head(30))
    with pytest.raises(DataError, match=r"partition \(.*banks\), which leaves a bank with no training rows"):
        run(StudyContext(data=small_source, quick=True, seeds=1))


def test_run_rejects_other_layouts():
    source, context = open_source(pd.DataFrame({"amount": [1, 2], "fraud": [0, 1]})), StudyContext()
    with pytest.raises(DataError, match="AMLworld's layout"):
        run(replace(context, data=source, data_settings=context.data_settings.model_copy(update={"label": "fraud"})))
