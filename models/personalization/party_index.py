"""An index of a personalized model's stored rows, so that scoring a few rows does not read all of them."""

import numpy as np

from dpxfin.models.personalization.context import UNKNOWN_LABEL, UNKNOWN_PARTY, ContextRows


class PartyIndex:
    """Finds the stored rows of given customers, accounts and counterparties.

    Args:
        context: The stored rows.
    """

    def __init__(self, context: ContextRows) -> None:
        parties = np.concatenate([context.customers, context.accounts, context.counterparties])
        order = np.argsort(parties)
        self._context, self._parties, self._row_indices = context, parties[order], order % max(len(context), 1)
        # Features also read the earliest time, and the earliest and latest time with a label.
        by_time = np.argsort(context.times)
        labelled = by_time[context.labels[by_time] != UNKNOWN_LABEL]
        self._boundary_indices = np.concatenate([by_time[:1], labelled[:1], labelled[-1:]])

    def select_related(self, rows: ContextRows) -> ContextRows:
        """Return a subset of the stored rows that gives `rows` the same local features as all of them do."""
        parties = np.unique(np.concatenate([rows.customers, rows.accounts, rows.counterparties]))
        parties = parties[parties != UNKNOWN_PARTY]
        ranges = map(slice, self._parties.searchsorted(parties), self._parties.searchsorted(parties, side="right"))
        indices = np.concatenate([self._boundary_indices, *(self._row_indices[span] for span in ranges)])
        return self._context.select(np.unique(indices))
