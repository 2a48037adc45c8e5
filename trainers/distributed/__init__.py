"""Ranks, sharding, and errors across ranks."""
