"""The tools of an MCP server: a command that is started, or an address."""

import asyncio
import os
import shlex
import sys
from contextlib import AsyncExitStack
from typing import Any

import anyio

from conf.schema import Agent
from data.errors import UserError, first_line
from data.layouts.images import text_part
from data.layouts.tools import Tool
from trainers.agents.running import Raised, TimedOut
from trainers.runtime.api_keys import read_key, redact_key

try:
    import httpx2
    from mcp import Client, MCPError, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared.exceptions import ConnectionClosedError
except ImportError:
    raise UserError("agent.mcp needs the library mcp. Install it with: pip install 'preftune[mcp]'") from None

_START_SECONDS = 120  # a command may first install the server
_PING_SECONDS = 5


class McpServer:
    """All episodes share one connection. If it is lost, the next call makes another."""

    def __init__(self, settings: Agent) -> None:
        self.settings, self._key = settings, read_key("MCP_API_KEY")
        self._client: asyncio.Future[Client] | None = None
        self._tasks: list[asyncio.Task[None]] = []  # one for each connection, the present one last
        self._scope = anyio.CancelScope()  # ends the present one. Cancelling its task would cut its clean-up short.

    async def tools(self) -> list[Tool]:
        try:
            async with asyncio.timeout(max(_START_SECONDS, self.settings.timeout)):
                client = await asyncio.shield(self._connection())
                pages = [await client.list_tools()]
                while pages[-1].next_cursor:
                    pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
        except Exception as error:
            raise UserError(
                f"The MCP server agent.mcp={self.settings.mcp} does not list its tools: {self._describe(error)}. "
                "Give a command that serves MCP on stdio, or the address of a running server, which often ends in /mcp."
            ) from None
        listed = [tool for page in pages for tool in page.tools]
        functions = ({"name": t.name, "description": t.description or "", "parameters": t.input_schema} for t in listed)
        return [{"type": "function", "function": function} for function in functions]

    async def call(self, name: str, arguments: dict[str, Any], *, with_images: bool = False) -> str | list[Any]:
        """The result's text, or with images its content parts. Raises Raised or TimedOut."""
        connection = self._connection()
        try:
            async with asyncio.timeout(max(_START_SECONDS, self.settings.timeout)):
                client = await asyncio.shield(connection)
            async with asyncio.timeout(self.settings.timeout):
                result = await client.call_tool(name, arguments)
        except TimeoutError:
            await self._drop_if_stuck(connection)
            raise TimedOut from None
        except Exception as error:
            if isinstance(error, ConnectionClosedError) or not isinstance(error, MCPError):
                await self._drop_if_stuck(connection)
            raise Raised(RuntimeError(self._describe(error))) from None
        parts = [getattr(part, "resource", part) for part in result.content]
        texts = [getattr(part, "text", f"[{getattr(part, 'type', 'file')}]") for part in parts]
        text, images = "\n".join(texts), [part for part in parts if getattr(part, "type", None) == "image"]
        if result.is_error:
            raise Raised(RuntimeError(text))
        if with_images and images:
            return [
                {"type": "image", "data": f"data:image/*;base64,{getattr(part, 'data', '')}"}
                if part in images
                else text_part(own)
                for part, own in zip(parts, texts, strict=True)
            ]
        return text if parts or result.structured_content is None else str(result.structured_content)

    async def close(self) -> None:
        self._scope.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _connection(self) -> "asyncio.Future[Client]":
        if not self._client or self._tasks[-1].done():
            self._client = asyncio.get_running_loop().create_future()
            self._scope = anyio.CancelScope()
            self._tasks.append(asyncio.create_task(self._stay_connected(self._client, self._scope)))
        return self._client

    async def _stay_connected(self, client: "asyncio.Future[Client]", scope: anyio.CancelScope) -> None:
        """A connection must be opened and closed by one task."""
        try:
            async with AsyncExitStack() as stack:
                stack.enter_context(scope)
                if self.settings.starts_server:
                    program, *words = shlex.split(str(self.settings.mcp), posix=os.name != "nt")
                    started = StdioServerParameters(command=program, args=words, env=dict(os.environ))
                    transport = stdio_client(started, sys.__stderr__)  # type: ignore[arg-type]
                else:
                    headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
                    http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
                    transport = streamable_http_client(str(self.settings.mcp), http_client=http)
                client.set_result(await stack.enter_async_context(Client(transport)))
                await asyncio.Event().wait()
        except Exception as error:
            if not client.done():
                client.set_exception(error)

    async def _drop_if_stuck(self, connection: "asyncio.Future[Client]") -> None:
        if connection is self._client:
            try:
                await asyncio.wait_for(connection.result().list_tools(cache_mode="bypass"), _PING_SECONDS)
            except Exception:
                if connection is self._client:
                    self._client = None
                    self._scope.cancel()

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return redact_key(first_line(error), self._key)
