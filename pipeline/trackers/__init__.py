"""Experiment trackers, which get a copy of a run's metrics, settings and tables."""
