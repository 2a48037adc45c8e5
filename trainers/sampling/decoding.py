"""Continuous batching: each forward pass prefills the newly admitted prompts and decodes a token of each completion.

A prompt is computed and stored once for its group. A finished completion costs nothing more, and the slot of a finished
group goes to the next prompt. The new prompts of one pass form a prefix forest, except those that continue an earlier
turn whose cache was kept. Convolutional and recurrent layers keep a state for each completion.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.batching.batches import packed_batch, to_device
from data.batching.forest import build_forest
from data.episodes import ModelInput, Turn
from data.examples import Example, Response
from data.tokens.tokenizer import shared_length
from trainers.kernels.attention import AttentionSpec, additive, attend, by_token, out_of_reach
from trainers.kernels.compiling import without_autocast
from trainers.kernels.graphs import Capture, GraphPool, dry_run, has_other_hooks
from trainers.kernels.mixers import continues_one_token_at_a_time
from trainers.kernels.packing import Packing
from trainers.memory.estimate import PREFILL_TOKENS
from trainers.patches.fast_path import Results, proves
from trainers.sampling.fixed_step import FixedStep, padded_rows
from trainers.sampling.kv_cache import CachedAttention, Table
from trainers.sampling.prefixes import Prefix, Prefixes
from trainers.sampling.states import MixerStates
from trainers.scoring.scorer import Scorer


@dataclass(kw_only=True)
class OpenTurn(Turn):
    """A turn that is being sampled."""

    noise: np.ndarray  # [max_new_tokens] a uniform random number for each token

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
    known: Prefix = field(default_factory=Prefix)  # the part of the prompt that is kept beyond this call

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


class Decoder:
    """Samples the turns of some groups. With `prefixes`, it continues the turns that are there, and adds its own.

    With `capture`, the passes that admit no prompt have fixed shapes.
    """

    def __init__(
        self,
        scorer: Scorer,
        groups: Sequence[Group],
        slots: int,
        prefixes: Prefixes | None = None,
        capture: Capture | None = None,
    ) -> None:
        self.scorer, self.prefixes, self.capture, self.device = scorer, prefixes, capture, scorer.model.device
        self._fixed: FixedStep | None = None
        self.waiting, self.active, self.rows = deque(groups), dict[int, Group](), list[Row]()
        slots, self.width = min(slots, len(groups)), max(len(group.turns) for group in groups)
        self.limit = max(len(turn.noise) for group in groups for turn in group.turns)
        self.prompts, self.completions = Table(slots, max(len(group.prompt) for group in groups)), Table()
        self.states = MixerStates(scorer.model.config, slots * self.width)

    def run(self, sample: SampleTokens, stop_ids: Sequence[int]) -> Iterator[Group]:
        """Yield each group when it has finished."""
        while self.waiting or self.active:
            new = self._admit()
            logits = self._fixed_logits(self.capture) if self.capture and not new else DecodeStep(self, new).logits()
            for slot, group in new.items():
                self.rows += [Row(turn, slot, slot * self.width + at) for at, turn in enumerate(group.turns)]
            noise = torch.from_numpy(np.array([row.turn.noise[len(row.turn.ids)] for row in self.rows]))
            sampled = torch.stack(sample(logits, to_device(noise, self.device)), 1)  # fp32 holds any id
            del logits
            for row, (token, log_prob) in zip(self.rows, sampled.tolist(), strict=True):
                row.turn.append(int(token), log_prob, stop_ids)
            self._retire()
            for slot in sorted(self.active.keys() - {row.slot for row in self.rows}):
                yield self.active.pop(slot)

    def _fixed_logits(self, capture: Capture) -> Tensor:
        own, count = self.completions, padded_rows(len(self.rows), self.completions)
        if not self._fixed or self._fixed.shape != (count, own.allocations):
            self._fixed = None  # its memory goes to the next
            self._fixed = FixedStep(self.scorer, (self.prompts, own), self.states, count, capture)
        rows = [(turn.ids[-1], state, len(turn.input.ids), len(turn.ids) - 1) for turn, _, state in self.rows]
        return self._fixed.logits(rows)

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
                if self.prefixes:
                    group.known = self.prefixes.longest(group.prompt)
                room -= len(group.prompt) - (len(group.known.ids) or shared_length(previous, group.prompt))
                previous = group.prompt
        return new

    def _retire(self) -> None:
        """Fill each finished turn's row with the last row, so that attention reads no gaps."""
        for at in reversed([at for at, row in enumerate(self.rows) if row.turn.finish_reason]):
            if self.prefixes:
                self.prefixes.add(self._prefix_of(at))
            last = self.rows.pop()
            if at < len(self.rows):
                self.rows[at] = last
                self.completions.move(len(self.rows), at, len(last.turn.ids) - 1)

    def _prefix_of(self, at: int) -> Prefix:
        """A row's prompt and completion, without the last token, which no pass has read."""
        turn, slot, state = self.rows[at]
        group, ids = self.active[slot], turn.ids[:-1]
        if len(group.known.ids) < len(group.prompt):
            rest = slice(len(group.known.ids), len(group.prompt))
            group.known = group.known.extended(group.prompt[rest], self.prompts.copy_of(slot, rest))
        own = self.completions.copy_of(at, slice(len(ids))) if ids else []
        return group.known.extended(ids, own, self.states.copy_of(state))


class DecodeStep:
    """One packed row: the forest of the new prompts, the rest of the known ones, and the last token of each row."""

    def __init__(self, decoder: Decoder, new: dict[int, Group]) -> None:
        self.decoder, device, rows = decoder, decoder.device, decoder.rows
        fresh = {slot: group.prompt for slot, group in new.items() if not group.known.ids}
        forest, ids, in_forest = build_forest(list(fresh.values()))
        paths, positions = dict(zip(fresh, in_forest, strict=True)), forest.positions.tolist() if fresh else []
        self.forest_size, self.continued = len(ids), list[tuple[int, Group, slice]]()
        for slot, group in new.items():
            if known := len(group.known.ids):
                paths[slot] = np.arange(len(ids), len(ids) + len(group.prompt) - known)
                self.continued.append((slot, group, slice(len(ids), len(ids) + len(paths[slot]))))
                ids += group.prompt[known:]
                positions.extend(range(known, len(group.prompt)))
        self.prefill = len(ids)
        if new:  # for each token to cache: its index in the packed row, its slot and its position
            stored = [(at, slot, positions[at]) for slot, path in paths.items() for at in path.tolist()]
            self.sources, self.slots, self.places = to_device(torch.tensor(stored).T.contiguous(), device)
        prompts, own = [len(row.turn.input.ids) for row in rows], [len(row.turn.ids) - 1 for row in rows]
        self._from_cache = CachedAttention.of([row.slot for row in rows], prompts, own, device) if rows else None
        ids += [row.turn.ids[-1] for row in rows]
        positions += [length + count for length, count in zip(prompts, own, strict=True)]
        predictors = [*range(self.prefill, len(ids)), *(paths[slot][-1] for slot in new for _ in new[slot].turns)]
        self.ids, depths = to_device(torch.tensor([ids, positions]), device)
        self.predictors = to_device(torch.tensor(predictors), device)
        self._within_prompts = decoder.scorer.attention(forest)
        width = decoder.width
        starts = [(paths[slot], slice(slot * width, (slot + 1) * width), new[slot].known.states) for slot in new]
        mix = decoder.states.for_pass(starts, to_device(torch.tensor([row.state for row in rows]).long(), device))
        self.packing = Packing(forest, depths, self._attend, mix=mix)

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
        if self.forest_size:
            q, k, v = (part[:, :, : self.forest_size] for part in (query, key, value))
            outputs.append(self._within_prompts(q, k, v, spec))
        with without_autocast(query):
            for slot, group, places in self.continued:
                in_slot = [part[slot : slot + 1, :, : len(group.prompt)] for part in prompts]
                outputs.append(_after_prefix(query[:, :, places], in_slot, group.known.parts(number), spec))
            if self._from_cache:
                latest = [by_token(part)[self.prefill :] for part in (query, key, value)]
                outputs.append(self._from_cache(latest, prompts, own, spec))
            return (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).to(value.dtype)


def _after_prefix(
    query: Tensor, in_slot: list[Tensor], known: Iterator[tuple[slice, list[Tensor]]], spec: AttentionSpec
) -> Tensor:
    """The attention of a prompt's new tokens. The known tokens' keys and values are first copied into its slot."""
    keys, values = in_slot
    for places, parts in known:
        keys[0, :, places], values[0, :, places] = parts
    positions = torch.arange(keys.shape[2], device=keys.device)
    mask = additive(out_of_reach(positions[-query.shape[2] :, None], positions, spec), keys)
    return attend(query.to(keys.dtype), keys, values, mask, spec).transpose(1, 2)


def batches_continuously(scorer: Scorer) -> bool:
    """Whether the scorer can sample through a `Decoder`, which needs the replaced token mixers of a packed scorer."""
    if not scorer.packed:
        return False
    if scorer.continuous is None:
        scorer.continuous = proves("Continuous batching", scorer.precision, partial(_compare_decoding, scorer))
    return scorer.continuous


def continues_turns(scorer: Scorer) -> bool:
    """Whether a `Decoder` may use `Prefixes`."""
    if scorer.continues is None and continues_one_token_at_a_time(scorer.body):
        scorer.continues = False
    elif scorer.continues is None:
        scorer.continues = proves("The cache of earlier turns", scorer.precision, partial(_compare_continuing, scorer))
    return scorer.continues


def decoding_graphs(scorer: Scorer) -> Capture | None:
    """What a `Decoder` captures its passes with, if it can."""
    if has_other_hooks(scorer):
        return None
    if scorer.captures_decoding is None and (device := scorer.model.device).type == "cuda":
        scorer.decoding_graphs = graphs = GraphPool(device)
        scorer.captures_decoding = proves(
            "A CUDA graph for sampling",
            scorer.precision,
            lambda: [*_compare_decoding(scorer, dry_run(device)), *_compare_decoding(scorer, graphs)],
        )
    return scorer.decoding_graphs if scorer.captures_decoding else None


def _compare_decoding(scorer: Scorer, capture: Capture | None = None) -> Results:
    """Three prompts in two slots."""
    given = [([5, 6, 7, 8], [[9, 10], [11]]), ([5, 12], [[13, 14, 15], [16, 17]]), ([18], [[20, 21, 22, 23]])]
    return [_decoded_and_scored(scorer, given, None, capture)]


def _compare_continuing(scorer: Scorer) -> Results:
    prefixes = Prefixes(limit=2**20)
    _decoded_and_scored(scorer, [([5, 6, 7], [[8, 9, 10]])], prefixes)
    return [_decoded_and_scored(scorer, [([5, 6, 7, 8, 9, 10, 11], [[12], [13, 14]])], prefixes)]


@torch.no_grad()
def _decoded_and_scored(
    scorer: Scorer,
    given: list[tuple[list[int], list[list[int]]]],
    prefixes: Prefixes | None,
    capture: Capture | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-probabilities of fixed completions, decoded and scored in one pass."""
    groups = [Group(ids, [OpenTurn(ModelInput(ids), noise=np.array(each)) for each in forced]) for ids, forced in given]

    def force(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return tokens, logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]

    list(Decoder(scorer, groups, 2, prefixes, capture).run(force, stop_ids=[]))
    examples = [Example(prompt, list(map(Response, turns))) for prompt, turns in given]
    expected = scorer(packed_batch(examples).to(scorer.model.device))
    return torch.tensor([sum(turn.logprobs) for group in groups for turn in group.turns]), expected.cpu()
