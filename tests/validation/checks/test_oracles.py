from dpxfin.spec import verifies
from dpxfin.validation.checks import oracles
from dpxfin.validation.checks.recording import wrap_attribute


@verifies("VAL-3")
def test_statsmodels_check_detects_clipped_gradients():
    assert oracles.check_against_statsmodels("cpu").verdict == "pass"
    with wrap_attribute(
        oracles, "dpsgd", lambda original, banks, **options: original(banks, **{**options, "clip_norm": 1.0})
    ):
        assert oracles.check_against_statsmodels("cpu").verdict == "fail"
