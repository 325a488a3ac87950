from dataclasses import replace

import pytest

from dpxfin.spec import verifies
from dpxfin.validation.checks import replay_cases
from dpxfin.validation.checks.defects import DEFECTS
from dpxfin.validation.checks.replay import replay_check, run_default_pipeline
from dpxfin.validation.checks.replay_taps import tap_noise_source

TAPS = [tap_noise_source]


@pytest.fixture(scope="module")
def neighbours():
    return replay_cases.create_table_neighbours("gradients", "cpu")


@verifies("VAL-8")
def test_replay_detects_unit_above_declared_sensitivity(neighbours):
    assert replay_check(replace(neighbours, added=neighbours.added * 12), TAPS).verdict == "fail"


@verifies("VAL-8")
def test_replay_detects_exact_count_in_release(neighbours):
    def release_row_count(banks, settings):
        return [*run_default_pipeline(banks, settings), b"%d" % sum(map(len, banks.values()))]

    assert "the releases differ" in replay_check(replace(neighbours, pipeline=release_row_count), TAPS).finding


@verifies("VAL-8")
def test_replay_detects_untapped_noise_step(neighbours):
    assert replay_check(neighbours, []).verdict == "fail"


@verifies("VAL-8")
def test_replay_is_inconclusive_for_equal_files(neighbours):
    assert replay_check(replace(neighbours, added=""), TAPS).verdict == "inconclusive"


@verifies("VAL-8")
def test_replay_detects_fitted_scaler_with_update_noise():
    neighbours = replay_cases.create_amlworld_neighbours("update", "cpu")
    assert replay_check(neighbours, TAPS).verdict == "pass"
    with next(defect for defect in DEFECTS if defect.name == "fitted-scaler").plant():
        assert replay_check(neighbours, TAPS).verdict == "fail"
