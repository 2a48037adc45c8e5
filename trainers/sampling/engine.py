"""The built-in sampling engine, which generates from one model in this process.

Every sample draws from random numbers of its own, so it depends neither on its neighbours nor on the
engine: continuous batching where the model allows it, and else `generate`. Nothing is read from the
model's generation config.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from conf.schema import Sampling
from data.batching.batches import pad, pad_mask, to_device
from data.episodes import ModelInput, Turn
from trainers.kernels.mixers import owns_convolution
from trainers.models.structure import language_model
from trainers.sampling.decoding import Group, OpenTurn, batches_continuously, decode
from trainers.sampling.prompt_cache import PromptCache
from trainers.scoring.executor import OnProgress
from trainers.scoring.scorer import Scorer

_MOST_ROWS = 256  # each holds logits over the whole vocabulary
_MOST_REPLIES = 8  # to one copy of a prompt. Attention reads all their tokens for each of them.
_STATE_TOKENS = 512  # a reply's recurrent states count as the keys and values of so many tokens
OnSample = Callable[[Tensor], None]  # gets the next token of each row


class SamplingEngine:
    """Samples in this process, from the scorer's own model."""

    def __init__(self, scorer: Scorer, settings: Sampling, stop_ids: list[int], vocabulary: int) -> None:
        self.scorer, self.settings, self.stop_ids = scorer, settings, stop_ids
        self.vocabulary = vocabulary  # a head may have spare rows that no token spells
        # In the order of transformers' `generate`.
        self._cuts = [TopKLogitsWarper(settings.top_k)] if settings.top_k else []
        self._cuts += [TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []
        self._cuts += [MinPLogitsWarper(settings.min_p)] if settings.min_p else []
        self._state_tokens = _STATE_TOKENS if any(map(owns_convolution, language_model(scorer.model).modules())) else 0

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[list[int]],
        count: int,
        seeds: Sequence[Sequence[int]],
        on_progress: OnProgress | None = None,
    ) -> list[list[Turn]]:
        if not prompts:
            return []
        replies = [self._open_turns(prompt, count, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        groups = [
            Group(prompt, own[start : start + _MOST_REPLIES])
            for prompt, own in zip(prompts, replies, strict=True)
            for start in range(0, count, _MOST_REPLIES)
        ]
        groups.sort(key=lambda group: -group.most_tokens)  # neighbours of like length waste the least
        draw = self._decode if batches_continuously(self.scorer) else self._generate
        with self.scorer.autocast(keep_casts=True):
            for group in draw(groups):
                if on_progress:
                    on_progress(len(group.replies) / count)
        return [[Turn(r.input, r.ids, r.logprobs, r.finish_reason) for r in own] for own in replies]

    @torch.no_grad()
    def stream(
        self,
        prompt: list[int],
        seed: Sequence[int],
        on_token: Callable[[int], None],
        cache: PromptCache | None = None,
        repetition_penalty: float = 1.0,
    ) -> None:
        """Draw the reply that `sample` would, and give each token to `on_token` at once, the stop token too."""
        drawn: list[int] = []

        def on_draw(tokens: Tensor) -> None:
            if not drawn or drawn[-1] not in self.stop_ids:  # on a Mac, `generate` notices the end a step late
                drawn.append(int(tokens))
                on_token(drawn[-1])

        reading: AbstractContextManager[dict[str, Any]] = cache.reading(prompt, drawn) if cache else nullcontext({})
        with self.scorer.autocast(keep_casts=True), reading as past:
            self._generate_rows(
                self._open_turns(prompt, 1, seed), on_draw, repetition_penalty=repetition_penalty, **past
            )

    def _open_turns(self, prompt: list[int], count: int, seed: Sequence[int]) -> list[OpenTurn]:
        noise = np.random.default_rng(seed).random((count, self.settings.max_new_tokens), "f")
        return [OpenTurn(ModelInput(prompt), noise=own) for own in noise]

    def _room(self, group: Group, tokens: int) -> int:
        """How many groups like this one, of so many tokens each, go on at once."""
        tokens += self._state_tokens * len(group.replies)
        return max(1, min(self.settings.batch_tokens // tokens, _MOST_ROWS // len(group.replies)))

    def _draw(self, logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """One token for each row, by inverting the cumulative distribution at `noise`, and its log-probability.

        That is over the whole vocabulary, whatever is cut off. A greedy token's is at a temperature of 1.
        """
        temperature, logits = self.settings.temperature, logits[:, : self.vocabulary].float()
        logits = logits if temperature in (0, 1) else logits / temperature
        probabilities = logits.softmax(1)
        if temperature == 0:
            drawn = logits.argmax(1, keepdim=True)
        else:
            for cut in self._cuts:
                logits = cut(None, logits)
            cumulative = (logits.softmax(1) if self._cuts else probabilities).cumsum(1)
            drawn = torch.searchsorted(cumulative, (1 - noise[:, None]) * cumulative[:, -1:])
            drawn.clamp_(max=logits.shape[1] - 1)
        return drawn[:, 0], probabilities.gather(1, drawn)[:, 0].log()

    def _decode(self, groups: list[Group]) -> Iterator[Group]:
        while groups:  # once the prompts are half as long, a new cache takes twice as many
            slots = self._room(groups[0], longest := groups[0].most_tokens)
            size = max(slots, sum(2 * group.most_tokens > longest for group in groups))
            yield from decode(self.scorer, groups[:size], slots, self._draw, self.stop_ids)
            groups = groups[size:]

    def _generate(self, groups: list[Group]) -> Iterator[Group]:
        """Draw through `generate`, which knows every cache, but repeats each prompt and waits for the longest reply."""
        while groups:
            padded = len(groups[0].replies) * (len(groups[0].prompt) + self.settings.max_new_tokens)
            size = self._room(groups[0], padded)
            self._generate_rows([reply for group in groups[:size] for reply in group.replies])
            yield from groups[:size]
            groups = groups[size:]

    def _generate_rows(self, replies: list[OpenTurn], on_draw: OnSample | None = None, **options: Any) -> None:
        """Fill in the turns with one call of `generate`, which also gets `options`."""
        prompts = [reply.input.ids for reply in replies]
        noise, drawn = torch.from_numpy(np.stack([reply.noise for reply in replies])), list[Tensor]()
        parts = (pad(prompts, 0, side="left"), pad_mask(prompts, side="left"), noise)
        ids, mask, noise = (to_device(part, self.scorer.model.device) for part in parts)

        def force_draw(so_far: Tensor, logits: Tensor) -> Tensor:
            tokens, log_probs = self._draw(logits, noise[:, so_far.shape[1] - ids.shape[1]])
            drawn.append(torch.stack([tokens, log_probs], 1))
            if on_draw:
                on_draw(tokens)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

        with self.scorer.plain() as model:
            own = model.generation_config
            model.generation_config = GenerationConfig(
                max_new_tokens=noise.shape[1], eos_token_id=self.stop_ids, pad_token_id=self.stop_ids[0]
            )
            try:
                model.generate(ids, attention_mask=mask, logits_processor=[force_draw], **options)
            finally:
                model.generation_config = own
        for reply, tokens in zip(replies, torch.stack(drawn, 1).tolist(), strict=True):
            for token, log_prob in tokens:
                reply.append(int(token), log_prob, self.stop_ids)
