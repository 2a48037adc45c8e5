"""Turns a stored run into its report, its model card and its tables."""
