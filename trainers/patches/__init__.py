"""Other forms of a model's layers, which compute the same function."""
