"""A decoding pass of fixed shapes, which a GPU runs as one CUDA graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from data.batching.batches import to_device
from data.batching.forest import Forest
from trainers.kernels.attention import AttentionSpec, by_token
from trainers.kernels.compiling import without_autocast
from trainers.kernels.graphs import Capture
from trainers.kernels.packing import Packing
from trainers.sampling.kv_cache import CachedAttention, CacheShape, Table
from trainers.sampling.states import MixerStates
from trainers.scoring.scorer import Scorer

_MIN_ROWS = 32  # fewer take as long


def padded_rows(rows: int, completions: Table) -> int:
    return min(max(1 << (rows - 1).bit_length(), _MIN_ROWS), completions.rows)


class FixedStep:
    """Decodes a token in each of up to `rows` rows. It reads the whole of both tables, and is valid until one grows."""

    def __init__(
        self, scorer: Scorer, tables: tuple[Table, Table], states: MixerStates, rows: int, capture: Capture
    ) -> None:
        slots, device = tables[0].rows, scorer.model.device
        shape = CacheShape(slots, states.rows // slots, tables[0].tokens, tables[1].tokens)
        self.shape = (rows, sum(table.allocations for table in tables))
        self._cells, self._outputs = range(states.rows), list[Tensor]()
        self._inputs = torch.zeros(5, rows, dtype=torch.long, device=device)
        (ids, cells, prompts, own, shifts), outputs = self._inputs, self._outputs

        def work() -> None:
            from_cache = CachedAttention(cells // shape.width, cells % shape.width, prompts, own, shape)
            layers = zip(*(table.layers for table in tables), strict=True)

            def attend(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
                fresh, (of_prompts, of_rows) = list(map(by_token, (query, key, value))), next(layers)
                with without_autocast(query):
                    return from_cache(fresh, of_prompts, of_rows, spec).to(value.dtype)

            packing = Packing(Forest([]), prompts + own + shifts, attend, mix=states.for_pass([], cells))
            outputs[:] = [scorer.next_logits(ids, packing, from_cache.rows)]

        self._run = capture(work)

    def logits(self, rows: Sequence[tuple[int, ...]]) -> Tensor:
        """Each row is its last token, its cell among slots x width, and its `shared`, `own` and `shift`.

        A spare row takes a free cell, and writes only what the next turn to use that cell or row will overwrite.
        """
        free = sorted(set(self._cells).difference(row[1] for row in rows))[: self._inputs.shape[1] - len(rows)]
        inputs = torch.tensor([*rows, *((0, cell, 0, 0, 0) for cell in free)]).T.contiguous()
        self._inputs.copy_(to_device(inputs, self._inputs.device))
        self._run()
        return self._outputs[0][: len(rows)]
