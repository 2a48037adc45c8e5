"""Replacements for a model's layers that compute the same function, and the checks that they do."""
