import pytest

from dpxfin.spec import verifies
from dpxfin.validation.checks import lockstep
from dpxfin.validation.checks.reference_runs import MODELS


@verifies("VAL-1")
@pytest.mark.parametrize("model", MODELS)
def test_float64_training_matches_reference(model):
    check = lockstep.check_lockstep(model, "float64", "cpu")
    assert check.verdict == "pass"
    assert check.figures["largest"] < 1e-9
