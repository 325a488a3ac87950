"""Boosted trees with data-independent structures, so that only their leaf sums cost privacy budget. NumPy only."""
