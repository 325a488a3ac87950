"""Shapley values of a released model against a background from its own encoding, and their private summary."""
