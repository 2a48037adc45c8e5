"""Sampling completions, in the training processes or on a vLLM server."""
