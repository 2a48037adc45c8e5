"""Scoring, losses and the one training loop. It knows no dataset."""
