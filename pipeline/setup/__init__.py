"""What a task needs before its first step: settings, data, a memory check and models."""
