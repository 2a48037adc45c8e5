"""Continuous batching: each forward pass prefills the newly admitted prompts and decodes a token of each completion.

A slot of the KV cache holds one prompt, followed by the tokens of all its completions. So a prompt is computed once,
and attention reads it once for the whole group. A finished completion costs nothing more, and a slot whose completions
have all finished goes to the next prompt. The prompts of one pass form a prefix forest. Convolutional and recurrent
layers keep a state for each completion.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from data.batching.batches import packed_batch, to_device
from data.batching.forest import build_forest
from data.episodes import ModelInput, Turn
from data.examples import Example, Response
from trainers.kernels.attention import AttentionSpec, additive, attend, by_token
from trainers.kernels.packing import Packing
from trainers.patches.fast_path import Results, proves
from trainers.sampling.states import MixerStates
from trainers.scoring.scorer import Scorer

_PROMPT, _EMPTY = -1, -2  # owners of a place in a slot, besides the slot's completions, which count from 0
_MIN_GROWTH = 64  # tokens for each completion; the cache grows by at least this much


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

    @property
    def max_tokens(self) -> int:
        return len(self.prompt) + sum(len(turn.noise) for turn in self.turns)


# From logits [rows, vocabulary] and a random number for each row, gives each row's token and its log-probability.
SampleTokens = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def decode(
    scorer: Scorer, groups: Sequence[Group], slots: int, sample: SampleTokens, stop_ids: Sequence[int]
) -> Iterator[Group]:
    """Sample every group's turns, and yield each group when it has finished."""
    waiting, active = deque(groups), dict[int, Group]()
    slots, width = min(slots, len(groups)), max(len(group.turns) for group in groups)
    cache = Cache(slots, max(group.max_tokens for group in groups), width, scorer)
    while waiting or active:
        new = {slot: waiting.popleft() for slot in range(slots) if slot not in active and waiting}
        step = DecodeStep(cache, scorer, new, active)
        noise = torch.from_numpy(np.array([turn.noise[len(turn.ids)] for turn in step.turns]))
        sampled = torch.stack(sample(step.logits(scorer), to_device(noise, cache.device)), 1)  # fp32 holds any id
        for turn, (token, log_prob) in zip(step.turns, sampled.tolist(), strict=True):
            turn.append(int(token), log_prob, stop_ids)
        active |= new
        for slot in [slot for slot, group in active.items() if all(turn.finish_reason for turn in group.turns)]:
            yield active.pop(slot)


class Cache:
    def __init__(self, slots: int, capacity: int, width: int, scorer: Scorer) -> None:
        self.width, self.device = width, scorer.model.device  # `width` is the most completions in a slot
        self.states = MixerStates(scorer.model.config, slots * width)
        self.filled = [0] * slots
        self.owners = torch.full((slots, capacity), _PROMPT, device=self.device)
        self.positions = torch.zeros_like(self.owners)
        self._layers: dict[int, list[Tensor]] = {}

    def layer(self, number: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """A layer's keys and values, each [slots, key heads, capacity, head size].

        They grow on demand, because most completions end far below their length limit.
        """
        slots, most = self.owners.shape
        needed, held = max(self.filled), self._layers.get(number)
        if not held or held[0].shape[2] < needed:
            capacity = min(most, needed + max(needed // 2, _MIN_GROWTH * self.width))
            self._layers[number] = [value.new_zeros(slots, x.shape[1], capacity, x.shape[3]) for x in (key, value)]
            for new, old in zip(self._layers[number], held or (), strict=False):
                new[:, :, : old.shape[2]] = old
        return self._layers[number]


class DecodeStep:
    """One packed row for the model: the forest of the new prompts, then the last token of each unfinished turn."""

    def __init__(self, cache: Cache, scorer: Scorer, new: dict[int, Group], active: dict[int, Group]) -> None:
        self.cache, self.turns = cache, list[OpenTurn]()
        forest, ids, paths = build_forest([group.prompt for group in new.values()])
        self.split, positions = len(ids), forest.positions.tolist() if new else []
        stored: list[tuple[int, ...]] = []  # for each token to cache: (index in the row, slot, place in it, owner)
        predictors = []
        for (slot, group), path in zip(new.items(), paths, strict=True):
            cache.owners[slot], cache.filled[slot] = _EMPTY, len(path)
            stored += [(source, slot, at, _PROMPT) for at, source in enumerate(path.tolist())]
            predictors += [int(path[-1])] * len(group.turns)
            self.turns += group.turns
        running = slice(len(stored), None)
        for slot, group in active.items():
            for owner, turn in enumerate(group.turns):
                if not turn.finish_reason:
                    predictors.append(len(ids))
                    stored.append((len(ids), slot, cache.filled[slot], owner))
                    ids.append(turn.ids[-1])
                    positions.append(len(group.prompt) + len(turn.ids) - 1)
                    self.turns.append(turn)
                    cache.filled[slot] += 1
        self.ids, depths = to_device(torch.tensor([ids, positions]), cache.device)
        self.predictors = to_device(torch.tensor(predictors), cache.device)
        self.sources, slots, places, owners = to_device(torch.tensor(stored).T.contiguous(), cache.device)
        cache.owners[slots, places], cache.positions[slots, places] = owners, depths[self.sources]
        self.destinations, self.slots, self.owners = (slots, slice(None), places), slots[running], owners[running]
        self.rows = max(active, default=-1) + 1
        self.columns = max((cache.filled[slot] for slot in active), default=0)
        self._within_prompts, self._slot_masks = scorer.attention(forest), dict[tuple[int | None, ...], Tensor]()
        firsts = [slice(slot * cache.width, (slot + 1) * cache.width) for slot in new]
        mix = cache.states.for_pass(list(zip(paths, firsts, strict=True)), self.slots * cache.width + self.owners)
        self.packing = Packing(forest, depths, self._attend, mix=mix)

    def logits(self, scorer: Scorer) -> Tensor:
        """Run the forward pass. This can be called only once."""
        try:
            return scorer.next_logits(self.ids, self.packing, self.predictors)
        finally:
            del self.packing  # it refers to this step, and the cycle would keep the cache alive until the next GC

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        keys, values = self.cache.layer(len(self.packing.attention_calls), key, value)
        for stored, fresh in ((keys, key), (values, value)):
            stored[self.destinations] = by_token(fresh).index_select(0, self.sources).to(stored.dtype)
        outputs = []
        if self.split:
            q, k, v = (part[:, :, : self.split] for part in (query, key, value))
            outputs.append(self._within_prompts(q, k, v, spec))
        if self.rows:
            used = (slice(self.rows), slice(None), slice(self.columns))
            outputs.append(self._from_cache(query[0, :, self.split :], keys[used], values[used], spec))
        return torch.cat(outputs, 1)

    def _from_cache(self, query: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec) -> Tensor:
        """Attend to the cache. A slot's queries that share a key head are batched, so that its keys are read once."""
        heads, key_heads, width = len(query), keys.shape[1], self.cache.width
        spread = keys.new_zeros(self.rows, heads, width, keys.shape[3])
        spread[self.slots, :, self.owners] = query.transpose(0, 1).to(keys.dtype)
        mask = self._slot_mask(spec, heads // key_heads, keys)
        if spec.sinks is not None:
            spec = replace(spec, sinks=spec.sinks.repeat_interleave(width))
        output = attend(spread.view(self.rows, key_heads, -1, keys.shape[3]), keys, values, mask, spec)
        return output.reshape(self.rows, heads, width, -1)[self.slots, :, self.owners][None]

    def _slot_mask(self, spec: AttentionSpec, repeats: int, like: Tensor) -> Tensor:
        """[rows, 1, repeats x width, columns]: a completion attends only to its prompt and to itself."""
        key = (spec.window, spec.chunk, repeats)
        if key not in self._slot_masks:
            cache, used = self.cache, (slice(self.rows), None, slice(self.columns))
            turns = torch.arange(cache.width, device=cache.device)[:, None]
            hidden = (cache.owners[used] != _PROMPT) & (cache.owners[used] != turns)
            now = cache.positions.new_zeros(self.rows, cache.width, 1)
            now[self.slots, self.owners, 0] = self.packing.positions[self.split :]
            if spec.window:
                hidden |= now - cache.positions[used] >= spec.window
            if spec.chunk:
                hidden |= now // spec.chunk != cache.positions[used] // spec.chunk
            self._slot_masks[key] = additive(hidden.repeat(1, repeats, 1)[:, None], like)
        return self._slot_masks[key]


def batches_continuously(scorer: Scorer) -> bool:
    """Whether the scorer can sample through `decode`, which needs the replaced token mixers of a packed scorer."""
    if not scorer.packed:
        return False
    if scorer.continuous is None:
        scorer.continuous = proves("Continuous batching", scorer.precision, partial(_compare_decoding, scorer))
    return scorer.continuous


@torch.no_grad()
def _compare_decoding(scorer: Scorer) -> Results:
    """The log-probabilities of fixed completions: decoded, with three prompts in two slots, and scored in one pass."""
    given = [([5, 6, 7, 8], [[9, 10], [11]]), ([5, 12], [[13, 14, 15], [16, 17]]), ([18], [[20, 21]])]
    groups = [Group(ids, [OpenTurn(ModelInput(ids), noise=np.array(each)) for each in forced]) for ids, forced in given]

    def force(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return tokens, logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]

    list(decode(scorer, groups, 2, force, stop_ids=[]))
    examples = [Example(prompt, list(map(Response, turns))) for prompt, turns in given]
    expected = scorer(packed_batch(examples).to(scorer.model.device))
    return [(torch.tensor([sum(turn.logprobs) for group in groups for turn in group.turns]), expected.cpu())]
