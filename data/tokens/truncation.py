"""Truncation of token ids to the length limit."""

from dataclasses import replace
from itertools import pairwise

from data.errors import Drop
from data.examples import Example, Response
from data.images import has_images, images_in
from data.records import renumbered

_FEWEST = 32  # the fewest tokens kept of a system turn and its markers, and of the text beside images


def keep_tokens(ids: list[int], length: int, keep: str) -> list[int]:
    """At most `length` tokens, from the "start", the "end" or "both". Images stay whole, with a marker at each end."""
    if has_images(ids):
        fixed = {at for start, image in images_in(ids) for at in range(start - 1, start + image.length + 1)}
        text = [at for at in range(len(ids)) if at not in fixed]
        kept = fixed.union(keep_tokens(text, max(length - len(ids) + len(text), _FEWEST), keep))
        return [token for at, token in enumerate(ids) if at in kept]
    if keep == "both" and len(ids) > length:
        return ids[: length // 2] + ids[len(ids) - (length + 1) // 2 :]
    return ids[:length] if keep == "start" else ids[max(0, len(ids) - length) :]


def cut_prompt(ids: list[int], length: int, keep: str, head: int = 0, tail: int = 0) -> list[int]:
    """Truncate a prompt to `length`, keeping its first `head` and last `tail` tokens: BOS, or the template's markers.

    If those tokens alone fill the length, nothing of the question would remain, so the text between them then keeps
    half of `length`.
    """
    if len(ids) <= length:
        return ids
    room = length - head - tail
    body = keep_tokens(ids[head : len(ids) - tail], room if room > 0 else length // 2, keep)
    return ids[:head] + body + ids[len(ids) - tail :]


def cut_head(ids: list[int], length: int, head: int, tail: int) -> tuple[list[int], int]:
    """Cut the middle of the first `head` tokens if they leave the question under half of `length`. Returns both."""
    spared = length - tail - min(len(ids) - head - tail, length // 2)
    if not _FEWEST <= spared < head:
        return ids, head
    kept = keep_tokens(ids[:head], spared, "both")
    return kept + ids[head:], len(kept)


def cut_responses(example: Example, max_length: int) -> Example:
    """Truncate each response that does not fit after the prompt. A truncated response has no EOS."""
    room = max_length - len(example.prompt)
    if room < 1:
        raise Drop("the prompt fills data.max_length")
    responses = [response.cut(room) for response in example.responses]
    return replace(example, responses=responses, response_truncated=example.longest_response > room)


def first_turns(example: Example, max_length: int) -> Example:
    """The example up to the last trained turn that fits. The first trained turn always stays."""
    response, room = example.responses[0], max_length - len(example.prompt)
    if ends := [at for at, (trained, after) in enumerate(pairwise(response.mask or []), 1) if trained and not after]:
        response = response.cut(max((end for end in ends if end <= room), default=ends[0]))
    return replace(example, responses=[response])


def windows(document: Example, bos: list[int], max_length: int) -> list[Example]:
    """Split a document into windows that train each token once. A later prompt is BOS and the previous token."""
    parts, prompt, ids, start = [], document.prompt, document.responses[0].ids, 0
    while start < len(ids):
        end = start + max_length - len(prompt)
        parts.append(Example(prompt, [Response(ids[start:end])]))
        prompt, start = [*bos, *ids[end - 1 : end]][1 - max_length :], end
    return parts


def without_equal_pairs(example: Example, reason: str) -> Example:
    """Drop the pairs of equal responses, and responses that are then unused. Raises Drop(reason) if no pair is left."""
    pairs = [(a, b) for a, b in example.pairs if example.responses[a] != example.responses[b]]
    if len(pairs) == len(example.pairs):
        return example
    if not pairs:
        raise Drop(reason)
    kept, pairs = renumbered(pairs)
    return replace(example, responses=[example.responses[at] for at in kept], pairs=pairs)
