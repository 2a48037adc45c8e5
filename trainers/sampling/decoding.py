"""Continuous batching: each forward pass prefills the newly admitted prompts and decodes a token of each completion.

A prompt is computed and stored once for its group. A finished completion costs nothing more, and the slot of a finished
group goes to the next prompt. The new prompts of one pass form a prefix forest. Convolutional and recurrent
layers keep a state for each completion.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.batching.batches import packed_batch, to_device
from data.batching.forest import build_forest
from data.episodes import ModelInput, Turn
from data.examples import Example, Response
from data.images import has_images
from data.tokens.tokenizer import shared_length
from trainers.kernels.attention import AttentionSpec, by_token
from trainers.kernels.compiling import without_autocast
from trainers.kernels.graphs import Capture, GraphPool, dry_run, has_other_hooks, hook_tables
from trainers.kernels.packing import Packing
from trainers.memory.estimate import PREFILL_TOKENS
from trainers.patches.fast_path import Results, proves
from trainers.sampling.fixed_step import FixedStep, padded_rows
from trainers.sampling.kv_cache import CachedAttention, Table
from trainers.sampling.states import MixerStates
from trainers.scoring.probe import proves_scores
from trainers.scoring.scorer import Scorer


@dataclass(kw_only=True)
class OpenTurn(Turn):
    """A turn that is being sampled."""

    noise: np.ndarray  # [max_new_tokens] a uniform random number for each token

    @classmethod
    def seeded(cls, prompt: list[int], count: int, seed: Sequence[int], limit: int) -> list["OpenTurn"]:
        return [cls(ModelInput(prompt), noise=own) for own in np.random.default_rng(seed).random((count, limit), "f")]

    def closed(self) -> Turn:
        return Turn(self.input, self.ids, self.logprobs, self.finish_reason)

    def append(self, token: int, log_prob: float, stop_ids: Sequence[int]) -> None:
        if not self.finish_reason:
            self.ids.append(token)
            self.logprobs.append(log_prob)
            self.finish_reason = "stop" if token in stop_ids else "length" if len(self.ids) == len(self.noise) else None


@dataclass
class Group:
    """A prompt with the turns that are sampled for it."""

    prompt: list[int]
    turns: list[OpenTurn]

    @property
    def max_tokens(self) -> int:
        return len(self.prompt) + sum(len(turn.noise) for turn in self.turns)


# From logits [rows, vocabulary] and a random number for each row, gives each row's token and its log-probability.
SampleTokens = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Row(NamedTuple):
    """An unfinished turn."""

    turn: OpenTurn
    slot: int
    state: int  # its row among the recurrent states
    shared: int  # how many of its first tokens are in the slot
    shift: int = 0  # what its images add to its rotary positions

    @property
    def token(self) -> int:
        """The token that the next pass reads."""
        return (self.turn.ids or self.turn.input.ids)[-1]

    @property
    def own(self) -> int:
        """How many of its tokens are in its own row of the cache."""
        return len(self.turn.input.ids) + len(self.turn.ids) - 1 - self.shared


class RunningBatch:
    """The unfinished turns and their cache: `slots` slots of `tokens` tokens, each of which up to `width` rows share.

    With `capture`, the passes that admit no prompt have fixed shapes.
    """

    def __init__(self, scorer: Scorer, slots: int, width: int, tokens: int, capture: Capture | None) -> None:
        self.scorer, self.width, self.capture, self.device = scorer, width, capture, scorer.model.device
        self.prompts, self.completions, self.rows = Table(slots, tokens), Table(), list[Row]()
        self.states = MixerStates(scorer.model.config, slots * width)
        self._fixed: FixedStep | None = None

    def advance(self, sample: SampleTokens, stop_ids: Sequence[int], new: dict[int, Group]) -> None:
        """Sample a token for each row, and the first tokens of the groups that are `new` in their slots."""
        logits = self._fixed_logits(self.capture) if self.capture and not new else DecodeStep(self, new).logits()
        for slot, group in new.items():
            cells = enumerate(group.turns, slot * self.width)
            self.rows += [Row(turn, slot, cell, len(group.prompt), self.shift_of(group.prompt)) for cell, turn in cells]
        noise = torch.from_numpy(np.array([row.turn.noise[len(row.turn.ids)] for row in self.rows]))
        sampled = torch.stack(sample(logits, to_device(noise, self.device)), 1)  # fp32 holds any id
        for row, (token, log_prob) in zip(self.rows, sampled.tolist(), strict=True):
            row.turn.append(int(token), log_prob, stop_ids)

    def shift_of(self, prompt: list[int]) -> int:
        return self.scorer.require_vision().shift_of(prompt) if has_images(prompt) else 0

    def retire(self) -> None:
        """Fill each finished turn's row with the last row, so that attention reads no gaps."""
        for at in reversed([at for at, row in enumerate(self.rows) if row.turn.finish_reason]):
            last = self.rows.pop()
            if at < len(self.rows):
                self.rows[at] = last
                self.completions.move(len(self.rows), at, last.own)

    def _fixed_logits(self, capture: Capture) -> Tensor:
        tables, count = (self.prompts, self.completions), padded_rows(len(self.rows), self.completions)
        if not self._fixed or self._fixed.shape != (count, sum(table.allocations for table in tables)):
            self._fixed = None  # its memory goes to the next
            self._fixed = FixedStep(self.scorer, tables, self.states, count, capture)
        return self._fixed.logits([(row.token, row.state, row.shared, row.own, row.shift) for row in self.rows])


class Decoder(RunningBatch):
    """Samples the turns of some groups."""

    def __init__(self, scorer: Scorer, groups: Sequence[Group], slots: int, capture: Capture | None = None) -> None:
        width, longest = max(len(group.turns) for group in groups), max(len(group.prompt) for group in groups)
        super().__init__(scorer, min(slots, len(groups)), width, longest, capture)
        self.waiting, self.active = deque(groups), dict[int, Group]()
        self.limit = max(len(turn.noise) for group in groups for turn in group.turns)

    def run(self, sample: SampleTokens, stop_ids: Sequence[int]) -> Iterator[Group]:
        """Yield each group when it has finished."""
        while self.waiting or self.active:
            self.advance(sample, stop_ids, self._admit())
            self.retire()
            for slot in sorted(self.active.keys() - {row.slot for row in self.rows}):
                yield self.active.pop(slot)

    def _admit(self) -> dict[int, Group]:
        """Give free slots to waiting groups, as long as the pass stays small. Make room for the rows' next tokens."""
        longest = max((len(row.turn.ids) for row in self.rows), default=0)
        most_rows = min(self.prompts.rows * self.width, len(self.rows) + len(self.waiting) * self.width)
        self.completions.grow(len(self.rows), longest, most_rows, self.limit)
        if self.capture and 4 * len(self.active) > 3 * self.prompts.rows:  # a pass with prompts has no graph
            return {}
        new, previous, room = {}, list[int](), PREFILL_TOKENS["cpu" if self.device.type == "cpu" else "gpu"]
        for slot in range(self.prompts.rows):
            if slot not in self.active and self.waiting and room > 0:
                new[slot] = self.active[slot] = group = self.waiting.popleft()
                room -= len(group.prompt) - shared_length(previous, group.prompt)
                previous = group.prompt
        return new


class DecodeStep:
    """One packed row: the forest of the new prompts, and the last token of each row."""

    def __init__(self, decoder: RunningBatch, new: dict[int, Group]) -> None:
        self.decoder, device, rows = decoder, decoder.device, decoder.rows
        forest, ids, in_forest = build_forest([group.prompt for group in new.values()])
        paths, positions = dict(zip(new, in_forest, strict=True)), forest.positions.tolist() if new else []
        self.prefill, images = len(ids), None
        if has_images(ids) or any(row.shift for row in rows):
            pieces = list(zip(forest.sequences(ids), (segment.depth for segment in forest.segments), strict=True))
            with decoder.scorer.autocast(keep_casts=True):
                images = decoder.scorer.require_vision().in_row(pieces, [row.shift for row in rows])
        if new:  # for each token to cache: its index in the packed row, its slot and its position
            stored = [(at, slot, positions[at]) for slot, path in paths.items() for at in path.tolist()]
            self.sources, self.slots, self.places = to_device(torch.tensor(stored).T.contiguous(), device)
        prompts, own = [row.shared for row in rows], [row.own for row in rows]
        self._from_cache = CachedAttention.of([row.slot for row in rows], prompts, own, device) if rows else None
        ids += [row.token for row in rows]
        positions += [length + count for length, count in zip(prompts, own, strict=True)]
        predictors = [*range(self.prefill, len(ids)), *(paths[slot][-1] for slot in new for _ in new[slot].turns)]
        self.ids, depths = to_device(torch.tensor([ids, positions]), device)
        self.predictors = to_device(torch.tensor(predictors), device)
        self._within_prompts = decoder.scorer.attention(forest)
        starts = [(paths[slot], slice(slot * decoder.width, (slot + 1) * decoder.width)) for slot in new]
        mix = decoder.states.for_pass(starts, to_device(torch.tensor([row.state for row in rows]).long(), device))
        self.packing = Packing(forest, depths, self._attend, mix=mix, images=images)

    def logits(self) -> Tensor:
        """Run the forward pass. This can be called only once."""
        try:
            return self.decoder.scorer.next_logits(self.ids, self.packing, self.predictors)
        finally:
            del self.packing  # it refers to this step, and the cycle would keep the cache alive until the next GC

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        number, outputs = len(self.packing.attention_calls) - 1, []
        prompts, own = (table.layer(number, key, value) for table in (self.decoder.prompts, self.decoder.completions))
        for stored, fresh in zip(prompts, (key, value), strict=True) if self.prefill else ():
            stored[self.slots, :, self.places] = by_token(fresh).index_select(0, self.sources).to(stored.dtype)
        if self.prefill:
            q, k, v = (part[:, :, : self.prefill] for part in (query, key, value))
            outputs.append(self._within_prompts(q, k, v, spec))
        with without_autocast(query):
            if self._from_cache:
                latest = [by_token(part)[self.prefill :] for part in (query, key, value)]
                outputs.append(self._from_cache(latest, prompts, own, spec))
            return (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).to(value.dtype)


def batches_continuously(scorer: Scorer) -> bool:
    """Whether the scorer can sample through a `Decoder`, which needs the replaced token mixers of a packed scorer."""
    if not scorer.packed:
        return False
    if scorer.sampling.continuous is None:
        scorer.sampling.continuous = proves_scores("Continuous batching", scorer, partial(_compare_decoding, scorer))
    return scorer.sampling.continuous


def decoding_graphs(scorer: Scorer) -> Capture | None:
    """What a `Decoder` captures its passes with, if it can."""
    if has_other_hooks(hook_tables(scorer)):
        return None
    if scorer.captures_decoding is None and (device := scorer.model.device).type == "cuda":
        scorer.decoding_graphs = graphs = GraphPool(device)
        scorer.captures_decoding = proves(
            "A CUDA graph for sampling",
            scorer.precision,
            lambda: [*_compare_decoding(scorer, dry_run(device)), *_compare_decoding(scorer, graphs)],
        )
    return scorer.decoding_graphs if scorer.captures_decoding else None


def force(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """A `SampleTokens` for turns whose noise is the tokens themselves."""
    return tokens, logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]


def decoded_and_scored(scorer: Scorer, turns: Sequence[Turn]) -> tuple[Tensor, Tensor]:
    """The turns' log-probabilities as they were decoded, and as one packed pass scores them."""
    examples = [Example(turn.input.ids, [Response(turn.ids)]) for turn in turns]
    expected = scorer(packed_batch(examples).to(scorer.model.device))
    return torch.tensor([sum(turn.logprobs) for turn in turns]), expected.cpu()


@torch.no_grad()
def _compare_decoding(scorer: Scorer, capture: Capture | None = None) -> Results:
    """Three prompts in two slots."""
    given = [([5, 6, 7, 8], [[9, 10], [11]]), ([5, 12], [[13, 14, 15], [16, 17]]), ([18], [[20, 21, 22, 23]])]
    groups = [Group(ids, [OpenTurn(ModelInput(ids), noise=np.array(each)) for each in forced]) for ids, forced in given]
    list(Decoder(scorer, groups, 2, capture).run(force, stop_ids=[]))
    return [decoded_and_scored(scorer, [turn for group in groups for turn in group.turns])]
