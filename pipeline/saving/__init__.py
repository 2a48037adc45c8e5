"""A run's results: the final model, the best one, and exports."""
