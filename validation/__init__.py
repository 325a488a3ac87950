"""Checks, statistics, attacks, studies and reports."""
