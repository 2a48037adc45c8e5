"""Sends one request to an OpenAI-compatible server, and interprets its answer or its failure.

Only this module knows the API key. OpenAI's library is not used, because it sends the credentials in the environment to
any address.
"""

import asyncio
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from conf.schema import Term
from data import image_store, pictures
from data.errors import UserError, excerpt, first_line
from data.images import mark_of
from trainers.runtime.api_keys import read_key, redact_key

_OPENAI = ("https", b"api.openai.com")
_OPENAI_IDS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
# Values of finish_reason. Any other value, such as abort or error, means that the server aborted the answer.
_COMPLETE = ("stop", "end_turn", "stop_sequence", "eos", "eos_token", "end", "complete", "completed", "finished")
_TRUNCATED = ("length", "max_tokens", "model_length", "content_filter")
_TRANSIENT = (408, 409, 425, 429)  # statuses that are worth a retry, besides 5xx
_IMAGE_SIDE = 2048  # pixels, at most
_ROLE_ERROR = re.compile(
    r"(?:system|developer|assistant)\W+(?:role|message|prompt|turn|instruction)|(?:unknown|invalid|unsupported) role"
    r"|\broles?\b.{0,40}\b(?:system|user|alternate)|(?:support|allow)\w*\W+system\b",
    re.IGNORECASE,
)


@dataclass
class Answer:
    text: str
    limit: str | None = None  # the finish_reason, if a length limit or a filter truncated the answer


@dataclass(eq=False)
class Failure(Exception):
    """A request that gave no answer."""

    quoted: str  # the server's response or the connection error, with the key redacted
    status: int | None = None
    timed_out: bool = False
    retry_after: float | None = None  # seconds

    @property
    def is_refusal(self) -> bool:
        """Whether the same request would fail again."""
        return self.status is not None and 300 <= self.status < 500 and self.status not in _TRANSIENT


class JudgeClient:
    """Queries one judge model. `setting` is the prefix of its config keys."""

    def __init__(self, term: Term, setting: str) -> None:
        self.url, self.model = str(term.url).rstrip("/"), str(term.model)
        self.reasoning_effort, api_key_env = term.reasoning_effort, term.api_key_env
        try:
            self._address = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise UserError(f"{setting}url={self.url} is no address: {first_line(error)}. Correct it.") from None
        is_openai = (self._address.scheme, self._address.netloc) == _OPENAI
        self.key_variable = api_key_env or ("OPENAI_API_KEY" if is_openai else None)
        if api_key_env and not (api_key_env.isidentifier() and os.environ.get(api_key_env, "").strip()):
            raise UserError(  # the message omits the value, which may be the key itself
                f"{setting}api_key_env names no environment variable that is set. "
                f"Put the key in one, as with `export JUDGE_KEY=...`, and set {setting}api_key_env=JUDGE_KEY."
            )
        self._key = read_key(self.key_variable) if self.key_variable else ""
        self._credentials = _openai_headers() if is_openai else {}
        if self._key:
            self._credentials["Authorization"] = f"Bearer {self._key}"
        self._http = self._new_http()
        self._loop: asyncio.AbstractEventLoop | None = None  # that of its open connections
        # The server's capabilities, as learned from its answers.
        self._supports_temperature = True
        self._supports_system: bool | None = None
        self._gives_finish_reasons = False

    def redact(self, text: str) -> str:
        return redact_key(text, self._key)

    async def is_available(self, timeout: float) -> bool:
        """Whether the server is up and accepts the key. This asks for the list of models, which costs nothing."""
        try:
            await self._request("GET", "models", None, timeout)
        except Failure as failure:
            return failure.status not in (None, 401)  # not every server has the list
        return True

    async def ask(self, instructions: str, case: str, timeout: float, images: Sequence[str] = ()) -> Answer:
        """The answer, or Failure. If the server rejects system turns, the user turn gets the instructions."""
        if self._supports_system is not False:
            try:
                return await self._complete(instructions, case, images, timeout, system=True)
            except Failure as failure:
                # Servers word this refusal in many ways, and some report a chat template's error as a server error.
                if self._supports_system or not (failure.status in (400, 422) or _ROLE_ERROR.search(failure.quoted)):
                    raise
        return await self._complete(instructions, case, images, timeout, system=False)

    async def _complete(
        self, instructions: str, case: str, images: Sequence[str], timeout: float, *, system: bool
    ) -> Answer:
        turns = {"system": instructions, "user": case} if system else {"user": f"{instructions}\n\n{case}"}
        body: dict[str, Any] = {"model": self.model}
        body["messages"] = [{"role": role, "content": content} for role, content in turns.items()]
        if urls := _image_urls(images):
            parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            body["messages"][-1]["content"] = [*parts, {"type": "text", "text": turns["user"]}]
        if self._supports_temperature:
            body["temperature"] = 0
        if self.reasoning_effort:
            body["reasoning_effort"] = self.reasoning_effort
        try:
            answer = self._parse_answer(await self._request("POST", "chat/completions", body, timeout))
        except Failure as failure:
            if not (failure.is_refusal and "temperature" in body and "temperature" in failure.quoted):
                raise
            self._supports_temperature = False  # some reasoning models reject it
            return await self._complete(instructions, case, images, timeout, system=system)
        self._supports_system = system or bool(self._supports_system)
        return answer

    def _parse_answer(self, response: httpx.Response) -> Answer:
        try:
            choice = (body := response.json())["choices"][0]
            text, reason = _text_of(choice["message"].get("content")), str(choice.get("finish_reason") or "").lower()
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._failure(response, "no chat completion: ") from None
        if body.get("error") or choice.get("error"):
            raise self._failure(response)
        self._gives_finish_reasons |= bool(reason)
        if reason in _TRUNCATED:
            return Answer(text, reason)
        if reason not in _COMPLETE and self._gives_finish_reasons:
            how = f"finish_reason {excerpt(self.redact(reason))}, {quote_ending(self.redact(text))}"
            raise self._failure(response, quoted=f"an answer that broke off: {how}")
        if not text.strip():
            raise self._failure(response, "an empty answer: ")
        return Answer(text)

    def _new_http(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            timeout=None,
            follow_redirects=True,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),  # servers close idle connections after 5 s
            event_hooks={"request": [self._add_credentials]},
        )

    async def _request(self, method: str, route: str, body: Any, timeout: float) -> httpx.Response:
        earlier, self._loop = self._loop, asyncio.get_running_loop()
        if earlier and earlier is not self._loop:  # a tool has blocked the earlier loop, and its connections with it
            self._http = self._new_http()
        try:
            async with asyncio.timeout(timeout):
                response = await self._http.request(method, f"{self.url}/{route}", json=body)
        except TimeoutError:
            raise Failure(f"no answer in {timeout:g} s", timed_out=True) from None
        except (httpx.RequestError, httpx.InvalidURL) as error:
            raise Failure(self.redact(first_line(error))) from None
        if not response.is_success:
            raise self._failure(response)
        return response

    async def _add_credentials(self, request: httpx.Request) -> None:
        """Add the credentials to a request, unless a redirect has led to another server or away from TLS."""
        for name in self._credentials:
            request.headers.pop(name, None)
        if request.url.netloc == self._address.netloc and request.url.scheme in (self._address.scheme, "https"):
            request.headers.update(self._credentials)

    def _failure(self, response: httpx.Response, prefix: str = "", quoted: str = "") -> Failure:
        message: Any = response.text
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            body = response.json()
            message = body.get("error") or body.get("message") or body["choices"][0]["error"]
            message = message["message"]
        quoted = quoted or f"HTTP {response.status_code}: {prefix}{excerpt(self.redact(str(message)), 300)}"
        return Failure(quoted, response.status_code, retry_after=_retry_after(response.headers))


def quote_ending(text: str) -> str:
    return f"ending in {excerpt(text[-120:], 200)}"


def _openai_headers() -> dict[str, str]:
    """The headers that OpenAI's library would take from the environment, apart from the key."""
    lines = (line.partition(":") for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines())
    headers = {name: value for name, variable in _OPENAI_IDS.items() if (value := read_key(variable))}
    return headers | {name.strip(): value.strip() for name, colon, value in lines if colon}


def _text_of(content: Any) -> str:
    """A message's text. If the content is a list of parts, the reasoning parts are left out."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    return "".join(part["text"] for part in parts if part.get("type", "text") in ("text", "output_text"))


def _retry_after(headers: httpx.Headers) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):  # the header is missing, or is a date
            if (seconds := float(headers[name]) * unit) > 0:
                return seconds
    return None


def _image_urls(digests: Sequence[str]) -> list[str]:
    """Text may spell the mark of an image that there is not."""
    found = (image_store.opened(mark_of(digest)) for digest in digests)
    return [pictures.thumbnail_url(picture, _IMAGE_SIDE) for picture in found if not isinstance(picture, str)]
