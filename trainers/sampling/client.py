"""The routes of a vLLM server, called from a thread of their own so that training can go on meanwhile."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import anyio
import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, retry_if_result, wait_exponential

from data.errors import ServerLost, excerpt, first_line
from trainers.runtime.api_keys import read_key, without_key
from trainers.runtime.event_loop import start_portal

log = logging.getLogger("preftune")

T = TypeVar("T")
UNTOUCHED = "default"  # the label of the weights that a server started with
_CONNECT_SECONDS = 10
_BACKOFF = wait_exponential(0.1, max=5)  # seconds
_LOADING = 5  # loading weights may take so many times the patience
_BUSY = (429, 503)


class Unready(Exception):
    """The server cannot answer now, and may have lost the weights that it was given. The message says how."""


class Rejected(Exception):
    """The server is there, and answered with an error."""

    def __init__(self, route: str, reply: httpx.Response, key: str) -> None:
        said = reply.text
        with suppress(ValueError, LookupError, TypeError):
            said = reply.json()["error"]["message"]
        super().__init__(f"answered {route} with {reply.status_code} {excerpt(without_key(str(said), key), 400)}")
        self.status = reply.status_code


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, Unready) or (isinstance(error, Rejected) and error.status >= 500)


class Served(BaseModel):
    """The model that a server was started on."""

    id: str
    root: str | None = None
    max_model_len: int | None = None


class _LogProbs(BaseModel):
    token_logprobs: list[float]


class _Span(BaseModel):
    version: str


class Choice(BaseModel):
    """One reply, as the server gives it."""

    index: int
    token_ids: list[int]
    finish_reason: str
    logprobs: _LogProbs | None = None
    weight_versions: list[_Span] | None = None  # the labels of the weights that drew it


class Client:
    """Calls one server. `remedy` ends each error's message. A route that only newer servers have may be missing."""

    def __init__(self, url: str, patience: float, remedy: str) -> None:
        self.url, self.patience, self.remedy = url.rstrip("/").removesuffix("/v1"), patience, remedy
        self._key = read_key("VLLM_API_KEY")
        self._http = httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            # The server closes an idle connection after 5 s, which would look like a restart.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy has no place on a private network
        )
        self._loading: asyncio.Task[Any] | None = None
        self._portal = start_portal("vllm")

    def begin(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self._portal.start_task_soon(lambda: work)

    def close(self, adapter: str | None) -> None:
        """Drop all requests and unload the adapter. It waits for weights that are loading, whose files must stay."""
        self._portal.call(self._shut_down, adapter)

    async def _shut_down(self, adapter: str | None) -> None:
        with anyio.CancelScope(shield=True):
            await self._portal.stop(cancel_remaining=True)
            if self._loading:
                await asyncio.gather(self._loading, return_exceptions=True)
            if adapter:
                with suppress(Unready, Rejected, ServerLost, TimeoutError):
                    await asyncio.wait_for(self.unload_adapter(adapter), _CONNECT_SECONDS)
            await self._http.aclose()

    def lost(self, how: str) -> ServerLost:
        return ServerLost(f"The vLLM server at {self.url} {how}.\n{self.remedy}")

    async def patiently(self, attempt: Callable[[bool], Awaitable[T]], patience: float | None = None) -> T:
        """Repeat an attempt, which is told whether it is a repeat, while the server is unready and patience lasts."""
        budget = self.patience if patience is None else patience

        def warn_once(state: RetryCallState) -> None:
            if state.attempt_number == 1 and state.outcome:
                log.warning(f"The vLLM server {state.outcome.exception()}. Trying again for up to {budget:g} s.")

        retrying = AsyncRetrying(
            retry=retry_if_exception(_is_transient),
            wait=lambda state: min(_BACKOFF(state), budget - state.idle_for),
            stop=lambda state: state.idle_for >= budget,
            before_sleep=warn_once,
            reraise=True,
        )
        try:
            async for trial in retrying:
                is_retry, began = trial.retry_state.attempt_number > 1, time.monotonic()
                with trial:
                    result = await attempt(is_retry)
                if is_retry:  # an attempt that took longer was at work, and not waiting
                    budget -= min(time.monotonic() - began, _CONNECT_SECONDS)
        except (Unready, Rejected) as error:
            raise self.lost(str(error)) from error
        return result

    async def served(self) -> Served:
        return self._parsed(list[Served], await self._call("GET", "/v1/models"), "data")[0]

    async def settings(self) -> dict[str, Any]:
        """The server's config and environment, if it tells them. The first call can take it many seconds."""
        return await self._optional("GET", "/server_info?config_format=json", slower=_LOADING) or {}

    async def has_development_routes(self) -> bool:
        return await self._optional("POST", "/reset_prefix_cache") is not None

    async def is_asleep(self) -> bool:
        return (await self._optional("GET", "/is_sleeping") or {}).get("is_sleeping", False)

    async def wake(self) -> None:
        await self._call("POST", "/wake_up", slower=_LOADING)

    async def label(self) -> str:
        return (await self._optional("GET", "/weight_info") or {}).get("weight_version", UNTOUCHED)

    async def load_weights(self, folder: Path | None, served: Served) -> None:
        """Make the server read a folder's weights and label them with its name, or else its own weights again."""

        async def reload(path: object) -> None:
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(path)} if path else {}}
            await self._call("POST", "/collective_rpc", body, slower=_LOADING)

        async def load() -> None:
            if folder:  # first, so that no restart can leave the label on other weights
                await self._optional("POST", "/update_weight_version", {"new_version": folder.name})
            try:
                await reload(folder)
            except Rejected as error:
                await reload(served.root or served.id)  # or the next request would kill it
                raise self._unread(error, folder) from error

        self._loading = asyncio.create_task(load())
        await asyncio.shield(self._loading)

    async def load_adapter(self, folder: Path) -> None:
        """Make the server read an adapter, which then goes by its folder's name."""
        body = {"lora_name": folder.name, "lora_path": str(folder), "load_inplace": True}
        try:
            await self._call("POST", "/v1/load_lora_adapter", body, slower=_LOADING)
        except Rejected as error:
            await self._call("GET", "/health")  # a server that is going down has refused nothing
            raise self._unread(error, folder, "If it cannot adapt this model, set sampling.merge_lora=true") from error

    async def unload_adapter(self, name: str) -> None:
        await self._optional("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    async def reset_prefix_cache(self) -> None:
        if (await self._call("POST", "/reset_prefix_cache") or {}).get("success") is False:
            raise Unready("cannot empty its prefix cache, as it is at work on other requests")

    async def complete(self, body: dict[str, Any]) -> list[Choice]:
        """One prompt's replies, however long they take."""
        try:
            answer = await self._call("POST", "/v1/completions", body, slower=None)
        except Rejected as error:
            if error.status == 404:
                raise Unready(f"no longer knows the model {body['model']}") from error
            raise
        return sorted(self._parsed(list[Choice], answer, "choices"), key=lambda choice: choice.index)

    def _unread(self, error: Rejected, folder: Path | None, *hints: str) -> ServerLost:
        seen = f"It must be able to read {folder}: set sampling.folder to one that both machines have at the same path"
        return self.lost(".\n".join([str(error), *([seen] if folder else []), *hints]))

    def _parsed(self, kind: type[list[T]], answer: Any, key: str) -> list[T]:
        with suppress(ValidationError, LookupError, TypeError):
            if found := TypeAdapter(kind).validate_python(answer[key]):
                return found
        raise self.lost(f"gave an answer that is not vLLM's, or that of too old a version: {excerpt(answer, 200)}")

    async def _optional(self, method: str, route: str, body: Any = None, slower: int = 1) -> dict[str, Any] | None:
        try:
            return await self._call(method, route, body, slower) or {}
        except Rejected as error:
            if error.status == 404:
                return None
            raise

    async def _call(self, method: str, route: str, body: Any = None, slower: int | None = 1) -> dict[str, Any] | None:
        """A route's answer, if it is JSON. A busy server is asked again, for `slower` times the patience in all."""
        limit = slower and slower * self.patience
        while_busy = AsyncRetrying(retry=retry_if_result(lambda reply: reply.status_code in _BUSY), wait=_BACKOFF)
        try:
            async with asyncio.timeout(limit):
                reply: httpx.Response = await while_busy(self._http.request, method, route, json=body)
        except TimeoutError:
            raise self.lost(f"was silent or busy for {limit:g} s at {route}") from None
        except httpx.RequestError as error:
            raise Unready(f"does not answer ({first_line(error)})") from error
        if reply.status_code == 401:
            raise self.lost("wants a key. Set the environment variable VLLM_API_KEY to it")
        if not reply.is_success:
            raise Rejected(route, reply, self._key)
        with suppress(ValueError):
            return answer if isinstance(answer := reply.json(), dict) else None
        return None
