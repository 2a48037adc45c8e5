"""Asks a vLLM server for completions, waits for as long as it makes progress, and validates its answers."""

import asyncio
import math
from typing import Any

import numpy as np

from conf.schema import Sampling
from data.episodes import ModelInput, Turn
from trainers.runtime.event_loop import cancel_all, gather_or_cancel
from trainers.sampling.client import INITIAL_VERSION, Choice, Client, ServerUnavailable, text_only
from trainers.sampling.sampler import SampleRequest
from trainers.scoring.executor import OnProgress

Body = dict[str, Any]  # of a request to /v1/completions

_MAX_CONCURRENT = 256  # requests, each of which has its own connection
_POLL_SECONDS = 2.0  # without any answer for this long, the server is asked whether it is asleep
_TOKEN_SECONDS = 1.0  # the time allowed for each token of a completion, in addition to the patience
# The server would take any omitted setting from the model's generation config.
_NEUTRAL = {
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "ignore_eos": True,  # ignores the server's own stop tokens. Those in the request still apply.
    "watermarking": False,
}


def request_body(model: str, request: SampleRequest, settings: Sampling, stop_ids: list[int], log_probs: bool) -> Body:
    return _NEUTRAL | {
        "model": model,
        "prompt": text_only(request.input.ids, "Set sampling.engine=builtin."),
        "n": request.count,
        # A prompt's completions get this seed and the following ones, so the prompts' seeds must be far apart.
        "seed": int(np.random.default_rng(request.seed).integers(2**62)),
        "max_tokens": settings.max_new_tokens,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": settings.top_k,
        "min_p": settings.min_p,
        "stop_token_ids": stop_ids,
        "logprobs": 0 if log_probs else None,
        "return_token_ids": True,
        "return_weight_versions": True,
    }


class Completions:
    """Concurrent calls, such as those for the turns of agents, share one limit on requests and one watchdog."""

    def __init__(self, client: Client, vocabulary_size: int, max_tokens: int) -> None:
        self._client, self._token_ids, self._max_tokens = client, range(vocabulary_size), max_tokens
        self.has_versions = True  # whether every completion so far has named the weights that sampled it
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT)
        self._watchdog: asyncio.Task[Any]  # runs while any call waits, and ends only with an error
        self._waiting = self._answered = 0  # calls of `sample` in progress, and requests answered so far

    async def sample(self, requests: list[Body], version: str, on_progress: OnProgress | None) -> list[list[Turn]]:
        """Each request's turns, which the weights of this `version` must sample."""

        async def answer(request: Body) -> list[Choice]:
            async with self._slots:
                choices = await self._client.complete(request)
            self._answered += 1
            self._check_choices(choices, request, version)
            if on_progress:
                on_progress(1)
            return choices

        if not self._waiting or self._watchdog.done():
            self._watchdog = asyncio.create_task(self._watch())
        answers, watchdog = asyncio.create_task(gather_or_cancel(map(answer, requests))), self._watchdog
        self._waiting += 1
        try:
            await asyncio.wait([answers, watchdog], return_when=asyncio.FIRST_COMPLETED)
            pairs = zip((answers if answers.done() else watchdog).result(), requests, strict=True)
            return [[self._turn_of(choice, request) for choice in choices] for choices, request in pairs]
        finally:
            self._waiting -= 1
            await cancel_all([answers] if self._waiting else [answers, self._watchdog])

    async def _watch(self) -> None:
        """Raise an error once the server is asleep, or has answered no request for too long."""
        client, silence, answered = self._client, 0.0, self._answered
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            silence, answered = silence + _POLL_SECONDS if answered == self._answered else 0.0, self._answered
            if silence and await client.is_asleep():
                raise ServerUnavailable("was put to sleep")
            if silence > client.patience + _TOKEN_SECONDS * self._max_tokens:
                raise client.lost(f"has finished no completion in {silence:g} s")

    def _check_choices(self, choices: list[Choice], request: Body, version: str) -> None:
        """Require that no completion was aborted, and that all were sampled from this version of the weights."""
        if len(choices) != request["n"] or any(choice.finish_reason not in ("stop", "length") for choice in choices):
            raise ServerUnavailable("aborted a completion")
        self.has_versions &= all(choice.weight_versions for choice in choices)
        versions = {span.version for choice in choices for span in choice.weight_versions or ()}
        unexpected = versions - {version}
        if unexpected - {INITIAL_VERSION}:
            raise self._client.lost("was given other weights by another client. Each run needs a server to itself")
        if unexpected:
            raise ServerUnavailable("has restarted")

    def _turn_of(self, choice: Choice, request: Body) -> Turn:
        ids, stops = choice.token_ids, set(request["stop_token_ids"])
        if unexpected := [token for token in ids if token not in self._token_ids]:
            size = len(self._token_ids)
            raise self._client.lost(f"sampled the token id {unexpected[0]}, but the model has {size:,} tokens")
        finished = bool(ids) and ids[-1] in stops
        if not stops.isdisjoint(ids[:-1]) or not (finished or len(ids) == request["max_tokens"]):
            raise self._client.lost("ends completions by rules of its own")
        log_probs = choice.logprobs.token_logprobs if choice.logprobs and request["logprobs"] is not None else []
        if request["logprobs"] is not None and (len(log_probs) != len(ids) or not all(map(math.isfinite, log_probs))):
            raise self._client.lost("gave no finite log-probability for some token")
        return Turn(ModelInput(request["prompt"]), ids, log_probs, "stop" if finished else "length")
