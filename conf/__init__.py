"""The config tree and its typed schema."""
