"""Continuous batching for episodes of several turns, which join the batch whenever their tools have answered.

A turn's new tokens are prefilled on top of its earlier turns' cache. Neighbouring episodes, which usually have one
task, read their common prefix from one slot.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
import torch

from data.episodes import ModelInput
from data.tokens.tokenizer import shared_length
from trainers.kernels.graphs import Capture
from trainers.kernels.mixers import continues_one_token_at_a_time
from trainers.memory.estimate import MAX_ROWS
from trainers.patches.fast_path import Results
from trainers.sampling.decoding import OpenTurn, Row, RunningBatch, SampleTokens, decoded_and_scored, force
from trainers.sampling.kv_cache import Table
from trainers.sampling.prefill import prefill
from trainers.sampling.prefixes import Prefix, Prefixes
from trainers.scoring.probe import proves_scores
from trainers.scoring.scorer import Scorer

_WIDTH = 8  # episodes that share a slot
_USUAL_PROMPT = 1024  # tokens that a slot should have room for


class Asked(NamedTuple):
    episode: int
    turn: OpenTurn


class TurnBatch(Protocol):
    """Samples the turns that are appended to `waiting`."""

    waiting: list[Asked]

    def __len__(self) -> int:
        """How many turns are unfinished."""

    def step(self) -> list[Asked]:
        """Do some of the work, and return the turns that it has finished."""


class WholeTurns:
    """A `TurnBatch` for any model: `sample` fills in all the waiting turns at once."""

    def __init__(self, sample: Callable[[list[OpenTurn]], None]) -> None:
        self.sample, self.waiting = sample, list[Asked]()

    def __len__(self) -> int:
        return len(self.waiting)

    def step(self) -> list[Asked]:
        finished, self.waiting = self.waiting, []
        self.sample([asked.turn for asked in finished])
        return finished


class TurnDecoder(RunningBatch):
    """A `TurnBatch` within `tokens` tokens of cache: a tenth for the slots, and the rest for rows and earlier turns."""

    def __init__(
        self,
        scorer: Scorer,
        episodes: int,
        tokens: int,
        sample: SampleTokens,
        stop_ids: Sequence[int],
        state_tokens: int,
        capture: Capture | None = None,
    ) -> None:
        room = min(tokens // 10 // _USUAL_PROMPT, tokens // 4 // max(1, _WIDTH * state_tokens))
        slots = max(1, min(-(-episodes // _WIDTH), MAX_ROWS // _WIDTH, room))
        super().__init__(scorer, slots, _WIDTH, 0, capture)
        self.sample, self.stop_ids, self.waiting = sample, stop_ids, list[Asked]()
        self._slot_room, self._row_room = max(1, tokens // 10 // slots), tokens // 2
        self._prefixes = Prefixes(tokens * 4 // 10, state_tokens)
        self._in_slot: list[list[int]] = [[] for _ in range(slots)]
        self._cells: dict[int, tuple[Asked, Prefix]] = {}  # each row's turn and its computed input, by `Row.state`
        self._is_full = False  # whether no waiting turn can join before another has finished

    def __len__(self) -> int:
        return len(self.waiting) + len(self.rows)

    def step(self) -> list[Asked]:
        if self.waiting and not self._is_full:
            self._admit()
        self._make_room()
        self.advance(self.sample, self.stop_ids, {})
        finished = []
        for at, row in enumerate(self.rows):
            if row.turn.finish_reason:
                asked, known = self._cells.pop(row.state)
                layers = self.completions.copy_of(at, slice(len(known.ids) - row.shared, row.own))
                read = [row.turn.input.ids[-1], *row.turn.ids[:-1]]
                self._prefixes.add(known.extended(read, layers, self.states.copy_of(row.state)))
                finished.append(asked)
        self.retire()
        self._is_full = bool(self.waiting) and not finished
        return finished

    def _admit(self) -> None:
        """Give rows to the waiting turns that fit, prefill them, and copy their cache into the tables."""
        first, waiting, self.waiting = len(self.rows), self.waiting, []
        admitted, changed = list[Asked](), dict[int, int]()  # the latter: where each slot's new tokens start
        for team, members in groupby(waiting, key=lambda asked: asked.episode // _WIDTH):
            own = list(members)
            slot = self._slot_of(team, admitted)
            if slot is None:
                self.waiting += own
                continue
            before, is_free = self._in_slot[slot], all(row.slot != slot for row in self.rows)
            prompts = (asked.turn.input.ids[:-1] for asked in own)
            common = reduce(lambda ids, other: ids[: shared_length(ids, other)], prompts)[: self._slot_room]
            for asked in own:
                shared = shared_length(common if is_free else before, asked.turn.input.ids[:-1])
                row = Row(asked.turn, slot, slot * _WIDTH + asked.episode % _WIDTH, shared)
                if not self._fits(row):
                    self.waiting.append(asked)
                    continue
                if is_free and slot not in changed:
                    changed[slot], self._in_slot[slot] = shared_length(before, common), common
                self.rows.append(row)
                admitted.append(asked)
        known = prefill(self.scorer, self._prefixes, [asked.turn.input.ids[:-1] for asked in admitted])
        self._make_room()
        for at, (asked, prefix) in enumerate(zip(admitted, known, strict=True), first):
            row = self.rows[at] = self.rows[at]._replace(shift=self.shift_of(asked.turn.input.ids))
            self._cells[row.state] = asked, prefix
            if (start := changed.pop(row.slot, None)) is not None:
                _copy(prefix.cropped(row.shared), start, self.prompts, row.slot, start)
            _copy(prefix, row.shared, self.completions, at, 0)
            self.states.write(row.state, prefix.pieces[-1].states)

    def _slot_of(self, team: int, admitted: list[Asked]) -> int | None:
        """The slot that these neighbours are using, or else a free one: if possible, the one that they had."""
        episodes = [*(self._cells[row.state][0] for row in self.rows[: len(self.rows) - len(admitted)]), *admitted]
        used = {row.slot: asked.episode // _WIDTH for row, asked in zip(self.rows, episodes, strict=True)}
        slots = range(self.prompts.rows)
        found = [
            *(slot for slot in used if used[slot] == team),
            *(s for s in (team % len(slots), *slots) if s not in used),
        ]
        return found[0] if found else None

    def _fits(self, row: Row) -> bool:
        if any(other.state == row.state for other in self.rows):  # the episode has several calls at once
            return False
        return not self.rows or (len(self.rows) + 1) * max(map(_most_tokens, [row, *self.rows])) <= self._row_room

    def _make_room(self) -> None:
        rows, slots, most = self.rows, self.prompts.rows, max(map(_most_tokens, self.rows))
        self.prompts.grow(slots, max(1, *map(len, self._in_slot)), slots, self._slot_room)
        most_rows = max(len(rows), min(slots * _WIDTH, self._row_room // most))
        self.completions.grow(len(rows), max(row.own for row in rows) + 1, most_rows, most)


def _most_tokens(row: Row) -> int:
    return len(row.turn.input.ids) - row.shared + len(row.turn.noise)


def _copy(prefix: Prefix, start: int, table: Table, row: int, offset: int) -> None:
    """Write a prefix's cache from `start` on into a row of a table, at `offset`."""
    for layer in range(len(prefix.pieces[0].layers) if prefix.pieces else 0):
        stored = table.layer(layer, *(part[None] for part in prefix.pieces[0].layers[layer]))
        for places, parts in prefix.parts(layer, start):
            for side, part in zip(stored, parts, strict=True):
                side[row, :, offset + places.start : offset + places.stop] = part


def continues_turns(scorer: Scorer, state_tokens: int) -> bool:
    """Whether a scorer that batches continuously may also use a `TurnDecoder`."""
    if scorer.sampling.continues is None:
        compare = partial(_compare_continuing, scorer, state_tokens)
        is_possible = not continues_one_token_at_a_time(scorer.body)
        scorer.sampling.continues = is_possible and proves_scores("The cache of earlier turns", scorer, compare)
    return scorer.sampling.continues


@torch.no_grad()
def _compare_continuing(scorer: Scorer, state_tokens: int) -> Results:
    """A turn, and then one that continues it beside one that rewrites it."""
    decoder, turns = TurnDecoder(scorer, 2, 2**20, force, [], state_tokens), []
    for wave in ([([5, 6, 7], [8, 9, 10])], [([5, 6, 7, 8, 9, 10, 11, 12], [13, 14]), ([5, 6, 7, 15, 16], [17])]):
        turns += (new := [OpenTurn(ModelInput(ids), noise=np.array(forced)) for ids, forced in wave])
        decoder.waiting += map(Asked, range(2), new)
        while decoder:
            decoder.step()
    return [decoded_and_scored(scorer, turns)]
