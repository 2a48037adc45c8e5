"""The built-in sampling engine, which generates from one model in this process.

It uses continuous batching where the model allows that, and `generate` otherwise. Each completion has its own random
numbers, so it depends neither on that choice nor on the rest of the batch. The model's generation config is ignored.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from conf.schema import Sampling
from data.batching.batches import pad, pad_mask, to_device
from data.episodes import Turn
from data.images import has_images
from trainers.kernels.graphs import Capture
from trainers.kernels.mixers import owns_convolution
from trainers.memory.estimate import MAX_ROWS, STATE_TOKENS, SamplingBudget
from trainers.models.structure import language_model
from trainers.sampling.decoding import Decoder, Group, OpenTurn, batches_continuously, decoding_graphs
from trainers.sampling.prompt_cache import PromptCache
from trainers.sampling.turn_decoding import TurnBatch, TurnDecoder, WholeTurns, continues_turns
from trainers.sampling.weights import sampling_weights
from trainers.scoring.executor import OnProgress
from trainers.scoring.scorer import Scorer

_MAX_GROUP_SIZE = 8  # completions that share one copy of a prompt
_MIN_PASSES = 16  # that repay a copy of the weights, or a CUDA graph
_USUAL_BUDGET = SamplingBudget(32768, copies_weights=False)
OnSample = Callable[[Tensor], None]  # gets the next token of each row


class SamplingEngine:
    """Samples in this process, from the scorer's own model."""

    def __init__(
        self,
        scorer: Scorer,
        settings: Sampling,
        stop_ids: list[int],
        vocabulary: int,
        budget: SamplingBudget = _USUAL_BUDGET,
    ) -> None:
        self.scorer, self.settings, self.stop_ids = scorer, settings, stop_ids
        self.vocabulary = vocabulary  # the tokenizer's size. The head may have padding rows beyond it.
        self._batch_tokens, self._copies_weights = settings.batch_tokens or budget.tokens, budget.copies_weights
        # In the order of transformers' `generate`.
        self._warpers = [TopKLogitsWarper(settings.top_k)] if settings.top_k else []
        self._warpers += [TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []
        self._warpers += [MinPLogitsWarper(settings.min_p)] if settings.min_p else []
        self._state_tokens = STATE_TOKENS if any(map(owns_convolution, language_model(scorer.model).modules())) else 0

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[list[int]],
        count: int,
        seeds: Sequence[Sequence[int]],
        on_progress: OnProgress | None = None,
    ) -> list[list[Turn]]:
        """`count` turns for each prompt, from that prompt's seed."""
        if not prompts:
            return []
        limit = self.settings.max_new_tokens
        turns = [OpenTurn.seeded(prompt, count, seed, limit) for prompt, seed in zip(prompts, seeds, strict=True)]
        groups = [
            Group(prompt, own[start : start + _MAX_GROUP_SIZE])
            for prompt, own in zip(prompts, turns, strict=True)
            for start in range(0, count, _MAX_GROUP_SIZE)
        ]
        sample = self._decode if batches_continuously(self.scorer) else self._generate
        with self._sampling():
            for group in sample(groups):
                if on_progress:
                    on_progress(len(group.turns) / count)
        return [[turn.closed() for turn in own] for own in turns]

    @contextmanager
    def turn_batch(self, episodes: int) -> Iterator[TurnBatch]:
        """What samples the turns of so many episodes, as they come. The weights must not change within the block."""
        is_continuous = batches_continuously(self.scorer)
        continues = is_continuous and continues_turns(self.scorer, self._state_tokens)

        def sample_whole(turns: list[OpenTurn]) -> None:
            for _, alike in groupby(sorted(turns, key=lambda turn: len(turn.noise)), lambda turn: len(turn.noise)):
                groups = [Group(turn.input.ids, [turn]) for turn in alike]
                list(self._decode(groups) if is_continuous else self._generate(groups))

        with torch.no_grad(), self._sampling():
            given = (self._batch_tokens, self._sample_tokens, self.stop_ids, self._state_tokens)
            yield TurnDecoder(self.scorer, episodes, *given, self._capture()) if continues else WholeTurns(sample_whole)

    @torch.no_grad()
    def stream(
        self,
        turn: OpenTurn,
        on_token: Callable[[int], None],
        cache: PromptCache | None = None,
        repetition_penalty: float = 1.0,
    ) -> None:
        """Fill in a turn as `sample` would, and pass each token to `on_token`, including the stop token."""
        sampled: list[int] = []

        def on_sample(tokens: Tensor) -> None:
            if not sampled or sampled[-1] not in self.stop_ids:  # on a Mac, `generate` notices the end a step late
                sampled.append(int(tokens))
                on_token(sampled[-1])

        prompt = turn.input.ids
        cache = None if has_images(prompt) else cache
        prefill: AbstractContextManager[dict[str, Any]] = cache.prefilled(prompt, sampled) if cache else nullcontext({})
        with self.scorer.autocast(keep_casts=True), prefill as past:
            self._generate_rows([turn], on_sample, repetition_penalty=repetition_penalty, **past)

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        copies = self._copies_weights and self.settings.max_new_tokens >= _MIN_PASSES
        with sampling_weights(self.scorer) if copies else nullcontext(), self.scorer.autocast(keep_casts=True):
            yield

    def _capture(self) -> Capture | None:
        return decoding_graphs(self.scorer) if self.settings.max_new_tokens >= _MIN_PASSES else None

    def _concurrent_groups(self, group: Group, tokens: int) -> int:
        """How many groups like this one, of `tokens` tokens each, can be sampled at once."""
        tokens += self._state_tokens * len(group.turns)
        return max(1, min(self._batch_tokens // tokens, MAX_ROWS // len(group.turns)))

    def _sample_tokens(self, logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Sample a token for each row by inverting the CDF at `noise`, and return it with its log-probability.

        The log-probability is taken before top-k, top-p and min-p. A greedy token's is taken at a temperature of 1.
        """
        temperature, logits = self.settings.temperature, logits[:, : self.vocabulary].float()
        logits = logits if temperature in (0, 1) else logits / temperature
        probabilities = logits.softmax(1)
        if temperature == 0:
            sampled = logits.argmax(1, keepdim=True)
        else:
            for warper in self._warpers:
                logits = warper(None, logits)
            cumulative = (logits.softmax(1) if self._warpers else probabilities).cumsum(1)
            sampled = torch.searchsorted(cumulative, (1 - noise[:, None]) * cumulative[:, -1:])
            sampled.clamp_(max=logits.shape[1] - 1)
        return sampled[:, 0], probabilities.gather(1, sampled)[:, 0].log()

    def _decode(self, groups: list[Group]) -> Iterator[Group]:
        groups, capture = _longest_first(groups), self._capture()
        while groups:  # when the groups get half as long, a new cache with twice the slots takes over
            slots = self._concurrent_groups(groups[0], longest := groups[0].max_tokens)
            size = max(slots, sum(2 * group.max_tokens > longest for group in groups))
            yield from Decoder(self.scorer, groups[:size], slots, capture).run(self._sample_tokens, self.stop_ids)
            groups = groups[size:]

    def _generate(self, groups: list[Group]) -> Iterator[Group]:
        """Sample with `generate`, which supports every model, but repeats prompts and waits for the longest row."""
        groups = _longest_first(groups)
        while groups:
            padded = len(groups[0].turns) * (len(groups[0].prompt) + self.settings.max_new_tokens)
            size = self._concurrent_groups(groups[0], padded)
            self._generate_rows([turn for group in groups[:size] for turn in group.turns])
            yield from groups[:size]
            groups = groups[size:]

    def _generate_rows(self, turns: list[OpenTurn], on_sample: OnSample | None = None, **options: Any) -> None:
        """Fill in the turns with one call of `generate`, which also gets `options`."""
        prompts = [turn.input.ids for turn in turns]
        noise, sampled = torch.from_numpy(np.stack([turn.noise for turn in turns])), list[Tensor]()
        parts = (pad(prompts, 0, side="left"), pad_mask(prompts, side="left"), noise)
        ids, mask, noise = (to_device(part, self.scorer.model.device) for part in parts)

        def force_sampled(input_ids: Tensor, logits: Tensor) -> Tensor:
            tokens, log_probs = self._sample_tokens(logits, noise[:, input_ids.shape[1] - ids.shape[1]])
            sampled.append(torch.stack([tokens, log_probs], 1))
            if on_sample:
                on_sample(tokens)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

        given: AbstractContextManager[dict[str, Any]] = nullcontext({"input_ids": ids})
        if any(map(has_images, prompts)):
            given = self.scorer.require_vision().plain_inputs(prompts, ids, side="left")
        with self.scorer.plain() as model, given as inputs:
            original = model.generation_config
            model.generation_config = GenerationConfig(
                max_new_tokens=noise.shape[1], eos_token_id=self.stop_ids, pad_token_id=self.stop_ids[0]
            )
            try:
                model.generate(**inputs, attention_mask=mask, logits_processor=[force_sampled], **options)
            finally:
                model.generation_config = original
        for turn, tokens in zip(turns, torch.stack(sampled, 1).tolist(), strict=True):
            for token, log_prob in tokens:
                turn.append(int(token), log_prob, self.stop_ids)


def _longest_first(groups: list[Group]) -> list[Group]:
    """Batching similar lengths wastes the least."""
    return sorted(groups, key=lambda group: -group.max_tokens)
