"""From a command's arguments to a checked Config."""
