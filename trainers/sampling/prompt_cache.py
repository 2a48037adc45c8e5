"""A model's cache, kept from one turn of a conversation to the next, so that a turn costs only its new tokens.

A prompt may part from what the model has read, as when the template drops the last reply's reasoning. Full attention
then forgets the tokens after that place. A sliding window or a recurrent state cannot, so the cache is also copied
where the last prompt parted, which the next one will most likely still hold.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from os.path import commonprefix
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

from trainers.patches.fast_path import Results, proves
from trainers.scoring.scorer import Scorer

_CHUNK = 1024  # tokens in one pass, as attention to a cache needs a mask of them by all tokens


class PromptCache:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self._takes = inspect.signature(scorer.body.forward).parameters
        # Its name goes by the family, and by the version of transformers.
        self._keyword = next((name for name in ("cache", "cache_params") if name in self._takes), "past_key_values")
        # The first Mamba's layers forget their state when they are given several tokens.
        self._goes_by_token = any(hasattr(module, "dt_proj") for module in scorer.body.modules())
        self._ids: list[int] = []  # that the cache has read
        self._cache: Any = None
        self._copy: tuple[list[int], Any] = ([], None)

    @classmethod
    def of(cls, scorer: Scorer) -> "PromptCache | None":
        """A cache for this model, if it gives the numbers of a plain pass."""
        return cls(scorer) if proves("A chat's cache", scorer.precision, partial(_compare, scorer)) else None

    @contextmanager
    def reading(self, prompt: list[int], drawn: list[int]) -> Iterator[dict[str, Any]]:
        """Yield the arguments with which `generate` reads only the prompt's last token. It must fill `drawn`."""
        try:
            self._hold(prompt[:-1])
            yield {self._keyword: self._cache} if self._ids else {}
        except BaseException:  # a pass may have broken off between two layers
            self._ids, self._cache = [], None
            raise
        self._ids = [*prompt, *drawn][:-1] if self._ids else []

    def _hold(self, ids: list[int]) -> None:
        shared = len(commonprefix([self._ids, ids]))
        if not shared:
            self._ids, self._cache = [], None
        elif shared < len(self._ids) and self._can_crop():
            self._cache.crop(shared - len(self._ids))
            self._ids = ids[:shared]
        elif shared < len(self._ids):
            held = self._copy[0]
            self._ids, self._cache = self._copy if ids[: len(held)] == held else ([], None)
            self._copy = ([], None)
            self._read(ids[len(self._ids) : shared])
            self._copy = (self._ids, deepcopy(self._cache))
        self._read(ids[len(self._ids) :])

    def _can_crop(self) -> bool:
        return type(self._cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in self._cache.layers)

    def _read(self, ids: list[int]) -> torch.Tensor | None:
        """Extend the cache, and return the final state of the last token."""
        states, device = None, self.scorer.model.device
        with self.scorer.plain():
            while ids:
                first = len(self._ids)
                size = 1 if first and self._goes_by_token else _CHUNK
                chunk, ids = ids[:size], ids[size:]
                inputs = {"input_ids": torch.tensor([chunk], device=device), self._keyword: self._cache}
                if "position_ids" in self._takes:
                    inputs["position_ids"] = torch.arange(first, first + len(chunk), device=device)[None]
                output = self.scorer.body(**inputs, use_cache=True)
                self._ids, self._cache = self._ids + chunk, output[self._keyword]
                states = output.last_hidden_state[0, -1]
        return states


@torch.no_grad()
def _compare(scorer: Scorer) -> Results:
    """The last state of a text that is read in parts, two of which are taken back, and of the same read at once."""
    ids, cache = list(range(5, 17)), PromptCache(scorer)
    with scorer.autocast():
        for held in ([*ids[:4], 20, 21], [*ids[:7], 22], ids[:9]):
            cache._hold(held)
        found, expected = cache._read(ids[9:]), PromptCache(scorer)._read(ids)
    assert found is not None and expected is not None
    return [(found, expected)]
