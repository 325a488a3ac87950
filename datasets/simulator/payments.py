"""The simulator's in-memory representation of payments: a structured array of 17-byte records."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpxfin.datasets.simulator.accounts import AccountPopulation
from dpxfin.datasets.simulator.profile import ACH, BITCOIN, BITCOIN_FORMAT, IntegerArray

type PaymentRecords = NDArray[np.void]

PAYMENT_DTYPE = np.dtype(
    [
        ("minute", np.uint16),
        ("payer", np.int32),
        ("payee", np.int32),
        ("usd", np.float32),
        ("currency", np.uint8),  # the receiving currency
        ("format", np.uint8),
        ("laundering", np.bool_),
    ]
)


def create_payments(
    accounts: AccountPopulation,
    *,
    minutes: ArrayLike,
    payers: IntegerArray,
    payees: IntegerArray,
    usd: ArrayLike,
    formats: ArrayLike,
    is_laundering: bool = False,
) -> PaymentRecords:
    """Create payment records, each in its payee's currency. Scalar arguments are broadcast.

    Args:
        accounts: The simulated accounts.
        minutes: Minutes since `START_TIME`.
        payers: Account indices, shape [payment_count].
        payees: Account indices, shape [payment_count].
        usd: Amounts in US dollars.
        formats: Indices into `PAYMENT_FORMATS`. A payment in Bitcoin always gets the Bitcoin format.
        is_laundering: The label of every payment.

    Returns:
        Records of `PAYMENT_DTYPE`, shape [payment_count].
    """
    payments = np.zeros(len(payers), PAYMENT_DTYPE)
    payments["minute"], payments["payer"], payments["payee"], payments["usd"] = minutes, payers, payees, usd
    payments["currency"] = accounts.currencies[payees]
    payments["format"] = np.where(payments["currency"] == BITCOIN, BITCOIN_FORMAT, formats)
    payments["laundering"] = is_laundering
    return payments


def create_conversions(accounts: AccountPopulation, payments: PaymentRecords) -> PaymentRecords:
    """Create the currency conversions that fund payments in a foreign currency.

    Args:
        accounts: The simulated accounts.
        payments: The payments to fund.

    Returns:
        One legitimate ACH payment from the payer to itself, with the same minute and amount, for each payment that is
        not in the payer's currency. These are AMLworld's cross-currency rows.
    """
    conversions: PaymentRecords = payments[payments["currency"] != accounts.currencies[payments["payer"]]]
    conversions["payee"], conversions["format"], conversions["laundering"] = conversions["payer"], ACH, False
    return conversions


def shuffle_payments(rng: np.random.Generator, payments: PaymentRecords) -> PaymentRecords:
    """Return a copy of `payments` in uniformly random order."""
    return payments.take(rng.permutation(len(payments)))
