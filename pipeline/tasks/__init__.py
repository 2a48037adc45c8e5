"""One module for each `task` other than training."""
