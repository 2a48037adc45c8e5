"""Evaluators, which measure a policy on held-out data."""
