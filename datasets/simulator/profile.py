"""The summary statistics of HI-Small (Altman et al., NeurIPS 2023) from which the simulator is scaled."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpxfin.datasets.amlworld import PAYMENT_FORMATS, USD_PER_UNIT

type IntegerArray = NDArray[np.integer]

ROW_COUNT = 5_078_345
POSITIVE_COUNT = 5_177
PREVALENCE = POSITIVE_COUNT / ROW_COUNT
PATTERN_POSITIVE_COUNT = 3_209
HUB_POSITIVE_COUNT = 633
HUB_BANK_NUMBER = 70
HUB_ROW_FRACTION = 0.089

START_TIME = np.datetime64("2022-09-01T00:00", "m")
MINUTES_PER_DAY = 24 * 60
DURATION_MINUTES = 10 * MINUTES_PER_DAY  # only laundering attempts that are in progress continue after this

CURRENCIES = tuple(USD_PER_UNIT)
BITCOIN = CURRENCIES.index("Bitcoin")
ACH, CHEQUE, REINVESTMENT, BITCOIN_FORMAT = map(PAYMENT_FORMATS.index, ("ACH", "Cheque", "Reinvestment", "Bitcoin"))

# Indexed like CURRENCIES.
_CURRENCY_ROW_THOUSANDS = np.array([1895, 1168, 235, 214, 192, 190, 181, 155, 155, 146, 140, 137, 110, 89, 71])
CURRENCY_POSITIVE_COUNTS = np.array([1912, 1372, 193, 184, 95, 167, 132, 155, 133, 56, 128, 127, 92, 374, 57])
CURRENCY_FRACTIONS = _CURRENCY_ROW_THOUSANDS / _CURRENCY_ROW_THOUSANDS.sum()

# Mean and standard deviation of a legitimate payment's ln USD, indexed like PAYMENT_FORMATS.
LOG_USD_MOMENTS = np.array([(7.2, 2.6), (6.4, 2.1), (7.0, 3.2), (7.2, 3.3), (6.8, 4.0), (6.1, 3.7), (6.8, 3.1)])


def sample_categorical(rng: np.random.Generator, weights: ArrayLike, count: int) -> IntegerArray:
    """Sample indices with replacement, with probabilities proportional to `weights`.

    Args:
        rng: The random generator.
        weights: Non-negative weights, which need not sum to 1.
        count: The number of samples.

    Returns:
        Indices into `weights`, shape [count].
    """
    weights = np.asarray(weights, dtype=np.float64)
    return rng.choice(len(weights), count, p=weights / weights.sum())
