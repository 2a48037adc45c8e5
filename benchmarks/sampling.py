"""Sampling several replies to each prompt, here and with plain batched `generate`, in turn in one process."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from conf.schema import Sampling
from data.batching.batches import pad, pad_mask
from data.tokens.endings import stop_token_ids
from trainers.kernels.attention import prefer_flash_attention
from trainers.models.files import ModelFiles
from trainers.sampling.engine import SamplingEngine
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

REPLIES = 4


def time_sampling(
    files: ModelFiles, prompts: Sequence[list[int]], batch_size: int, device: torch.device, bf16: bool, repeats: int
) -> Iterator[tuple[str, float, int]]:
    """Each run's side, seconds and reply tokens.

    `generate` takes its prompts sorted by length, as we do, in the best of 1, 2 or 4 times `batch_size` at once.
    """
    tokenizer, settings = files.tokenizer(), Sampling()
    stops, precision = stop_token_ids(tokenizer), torch.bfloat16 if bf16 else torch.float32
    # We sample from the fp32 weights that are being trained. `generate` is spared the casts.
    plain, scorer = files.weights(precision).to(device), Scorer(files.weights(torch.float32).to(device), precision)
    prefer_flash_attention()
    speed_up_layers(scorer.model, device, precision)
    choose_packing(scorer, "auto", max(map(len, prompts)) + settings.max_new_tokens)
    options: dict[str, Any] = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    options |= {"num_return_sequences": REPLIES, "eos_token_id": stops, "pad_token_id": stops[0]}

    def ours(seed: int) -> int:
        sampler = SamplingEngine(scorer, settings, stops, len(tokenizer))
        drawn = sampler.sample(prompts, REPLIES, [[seed, at] for at in range(len(prompts))])
        return sum(len(sample.ids) for samples in drawn for sample in samples)

    def theirs(batch_size: int, seed: int) -> int:
        torch.manual_seed(seed)
        tokens, ordered = 0, sorted(prompts, key=len)
        for start in range(0, len(ordered), batch_size):
            rows = ordered[start : start + batch_size]
            ids, mask = pad(rows, 0, side="left").to(device), pad_mask(rows, side="left").to(device)
            drawn = plain.generate(ids, attention_mask=mask, max_new_tokens=settings.max_new_tokens, **options)
            for reply in drawn[:, ids.shape[1] :].tolist():
                tokens += next((at + 1 for at, token in enumerate(reply) if token in stops), len(reply))
        return tokens

    def timed(sample: Callable[..., int], *arguments: int) -> tuple[float, int]:
        started, tokens = time.perf_counter(), sample(*arguments)
        return time.perf_counter() - started, tokens

    def trial(size: int) -> float:
        seconds, tokens = timed(theirs, size, repeats)
        return tokens / seconds

    best = max({min(factor * batch_size, len(prompts)) for factor in (1, 2, 4)}, key=trial)
    for seed in range(repeats):
        yield "preftune", *timed(ours, seed)
        yield f"generate, {best} prompts a call", *timed(theirs, best, seed)
