"""What each kind of training takes from a record, and which records it cannot use."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from data.errors import BadValue, Drop, Filtered
from data.layouts.turns import is_trained
from data.records import Content, Record, renumbered

View = Callable[[Record, Counter[str], int], list[Record]]
NOTHING_TRAINED = "no turn is marked to be trained"


def _blank(content: Content) -> bool:
    if isinstance(content, str):
        return not content.strip()
    return not any(message["content"].strip() or "tool_calls" in message for message in content)


def offered(record: Record) -> set[str]:
    """The views that a record can serve by its kind, whatever the state of its text."""
    if record.pairs or record.scores is not None:
        return {"pairs", "labels", "targets"}
    views = {"targets"} if record.replies or record.whole else set()
    return views if record.label is None else views | {"labels"}


def _usable_pairs(record: Record, notes: Counter[str]) -> np.ndarray:
    """[pairs, 2]: those of two different replies, neither of them empty. Equal replies go by the first one's place."""
    if not record.pairs:
        raise Filtered("no reply is better than another")
    replies = record.replies
    pairs = np.array([-1 if _blank(reply) else replies.index(reply) for reply in replies])[np.asarray(record.pairs)]
    chosen, rejected = pairs.T
    filled = np.minimum(chosen, rejected) >= 0
    usable = pairs[filled & (chosen != rejected)]
    if not len(usable):
        raise Drop("identical replies" if filled.any() else "empty reply")
    notes["pairs left out of a list for an empty or repeated reply"] += len(pairs) - len(usable)
    return usable


def _single(record: Record, at: int, label: bool | None = None) -> Record:
    if not record.replies or _blank(record.replies[at]):
        raise Drop("empty reply")
    return replace(record, replies=[record.replies[at]], pairs=[], scores=None, label=label, whole=False)


def pairs(record: Record, notes: Counter[str], max_pairs: int) -> list[Record]:
    """One record with all its pairs, and each distinct reply once."""
    usable = _usable_pairs(record, notes)
    if len(usable) > max_pairs:
        notes["pairs over data.max_pairs"] += len(usable) - max_pairs
        usable = usable[np.arange(max_pairs) * len(usable) // max_pairs]
    kept, kept_pairs = renumbered(usable.tolist())
    return [replace(record, replies=[record.replies[at] for at in kept], pairs=kept_pairs, scores=None, whole=False)]


def labels(record: Record, notes: Counter[str], max_pairs: int) -> list[Record]:
    """A labelled reply as it is. Of pairs, the replies that only win and those that only lose."""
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
    """The reply to imitate. Of a whole conversation, everything from the first trained turn to the last."""
    if record.label is False:
        raise Filtered("undesirable reply")
    if not record.whole:
        return [_single(record, record.target)]
    if isinstance(record.prompt, str):
        return [replace(record, prompt="", replies=[record.prompt])]
    turns = record.prompt + (record.replies[0] if record.replies else [])
    # An assistant's greeting, before any user has spoken, is context.
    asked = next((at for at, message in enumerate(turns) if message["role"] == "user"), None)
    if asked is None:
        raise Drop("no user turn")
    if all(message["role"] != "assistant" for message in turns[asked:]):
        raise Drop("no assistant turn")
    spoken = [at for at in range(asked, len(turns)) if is_trained(turns[at])]
    if not spoken:
        raise Filtered(NOTHING_TRAINED)
    if any(_blank([turns[at]]) for at in spoken):
        raise Drop("empty reply")
    notes["turns left out after the last reply"] += len(turns) - spoken[-1] - 1
    return [replace(record, prompt=turns[: spoken[0]], replies=[turns[spoken[0] : spoken[-1] + 1]], label=None)]


def prompts(record: Record, notes: Counter[str], max_pairs: int) -> list[Record]:
    """The prompt alone, to sample from."""
    return [replace(record, replies=[], pairs=[], scores=None, label=None)]


VIEWS: dict[str, View] = {"pairs": pairs, "labels": labels, "targets": targets, "prompts": prompts}
_LACKS = {
    "pairs": "has no pair of replies, which this mode needs",
    "labels": "has neither a label nor a pair of replies, one of which KTO needs",
    "targets": "has no reply, which SFT needs",
}


def apply_view(view: str, record: Record, notes: Counter[str], max_pairs: int) -> list[Record]:
    """The records that a view takes from this one. Raises BadValue if its kind cannot serve the view."""
    if view in _LACKS and view not in offered(record):
        raise BadValue(_LACKS[view])
    records = VIEWS[view](record, notes, max_pairs)
    if _blank(record.prompt):
        raise Drop("empty prompt")
    return records
