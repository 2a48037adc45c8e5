"""Sampling and scoring episodes for a run, and the files that keep them."""
