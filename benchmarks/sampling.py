"""Sampling several completions for each prompt, here and with plain batched `generate`, in turn in one process."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from conf.schema import Config, Sampling
from data.batching.batches import pad, pad_mask
from data.tokens.endings import stop_token_ids
from trainers.distributed.ranks import join_ranks
from trainers.kernels.attention import prefer_flash_attention
from trainers.models.files import ModelFiles
from trainers.sampling.engine import SamplingEngine
from trainers.scoring.budget import sampling_budget
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

SAMPLES, NEW_TOKENS = 8, 256
Prompts = Sequence[list[int]]


class Samplers:
    def __init__(self, files: ModelFiles, device: torch.device, bf16: bool) -> None:
        precision, self.tokenizer = torch.bfloat16 if bf16 else torch.float32, files.tokenizer()
        # We sample from the fp32 weights that are being trained. `generate` is spared the casts.
        self.plain = files.weights(precision).to(device)
        self.in_fp32 = files.weights(torch.float32) if bf16 and device.type == "cpu" else None  # it may be faster
        self.scorer = Scorer(files.weights(torch.float32).to(device), precision)
        self.stops = stop_token_ids(self.tokenizer)
        prefer_flash_attention()
        speed_up_layers(self.scorer.model, device, precision)
        choose_packing(self.scorer, "auto", 1024)

    def race(self, prompts: Prompts, repeats: int) -> Iterator[tuple[str, float, int]]:
        """Each run's side, seconds and tokens. In the first turn, `generate` halves its batch while that gains."""
        best, size, fastest = len(prompts), len(prompts), 0.0
        for seed in range(repeats):
            yield "preftune, all prompts", *_timed(partial(self._ours, prompts, SAMPLES, self.stops, seed))
            while size:
                seconds, tokens = _timed(partial(self._theirs, self.plain, prompts, size, seed))
                yield f"generate, {size} prompts a call", seconds, tokens
                if seed or tokens / seconds <= fastest:
                    break
                best, size, fastest = size, size // 2, tokens / seconds
            size = best
            if self.in_fp32:
                name = f"generate in fp32, {best} prompts a call"
                yield name, *_timed(partial(self._theirs, self.in_fp32, prompts, best, seed))

    def rate_without_stops(self, prompt: list[int], count: int) -> float:
        seconds, tokens = _timed(partial(self._ours, [prompt], count, [-1], 0))
        return tokens / seconds

    def _ours(self, prompts: Prompts, count: int, stops: list[int], seed: int) -> int:
        budget = sampling_budget(self.scorer, Config(), join_ranks())
        engine = SamplingEngine(self.scorer, Sampling(max_new_tokens=NEW_TOKENS), stops, len(self.tokenizer), budget)
        drawn = engine.sample(prompts, count, [[seed, at] for at in range(len(prompts))])
        return sum(len(turn.ids) for turns in drawn for turn in turns)

    def _theirs(self, model: Any, prompts: Prompts, batch_size: int, seed: int) -> int:
        """The prompts are sorted by length, as ours are."""
        options: dict[str, Any] = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
        options |= {"num_return_sequences": SAMPLES, "eos_token_id": self.stops, "pad_token_id": self.stops[0]}
        torch.manual_seed(seed)
        tokens, ordered, device = 0, sorted(prompts, key=len), model.device
        for start in range(0, len(ordered), batch_size):
            rows = ordered[start : start + batch_size]
            ids, mask = pad(rows, 0, side="left").to(device), pad_mask(rows, side="left").to(device)
            drawn = model.generate(ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, **options)
            for row in drawn[:, ids.shape[1] :].tolist():
                tokens += next((at + 1 for at, token in enumerate(row) if token in self.stops), len(row))
        return tokens


def _timed(sample: Callable[[], int]) -> tuple[float, int]:
    started, tokens = time.perf_counter(), sample()
    return time.perf_counter() - started, tokens
