"""Sampling on a vLLM server, which is given the model's weights through a folder before each draw.

All ranks call every method, and rank 0 alone talks to the server. The files of the last weights stay until the next
replace them, so a server that restarts is brought up to date even when the model has trained on since.
"""

import asyncio
import math
import shutil
import uuid
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from conf.schema import Sampling
from data.episodes import ModelInput, Turn
from trainers.distributed.ranks import Ranks
from trainers.models.files import policy_files
from trainers.models.quantization import NONE
from trainers.sampling.agreement import Agreement, Probe
from trainers.sampling.client import INITIAL_VERSION, Choice, Client, Served, ServerUnavailable
from trainers.sampling.sampler import Pending, SampleRequest
from trainers.sampling.serving import Serving
from trainers.sampling.transfer import write_adapter, write_weights
from trainers.scoring.executor import OnProgress
from trainers.scoring.loaded import LoadedModel

T = TypeVar("T")

_AT_ONCE = 256  # requests, each with a connection
_FIRST_PATIENCE = 5.0  # seconds for a server that has never answered
_GLANCE = 2.0  # seconds without a reply, after which the server is asked whether it sleeps
_TOKEN_SECONDS = 1.0  # a reply may take so long for each token, beyond the patience
_PROBE_TOKENS, _PROBE_LENGTH = 64, 16  # in all, and in one reply
# The server would take whatever is left out from the model's generation config.
_NEUTRAL = {
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "ignore_eos": True,  # its own stop tokens. Those of the request still count.
    "watermarking": False,
}


class VllmSampler:
    """Samples on the server that `serving` describes. It owns `folder`, and compares models on the prompt `probe`."""

    def __init__(self, serving: Serving, ranks: Ranks, folder: Path, probe: list[int], remedy: str) -> None:
        self.serving, self.ranks, self.folder, self.settings = serving, ranks, folder, serving.config.sampling
        self._client = Client(str(self.settings.url), self.settings.patience, remedy)
        self._served, self._dtype = Served(id=""), ""  # as the server last told rank 0
        self._probe, self._stop_ids = probe, list[int]()
        self._token_ids = range(serving.model.get_text_config().vocab_size)
        self._agreement = Agreement(self.settings.temperature if serving.needs_log_probs else 1.0)
        self._flight: Future[list[list[Turn]]] | None = None
        # What the server should hold. Without weights, those that it started with.
        self._weights: Path | None = None
        self._adapter: Path | None = None
        self._has_base = False  # whether those weights are the ones under the policy's adapter
        # What it has been given.
        self._given_weights: Path | None = None
        self._given_adapter: str | None = None
        self._slept = False

    def start(self) -> None:
        """Refuse a server that is missing, or that was not started as the run needs it."""
        patience = min(self.settings.patience, _FIRST_PATIENCE)
        self._retry_on_main(lambda again: self._inspect(), patience)
        self.ranks.on_main(self._tidy)  # what a killed attempt left

    def sync(self, policy: LoadedModel) -> None:
        self.ranks.on_main(self._let_flight_end)
        self._write(policy)
        self._stop_ids = policy.stop_ids()
        probe = Probe.of(self._retry_on_main(self._update), policy, self._agreement.temperature)
        self.ranks.on_main(partial(self._judge, probe, own_fp32=policy.scorer.precision == torch.float32))

    def submit(self, requests: Sequence[SampleRequest], on_progress: OnProgress | None = None) -> Pending:
        """The server samples in the background, so the model may train meanwhile."""
        attempt = partial(self._draw, list(requests), on_progress)
        self._flight = flight = self._client.submit(self._client.retry(attempt)) if self.ranks.main else None
        return lambda: self.ranks.on_main(lambda: flight.result() if flight else [])

    def close(self) -> None:
        """Drop any batch in flight, and remove the folder. It waits for no other rank."""
        self._client.close(self._given_adapter)
        if self.ranks.main:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _retry_on_main(self, attempt: Callable[[bool], Awaitable[T]], patience: float | None = None) -> T:
        return self.ranks.on_main(lambda: self._client.submit(self._client.retry(attempt, patience)).result())

    def _let_flight_end(self) -> None:
        """Wait for a batch in flight, all of which must come from the weights that it began with."""
        flight, self._flight = self._flight, None
        if flight and not flight.done():
            flight.result()

    def _write(self, model: LoadedModel) -> None:
        """Write what the server lacks of this model. Each folder has a new name, so no cache can stand in for it."""
        dtype = torch.bfloat16 if self.ranks.gather(self._dtype)[0] == "bfloat16" else torch.float32
        name = f"preftune-{uuid.uuid4().hex[:12]}"
        by_adapter = bool(self.serving.rank) and model.builder.files == policy_files(self.serving.config)
        if not by_adapter or (not self._has_base and self._lacks_base(model)):
            self._weights = self.folder / f"{name}-weights"
            write_weights(model, self._weights, dtype, with_adapter=not by_adapter)
        self._has_base, self._adapter = by_adapter, self.folder / f"{name}-adapter" if by_adapter else None
        if self._adapter:
            write_adapter(model, self._adapter)

    def _lacks_base(self, model: LoadedModel) -> bool:
        """Whether the server lacks the weights under the adapter, as they are quantized or it was given others."""
        if self._weights or model.builder.quantized != NONE:
            return True
        return self._retry_on_main(lambda again: self._client.weight_version()) != INITIAL_VERSION

    def _tidy(self) -> None:
        for path in set(self.folder.glob("preftune-*")) - {self._weights, self._adapter}:
            shutil.rmtree(path, ignore_errors=True)

    def _judge(self, probe: Probe, *, own_fp32: bool) -> None:
        self._tidy()
        server_fp32 = self._dtype == "float32"
        if fault := self._agreement.fault(probe, own_fp32=own_fp32, server_fp32=server_fp32):
            if not (own_fp32 and server_fp32):
                fault += ". If it is the right model, that may need --dtype float32 and train.precision=fp32"
            raise self._client.lost(fault)

    async def _inspect(self) -> None:
        client = self._client
        self._served = await client.served()
        if not await client.has_development_routes():
            raise client.lost("cannot be given weights, as VLLM_SERVER_DEV_MODE is not set")
        settings = await client.settings()
        self._dtype = settings.get("vllm_config", {}).get("model_config", {}).get("dtype", "").removeprefix("torch.")
        if faults := list(self.serving.faults(self._served, settings)):
            raise client.lost(", and ".join(faults))

    async def _update(self, again: bool) -> list[Turn]:
        """Give the server what it should hold, and draw the probe. When tried `again`, it may be a new server."""
        client = self._client
        if again:
            await self._inspect()
        if await client.is_asleep():
            self._slept = True  # which may have cost it its weights
            await client.wake()
        if self._slept or (self._weights and (again or self._weights != self._given_weights)):
            await client.load_weights(self._weights, self._served)
            self._given_weights, self._slept = self._weights, False
        if self._given_adapter:
            await client.unload_adapter(self._given_adapter)
        self._given_adapter = self._adapter.name if self._adapter else None
        if self._adapter:
            await client.load_adapter(self._adapter)
        await client.reset_prefix_cache()
        return await self._draw_probe()

    async def _draw_probe(self) -> list[Turn]:
        length = min(_PROBE_LENGTH, self.settings.max_new_tokens)
        settings = Sampling(max_new_tokens=length, temperature=self._agreement.temperature)
        probe = SampleRequest(ModelInput(self._probe), math.ceil(_PROBE_TOKENS / length), [0])
        request = self._body(probe, settings, stop_ids=[], log_probs=True)
        (choices,) = await self._ask([request])
        return [self._turn_of(choice, request) for choice in choices]

    async def _draw(
        self, submitted: list[SampleRequest], on_progress: OnProgress | None, again: bool
    ) -> list[list[Turn]]:
        """One attempt at a whole batch. Nothing is kept of a failed one, as it may hold replies of other weights."""
        if again and (fault := self._agreement.fault_of_repeat(await self._update(again))):
            raise self._client.lost(fault)
        requests = [self._body(own, self.settings, self._stop_ids, self.serving.needs_log_probs) for own in submitted]
        answers = await self._ask(requests, on_progress)
        labelled = all(choice.weight_versions for choices in answers for choice in choices)
        if not labelled and (fault := self._agreement.fault_of_repeat(await self._draw_probe())):
            raise ServerUnavailable(fault)
        pairs = zip(answers, requests, strict=True)
        return [[self._turn_of(choice, request) for choice in choices] for choices, request in pairs]

    def _body(self, request: SampleRequest, settings: Sampling, stop_ids: list[int], log_probs: bool) -> dict[str, Any]:
        return _NEUTRAL | {
            "model": self._adapter.name if self._adapter else self._served.id,
            "prompt": request.input.ids,
            "n": request.count,
            # The server gives a prompt's replies this seed and those after it, so prompts must be far apart.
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

    async def _ask(self, requests: list[dict[str, Any]], on_progress: OnProgress | None = None) -> list[list[Choice]]:
        """The answers to all requests, for which it waits as long as some keep coming."""
        client, room = self._client, asyncio.Semaphore(_AT_ONCE)

        async def answer(request: dict[str, Any]) -> list[Choice]:
            async with room:
                choices = await client.complete(request)
            self._require_own(choices, request)
            if on_progress:
                on_progress(1)
            return choices

        tasks, silence = [asyncio.create_task(answer(request)) for request in requests], 0.0
        limit = client.patience + _TOKEN_SECONDS * self.settings.max_new_tokens
        try:
            pending = set(tasks)
            while pending:
                done, pending = await asyncio.wait(pending, timeout=_GLANCE, return_when=asyncio.FIRST_EXCEPTION)
                await asyncio.gather(*done)
                silence = 0.0 if done else silence + _GLANCE
                if silence and await client.is_asleep():
                    raise ServerUnavailable("was put to sleep")
                if silence > limit:
                    raise client.lost(f"has finished no reply in {silence:g} s")
            return [task.result() for task in tasks]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _require_own(self, choices: list[Choice], request: dict[str, Any]) -> None:
        """Require whole replies, all of whose tokens were drawn by the weights that this run gave the server."""
        if len(choices) != request["n"] or any(choice.finish_reason not in ("stop", "length") for choice in choices):
            raise ServerUnavailable("broke off a reply")
        labels = {span.version for choice in choices for span in choice.weight_versions or ()}
        strange = labels - {self._weights.name if self._weights else INITIAL_VERSION}
        if strange - {INITIAL_VERSION}:
            raise self._client.lost("was given other weights by another client. Each run needs a server to itself")
        if strange:
            raise ServerUnavailable("has restarted")

    def _turn_of(self, choice: Choice, request: dict[str, Any]) -> Turn:
        ids, stops = choice.token_ids, set(request["stop_token_ids"])
        if strange := [token for token in ids if token not in self._token_ids]:
            raise self._client.lost(
                f"drew the token id {strange[0]}, but the model has {len(self._token_ids):,} tokens"
            )
        finished = bool(ids) and ids[-1] in stops
        if not stops.isdisjoint(ids[:-1]) or not (finished or len(ids) == request["max_tokens"]):
            raise self._client.lost("ends replies by rules of its own")
        log_probs = choice.logprobs.token_logprobs if choice.logprobs and request["logprobs"] is not None else []
        if request["logprobs"] is not None and (len(log_probs) != len(ids) or not all(map(math.isfinite, log_probs))):
            raise self._client.lost("gave no finite log-probability for some token")
        return Turn(ModelInput(request["prompt"]), ids, log_probs, "stop" if finished else "length")
