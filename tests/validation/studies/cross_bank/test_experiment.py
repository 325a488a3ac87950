import json
from collections import Counter
from dataclasses import replace

import pytest
import xgboost
from torch.optim.optimizer import register_optimizer_step_post_hook

from dpxfin.datasets.simulator import simulate
from dpxfin.validation.reporting import render, to_json
from dpxfin.validation.statistics import auprc, minority_f1
from dpxfin.validation.studies import cross_bank
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.cross_bank import experiment
from dpxfin.validation.studies.cross_bank.arms import ArmRunner
from dpxfin.validation.studies.cross_bank.outcomes import ArmOutcome
from dpxfin.validation.studies.cross_bank.settings import QUICK


@pytest.fixture
def training_calls(monkeypatch):
    """Count training inside PyTorch and XGBoost, so that the counts do not depend on where the study calls them."""
    calls = Counter()

    def count_update(*arguments, update=xgboost.Booster.update, **options):
        calls["xgboost"] += 1
        return update(*arguments, **options)

    monkeypatch.setattr(xgboost.Booster, "update", count_update)
    with register_optimizer_step_post_hook(lambda *_: calls.update(["torch"])):
        yield calls


def test_study_reports_every_part_and_resumes_without_training(tmp_path, training_calls):
    simulate(1_500, seed=0, prevalence=0.05).write_patterns(tmp_path / "patterns.txt")
    context = StudyContext(
        rows=1_500, seeds=1, companion=tmp_path / "patterns.txt", checkpoint_directory=tmp_path / "scratch"
    )
    settings = QUICK.settings.model_copy(update={"rounds": 1})
    sizes = {"examples": 100, "steps": 1, "trees": 2, "contributions": (0.5,), "state_noises": (0.125,)}
    plan = replace(QUICK, settings=settings, tuned=settings, backbones=("gin",), silos=(2, 3), **sizes)
    result = cross_bank.run(context, plan)
    results, page = json.loads(to_json(result.results)), render(result.report)
    assert result.passed
    assert results["guarantee"] is False
    assert len(results["arms"]) == 1 + 2 * 5 + 2 * 3
    assert {claim["verdict"] for claim in results["findings"]["by_f1"]} == {"inconclusive"}  # one seed
    assert all(text in page for text in ("Test positives", "195.4", "69.5", "one payment added", "mean margin"))
    assert training_calls.keys() == {"torch", "xgboost"}

    training_calls.clear()
    assert to_json(cross_bank.run(context, plan).results) == to_json(result.results)
    assert not training_calls


def test_only_tuned_model_is_selected_by_auprc(monkeypatch):
    metrics_by_width = {}

    def record_metric(_, settings, metric):
        metrics_by_width[settings.width] = metric
        return ArmOutcome(0.5, 0.5)

    monkeypatch.setattr(ArmRunner, "_evaluate_graph_model", record_metric)
    monkeypatch.setattr(ArmRunner, "run_tree_arms", lambda _: [])
    monkeypatch.setattr(experiment, "run_controlled_study", lambda *_: None)
    experiment.run_experiment(StudyContext(rows=1_500), replace(QUICK, silos=(2, 3)))
    assert metrics_by_width == {QUICK.settings.width: minority_f1, QUICK.tuned.width: auprc}
