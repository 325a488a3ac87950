"""The simulated banks and accounts, and the sampling of payers and payees."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dpxfin.datasets.simulator.profile import (
    BITCOIN,
    CURRENCIES,
    CURRENCY_FRACTIONS,
    HUB_BANK_NUMBER,
    ROW_COUNT,
    IntegerArray,
    sample_categorical,
)
from dpxfin.spec.arrays import Vector

# These exceed HI-Small's 515,088 accounts and 30,470 banks, because some never appear in a row.
_ACCOUNT_COUNT = 615_000
_BANK_COUNT = 52_000
_MIN_ACCOUNT_COUNT = 1_000  # covers every currency, and the 45 distinct accounts of the largest laundering attempt
_DUPLICATE_ID_COUNT = 10  # account ids that occur at two banks


@dataclass(frozen=True)
class AccountPopulation:
    """Customer accounts sorted by currency and bank, followed by the hub bank's account in each currency.

    Attributes:
        ids: Each account's id, as nine hexadecimal digits.
        bank_ids: Each bank's id, as text.
        banks: Each account's index into `bank_ids`.
        currencies: Each account's index into `CURRENCIES`.
        currency_offsets: The customers with currency c have indices in [currency_offsets[c], currency_offsets[c + 1]).
        cumulative_activity: The cumulative sum of the customers' activity weights, starting at 0.
    """

    ids: pa.Array
    bank_ids: pa.Array
    banks: IntegerArray
    currencies: IntegerArray
    currency_offsets: IntegerArray
    cumulative_activity: Vector

    @property
    def customer_count(self) -> int:
        """The number of customer accounts, which is also the index of the first hub account."""
        return int(self.currency_offsets[-1])

    def sample_uniformly(self, rng: np.random.Generator, count: int) -> IntegerArray:
        """Sample `count` customer indices uniformly, with replacement."""
        return rng.integers(self.customer_count, size=count)

    def sample_by_activity(self, rng: np.random.Generator, currencies: IntegerArray) -> IntegerArray:
        """Sample one customer index for each element of `currencies`, in proportion to activity in that currency."""
        starts, stops = self.currency_offsets[currencies], self.currency_offsets[currencies + 1]
        samples = rng.uniform(self.cumulative_activity[starts], self.cumulative_activity[stops])
        customers: IntegerArray = np.minimum(self.cumulative_activity.searchsorted(samples, side="right"), stops) - 1
        return customers

    def sample_payees(
        self, rng: np.random.Generator, payers: IntegerArray, foreign_fraction: float = 0.0
    ) -> IntegerArray:
        """Sample a payee other than the payer for each payment, in proportion to activity.

        Args:
            rng: The random generator.
            payers: Customer indices.
            foreign_fraction: The probability that the payee's currency is sampled instead of being the payer's.
                Bitcoin accounts transact only with Bitcoin accounts.

        Returns:
            Customer indices, with the shape of `payers`.
        """
        payer_currencies = self.currencies[payers]
        sampled_currencies = sample_categorical(rng, CURRENCY_FRACTIONS, len(payers))
        is_convertible = (payer_currencies != BITCOIN) & (sampled_currencies != BITCOIN)
        is_foreign = (rng.random(len(payers)) < foreign_fraction) & is_convertible
        payees = self.sample_by_activity(rng, np.where(is_foreign, sampled_currencies, payer_currencies))
        return np.where(payees == payers, self.get_next_customers(payees), payees)

    def get_next_customers(self, customers: IntegerArray) -> IntegerArray:
        """Return the cyclic successor of each of `customers` in its currency, which is usually at the same bank."""
        currencies = self.currencies[customers]
        starts, stops = self.currency_offsets[currencies], self.currency_offsets[currencies + 1]
        return np.where(customers + 1 < stops, customers + 1, starts)


def generate_accounts(rng: np.random.Generator, row_count: int) -> AccountPopulation:
    """Generate the accounts of a table. Customer ids are independent of activity, so they do not predict the label.

    Args:
        rng: The random generator.
        row_count: The table's number of rows, to which the number of accounts is proportional.

    Returns:
        About 1,000 customer accounts or more, and the hub's accounts.
    """
    scale = row_count / ROW_COUNT
    customer_counts = np.rint(max(_MIN_ACCOUNT_COUNT, _ACCOUNT_COUNT * scale) * CURRENCY_FRACTIONS).astype(np.int64)
    customer_count = int(customer_counts.sum())
    all_currencies = np.arange(len(CURRENCIES), dtype=np.uint8)
    currencies = np.concatenate([np.repeat(all_currencies, customer_counts), all_currencies])
    banks, bank_ids = _generate_banks(rng, customer_counts)

    id_gaps = rng.integers(1, 2 * max(42, 42 * _ACCOUNT_COUNT // customer_count), customer_count)
    ids = 0x800000000 + 16 * rng.permutation(id_gaps.cumsum())
    originals, duplicates = rng.choice(customer_count, (2, round(_DUPLICATE_ID_COUNT * scale)), replace=False)
    is_cross_bank = banks[originals] != banks[duplicates]
    ids[duplicates[is_cross_bank]] = ids[originals[is_cross_bank]]
    ids = np.concatenate([ids, 0x100428660 + 72 * all_currencies.astype(np.int64)]) + (currencies == BITCOIN)
    cumulative_activity = np.r_[0.0, rng.gamma(0.55, size=customer_count).cumsum()]
    currency_offsets = np.r_[0, customer_counts.cumsum()]
    return AccountPopulation(_format_ids(ids), bank_ids, banks, currencies, currency_offsets, cumulative_activity)


def _generate_banks(rng: np.random.Generator, customer_counts: IntegerArray) -> tuple[IntegerArray, pa.Array]:
    """Return each account's bank index, and the bank ids. A bank has one currency, and sizes follow a power law."""
    size_weights = 1 / (np.arange(_BANK_COUNT) + 75.0) ** 1.38
    bank_counts = np.ceil(_BANK_COUNT * CURRENCY_FRACTIONS).astype(np.int64)
    offsets = np.r_[0, bank_counts.cumsum()]
    banks = [
        (offset + np.sort(sample_categorical(rng, size_weights, count)) * fraction).astype(np.int32)
        for offset, fraction, count in zip(offsets[:-1], CURRENCY_FRACTIONS, customer_counts, strict=True)
    ]
    # Larger banks have lower numbers, as in HI-Small.
    ranks = np.concatenate([(np.arange(count) + 0.5) / count for count in bank_counts]).argsort().argsort()
    numbers = rng.integers(1, 16, len(ranks)).cumsum()[ranks]
    numbers += numbers >= HUB_BANK_NUMBER
    zero_counts = rng.integers(1, 3, len(ranks))
    ids = ["0" * count + str(number) for count, number in zip(zero_counts.tolist(), numbers.tolist(), strict=True)]
    hub_banks = np.full(len(CURRENCIES), len(ids), dtype=np.int32)
    return np.concatenate([*banks, hub_banks]), pa.array([*ids, f"0{HUB_BANK_NUMBER}"])


def _format_ids(ids: IntegerArray) -> pa.Array:
    """Format each id as nine hexadecimal digits, without a Python loop over accounts."""
    digits = np.frombuffer(b"0123456789ABCDEF", dtype=np.uint8)
    characters = np.column_stack([digits[(ids >> shift) & 15] for shift in range(32, -1, -4)])
    offsets = np.arange(0, characters.size + 1, 9, dtype=np.int32)
    return pa.StringArray.from_buffers(len(ids), pa.py_buffer(offsets), pa.py_buffer(characters))
