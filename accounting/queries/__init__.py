"""Mechanisms that derive their own sensitivity, sum in integers and charge a ledger. Proofs: spec/queries.md."""

from dpxfin.accounting.queries.aggregates import ClippedSum, Count, Histogram
from dpxfin.accounting.queries.budget import PrivacyBudget

__all__ = ["ClippedSum", "Count", "Histogram", "PrivacyBudget"]
