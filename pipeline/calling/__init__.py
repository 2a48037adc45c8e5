"""Runs a job for a Python caller: turns the call's arguments into overrides, and protects the caller's process."""
