"""Scoring: from examples to log-probabilities."""
