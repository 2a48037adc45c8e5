"""Episodes of several turns: tools, environments, MCP servers, and agents that take a base URL."""
