"""Speed and memory measurements. They are not part of the wheel."""
