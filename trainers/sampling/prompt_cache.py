"""Keeps a model's KV cache between the turns of a chat, so that each turn computes only its new tokens.

A prompt may diverge from the cached tokens, for example when the template drops the last completion's reasoning. With
full attention, the cache is cropped at that point. A sliding window or a recurrent state cannot be cropped, so a
snapshot is kept from where the last prompt diverged. The next prompt will most likely start with that prefix too.
"""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from os.path import commonprefix
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

from trainers.kernels.mixers import continues_one_token_at_a_time
from trainers.patches.fast_path import Results
from trainers.scoring.probe import proves_scores
from trainers.scoring.scorer import Scorer

_CHUNK = 1024  # tokens in one forward pass, which bounds the attention mask of [new tokens, all tokens]


class PromptCache:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self._parameters = inspect.signature(scorer.body.forward).parameters
        self._keyword = "cache" if "cache" in self._parameters else "past_key_values"  # by transformers' version
        self._needs_single_tokens = continues_one_token_at_a_time(scorer.body)
        self._ids: list[int] = []  # the tokens in the cache
        self._cache: Any = None
        self._snapshot: tuple[list[int], Any] = ([], None)

    @classmethod
    def of(cls, scorer: Scorer) -> "PromptCache | None":
        """A cache for this model, or None if its results differ from those of a plain forward pass."""
        cache = cls(scorer)
        if cache._keyword not in cache._parameters:  # given an older Mamba's `cache_params`, `generate` reads all again
            return None
        # It has no kernel of its own, so nothing but rounding depends on the precision.
        return cache if proves_scores("A chat's cache", scorer, partial(_compare, scorer), near=math.inf) else None

    @contextmanager
    def prefilled(self, prompt: list[int], sampled: list[int]) -> Iterator[dict[str, Any]]:
        """Cache all but the prompt's last token, and yield `generate`'s arguments. The block must fill `sampled`."""
        try:
            self._move_to(prompt[:-1])
            yield {self._keyword: self._cache} if self._ids else {}
        except BaseException:  # a forward pass may have stopped between two layers
            self._ids, self._cache = [], None
            raise
        self._ids = [*prompt, *sampled][:-1] if self._ids else []

    def _move_to(self, ids: list[int]) -> None:
        shared = len(commonprefix([self._ids, ids]))
        if not shared:
            self._ids, self._cache = [], None
        elif shared < len(self._ids) and self._can_crop():
            self._cache.crop(shared - len(self._ids))
            self._ids = ids[:shared]
        elif shared < len(self._ids):
            prefix = self._snapshot[0]
            self._ids, self._cache = self._snapshot if ids[: len(prefix)] == prefix else ([], None)
            self._snapshot = ([], None)
            self._prefill(ids[len(self._ids) : shared])
            self._snapshot = (self._ids, deepcopy(self._cache))
        self._prefill(ids[len(self._ids) :])

    def _can_crop(self) -> bool:
        return type(self._cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in self._cache.layers)

    def _prefill(self, ids: list[int]) -> torch.Tensor | None:
        """Add tokens to the cache, and return the last token's final hidden state."""
        states, device = None, self.scorer.model.device
        with self.scorer.plain():
            while ids:
                first = len(self._ids)
                size = 1 if first and self._needs_single_tokens else _CHUNK
                chunk, ids = ids[:size], ids[size:]
                inputs = {"input_ids": torch.tensor([chunk], device=device), self._keyword: self._cache}
                if "position_ids" in self._parameters:
                    inputs["position_ids"] = torch.arange(first, first + len(chunk), device=device)[None]
                output = self.scorer.body(**inputs, use_cache=True)
                self._ids, self._cache = self._ids + chunk, output[self._keyword]
                states = output.last_hidden_state[0, -1]
        return states


@torch.no_grad()
def _compare(scorer: Scorer) -> Results:
    """A text's last hidden state: computed in parts with two rollbacks, and computed in one pass."""
    ids, cache = list(range(5, 17)), PromptCache(scorer)
    with scorer.autocast():
        for prefix in ([*ids[:4], 20, 21], [*ids[:7], 22], ids[:9]):
            cache._move_to(prefix)
        found, expected = cache._prefill(ids[9:]), PromptCache(scorer)._prefill(ids)
    assert found is not None and expected is not None
    return [(found, expected)]
