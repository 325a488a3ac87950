import pytest

from dpxfin.accounting.queries import PrivacyBudget


@pytest.fixture
def budget(tmp_path):
    """A budget that is large enough for releases with almost no noise."""
    return PrivacyBudget(tmp_path / "table.jsonl", epsilon=1e12, delta=0.5)
