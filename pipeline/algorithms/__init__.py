"""The training algorithms, which `pipeline/fit.py` drives."""
