"""Batches of whole accounts, in which each account is represented by a fixed number of weighted rows."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from dpxfin.datasets.accounts import AccountIndex
from dpxfin.spec import implements

ROWS_PER_ACCOUNT = 4
MAX_ACCOUNT_MASS = 4.0  # in rows of the class with the higher sample rate


@dataclass(frozen=True)
class AccountSampling:
    """How one bank's accounts are sampled at a given pair of class rates.

    Attributes:
        accounts: The accounts.
        strata: Groups of account indices, each with its Poisson sample rate.
        negative_slot_counts: For each account, how many of its `ROWS_PER_ACCOUNT` rows are negatives.
        class_weights: The weight of each account's selected negative and positive rows, shape [accounts, 2].
    """

    accounts: AccountIndex
    strata: list[tuple[NDArray[np.intp], float]]
    negative_slot_counts: NDArray[np.intp]
    class_weights: NDArray[np.float64]

    @implements("UNI-3")
    def select_rows(
        self, account_indices: NDArray[np.intp], offsets: NDArray[np.float64], xp: ModuleType = np
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Select `ROWS_PER_ACCOUNT` rows of each account, evenly spaced within each class.

        Args:
            account_indices: The sampled accounts.
            offsets: A uniform number in [0, 1) for each of them.
            xp: The library of all the arrays: NumPy, or PyTorch on a GPU.

        Returns:
            The row indices, account after account, and their weights.
        """
        accounts = self.accounts
        start, negative_count, positive_count, negative_slot_count = (
            array[account_indices, None]
            for array in (
                accounts.starts,
                accounts.negative_counts,
                accounts.positive_counts,
                self.negative_slot_counts,
            )
        )
        slots = xp.arange(ROWS_PER_ACCOUNT, device=start.device)
        is_positive = slots >= negative_slot_count
        row_count = xp.where(is_positive, positive_count, negative_count)
        slot_count = xp.where(is_positive, ROWS_PER_ACCOUNT - negative_slot_count, negative_slot_count)
        fractions = (slots - negative_slot_count * is_positive + offsets[:, None]) / slot_count
        indices_in_class = xp.minimum(xp.asarray(fractions * row_count, dtype=xp.int64), row_count - 1)
        rows = start + negative_count * is_positive + indices_in_class
        return rows.ravel(), self.class_weights[account_indices[:, None], 1 * is_positive].ravel()


@implements("UNI-3")
def plan_account_sampling(accounts: AccountIndex, sample_rates: tuple[float, float]) -> AccountSampling:
    """Choose rates and weights under which each row counts, on average, as if sampled alone at its class's rate.

    Args:
        accounts: The accounts. Each one's rate and weights follow from its own two class counts.
        sample_rates: The rates of negative and positive rows.

    Returns:
        A sampling in which no account's rate is above the larger of `sample_rates`.
    """
    max_rate = max(sample_rates)
    class_counts = np.column_stack([accounts.negative_counts, accounts.positive_counts])
    class_masses = class_counts * [rate / max_rate if max_rate else 0.0 for rate in sample_rates]
    masses = np.maximum(class_masses.sum(axis=1), 2.0**-40)
    significands, exponents = np.frexp(masses)
    halving_counts = np.maximum((significands == 0.5) - exponents, 0)  # -ceil(log2(mass)), exactly
    strata = [
        (np.flatnonzero(halving_counts == count), max_rate / 2.0**count)
        for count in np.flatnonzero(np.bincount(halving_counts)).tolist()
    ]

    has_negatives, has_positives = (class_counts > 0).T
    mixed_slot_counts = np.rint(ROWS_PER_ACCOUNT * class_masses[:, 0] / masses).clip(1, ROWS_PER_ACCOUNT - 1)
    negative_slot_counts = np.where(has_negatives & has_positives, mixed_slot_counts, ROWS_PER_ACCOUNT * has_negatives)
    slot_counts = np.column_stack([negative_slot_counts, ROWS_PER_ACCOUNT - negative_slot_counts]).clip(min=1)
    scales = np.ldexp(np.minimum(1, MAX_ACCOUNT_MASS / masses), halving_counts)
    class_weights = class_masses / slot_counts * scales[:, None]
    return AccountSampling(accounts, strata, negative_slot_counts.astype(np.intp), class_weights)
