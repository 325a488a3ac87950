"""Readers that turn a file or DataFrame into batches of typed columns."""
