"""The stages and the tasks: the only package that knows Hydra and the run folder."""
