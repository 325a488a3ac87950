from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.readers.sources import DataError, open_source
from dpxfin.datasets.settings import DataSettings
from dpxfin.datasets.table import read_table
from dpxfin.spec import verifies
from dpxfin.validation.attacks import tableak
from dpxfin.validation.reporting import render
from dpxfin.validation.statistics import mean_interval
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.tableak import experiment, run
from dpxfin.validation.studies.tableak.claims import evaluate_claims
from dpxfin.validation.studies.tableak.results import DefenceResult, ReconstructionAccuracy
from dpxfin.validation.studies.tableak.settings import MAX_CATEGORIES, NO_NOISE, QUICK_SCALE, TIER_NOISE_FACTORS


def create_frame(row_count):
    rng = np.random.default_rng(0)
    columns = {f"kind {n}": rng.choice(list("abcdefgh"), row_count) for n in range(3)}
    return pd.DataFrame(
        columns | {"size": rng.normal(size=row_count), "year": 2022, "bad": rng.integers(2, size=row_count)}
    )


def load_frame_target(data):
    source = open_source(data)
    return experiment.load_target(source, read_table(source, DataSettings(label="bad")), batch_size=64)


@verifies("TAB-10")
def test_compute_noisy_update_adds_noise_of_one_dpsgd_step():
    rng = np.random.default_rng(1)
    victim = replace(tableak.Victim.untrained(5, rng), clip_norm=2.0, learning_rate=0.1)
    inputs, labels = rng.normal(size=(8, 5)), np.arange(8) < 3
    noise = experiment.compute_noisy_update(victim, inputs, labels, 3.0, rng) - victim.update(inputs, labels)
    assert noise.std() == pytest.approx(
        0.1 * 3 * 2 / 8, rel=0.04
    )  # six standard errors; a missing factor changes it by at least 50%


def test_load_target_selects_table_1_columns_for_amlworld():
    source = create_simulated_source(2_000, prevalence=0.05)
    target = experiment.load_target(source, read_table(source), batch_size=64)
    assert target.rows.shape == (2_000, 11)
    assert target.layout.categorical.sum() == 3


def test_load_target_imputes_missing_values_and_merges_rare_categories():
    data = create_frame(400).assign(name=[f"n{n}x" for n in range(400)])
    data.loc[0, "size"] = np.nan
    target = load_frame_target(data)
    assert target.rows[0, target.column_names.index("size")] == pytest.approx(data["size"].median())
    assert len(target.layout.columns[target.column_names.index("name")].levels) == MAX_CATEGORIES + 1


def test_load_target_rejects_fewer_rows_than_two_batches():
    with pytest.raises(DataError, match="128 or more"):
        load_frame_target(create_frame(100))


def test_run_detects_leak_only_without_noise_and_resumes(tmp_path, forbid_recomputation):
    scale, source = replace(QUICK_SCALE, batch_size=8), open_source(create_frame(300))
    context = StudyContext(data=source, seeds=1, checkpoint_directory=tmp_path, data_settings=DataSettings(label="bad"))
    first_result = run(context, scale)
    noiseless, *_, default = first_result.results.findings
    assert noiseless.epsilon is None
    assert noiseless.lift.value > 0.25 > default.lift.value
    assert 0 < default.epsilon < 1
    assert first_result.results.constant_columns == ["year"]
    assert [claim.verdict for claim in first_result.results.claims] == ["inconclusive"] * 2  # one batch
    page = render(first_result.report)
    assert all(text in page for text in ("no guarantee", "Random guess", "Constant guess", "Privacy card", "Verdict"))

    forbid_recomputation()
    assert run(context, scale).results == first_result.results


@pytest.mark.parametrize(
    ("noiseless_accuracy", "tier_accuracies", "expected_verdicts"),
    [
        (0.9, (0.7, 0.6, 0.5), ["held", "held"]),
        (0.8, (0.9, 0.6, 0.5), ["held", "did not hold"]),
        (0.4, (0.3, 0.2, 0.1), ["did not hold", "held"]),
    ],
)
def test_evaluate_claims_follows_accuracies(noiseless_accuracy, tier_accuracies, expected_verdicts):
    rng, baseline_accuracy = np.random.default_rng(0), 0.5

    def create_result(name, mean):
        batches = rng.normal(mean, 0.001, size=5)
        accuracy = ReconstructionAccuracy(name, mean_interval(batches), batches.tolist(), [], [], 0.0)
        return DefenceResult(accuracy, 0.0, None, mean_interval(batches - baseline_accuracy), [], 0.0, 0.0)

    results = [create_result(NO_NOISE, noiseless_accuracy), *map(create_result, TIER_NOISE_FACTORS, tier_accuracies)]
    assert [claim.verdict for claim in evaluate_claims(results)] == expected_verdicts
