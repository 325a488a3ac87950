"""The parameters and trials of the R prototype study."""

from dataclasses import dataclass
from itertools import product
from typing import Literal, get_args

# These are not `type` statements, because `get_args` enumerates their values.
Mechanism = Literal["laplace", "gaussian"]
Accountant = Literal["basic", "RDP", "zCDP"]
AggregationRule = Literal["mean", "median", "trimmed mean"]
Fault = Literal["none", "dropped", "faulty", "dropped and faulty"]

# The article's parameters.
FEATURES = ("account age", "payments per day", "cross-border fraction", "night fraction", "counterparty concentration")
BANK_SIZES = (200, 350, 280)
PREVALENCE = 0.1
CLIP_NORM = 1.0
BUDGET = 3.0
ROUND_EPSILON = 0.8  # the snippets' budget for one round

# The study's parameters.
DELTA = 1e-5
MIN_ACCOUNTS, MAX_ACCOUNTS = 30, 100_000
TEST_ACCOUNT_COUNT = 5_000
ALERT_BUDGET = 0.1
FAULT_FACTOR = -10.0
TOTAL_STEP_SIZE = 10.0  # the learning rate times the number of rounds
TRIM_FRACTION = 0.34  # just over 1/3, so that one of three banks is trimmed from each end
ROUND_COUNTS = (10, 30, 100)
_BUDGETS = (0.3, 1.0, BUDGET, 10.0)


@dataclass(frozen=True)
class TrialSettings:
    """The configuration of one federation. Field names are keys of results.json.

    Attributes:
        mechanism: The noise distribution.
        accountant: The accountant that calibrates the noise to `budget`.
        budget: The total ε, or None for no noise.
        rounds: Number of rounds.
        rule: The server's aggregator.
        fault: Which banks are absent or faulty.
    """

    mechanism: Mechanism = "gaussian"
    accountant: Accountant = "RDP"
    budget: float | None = BUDGET
    rounds: int = 30
    rule: AggregationRule = "mean"
    fault: Fault = "none"

    @property
    def step_id(self) -> str:
        """The key under which an interrupted study stored this trial's result."""
        return f"Trial({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


NOISELESS_TRIAL = TrialSettings(budget=None)
ACCOUNTANT_TRIALS = [
    TrialSettings(mechanism, accountant, rounds=rounds)
    for rounds, mechanism, accountant in product(ROUND_COUNTS, get_args(Mechanism), get_args(Accountant))
]
BUDGET_TRIALS = [
    TrialSettings(mechanism, budget=budget) for mechanism, budget in product(get_args(Mechanism), _BUDGETS)
]
AGGREGATION_TRIALS = [
    TrialSettings(rule=rule, fault=fault) for fault, rule in product(get_args(Fault), get_args(AggregationRule))
]


def compute_bank_sizes(account_count: int | None) -> tuple[int, ...]:
    """Divide accounts among the three banks in the article's proportions.

    Args:
        account_count: The total number of accounts, or None for the article's 830.

    Returns:
        Each bank's number of accounts.

    Raises:
        ValueError: If `account_count` is outside [`MIN_ACCOUNTS`, `MAX_ACCOUNTS`].
    """
    if account_count is None:
        return BANK_SIZES
    if not MIN_ACCOUNTS <= account_count <= MAX_ACCOUNTS:
        raise ValueError(
            f"--rows is the total number of accounts in this study and must be in [{MIN_ACCOUNTS}, {MAX_ACCOUNTS:,}], "
            f"got {account_count:,}. Omit it to use {sum(BANK_SIZES)}."
        )
    return tuple(round(account_count * size / sum(BANK_SIZES)) for size in BANK_SIZES)
