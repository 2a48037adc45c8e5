"""Sampling replies from a policy.

Prompts of like length form a batch. Each prompt is computed once, its cache is repeated for its
samples, and a finished row leaves the batch. Every sample draws from random numbers of its own, so it
does not depend on its neighbours. Nothing is read from the model's generation config.
"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, TopPLogitsWarper

from conf.schema import Sampling
from data.batches import pad
from trainers.passes import Advance
from trainers.scorer import Scorer

_MOST_ROWS = 256  # each holds logits over the whole vocabulary


@dataclass
class Sample:
    ids: list[int]  # as drawn, with the stop token if there was one
    finished: bool

    def text(self, tokenizer: Any, continues: Sequence[int] = ()) -> str:
        """Decoded after the text that it `continues`, as some tokenizers drop the space that starts a text."""
        context, ids = list(continues[-4:]), self.ids[:-1] if self.finished else self.ids
        before, joined, alone = tokenizer.batch_decode([context, context + ids, ids], skip_special_tokens=True)
        return joined[len(before) :] if joined.startswith(before) else alone


class Sampler:
    """`sampler(prompts, seeds, count)` is the whole interface that another generation engine would need."""

    def __init__(self, scorer: Scorer, settings: Sampling, stop_ids: list[int], vocabulary: int) -> None:
        self.scorer, self.settings, self.stop_ids = scorer, settings, stop_ids
        self.vocabulary = vocabulary  # a head may have spare rows that no token spells

    @torch.no_grad()
    def __call__(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[Sequence[int]],
        count: int,
        advance: Advance | None = None,
    ) -> list[list[Sample]]:
        results: dict[int, list[Sample]] = {}
        # What the packing probe proved, that attention alone carries the past, makes a cache safe to rearrange.
        decode = self._decode if self.scorer.layout == "packed" else self._generate
        with self.scorer.plain() as model:
            for members in self._batches(prompts, count):
                shape = (count, self.settings.max_new_tokens)
                noise = np.concatenate([np.random.default_rng(seeds[at]).random(shape, "f") for at in members])
                rows = [prompts[at] for at in members]
                ids, mask = pad(rows, 0, side="left"), pad([[1] * len(row) for row in rows], 0, side="left")
                drawn = decode(model, *(part.to(model.device) for part in (ids, mask, torch.from_numpy(noise))))
                samples = [self._until_stop(row) for row in drawn.tolist()]
                results.update({at: samples[n * count : (n + 1) * count] for n, at in enumerate(members)})
                if advance:
                    advance(len(members))
        return [results[at] for at in range(len(prompts))]

    def _batches(self, prompts: Sequence[list[int]], count: int) -> Iterator[list[int]]:
        order = sorted(range(len(prompts)), key=lambda at: -len(prompts[at]))
        while order:
            tokens = count * (len(prompts[order[0]]) + self.settings.max_new_tokens)
            size = max(1, min(self.settings.batch_tokens // tokens, _MOST_ROWS // count))
            yield order[:size]
            order = order[size:]

    def _until_stop(self, ids: list[int]) -> Sample:
        end = next((at + 1 for at, token in enumerate(ids) if token in self.stop_ids), None)
        return Sample(ids[:end], end is not None)

    def _draw(self, logits: Tensor, noise: Tensor) -> Tensor:
        """One token for each row, by inverting the cumulative distribution at `noise`."""
        logits = logits[:, : self.vocabulary].float()
        if self.settings.temperature == 0:
            return logits.argmax(1)
        logits = logits / self.settings.temperature
        if self.settings.top_p < 1:
            logits = TopPLogitsWarper(self.settings.top_p)(None, logits)
        cumulative = logits.softmax(1).cumsum_(1)
        drawn = torch.searchsorted(cumulative, (1 - noise[:, None]) * cumulative[:, -1:])
        return drawn[:, 0].clamp_(max=logits.shape[1] - 1)

    def _decode(self, model: Any, ids: Tensor, mask: Tensor, noise: Tensor) -> Tensor:
        accepted = inspect.signature(model.forward).parameters
        cache = DynamicCache(config=model.config)
        options = {"cache" if "cache" in accepted else "past_key_values": cache, "use_cache": True}
        options |= {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(input_ids=ids, attention_mask=mask, position_ids=positions, **options).logits[:, -1]
        drawn = torch.zeros_like(noise, dtype=torch.long)
        live = torch.arange(len(noise), device=ids.device)  # the rows of `drawn` that go on
        origin = live // (len(noise) // len(ids))  # their rows in the cache
        stops, logits = torch.tensor(self.stop_ids, device=ids.device), logits[origin]
        for step in range(noise.shape[1]):
            drawn[live, step] = tokens = self._draw(logits, noise[live, step])
            going = ~torch.isin(tokens, stops)
            live, origin, tokens = live[going], origin[going], tokens[going]
            if not len(live) or step + 1 == noise.shape[1]:
                break
            if step == 0 or len(live) < len(mask):
                cache.reorder_cache(origin)
                mask, origin = mask[origin], torch.arange(len(live), device=ids.device)
            positions = mask.sum(1, keepdim=True)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            output = model(input_ids=tokens[:, None], attention_mask=mask, position_ids=positions, **options)
            logits = output.logits[:, -1]
        return drawn

    def _generate(self, model: Any, ids: Tensor, mask: Tensor, noise: Tensor) -> Tensor:
        """The same draws through `generate`, which knows every model's cache but repeats each prompt."""

        def force_draw(so_far: Tensor, logits: Tensor) -> Tensor:
            tokens = self._draw(logits, noise[:, so_far.shape[1] - ids.shape[1]])
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

        own = model.generation_config
        model.generation_config = GenerationConfig(
            max_new_tokens=noise.shape[1], eos_token_id=self.stop_ids, pad_token_id=self.stop_ids[0]
        )
        try:
            ids, mask = [part.repeat_interleave(len(noise) // len(part), 0) for part in (ids, mask)]
            return model.generate(ids, attention_mask=mask, logits_processor=[force_draw])[:, ids.shape[1] :]
        finally:
            model.generation_config = own
