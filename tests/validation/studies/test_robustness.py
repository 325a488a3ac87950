import numpy as np
import pytest

from dpxfin.datasets.builtin import create_simulated_source
from dpxfin.datasets.table import read_table
from dpxfin.federation.settings import TrainingSettings
from dpxfin.validation.attacks.byzantine import ADAPTIVE, CLEAN, STANDARD, ZEROS
from dpxfin.validation.reporting import render
from dpxfin.validation.studies import robustness
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.robustness import claims, experiment, settings

SETTINGS = TrainingSettings(method="dp-fedavg", banks=10, partition="iid", rounds=5, seed=0, noise_multiplier=3)


@pytest.fixture(scope="module")
def table():
    return read_table(create_simulated_source(10_000, prevalence=0.2))


@pytest.fixture(scope="module")
def clean(table):
    return robustness.trial(table, SETTINGS, CLEAN)


@pytest.mark.parametrize("scenario", STANDARD + ADAPTIVE, ids=lambda scenario: scenario.name)
def test_scenario_changes_undefended_mean(table, clean, scenario):
    assert abs(robustness.trial(table, SETTINGS, scenario).auc - clean.auc) > 1e-4


def test_scaled_flips_reverse_mean_but_not_robust_aggregator(table, clean):
    defended = SETTINGS.model_copy(update={"method": "dpxfin-robust", "noise_multiplier": 15})
    assert robustness.trial(table, SETTINGS, STANDARD[0]).auc < 0.5
    assert robustness.trial(table, defended, STANDARD[0]).auc > clean.auc - 0.05


def test_study_reports_targets_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "STANDARD", (ZEROS,))
    monkeypatch.setattr(settings, "FALSE_STATISTICS", settings.FALSE_STATISTICS[:1])
    context = StudyContext(quick=True, rows=5_000, seeds=1, checkpoint_directory=tmp_path)
    first = robustness.run(context)
    weights = {cell.method: cell.weight for cell in first.results.cells if cell.scenario == ZEROS.name}
    assert weights["dpxfin-robust"].value == 0
    assert weights["dpxfin"].value > 0.5
    assert weights["median"] is None
    page = render(first.report)
    assert "at most 10% of the weight" in page and "Privacy card" in page
    assert "Computed from raw rows" in first.report.banner

    assert "huge positive count: AUC within 0.01" in page

    monkeypatch.setattr(experiment, "trial", lambda *_: pytest.fail("a stored trial ran again"))
    assert robustness.run(context).results == first.results


def test_intervals_stay_between_0_and_1():
    trials = {
        ("IID", "clean", "dpxfin-robust"): [
            experiment.RobustnessTrial(fraction, fraction, 1.0) for fraction in (0.1, 0.9)
        ]
    }
    (cell,) = claims.summarize_trials(trials)
    assert (cell.auc.low, cell.auc.high, cell.weight.low, cell.weight.high) == (0, 1, 0, 1)


def test_loss_above_limit_misses_target():
    trials = {
        ("IID", scenario, "dpxfin-robust"): [experiment.RobustnessTrial(auc, np.nan, 1.0)] * 2
        for scenario, auc in [("clean", 0.9), ("mild", 0.895), ("harsh", 0.88)]
    }
    assert [target.met for target in claims.evaluate_targets(claims.summarize_trials(trials))] == [True, False]
