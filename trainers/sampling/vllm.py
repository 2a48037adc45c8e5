"""Sampling on a vLLM server, which loads the policy's weights from a shared folder before each batch.

All ranks call every method, but only rank 0 talks to the server. The latest weight files stay until newer ones replace
them, so a server that restarts gets the right weights even if the policy has trained further.

With `sampling.colocate` the server sleeps, except from a `sync` to the end of the batch that follows it.
"""

import asyncio
import math
import shutil
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import torch

from conf.schema import Sampling
from data.episodes import ModelInput, Turn
from trainers.distributed.ranks import Ranks
from trainers.models.quantization import NONE
from trainers.models.roles import policy_files
from trainers.runtime.memory import free_memory
from trainers.sampling.agreement import Agreement, Probe
from trainers.sampling.client import INITIAL_VERSION, Client, Served, ServerUnavailable
from trainers.sampling.completions import Body, Completions, request_body
from trainers.sampling.sampler import Pending, Play, SampleRequest, settings_for
from trainers.sampling.server_process import ServerProcess
from trainers.sampling.serving import Serving, version_fault
from trainers.sampling.transfer import write_adapter, write_weights
from trainers.sampling.turn_queue import TurnService
from trainers.scoring.executor import OnProgress
from trainers.scoring.loaded import LoadedModel

T = TypeVar("T")

_PROBE_TOKENS, _PROBE_LENGTH = 64, 16  # tokens in the whole probe, and in each of its completions
_HALF_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class _ServedTurns(TurnService):
    def __init__(self, episodes: int, send: Callable[[list[int], Sequence[int], int], Future[Turn]]) -> None:
        super().__init__(episodes)
        self.send = send

    def request(self, episode: int, prompt: list[int], seed: Sequence[int], max_tokens: int) -> Future[Turn]:
        return self.send(prompt, seed, max_tokens)


class VllmSampler:
    """Samples on the server that `serving` describes. It owns `folder`, and checks weights with the prompt `probe`."""

    def __init__(self, serving: Serving, ranks: Ranks, folder: Path, probe: list[int], remedy: str) -> None:
        self.serving, self.ranks, self.folder, self.settings = serving, ranks, folder, serving.config.sampling
        self._client = Client(serving.url, self.settings.patience, remedy)
        self._served, self._dtype = Served(id=""), ""  # as the server last reported them to rank 0
        self._probe, self._stop_ids = probe, list[int]()
        vocabulary_size = serving.model.get_text_config().vocab_size
        self._completions = Completions(self._client, vocabulary_size, self.settings.max_new_tokens)
        self._agreement = Agreement(self.settings.temperature if serving.needs_log_probs else 1.0)
        self._in_flight: Callable[[], object] | None = None  # waits for the batch that is being sampled
        self._repairing, self._repairs = asyncio.Lock(), 0  # of a server that failed in the middle of episodes
        # What the server should hold. If `_weights` is None, that is the weights that it started with.
        self._weights: Path | None = None
        self._adapter: Path | None = None
        self._has_base = False  # whether those weights are the base of the policy's adapter
        # What the server has loaded.
        self._loaded_weights: Path | None = None
        self._loaded_adapter: str | None = None
        self._weights_lost = False  # whether it may have discarded them in its sleep
        self._is_put_to_sleep = False  # by this sampler, which has not woken it since

    def watch(self, process: ServerProcess) -> None:
        """On rank 0: the server is this process, which `start` waits for, and whose end is an error at once."""
        self._client.process = process

    def start(self) -> None:
        """Reject a server that is unreachable, or that was not started with the settings that the run needs."""
        if self.settings.command:
            self._client.on_main(self.ranks, lambda is_retry: self._client.wait_until_ready())
        self._client.on_main(self.ranks, lambda is_retry: self._inspect(), is_first=True)
        self.ranks.on_main(self._remove_old_files)  # a killed attempt may have left some
        if self.settings.colocate:
            self._client.on_main(self.ranks, self._sleep)

    def sync(self, policy: LoadedModel) -> None:
        self.ranks.on_main(self._wait_for_batch)
        self._write(policy)
        self._stop_ids = policy.stop_ids()
        self._make_room()
        probe = Probe.of(self._client.on_main(self.ranks, self._update), policy, self._agreement.temperature)
        self.ranks.on_main(partial(self._check_probe, probe, own_fp32=policy.scorer.precision == torch.float32))

    def submit(self, requests: Sequence[SampleRequest], on_progress: OnProgress | None = None) -> Pending:
        """The server samples in the background, so the model may train meanwhile. A colocated one finishes first."""
        attempt = partial(self._sample_batch, list(requests), on_progress)
        return self._in_background(lambda: self._client.submit(attempt).result)

    def play(self, rows: int, play: Play[T], *, greedy: bool = False) -> Callable[[], list[T]]:
        """Rank 0 runs all the episodes. The server's prefix cache holds their earlier turns."""

        def start() -> Callable[[], list[T]]:
            self._client.submit(self._make_ready).result()
            send = partial(self._request_turn, settings_for(self.settings, greedy))
            finish = play(range(rows), lambda count: _ServedTurns(count, send))

            def finish_and_check() -> list[T]:
                results = finish()
                self._client.submit(lambda is_retry: self._check_unversioned(), 0).result()
                return results

            return finish_and_check

        return self._in_background(start)

    def _in_background(self, start: Callable[[], Callable[[], list[T]]]) -> Callable[[], list[T]]:
        """Call `start` on rank 0. It returns a function that waits for its results, which all ranks then get."""
        if self.settings.colocate and self.ranks.gather(self._is_put_to_sleep)[0]:
            self._make_room()
        started: list[Callable[[], list[T]]] = []
        self.ranks.on_main(lambda: started.append(cache(start())))
        self._in_flight = started[0] if started else None

        def wait() -> list[T]:
            self._in_flight = None if self._in_flight in started else self._in_flight
            return self.ranks.on_main(lambda: started[0]())

        if not self.settings.colocate:
            return wait
        results = wait()
        self._client.on_main(self.ranks, self._sleep)
        return lambda: results

    def close(self) -> None:
        """Cancel any batch in flight, and remove the folder. This does not wait for other ranks."""
        self._client.close(self._loaded_adapter)
        if self.ranks.main:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _make_room(self) -> None:
        """Before a colocated server wakes, every rank gives back the GPU memory that PyTorch has cached."""
        if self.settings.colocate:
            free_memory()
            self.ranks.gather(None)

    async def _sleep(self, is_retry: bool) -> None:
        """An adapter needs its base again. Any other policy is sent whole, so the server need not keep its weights."""
        keep_weights = bool(self.serving.rank)
        self._weights_lost |= not keep_weights or await self._client.is_asleep()
        await self._client.sleep(keep_weights=keep_weights)
        self._is_put_to_sleep = True

    def _wait_for_batch(self) -> None:
        """Wait for any batch in flight, so that all of it is sampled from the same weights."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            in_flight()

    def _write(self, model: LoadedModel) -> None:
        """Write the weights or the adapter that the server needs. Folder names are unique, to defeat stale caches."""
        dtype = _HALF_TYPES.get(self.ranks.gather(self._dtype)[0], torch.float32)
        name = f"preftune-{uuid.uuid4().hex[:12]}"
        as_adapter = bool(self.serving.rank) and model.builder.files == policy_files(self.serving.config)
        if not as_adapter or (not self._has_base and self._needs_base(model)):
            self._weights = self.folder / f"{name}-weights"
            with ThreadPoolExecutor(1) as thread:
                if self.ranks.main:
                    thread.submit(self._remove_old_files)  # which takes seconds for a large model
                write_weights(model, self._weights, dtype, with_adapter=not as_adapter)
        self._has_base, self._adapter = as_adapter, self.folder / f"{name}-adapter" if as_adapter else None
        if self._adapter:
            write_adapter(model, self._adapter)

    def _needs_base(self, model: LoadedModel) -> bool:
        """Whether the adapter's base must be sent, because it is quantized or the server has loaded other weights."""
        if self._weights or model.builder.quantized != NONE:
            return True
        return self._client.on_main(self.ranks, lambda is_retry: self._client.weight_version()) != INITIAL_VERSION

    def _remove_old_files(self) -> None:
        for path in set(self.folder.glob("preftune-*")) - {self._weights, self._adapter}:
            shutil.rmtree(path, ignore_errors=True)

    def _check_probe(self, probe: Probe, *, own_fp32: bool) -> None:
        self._remove_old_files()
        server_fp32 = self._dtype == "float32"
        if mismatch := self._agreement.mismatch(probe, own_fp32=own_fp32, server_fp32=server_fp32):
            if not (own_fp32 and server_fp32):
                mismatch += ". If it is the right model, that may need --dtype float32 and train.precision=fp32"
            raise self._client.lost(mismatch)

    async def _inspect(self) -> None:
        client = self._client
        if fault := version_fault(await client.version()):
            raise client.lost(fault)
        self._served = await client.served()
        if not await client.has_development_routes():
            raise client.lost("cannot be given weights, as VLLM_SERVER_DEV_MODE is not set")
        settings = await client.settings()
        self._dtype = settings.get("vllm_config", {}).get("model_config", {}).get("dtype", "").removeprefix("torch.")
        if faults := list(self.serving.faults(self._served, settings)):
            raise client.lost(", and ".join(faults))

    async def _update(self, is_retry: bool) -> list[Turn]:
        """Load the current weights on the server, and sample the probe. On a retry, the server may have restarted."""
        client = self._client
        if is_retry:
            await self._inspect()
        if is_asleep := await client.is_asleep():
            self._weights_lost |= not self._is_put_to_sleep
            await client.wake("weights")
        self._is_put_to_sleep = False
        if self._weights_lost or (self._weights and (is_retry or self._weights != self._loaded_weights)):
            await client.load_weights(self._weights, self._served)
            self._loaded_weights, self._weights_lost = self._weights, False
        if is_asleep:  # only now, since loading takes memory too
            await client.wake("kv_cache")
        if self._loaded_adapter:
            await client.unload_adapter(self._loaded_adapter)
        self._loaded_adapter = self._adapter.name if self._adapter else None
        if self._adapter:
            await client.load_adapter(self._adapter)
        await client.reset_prefix_cache()
        return await self._sample_probe()

    async def _sample_probe(self) -> list[Turn]:
        length = min(_PROBE_LENGTH, self.settings.max_new_tokens)
        settings = Sampling(max_new_tokens=length, temperature=self._agreement.temperature)
        probe = SampleRequest(ModelInput(self._probe), math.ceil(_PROBE_TOKENS / length), [0])
        (turns,) = await self._sample([self._body(probe, settings, stop_ids=[], log_probs=True)])
        return turns

    async def _sample_batch(
        self, submitted: list[SampleRequest], on_progress: OnProgress | None, is_retry: bool
    ) -> list[list[Turn]]:
        """One attempt at a whole batch. A failed one is discarded, since other weights may have sampled part of it."""
        await self._make_ready(is_retry)
        requests = [
            self._body(each, settings_for(self.settings, each.greedy), self._stop_ids, self.serving.needs_log_probs)
            for each in submitted
        ]
        turns = await self._sample(requests, on_progress)
        await self._check_unversioned()
        return turns

    def _request_turn(
        self, settings: Sampling, prompt: list[int], seed: Sequence[int], max_tokens: int
    ) -> Future[Turn]:
        """A failed turn is sampled again by itself, since the tools of the earlier ones cannot be run twice."""
        request, settings = SampleRequest(ModelInput(prompt), 1, seed), replace(settings, max_new_tokens=max_tokens)
        body, repairs = self._body(request, settings, self._stop_ids, self.serving.needs_log_probs), self._repairs

        async def attempt(is_retry: bool) -> Turn:
            nonlocal repairs
            async with self._repairing:
                if is_retry and repairs == self._repairs:  # else another turn has repaired the server since
                    await self._make_ready(is_retry)
                    self._repairs += 1
                repairs = self._repairs
            ((turn,),) = await self._sample([body])
            return turn

        return self._client.submit(attempt)

    async def _make_ready(self, is_retry: bool) -> None:
        needs_update = is_retry or self._is_put_to_sleep
        if needs_update and (mismatch := self._agreement.mismatch_on_repeat(await self._update(is_retry))):
            raise self._client.lost(mismatch)

    async def _check_unversioned(self) -> None:
        """A server that does not name its weights is probed again, in case it has restarted."""
        if self._completions.has_versions:
            return
        if mismatch := self._agreement.mismatch_on_repeat(await self._sample_probe()):
            raise ServerUnavailable(mismatch)

    def _body(self, request: SampleRequest, settings: Sampling, stop_ids: list[int], log_probs: bool) -> Body:
        model = self._adapter.name if self._adapter else self._served.id
        return request_body(model, request, settings, stop_ids, log_probs)

    async def _sample(self, bodies: list[Body], on_progress: OnProgress | None = None) -> list[list[Turn]]:
        version = self._weights.name if self._weights else INITIAL_VERSION
        return await self._completions.sample(bodies, version, on_progress)
