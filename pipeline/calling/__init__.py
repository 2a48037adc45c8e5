"""A job that Python code calls for: its arguments, and the process that it is a guest in."""
