"""An MCP server: on stdio, or with a port as its argument over HTTP."""

import os
import sys
import time

from mcp.server import MCPServer

server = MCPServer("sums")


@server.tool()
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


@server.tool()
def crash() -> str:
    os._exit(1)


@server.tool()
async def block() -> str:
    time.sleep(600)


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
