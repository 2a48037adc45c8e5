"""What the other packages need of the process: event loops, memory, the user's code, API keys and digests."""
