"""Views: what each kind of training takes from a record."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from data.errors import BadValue, Drop, Filtered
from data.images import with_own_images
from data.layouts.turns import is_trained
from data.records import Content, Record, renumbered

View = Callable[[Record, Counter[str], int], list[Record]]
EMPTY, NOTHING_TRAINED = "empty reply", "no turn is marked to be trained"


def _blank(content: Content) -> bool:
    if isinstance(content, str):
        return not content.strip()
    return not any(message["content"].strip() or "tool_calls" in message for message in content)


def supported_views(record: Record) -> set[str]:
    """The views that a record's structure supports, whether or not its text is usable."""
    if record.pairs or record.scores is not None:
        return {"pairs", "labels", "targets"}
    views = {"targets"} if record.completions or record.whole else set()
    return views if record.label is None else views | {"labels"}


def _usable_pairs(record: Record, notes: Counter[str]) -> np.ndarray:
    """[pairs, 2]: the pairs of two different, non-empty completions. Duplicates get the index of the first."""
    if not record.pairs:
        raise Filtered("no reply is better than another")
    completions = record.completions
    first_index = np.array([-1 if _blank(one) else completions.index(one) for one in completions])
    pairs = first_index[np.asarray(record.pairs)]
    chosen, rejected = pairs.T
    filled = np.minimum(chosen, rejected) >= 0
    usable = pairs[filled & (chosen != rejected)]
    if not len(usable):
        raise Drop("identical replies" if filled.any() else EMPTY)
    notes["pairs left out of a list for an empty or repeated reply"] += len(pairs) - len(usable)
    return usable


def _single(record: Record, at: int, label: bool | None = None) -> Record:
    if not record.completions or _blank(record.completions[at]):
        raise Drop(EMPTY)
    prompt, completion = with_own_images(record.prompt, record.completions[at])
    return replace(record, prompt=prompt, completions=[completion], pairs=[], scores=None, label=label, whole=False)


def pairs(record: Record, notes: Counter[str], max_pairs: int) -> list[Record]:
    """One record with all its pairs, and each distinct completion once."""
    usable = _usable_pairs(record, notes)
    if len(usable) > max_pairs:
        notes["pairs over data.max_pairs"] += len(usable) - max_pairs
        usable = usable[np.arange(max_pairs) * len(usable) // max_pairs]
    kept, kept_pairs = renumbered(usable.tolist())
    completions = [record.completions[at] for at in kept]
    return [replace(record, completions=completions, pairs=kept_pairs, scores=None, whole=False)]


def labels(record: Record, notes: Counter[str], max_pairs: int) -> list[Record]:
    """A labelled completion as it is. From pairs, the completions that only win and those that only lose."""
    if record.label is not None:
        return [_single(record, 0, record.label)]
    usable = _usable_pairs(record, notes)
    winners, losers = (set(np.unique(side).tolist()) for side in usable.T)
    notes["replies left out for both winning and losing"] += len(winners & losers)
    if winners == losers:
        raise Drop("contradictory pairs")
    in_order = sorted(winners ^ losers, key=lambda at: np.argmax(usable == at))
    return [_single(record, at, at in winners) for at in in_order]


def targets(record: Record, notes: Counter[str], max_pairs: int) -> list[Record]:
    """The completion to imitate. For a whole conversation, everything from the first trained turn to the last."""
    if record.label is False:
        raise Filtered("undesirable reply")
    if not record.whole:
        return [_single(record, record.target)]
    if isinstance(record.prompt, str):
        return [replace(record, prompt="", completions=[record.prompt])]
    turns = record.prompt + (record.completions[0] if record.completions else [])
    # An assistant's greeting, before any user has spoken, is context.
    first_question = next((at for at, message in enumerate(turns) if message["role"] == "user"), None)
    if first_question is None:
        raise Drop("no user turn")
    if all(message["role"] != "assistant" for message in turns[first_question:]):
        raise Drop("no assistant turn")
    trained = [at for at in range(first_question, len(turns)) if is_trained(turns[at])]
    if not trained:
        raise Filtered(NOTHING_TRAINED)
    if any(_blank([turns[at]]) for at in trained):
        raise Drop(EMPTY)
    notes["turns left out after the last reply"] += len(turns) - trained[-1] - 1
    return [replace(record, prompt=turns[: trained[0]], completions=[turns[trained[0] : trained[-1] + 1]], label=None)]


def prompts(record: Record, notes: Counter[str], max_pairs: int) -> list[Record]:
    """The prompt alone, to sample from."""
    return [replace(record, completions=[], pairs=[], scores=None, label=None)]


VIEWS: dict[str, View] = {"pairs": pairs, "labels": labels, "targets": targets, "prompts": prompts}
_LACKS = {
    "pairs": "has no pair of completions, which this mode needs",
    "labels": "has neither a label nor a pair of completions, one of which KTO needs",
    "targets": "has no completion, which SFT needs",
}


def apply_view(view: str, record: Record, notes: Counter[str], max_pairs: int) -> list[Record]:
    """The records that a view takes from this record. Raises BadValue if the record does not support the view."""
    if view in _LACKS and view not in supported_views(record):
        raise BadValue(_LACKS[view])
    records = VIEWS[view](record, notes, max_pairs)
    if _blank(record.prompt):
        raise Drop("empty prompt")
    return records
