"""The backward pass of attention on short sequences, on a CPU, as a few large products for each chunk of queries.

On such sequences, PyTorch's own backward pass multiplies 32 queries of one head at a time, and in bf16 it compiles a
routine for each new length. Here all the heads of a chunk go through one product, in fp32. The attention weights are
computed again, so only the inputs are saved.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

MAX_KEYS = 768  # in a span. Beyond that, PyTorch's kernel uses the cache better.
_QUERIES = 96  # in a chunk. More would waste products above the diagonal, and leave the cache.


@dataclass(frozen=True)
class Chunk:
    queries: slice  # of the packed row
    keys: slice  # of the gathered keys. The last ones are the queries' own.
    window: int | None  # set only if it hides some of these keys


def chunks_of(query_counts: Sequence[int], key_counts: Sequence[int], window: int | None) -> Iterator[Chunk]:
    """Cut spans into chunks of about equal size."""
    first_query = first_key = 0
    for queries, keys in zip(query_counts, key_counts, strict=True):
        size, own = math.ceil(queries / math.ceil(queries / _QUERIES)), first_key + keys - queries
        for start in range(0, queries, size):
            stop = min(start + size, queries)
            seen = slice(max(first_key, own + start + 1 - window) if window else first_key, own + stop)
            hides = window and window < seen.stop - seen.start
            yield Chunk(slice(first_query + start, first_query + stop), seen, window if hides else None)
        first_query, first_key = first_query + queries, first_key + keys


@cache
def _triangle() -> Tensor:
    return torch.full((_QUERIES, _QUERIES), -torch.inf, dtype=torch.float32, device="cpu").triu(1)


def _weights(queries: Tensor, keys: Tensor, chunk: Chunk) -> Tensor:
    """[key heads, queries x their heads, keys]"""
    logits, count = torch.bmm(queries, keys.mT), chunk.queries.stop - chunk.queries.start
    by_query = logits.view(len(logits), count, -1, logits.shape[2])
    by_query[..., -count:].add_(_triangle()[:count, None, :count])
    if chunk.window:
        too_far = torch.ones(count, logits.shape[2], dtype=torch.bool).tril(logits.shape[2] - count - chunk.window)
        by_query.masked_fill_(too_far[:, None], -torch.inf)
    return torch.softmax(logits, 2, out=logits)


def _by_key_head(part: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, size] -> [key heads, tokens, heads that share a key head, size], as a new fp32 tensor."""
    grouped = part.unflatten(1, (key_heads, -1)).transpose(0, 1)
    return grouped.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def gradients(
    upstream: Tensor, inputs: Sequence[Tensor], places: Tensor, chunks: Iterable[Chunk], scale: float
) -> list[Tensor]:
    """Of queries, keys and values, each [tokens, heads, size]. `places` gathers the keys that the chunks refer to."""
    query, key, value = inputs
    keys, values = (part.index_select(0, places).float().transpose(0, 1) for part in (key, value))
    queries, upstream = _by_key_head(query, len(keys)).mul_(scale), _by_key_head(upstream, len(keys))
    to_query, to_keys, to_values = query.new_empty(query.shape), torch.zeros_like(keys), torch.zeros_like(values)
    to_queries = to_query.unflatten(1, (len(keys), -1)).transpose(0, 1)
    for chunk in chunks:
        q, to_output = (part[:, chunk.queries].flatten(1, 2) for part in (queries, upstream))
        k, v, to_q = keys[:, chunk.keys], values[:, chunk.keys], to_queries[:, chunk.queries]
        weights = _weights(q, k, chunk)
        to_logits = torch._softmax_backward_data(torch.bmm(to_output, v.mT), weights, 2, torch.float32)
        to_values[:, chunk.keys].add_(torch.bmm(weights.mT, to_output))
        to_keys[:, chunk.keys].add_(torch.bmm(to_logits.mT, q))
        to_q.copy_(torch.bmm(to_logits, k).mul_(scale).view(to_q.shape))
    pairs = ((key, to_keys), (value, to_values))
    return [to_query, *(to.new_zeros(part.shape).index_add_(0, places, to.transpose(0, 1)) for part, to in pairs)]
