"""The length rule, on token ids."""

from dataclasses import replace
from itertools import pairwise

from data.errors import Drop
from data.examples import Example, Response
from data.records import renumbered

_FEWEST = 32  # tokens of a system turn and the markers around it that stay, so that no marker is cut


def keep_tokens(ids: list[int], length: int, keep: str) -> list[int]:
    """At most `length` tokens, from the "start", the "end" or "both"."""
    if keep == "both" and len(ids) > length:
        return ids[: length // 2] + ids[len(ids) - (length + 1) // 2 :]
    return ids[:length] if keep == "start" else ids[max(0, len(ids) - length) :]


def cut_prompt(ids: list[int], length: int, keep: str, head: int = 0, tail: int = 0) -> list[int]:
    """Shorten a prompt to `length`, sparing `head` and `tail` tokens: BOS, or a template's frame.

    A frame that fills the length by itself would leave nothing of the question, so the text inside
    it then keeps half of `length`.
    """
    if len(ids) <= length:
        return ids
    room = length - head - tail
    body = keep_tokens(ids[head : len(ids) - tail], room if room > 0 else length // 2, keep)
    return ids[:head] + body + ids[len(ids) - tail :]


def cut_head(ids: list[int], length: int, head: int, tail: int) -> tuple[list[int], int]:
    """A prompt and its `head`, without the middle of a head that leaves the question under half of `length`."""
    spared = length - tail - min(len(ids) - head - tail, length // 2)
    if not _FEWEST <= spared < head:
        return ids, head
    return keep_tokens(ids[:head], spared, "both") + ids[head:], spared


def cut_responses(example: Example, max_length: int) -> Example:
    """Cut each response that does not fit after the prompt. It loses its end, EOS included."""
    room = max_length - len(example.prompt)
    if room < 1:
        raise Drop("the prompt fills data.max_length")
    responses = [response.cut(room) for response in example.responses]
    return replace(example, responses=responses, lost_an_end=example.longest_response > room)


def first_turns(example: Example, max_length: int) -> Example:
    """The example up to the last trained turn that fits. The first trained turn always stays."""
    response, room = example.responses[0], max_length - len(example.prompt)
    if ends := [at for at, (trained, after) in enumerate(pairwise(response.mask or []), 1) if trained and not after]:
        response = response.cut(max((end for end in ends if end <= room), default=ends[0]))
    return replace(example, responses=[response])


def windows(document: Example, bos: list[int], max_length: int) -> list[Example]:
    """A document in parts that train each token once. A later part's prompt is BOS and the token before it."""
    parts, prompt, ids, start = [], document.prompt, document.responses[0].ids, 0
    while start < len(ids):
        end = start + max_length - len(prompt)
        parts.append(Example(prompt, [Response(ids[start:end])]))
        prompt, start = [*bos, *ids[end - 1 : end]][1 - max_length :], end
    return parts


def without_equal_pairs(example: Example, reason: str) -> Example:
    """Leave out the pairs of equal responses, and the responses that are then in no pair. `reason` is for a Drop."""
    pairs = [(a, b) for a, b in example.pairs if example.responses[a] != example.responses[b]]
    if len(pairs) == len(example.pairs):
        return example
    if not pairs:
        raise Drop(reason)
    kept, pairs = renumbered(pairs)
    return replace(example, responses=[example.responses[at] for at in kept], pairs=pairs)
