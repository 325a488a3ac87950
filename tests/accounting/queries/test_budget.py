import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from filelock import FileLock

from dpxfin.accounting import BudgetExceeded, Gaussian, LedgerDamagedError, LedgerError, Pure
from dpxfin.accounting.queries import Count, PrivacyBudget
from dpxfin.spec import verifies

STEP = [Pure(epsilon=0.1)]


@verifies("QRY-5")
def test_copies_share_the_ledger_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    budget = PrivacyBudget("ledgers/table.jsonl", epsilon=0.3)
    monkeypatch.chdir(tmp_path.parent)
    for duplicate in (budget, copy.deepcopy(budget), pickle.loads(pickle.dumps(budget))):
        duplicate.charge_events(STEP, delta=0)
    with pytest.raises(BudgetExceeded):
        budget.charge_events(STEP, delta=0)
    assert budget.read_total() == (3, pytest.approx(0.3), 0)


@verifies("QRY-5")
def test_concurrent_spending_admits_exactly_the_limit(budget):
    def try_spend(_):
        try:
            return bool(replace(budget, epsilon=0.5).charge_events(STEP, delta=0))
        except BudgetExceeded:
            return False

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(try_spend, range(12))) == budget.read_total().run_count == 5


def test_truncated_ledger_does_not_return_budget(budget):
    budget.charge_events(STEP, delta=0)
    budget.path.write_text("")
    with pytest.raises(LedgerDamagedError):
        budget.charge_events(STEP, delta=0)


def test_busy_ledger_times_out(budget):
    with FileLock(f"{budget.path}.lock"), ThreadPoolExecutor(1) as pool, pytest.raises(LedgerError, match="timeout"):
        pool.submit(replace(budget, timeout=0.01).charge_events, STEP, delta=0).result()


def test_ledger_holds_one_unit(budget):
    budget.charge_events(STEP, delta=0)
    with pytest.raises(LedgerError, match="one row, but unit is 'customer'"):
        replace(budget, unit="customer").charge_events(STEP, delta=0)


def test_invalid_arguments_are_rejected(budget, tmp_path):
    for call, message in (
        (lambda: budget.charge_events([Gaussian(noise_multiplier=1)], delta=0), "delta"),
        (lambda: budget.charge_events([], delta=0), "at least one"),
        (lambda: PrivacyBudget(tmp_path, epsilon=1), "ledger file"),
        (lambda: PrivacyBudget(None, epsilon=1), "ledger file"),
        (lambda: replace(budget, unit=""), "unit"),
        (lambda: Count(epsilon=1).release([True], budget=None), "PrivacyBudget"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
