"""An OpenAI-compatible server on loopback, with a secret address for each running episode."""

import asyncio
import json
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from data.errors import Drop, UserError
from data.layouts.messages import as_turns
from data.layouts.tools import as_tools
from data.records import Message, to_json
from trainers.agents.session import TOO_LONG, Refused, Reply, Session
from trainers.agents.tools import with_image_marks

Json = dict[str, Any]
_MODEL = "policy"
_IDLE_SECONDS = 3600  # a client must not find its connection closed after a slow tool


class ChatRequest(BaseModel):
    """Other fields are ignored. The run's settings decide the temperature, since the loss depends on it."""

    messages: list[Json] = Field(min_length=1)
    model: str = _MODEL
    tools: list[Json] | None = None
    tool_choice: Any = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    n: int | None = Field(None, ge=1, le=1)
    stream: bool | None = None
    stream_options: Json | None = None
    logprobs: bool | None = None
    return_token_ids: bool | None = None


@dataclass
class Address:
    url: str
    session: Session
    calls: set[asyncio.Task[Reply]] = field(default_factory=set)  # that the model has yet to answer
    last_active: float = field(default_factory=time.monotonic)

    def idle_seconds(self) -> float:
        return 0.0 if self.calls else time.monotonic() - self.last_active


class Endpoint:
    """It is made, and runs, on the episodes' event loop."""

    def __init__(self) -> None:
        self._addresses: dict[str, Address] = {}
        routes = [
            Route("/{token}/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/{token}/v1/models", self._models),
            Route("/{path:path}", _unknown, methods=["GET", "POST"]),
        ]
        quiet: Json = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        self._server = uvicorn.Server(
            uvicorn.Config(Starlette(routes=routes), timeout_keep_alive=_IDLE_SECONDS, **quiet)
        )
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self._port = listener.getsockname()[1]
        self._serving = asyncio.create_task(self._server.serve([listener]))

    @contextmanager
    def address_of(self, session: Session) -> Iterator[Address]:
        token = secrets.token_urlsafe(24)
        self._addresses[token] = address = Address(f"http://127.0.0.1:{self._port}/{token}/v1", session)
        try:
            yield address
        finally:
            del self._addresses[token]
            for call in address.calls:  # nobody will read these turns
                call.cancel()

    async def close(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        await self._serving

    async def _models(self, request: Request) -> Response:
        if request.path_params["token"] not in self._addresses:
            return await _unknown(request)
        return _json({"object": "list", "data": [{"id": _MODEL, "object": "model", "created": 0, "owned_by": "you"}]})

    async def _complete(self, request: Request) -> Response:
        body = await request.body()
        if not (address := self._addresses.get(request.path_params["token"])):
            return await _unknown(request)
        try:
            asked = ChatRequest.model_validate(json.loads(body))
            messages = as_turns(with_image_marks(asked.messages, address.session.batch.form.tokenizer))
            tools = None if asked.tool_choice == "none" else as_tools(asked.tools)
        except ValidationError as error:
            return _error(400, "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()))
        except (ValueError, UserError, Drop) as error:
            return _error(400, str(error))
        stop = list(filter(None, [asked.stop] if isinstance(asked.stop, str) else asked.stop or []))
        limit = asked.max_completion_tokens or asked.max_tokens
        address.calls.add(call := asyncio.create_task(address.session.complete(messages, tools, limit, stop)))
        await asyncio.wait([call])
        address.calls.remove(call)
        address.last_active = time.monotonic()
        if call.cancelled():
            return await _unknown(request)
        if isinstance(refusal := call.exception(), Refused):
            return _error(400, str(refusal), "context_length_exceeded" if refusal.limit == TOO_LONG else None)
        if refusal:
            return _error(400, "The sampler has failed.")
        completion = _completion(asked, call.result(), address.session)
        return _stream(completion, asked) if asked.stream else _json(completion)


def _completion(asked: ChatRequest, reply: Reply, session: Session) -> Json:
    turn, number = reply.turn, len(session.episode.turns)
    reason = "tool_calls" if "tool_calls" in reply.message else turn.finish_reason
    choice: Json = {"index": 0, "message": _message(reply.message, number), "finish_reason": reason, "logprobs": None}
    if asked.logprobs and turn.logprobs:
        texts = session.batch.form.tokenizer.batch_decode([[token] for token in turn.ids])
        pairs = zip(texts, turn.logprobs, strict=True)
        choice["logprobs"] = {
            "content": [{"token": t, "logprob": p, "bytes": None, "top_logprobs": []} for t, p in pairs]
        }
    usage = {"prompt_tokens": len(turn.input.ids), "completion_tokens": len(turn.ids)}
    found = {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": "chat.completion", "created": int(time.time())}
    if asked.return_token_ids:
        choice["token_ids"], found["prompt_token_ids"] = turn.ids, turn.input.ids
    return found | {"model": asked.model, "choices": [choice], "usage": usage | {"total_tokens": sum(usage.values())}}


def _message(message: Message, number: int) -> Message:
    """A call's id may be rendered in later prompts, so it is not random. Mistral's templates need nine characters."""
    calls = [
        {"id": f"t{number:04}n{at:03}", "type": "function"}
        | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}
        for at, call in enumerate(message.get("tool_calls", ()))
    ]
    return message | ({"content": message["content"] or None, "tool_calls": calls} if calls else {})


def _stream(completion: Json, asked: ChatRequest) -> Response:
    """Server-sent events. They come once the turn has ended, since only then can its calls be parsed."""
    (choice,), usage = completion.pop("choices"), completion.pop("usage")
    delta, reason = choice.pop("message"), choice["finish_reason"]
    if calls := delta.get("tool_calls"):
        delta = delta | {"tool_calls": [call | {"index": at} for at, call in enumerate(calls)]}
    prompt = {"prompt_token_ids": completion.pop("prompt_token_ids")} if asked.return_token_ids else {}
    chunks: list[Json] = [
        prompt | {"choices": [choice | {"delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
        *([{"choices": [], "usage": usage}] if (asked.stream_options or {}).get("include_usage") else []),
    ]
    events = [json.dumps(completion | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return Response("".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]), media_type="text/event-stream")


async def _unknown(request: Request) -> Response:
    return _error(404, "No running episode has this address. An episode serves chat/completions and models only.")


def _error(status: int, message: str, code: str | None = None) -> Response:
    return _json({"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}, status)


def _json(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
