import dataclasses

import pytest

from dpxfin import accounting
from dpxfin.accounting import DiscreteGaussian, PoissonGaussian
from dpxfin.spec import load_formulas
from dpxfin.validation.checks import accountants
from dpxfin.validation.checks.accountants import check_accountants

PLAN = [
    PoissonGaussian(sample_rate=0.2, noise_multiplier=15.0, count=200),
    DiscreteGaussian(noise_multiplier=200.0, count=40),
]


@pytest.fixture
def one_standard_plan(monkeypatch):
    name = "Gaussian, 10 releases"
    monkeypatch.setattr(accountants, "STANDARD_PLANS", {name: accountants.STANDARD_PLANS[name]})


def test_accountants_agree_with_other_libraries():
    checks, rows = check_accountants(PLAN, delta=1e-8)
    assert [check.verdict for check in checks] == ["pass"] * 4, [check.finding for check in checks]
    assert all(formula in load_formulas() for check in checks for formula in check.formulas)
    assert rows[-1].dp_accounting_pld == pytest.approx(rows[-1].ours, rel=1e-3)
    assert rows[-1].opacus_prv is None  # Opacus has no discrete Gaussian


def test_checks_reject_epsilon_understated_by_five_percent(monkeypatch, one_standard_plan):
    epsilon_of, rdp_epsilon = accounting.epsilon_of, accounting.rdp_epsilon

    def understate_epsilon(events, *, delta):
        bound = epsilon_of(events, delta=delta)
        return dataclasses.replace(bound, epsilon=0.95 * bound.epsilon)

    monkeypatch.setattr(accounting, "epsilon_of", understate_epsilon)
    monkeypatch.setattr(accounting, "rdp_epsilon", lambda *args, **options: 0.95 * rdp_epsilon(*args, **options))
    assert [check.verdict for check in check_accountants([], delta=1e-8)[0]] == ["fail"] * 4


def test_comparison_skips_other_libraries_for_huge_plan():
    row = accountants.compare_accountants(
        "huge", [PoissonGaussian(sample_rate=0.5, noise_multiplier=0.01, count=10**12)], 1e-8
    )
    assert row.dp_accounting_pld is row.opacus_prv is None
