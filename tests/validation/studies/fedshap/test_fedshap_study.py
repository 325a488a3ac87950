import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dpxfin import mechanisms, reference
from dpxfin.accounting import gaussian_epsilon
from dpxfin.datasets.readers.sources import open_source
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import read_table
from dpxfin.spec import verifies
from dpxfin.validation.attacks import membership
from dpxfin.validation.reporting import TableBlock, to_json
from dpxfin.validation.statistics import Estimate
from dpxfin.validation.studies.context import StudyContext

pytest.importorskip("xgboost")
pytest.importorskip("optuna")

from dpxfin.validation.studies import fedshap
from dpxfin.validation.studies.fedshap import checks, claims, noise, run, sample
from dpxfin.validation.studies.fedshap.comparison import compute_threshold_scores
from dpxfin.validation.studies.fedshap.condition import ExperimentalCondition
from dpxfin.validation.studies.fedshap.results import FedShapMeasurements
from dpxfin.validation.studies.fedshap.settings import PRIVATE_MODELS, FedShapSizes

TINY_SIZES = FedShapSizes(
    per_class=500, trials=2, bank_trees=10, attacked=200, attacked_in_variants=40, reference_models=2, draws=3,
    queries=(1, 1_000),
)  # fmt: skip
DATA_SETTINGS = DataSettings(label="y")


def generate_frame(rows, feature_count=6):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, feature_count))).add_prefix("x")
    return table.assign(y=rng.normal(2 * table.x0 + table.x1) > 0)


def create_condition(rows, sizes=TINY_SIZES, **options):
    return ExperimentalCondition(
        "test", read_table(generate_frame(rows), DATA_SETTINGS), list(range(6)), sizes, 0, rows, **options
    )


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return StudyContext(
        data=open_source(generate_frame(1_200)),
        data_settings=DATA_SETTINGS,
        checkpoint_directory=tmp_path_factory.mktemp("steps"),
    )


@pytest.fixture(scope="module")
def completed_study(context):
    return run(context, TINY_SIZES)


@verifies("SHP-17", "SHP-20")
def test_attack_exceeds_bound_only_on_overfitted_model(completed_study):
    """Each of the four bound checks fails a correct model with probability 1e-4."""
    audits = completed_study.results.audits
    assert audits[checks.OVERFITTED].lira.auc.low > 0.9
    assert [any(bound.broken for bound in audit.ceilings) for audit in audits.values()] == [True, False, False]
    assert [audits[name].epsilon for name in PRIVATE_MODELS] == pytest.approx([1.2, 1.2], abs=0.01)
    assert completed_study.passed


@verifies("SHP-20")
@pytest.mark.parametrize(
    ("role", "substitute"), [("dpxfin trees", checks.OVERFITTED), (checks.OVERFITTED, "dpxfin MLP")]
)
def test_run_fails_on_leaky_model_or_weak_attack(completed_study, context, monkeypatch, role, substitute):
    audits = completed_study.results.audits
    swapped = {**audits, role: replace(audits[role], ceilings=audits[substitute].ceilings)}
    schema = create_condition(100).table.schema
    monkeypatch.setattr(
        fedshap, "run_experiment", lambda *_: (replace_measurements(completed_study, audits=swapped), [], schema)
    )
    failed = run(context, TINY_SIZES)
    assert not failed.passed
    assert failed.report.verdict.tone == "fail"


@verifies("SHP-20")
def test_check_tpr_bound_is_inconclusive_unless_control_exceeds_bound(completed_study):
    audits = completed_study.results.audits
    private_audit, broken = audits["dpxfin MLP"], audits[checks.OVERFITTED].ceilings
    weak, strong = (
        checks.check_tpr_bound("dpxfin MLP", "rows", replace(private_audit, twin=bounds))
        for bounds in (private_audit.ceilings, broken)
    )
    assert (weak.verdict, strong.verdict) == ("inconclusive", "pass")
    assert "too weak to tell" in weak.finding and "too weak" not in strong.finding
    assert "too weak to tell" in repr(completed_study.report.findings)


@verifies("SHP-20")
@pytest.mark.parametrize("model", PRIVATE_MODELS.values())
def test_control_draws_no_training_noise(model, monkeypatch):
    condition = create_condition(300)
    train = condition.split[0]
    control, private = (
        condition.create_private_trainer(model, noiseless=True)(train),
        condition.create_private_trainer(model)(train),
    )
    assert np.abs(control - private).max() > 0.01
    for method in ("add_grid_noise", "add_gaussian_noise"):
        monkeypatch.setattr(mechanisms.NoiseStream, method, lambda *_, **__: pytest.fail("the control drew noise"))
    assert np.array_equal(condition.create_private_trainer(model, noiseless=True)(train), control)


def test_report_has_card_and_labels_accuracy_below_chance(completed_study):
    sections = {section.title: section for section in completed_study.report.sections}
    assert "ε = 1.2" in repr(sections["Privacy card"]) and "“" not in repr(completed_study.report.findings)
    rows = sections["Comparison with the paper"].blocks[1].rows
    assert all((row[-1] == "below chance") == (getattr(row[-2], "value", row[-2]) < 0.5) for row in rows)


def replace_measurements(completed_study, **changes):
    names = FedShapMeasurements.__dataclass_fields__
    return FedShapMeasurements(**{name: getattr(completed_study.results, name) for name in names} | changes)


def test_claim_verdicts_follow_measurements(completed_study):
    def evaluate_verdicts(**changes):
        draws = replace(completed_study.results.draws, **changes)
        return {
            claim.name: claim.verdict
            for claim in claims.evaluate_claims(replace_measurements(completed_study, draws=draws))
        }

    assert (
        evaluate_verdicts()["nominal-epsilon"]
        == evaluate_verdicts()["no-accounting"]
        == evaluate_verdicts()["only-post-hoc"]
        == "did not hold"
    )
    intervals = Estimate(0.5, 0.49, 0.51), Estimate(0.5, 0.4, 0.6), Estimate(0.7, 0.6, 0.8)
    for name, field in (("attack-at-chance", "attack_accuracy"), ("leaf-noise-collapses", "leaf_noise_auprc")):
        assert [evaluate_verdicts(**{field: interval})[name] for interval in intervals] == [
            "held",
            "inconclusive",
            "did not hold",
        ]


def test_metric_tables_state_true_epsilon(completed_study):
    tables = [
        block
        for section in completed_study.report.sections
        for block in section.blocks
        if isinstance(block, TableBlock)
    ]
    metric_tables = [table for table in tables if table.columns[0] not in ("Verdict", "Bank")]
    assert len(metric_tables) == 7
    assert all(row[table.columns.index("True ε")] for table in metric_tables for row in table.rows)
    architectures = json.loads(to_json(completed_study.results))["comparisons"]["As printed"]["architectures"]
    assert [result["epsilon"] for result in architectures.values()][:4] == [
        None,
        None,
        pytest.approx(2.4 * 6**0.5),
        None,
    ]


def test_resume_recomputes_no_step(completed_study, context, forbid_recomputation):
    forbid_recomputation()
    assert to_json(run(context, TINY_SIZES).results) == to_json(completed_study.results)


@verifies("SHP-3")
def test_calibrated_baseline_is_in_range_and_overfits(completed_study):
    calibration = completed_study.results.calibration
    assert len(calibration.parameters) == 7
    assert 2 <= calibration.parameters["max_depth"] <= 8
    assert calibration.train_auc > calibration.test_auc > 0.8
    assert [len(folds) for folds in completed_study.results.folds.values()] == [5, 5, 15]


@verifies("SHP-1")
def test_split_and_partition_match_paper_sizes():
    condition = create_condition(10_000)
    condition = replace(condition, table=replace(condition.table, labels=np.arange(10_000) < 5_000))
    train, test = condition.split
    assert sorted([*train, *test]) == list(range(10_000))
    assert [len(shard) for shard in condition.partition_by_bank(train)] == [2_667, 2_667, 2_666]
    assert np.array_equal(np.isin(condition.attacked_indices, train), condition.is_member)
    for skewed, prevalences in ((False, [0.5] * 3), (True, [1 / 7, 0.5, 6 / 7])):
        banks = replace(condition, skewed=skewed).partition_by_bank(train)
        assert [condition.labels[shard].mean() for shard in banks] == pytest.approx(prevalences, abs=0.001)


def test_open_data_simulates_ieee_cis_prevalence_by_default():
    samples = sample.draw_samples(*sample.open_data(StudyContext(), 150), 150, np.random.default_rng(0))
    assert samples.positives / samples.rows == pytest.approx(0.035, abs=0.001)
    assert len(samples.balanced) == 300


@verifies("SHP-7")
def test_audit_refutes_nominal_epsilon_but_not_sound_scale():
    """The sound scale is wrongly refuted with a chance far below 5%, since the audit is not tight."""
    rng = np.random.default_rng(0)
    assert 3 < noise.audit_vector_epsilon(40, rng, trial_count=10_000) < 15.18
    assert noise.audit_vector_epsilon(40, rng, trial_count=10_000, epsilon=1.2 * 1.2 / 15.18) < 1.2


@verifies("SHP-8", "SHP-16")
def test_leaf_noise_destroys_leaves_but_leaks_thresholds():
    condition = create_condition(600)
    assert abs(np.corrcoef(condition.sample_noised_leaves(0), condition.federated_forest.leaves)[0, 1]) < 0.15
    noised = condition.federated_forest.replace_leaves(condition.sample_noised_leaves(0))
    for feature, values in enumerate(condition.rows[condition.split[0]].T):
        assert np.isin(noised.list_thresholds(feature), values).all()
    flagged = compute_threshold_scores(condition, noised) > 0
    assert flagged[condition.is_member].mean() > 0.1
    assert not flagged[~condition.is_member].any()


@verifies("SHP-14")
def test_paper_attack_sample_is_underpowered():
    assert claims.compute_accuracy_p_value(0.5158, 0.4975, 1_200) == pytest.approx(0.37, abs=0.005)
    assert claims.compute_accuracy_p_value(0.6167, 0.4975, 1_200) < 1e-6
    shift = 0.0158 / np.sqrt(0.25 / 1_200)
    assert stats.norm.sf(1.96 - shift) + stats.norm.sf(1.96 + shift) == pytest.approx(0.19, abs=0.006)


@verifies("SHP-14")
def test_shared_noise_matrix_lowers_attack_accuracy_below_chance():
    rng = np.random.default_rng(0)
    halves = rng.normal(size=(2, 500, 40))
    shared = np.concatenate([reference.clip_and_noise(half, np.random.default_rng(1)) for half in halves])
    assert membership.explanation_attack(shared, np.arange(1_000) < 500, rng).accuracy.covers(0.2)


@verifies("SHP-15")
def test_release_cohort_mean_preserves_ranking_at_true_epsilon():
    rng = np.random.default_rng(0)
    exact = rng.normal(size=(2_000, 40)) * 0.9 ** np.arange(40)
    draws = np.array([noise.release_cohort_mean(exact, rng) for _ in range(40)])
    assert reference.compute_spearman(reference.compute_global_importance(exact), draws).mean() > 0.99
    mu = np.sqrt(2) * 0.8 / 2_000 / np.sqrt(draws.var(axis=0, ddof=1).mean())
    assert gaussian_epsilon(mu=mu, delta=1e-8) == pytest.approx(1.2, rel=0.08)  # four standard errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": open_source(generate_frame(60))}, "at least 150 rows of each class"),
        ({"data": open_source(generate_frame(400).assign(x1=1, x2=1, x3=1, x4=1, x5=1))}, "fewer than two columns"),
        ({"data": open_source(generate_frame(60)), "companion": "identity.csv"}, "Omit --companion"),
        ({"seeds": 1}, "noise draws"),
    ],
)
def test_run_rejects_invalid_inputs(options, message):
    with pytest.raises(ValueError, match=message):
        run(StudyContext(data_settings=DATA_SETTINGS, **options))
