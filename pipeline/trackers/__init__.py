"""Copies of a run's metrics, settings and tables, for other programs to show."""
