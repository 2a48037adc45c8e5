"""Making a run fit its device: what it needs, what the device has, and what trades time for memory."""
