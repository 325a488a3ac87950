"""Aggregators. They see noised responses only, so they are post-processing."""
