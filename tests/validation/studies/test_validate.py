"""The study's assembly and its report, on one cheap probe. The checks themselves are tested beside them."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from dpxfin.datasets.readers.sources import open_source
from dpxfin.datasets.settings import DataSettings
from dpxfin.spec import verifies
from dpxfin.validation.checks import suite
from dpxfin.validation.checks.defects import DEFECTS
from dpxfin.validation.checks.result import Check
from dpxfin.validation.checks.toy_tables import generate_table
from dpxfin.validation.reporting import render, to_json
from dpxfin.validation.statistics import auprc
from dpxfin.validation.studies import validate
from dpxfin.validation.studies.context import StudyContext
from dpxfin.validation.studies.validate import experiment, utility_curve
from dpxfin.validation.studies.validate.settings import FULL_SCALE

REPUTATION_PROBE = next(probe for probe in suite.probes("cpu") if probe.name == "server.reputation")
SWAPPED_TIERS = next(defect for defect in DEFECTS if defect.name == "swapped-tiers")


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    rng = np.random.default_rng(0)
    amounts = rng.normal(size=6000)
    frame = pd.DataFrame({"<script>": amounts, "bank": rng.choice(["north", "south"], 6000)})
    frame["label"] = (rng.logistic(size=6000) < 3 * amounts - 2).astype(int)
    settings, checkpoint_directory = (
        DataSettings(label="label", bank="bank", bank_names=("north", "south")),
        tmp_path_factory.mktemp("checkpoint_directory"),
    )
    return StudyContext(
        data=open_source(frame),
        data_settings=settings,
        quick=True,
        device="cpu",
        checkpoint_directory=checkpoint_directory,
    )


@pytest.fixture
def run_study(context, monkeypatch):
    def run_validate(*extra_probes, defects=(SWAPPED_TIERS,)):
        monkeypatch.setattr(suite, "probes", lambda device, quick: [REPUTATION_PROBE, *extra_probes])
        monkeypatch.setattr(experiment, "DEFECTS", defects)
        monkeypatch.setattr(validate, "check_accountants", lambda events, delta: ([], []))
        return validate.run(context)

    return run_validate


def test_report_is_offline_resolves_links_and_escapes_names(run_study, parse_page):
    result = run_study()
    page = parse_page(render(result.report))
    assert result.passed and json.loads(to_json(result.results))["passed"]
    assert not page.external and "script" not in page.tags and "<script>" in page.text
    assert {address[1:] for address in page.addresses} <= set(page.ids)
    assert "Computed from raw rows" in result.report.banner


@pytest.mark.parametrize("verdict", ["fail", "inconclusive"])
def test_unpassed_check_fails_study_and_is_listed_first(run_study, verdict):
    result = run_study(suite.Probe(verdict, lambda _: Check("conduct.extra", "Extra", verdict, "", "")))
    assert not result.passed and result.report.verdict.tone == "fail"
    assert result.report.sections[0].anchor == "not-passed"


def test_undetected_defect_fails_study(run_study):
    assert not run_study(defects=[replace(SWAPPED_TIERS, name="lost", check="no.such.check")]).passed


def test_probe_exception_fails_study(run_study):
    result = run_study(suite.Probe("lockstep.mlp.float32", lambda _: 1 / 0))
    assert not result.passed
    assert "ZeroDivisionError" in result.results.checks[-1].finding


@verifies("VAL-14")
def test_curve_covers_each_method_and_bank_above_auc_threshold(run_study):
    curve = run_study().results.curve
    assert curve.banks == ("north", "south")
    assert len(curve.points) == (3 + 2 * len(curve.epsilons)) * 3
    assert all(point.runs == 3 and 0.8 < point.auc.value < point.auc.high for point in curve.points)


@verifies("VAL-14")
def test_subsampling_bounds_table_size_and_weights_preserve_auprc(monkeypatch):
    rng = np.random.default_rng(0)
    table = generate_table(rng, 100_000, 2)
    assert utility_curve.subsample_table(table, 0, FULL_SCALE) is table
    scale = replace(FULL_SCALE, max_cell_count=20_000)
    assert len(utility_curve.subsample_table(table, 0, scale)) == pytest.approx(10_000, rel=0.05)

    monkeypatch.setattr(utility_curve, "MAX_TEST_ROW_COUNT", 10_000)
    indices, weights = utility_curve.sample_test_rows(table.labels, rng)
    scores = table.values[:, 0]
    expected, unweighted = auprc(scores, table.labels), auprc(scores[indices], table.labels[indices])
    assert auprc(scores[indices], table.labels[indices], weights=weights) == pytest.approx(expected, abs=0.02)
    assert unweighted > expected + 0.05
