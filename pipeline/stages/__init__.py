"""The parts that tasks are made of: data, model and loop."""
