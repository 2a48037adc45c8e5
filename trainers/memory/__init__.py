"""Fitting a run into memory: what it needs, what the device has, and which settings trade time for memory."""
