"""The training loop, the optimizers and checkpoints."""
