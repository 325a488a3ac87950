import numpy as np
import pytest
from scipy import signal, stats

from dpxfin import mechanisms
from dpxfin.spec import load_formulas, verifies
from dpxfin.validation.checks.samplers import Sampler, check_distribution, check_samplers

FALSE_ALARM_RATE = 1e-6


@pytest.fixture
def rng():
    return mechanisms.keyed_generator(mechanisms.new_key(seed=0))


def check_normal_sampler(draw, rng, false_alarm_rate=FALSE_ALARM_RATE, **options):
    sampler = Sampler("normal", "Normal", draw, lambda factor: stats.norm(scale=factor))
    checks = check_distribution(sampler, rng, false_alarm_rate=false_alarm_rate, **options)
    return {check.name.removeprefix("normal."): check for check in checks}


def list_failures(checks):
    return {name for name, check in checks.items() if check.verdict == "fail"}


@verifies("AUD-5", "AUD-6", "MEC-3", "MEC-5", "MEC-6", "MEC-8", "MEC-9")
def test_samplers_pass_at_stated_false_alarm_rate(rng):
    checks = check_samplers(rng, false_alarm_rate=FALSE_ALARM_RATE)
    assert {check.verdict for check in checks} == {"pass"}
    assert len({check.name for check in checks}) == 18
    assert sum(check.false_alarm_rate for check in checks) == pytest.approx(FALSE_ALARM_RATE)
    assert {formula for check in checks for formula in check.formulas} <= load_formulas().keys()


@verifies("AUD-5")
@pytest.mark.parametrize("factor", [0.95, 1.05])
def test_checks_reject_five_percent_scale_error_in_each_sampler(factor, monkeypatch, rng):
    def patch_mechanism(name, wrapper):
        original = getattr(mechanisms, name)
        monkeypatch.setattr(mechanisms, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    patch_mechanism("discrete_laplace", lambda original, scale, *rest: original(factor * scale, *rest))
    patch_mechanism("discrete_gaussian", lambda original, scale, *rest: original(factor * scale, *rest))
    patch_mechanism("poisson_batches", lambda original, count, rate, *rest: original(count, factor * rate, *rest))
    patch_mechanism(
        "laplace_mechanism", lambda original, values, **kwargs: values + factor * original(0 * values, **kwargs)
    )
    patch_mechanism(
        "gaussian_mechanism", lambda original, values, **kwargs: values + factor * original(0 * values, **kwargs)
    )
    checks = check_samplers(rng, false_alarm_rate=0.001)
    assert {check.verdict for check in checks if not check.name.endswith("independence")} == {"fail"}


@verifies("AUD-5")
def test_tail_check_detects_truncation(rng):
    assert list_failures(check_normal_sampler(lambda size: rng.standard_normal(size).clip(-3.5, 3.5), rng)) == {"tails"}


@verifies("AUD-5")
def test_fit_check_rejects_t_distribution_of_equal_variance(rng):
    assert "fit" in list_failures(
        check_normal_sampler(lambda size: stats.t.rvs(20, scale=0.9**0.5, size=size, random_state=0), rng)
    )


@verifies("AUD-6")
@pytest.mark.parametrize(
    ("fault", "location"),
    [("reseeded", "between"), ("overlap", "between"), ("repeat", "within"), ("drift", "within"), ("sizes", "within")],
)
def test_independence_check_locates_dependence(fault, location, rng):
    size = 2**16
    stream, starts = rng.standard_normal(2 * size), iter([0, size - 5000])
    draw = {
        "reseeded": lambda size: np.random.default_rng(0).standard_normal(size),
        "overlap": lambda size: stream[next(starts) :][:size],
        "repeat": lambda size: np.resize(rng.standard_normal(50_001), size),
        "drift": lambda size: signal.lfilter([0.99**0.5], [1, -0.1], rng.standard_normal(size)),
        "sizes": lambda size: rng.standard_normal(size // 2).repeat(2) * rng.choice([-1, 1], size),
    }[fault]
    check = check_normal_sampler(draw, rng, size=size)["independence"]
    assert check.verdict == "fail"
    assert [key for key in ("within", "between") if check.figures[key] > check.figures["limit"]] == [location]


@verifies("AUD-5", "AUD-6")
def test_false_alarm_rate_and_power_match_stated_values(rng):
    run_count, options = 40, {"false_alarm_rate": 0.1, "size": 2**12}
    alarm_count = sum(
        bool(list_failures(check_normal_sampler(rng.standard_normal, rng, **options))) for _ in range(run_count)
    )
    assert stats.binom.sf(alarm_count - 1, run_count, 0.1) > FALSE_ALARM_RATE
    fits = [
        check_normal_sampler(lambda size: rng.normal(0, 1.05, size), rng, **options)["fit"] for _ in range(run_count)
    ]
    assert (
        stats.binom.cdf(sum(fit.verdict == "fail" for fit in fits), run_count, fits[0].figures["power"])
        > FALSE_ALARM_RATE
    )


def test_checks_are_inconclusive_with_too_few_samples(rng):
    checks = check_normal_sampler(rng.standard_normal, rng, size=2**12)
    assert checks["fit"].verdict == checks["tails"].verdict == "inconclusive"


@pytest.mark.parametrize("draw", [np.zeros, lambda size: np.full(size, np.nan), lambda size: np.zeros(0)])
def test_noiseless_sampler_fails_all_checks(draw, rng):
    assert list_failures(check_normal_sampler(draw, rng, size=2**12)) == {"fit", "tails", "independence"}


@pytest.mark.parametrize("rate", [0, 1, np.nan])
def test_invalid_false_alarm_rate_is_rejected(rate, rng):
    with pytest.raises(ValueError, match="false_alarm_rate"):
        check_samplers(rng, false_alarm_rate=rate)
