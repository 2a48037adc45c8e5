"""An HTTP client for a vLLM server. Requests run in a background thread, so training can continue meanwhile."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import anyio
import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, retry_if_result, wait_exponential

from data.errors import ServerLost, UserError, excerpt, first_line
from data.images import has_images
from trainers.distributed.ranks import Ranks
from trainers.runtime.api_keys import read_key, redact_key
from trainers.runtime.event_loop import start_portal
from trainers.sampling.server_process import ServerProcess

log = logging.getLogger("preftune")

T = TypeVar("T")
Attempt = Callable[[bool], Awaitable[T]]  # is told whether it is a retry
INITIAL_VERSION = "default"  # the version of the weights that a server started with
_CONNECT_SECONDS = 10
_FIRST_PATIENCE = 5.0  # seconds to wait for a server that has never answered
_READY_POLL_SECONDS = 0.2
_BACKOFF = wait_exponential(0.1, max=5)  # seconds
_LOAD_FACTOR = 5  # the timeout for starting or for loading weights, as a multiple of the patience
_BUSY = (429, 503)


class ServerUnavailable(Exception):
    """The server cannot answer now, and may have lost the weights that it was sent. The message gives the symptom."""


class ErrorResponse(Exception):
    """The server answered with an error status."""

    def __init__(self, route: str, response: httpx.Response, key: str) -> None:
        message = response.text
        with suppress(ValueError, LookupError, TypeError):
            message = response.json()["error"]["message"]
        super().__init__(f"answered {route} with {response.status_code} {excerpt(redact_key(str(message), key), 400)}")
        self.status = response.status_code


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, ServerUnavailable) or (isinstance(error, ErrorResponse) and error.status >= 500)


class Served(BaseModel):
    """The model that a server was started on."""

    id: str
    root: str | None = None
    max_model_len: int | None = None


class _LogProbs(BaseModel):
    token_logprobs: list[float]


class _WeightVersion(BaseModel):
    version: str


class Choice(BaseModel):
    """One completion, as the server returns it."""

    index: int
    token_ids: list[int]
    finish_reason: str
    logprobs: _LogProbs | None = None
    weight_versions: list[_WeightVersion] | None = None  # the versions of the weights that sampled it


class _Candidate(BaseModel):
    logprob: float


class _Scored(BaseModel):
    prompt_logprobs: list[dict[int, _Candidate] | None]  # None for the first token


class Client:
    """Calls one server. `remedy` is appended to every error message. Routes that older servers lack are optional."""

    def __init__(self, url: str, patience: float, remedy: str) -> None:
        self.url, self.patience, self.remedy = url.rstrip("/").removesuffix("/v1"), patience, remedy
        self._key = read_key("VLLM_API_KEY")
        self._http = httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            # The server closes an idle connection after 5 s, which would look like a restart.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # ignore proxy settings, since the server is on a private network
        )
        self.process: ServerProcess | None = None  # the server, if the run has started it
        self._loading: asyncio.Task[Any] | None = None
        self._portal = start_portal("vllm")

    def submit(self, attempt: Attempt[T], patience: float | None = None) -> Future[T]:
        """Call `attempt(is_retry)` in the background, and retry transient errors for up to `patience` seconds."""
        return self._portal.start_task_soon(self._retry, attempt, self.patience if patience is None else patience)

    def on_main(self, ranks: Ranks, attempt: Attempt[T], *, is_first: bool = False) -> T:
        """`submit` on rank 0, and return the result on all ranks. A run's first request gives up sooner."""
        patience = min(self.patience, _FIRST_PATIENCE) if is_first else None
        return ranks.on_main(lambda: self.submit(attempt, patience).result())

    def close(self, adapter: str | None) -> None:
        """Cancel all requests and unload the adapter. A weight load in progress finishes first, as it reads files."""
        self._portal.call(self._shut_down, adapter)

    async def _shut_down(self, adapter: str | None) -> None:
        with anyio.CancelScope(shield=True):
            await self._portal.stop(cancel_remaining=True)
            if self._loading:
                await asyncio.gather(self._loading, return_exceptions=True)
            if adapter:
                with suppress(ServerUnavailable, ErrorResponse, ServerLost, TimeoutError):
                    await asyncio.wait_for(self.unload_adapter(adapter), _CONNECT_SECONDS)
            await self._http.aclose()

    def lost(self, how: str) -> ServerLost:
        output = ""
        if self.process:
            output = f"Its output in {self.process.log} ends:\n{redact_key(self.process.last_output(), self._key)}\n"
        return ServerLost(f"The vLLM server at {self.url} {how}.\n{output}{self.remedy}")

    async def _retry(self, attempt: Attempt[T], budget: float) -> T:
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
                if is_retry:  # any time beyond the connect timeout was spent working, and does not count
                    budget -= min(time.monotonic() - began, _CONNECT_SECONDS)
        except (ServerUnavailable, ErrorResponse) as error:
            raise self.lost(str(error)) from error
        return result

    async def wait_until_ready(self) -> None:
        limit = _LOAD_FACTOR * self.patience
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                while True:
                    with suppress(ServerUnavailable, ErrorResponse):
                        await self._call("GET", "/health", factor=None)
                        return
                    await asyncio.sleep(_READY_POLL_SECONDS)
        raise self.lost(f"was not ready after {limit:g} s. If it needs longer, raise sampling.patience")

    async def version(self) -> str:
        return str((await self._call_optional("GET", "/version") or {}).get("version", ""))

    async def served(self) -> Served:
        return self._parse(list[Served], await self._call("GET", "/v1/models"), "data")[0]

    async def settings(self) -> dict[str, Any]:
        """The server's config and environment, if it reports them. The first call can take many seconds."""
        return await self._call_optional("GET", "/server_info?config_format=json", factor=_LOAD_FACTOR) or {}

    async def has_development_routes(self) -> bool:
        return await self._call_optional("POST", "/reset_prefix_cache") is not None

    async def is_asleep(self) -> bool:
        return (await self._call_optional("GET", "/is_sleeping") or {}).get("is_sleeping", False)

    async def sleep(self, *, keep_weights: bool) -> None:
        """Free the server's GPU memory. Its weights are moved to the host's memory, or else discarded."""
        await self._call("POST", f"/sleep?level={1 if keep_weights else 2}", factor=_LOAD_FACTOR)

    async def wake(self, part: Literal["weights", "kv_cache"]) -> None:
        await self._call("POST", f"/wake_up?tags={part}", factor=_LOAD_FACTOR)

    async def weight_version(self) -> str:
        return (await self._call_optional("GET", "/weight_info") or {}).get("weight_version", INITIAL_VERSION)

    async def load_weights(self, folder: Path | None, served: Served) -> None:
        """Load a folder's weights, with its name as their version. With None, the server reloads its own weights."""

        async def reload(path: object) -> None:
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(path)} if path else {}}
            await self._call("POST", "/collective_rpc", body, factor=_LOAD_FACTOR)

        async def load() -> None:
            if folder:  # set first, so that a restart cannot leave this version on other weights
                await self._call_optional("POST", "/update_weight_version", {"new_version": folder.name})
            try:
                await reload(folder)
            except ErrorResponse as error:
                await reload(served.root or served.id)  # after a failed load, the next request would crash the server
                raise self._load_error(error, folder) from error

        self._loading = asyncio.create_task(load())
        await asyncio.shield(self._loading)

    async def load_adapter(self, folder: Path) -> None:
        """Load an adapter under its folder's name."""
        body = {"lora_name": folder.name, "lora_path": str(folder), "load_inplace": True}
        try:
            await self._call("POST", "/v1/load_lora_adapter", body, factor=_LOAD_FACTOR)
        except ErrorResponse as error:
            await self._call("GET", "/health")  # raises a transient error if the server is shutting down
            hint = "If it cannot adapt this model, set sampling.merge_lora=true"
            raise self._load_error(error, folder, hint) from error

    async def unload_adapter(self, name: str) -> None:
        await self._call_optional("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    async def reset_prefix_cache(self) -> None:
        if (await self._call("POST", "/reset_prefix_cache") or {}).get("success") is False:
            raise ServerUnavailable("cannot empty its prefix cache, because it is serving other requests")

    async def complete(self, body: dict[str, Any]) -> list[Choice]:
        """One prompt's completions. The request has no timeout."""
        try:
            answer = await self._call("POST", "/v1/completions", body, factor=None)
        except ErrorResponse as error:
            if error.status == 404:
                raise ServerUnavailable(f"no longer knows the model {body['model']}") from error
            raise
        return sorted(self._parse(list[Choice], answer, "choices"), key=lambda choice: choice.index)

    async def tokenize(self, model: str, **content: Any) -> list[int]:
        """The tokens of a `prompt`, or of `messages`. A server without a chat template gives none for messages."""
        try:
            answer = await self._call("POST", "/tokenize", {"model": model, "add_special_tokens": False} | content)
        except ErrorResponse as error:
            if "messages" in content and error.status == 400:
                return []
            raise
        return self._parse(list[int], answer, "tokens")

    async def prompt_log_probs(self, model: str, ids: list[int], count: int) -> list[dict[int, float]]:
        """For each of these tokens, the log-probabilities of itself and of the `count` likeliest in its place."""
        body = {"model": model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": count}
        answer = await self._call("POST", "/v1/completions", body, factor=_LOAD_FACTOR)
        places = self._parse(list[_Scored], answer, "choices")[0].prompt_logprobs
        found = [{token: own.logprob for token, own in (place or {}).items()} for place in places]
        if len(found) != len(ids) or any(token not in place for token, place in zip(ids[1:], found[1:], strict=True)):
            raise self.lost("scored other tokens than it was sent")
        return found

    def _load_error(self, error: ErrorResponse, folder: Path | None, *hints: str) -> ServerLost:
        seen = f"It must be able to read {folder}: set sampling.folder to one that both machines have at the same path"
        return self.lost(".\n".join([str(error), *([seen] if folder else []), *hints]))

    def _parse(self, kind: type[list[T]], answer: Any, key: str) -> list[T]:
        with suppress(ValidationError, LookupError, TypeError):
            if found := TypeAdapter(kind).validate_python(answer[key]):
                return found
        raise self.lost(f"gave an answer that is not vLLM's, or that of too old a version: {excerpt(answer, 200)}")

    async def _call_optional(self, method: str, route: str, body: Any = None, factor: int = 1) -> dict[str, Any] | None:
        try:
            return await self._call(method, route, body, factor) or {}
        except ErrorResponse as error:
            if error.status == 404:
                return None
            raise

    async def _call(self, method: str, route: str, body: Any = None, factor: int | None = 1) -> dict[str, Any] | None:
        """A route's JSON answer, if any. A busy server is retried for up to `factor` times the patience."""
        limit = factor and factor * self.patience
        while_busy = AsyncRetrying(retry=retry_if_result(lambda response: response.status_code in _BUSY), wait=_BACKOFF)
        try:
            async with asyncio.timeout(limit):
                response: httpx.Response = await while_busy(self._http.request, method, route, json=body)
        except TimeoutError:
            raise self.lost(f"was silent or busy for {limit:g} s at {route}") from None
        except httpx.RequestError as error:
            if self.process and self.process.has_ended:
                raise self.lost("has ended") from error
            raise ServerUnavailable(f"does not answer ({first_line(error)})") from error
        if response.status_code == 401:
            raise self.lost("wants a key. Set the environment variable VLLM_API_KEY to it")
        if not response.is_success:
            raise ErrorResponse(route, response, self._key)
        with suppress(ValueError):
            return answer if isinstance(answer := response.json(), dict) else None
        return None


def text_only(ids: list[int], remedy: str) -> list[int]:
    """A server would get an image's placeholders without the image."""
    if has_images(ids):
        raise UserError(f"Images cannot be sent to a vLLM server. {remedy}")
    return ids
