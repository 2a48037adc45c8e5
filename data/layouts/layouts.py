"""Layouts: how a row's columns become a record. A new layout is one function and one line in LAYOUTS."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from data.errors import BadValue, Drop, Filtered, excerpt
from data.layouts import pairs
from data.layouts.html import html_to_text
from data.layouts.messages import as_content, as_conversation, as_turns, unread_keys
from data.layouts.prompts import CONTEXT_COLUMNS, PROMPT_COLUMNS, Cells, in_context, prompt_columns, prompted
from data.layouts.turns import split_helpsteer, split_reply, turn
from data.layouts.values import as_label, as_list, as_score, as_scores, as_structure, as_text
from data.layouts.votes import VOTE_COLUMNS
from data.reading.rows import is_message
from data.records import Content, Record, pairs_by_score

MAX_REPLIES = 1000
BLANK_SCORE = "blank score"

_BESIDE_PROMPT = (*PROMPT_COLUMNS, *CONTEXT_COLUMNS)
_SCORE_KEYS = ("score", "reward", "overall_score", "rating", "rank")
TEXT_KEYS = ("text", "response", "content", "answer", "completion", "output", "reply")
_SCORED_TEXT = {"role", *_SCORE_KEYS, *TEXT_KEYS}


def _label(cells: Cells) -> bool | None:
    return as_label(cells["label"]) if "label" in cells else None


def _scored(question: str, answers: list[str], scores: list[float], ranks: Sequence[tuple[int, int]]) -> Record:
    replies = [[turn("assistant", answer)] for answer in answers]
    return Record([turn("user", question)], replies, ranks, scores, adaptable=True)


def shp(cells: Cells) -> Record:
    """Two Reddit comments, kept when one has at least twice the other's score."""
    scores = [as_score(cells["score_a"]), as_score(cells["score_b"])]
    if any(map(math.isnan, scores)):
        raise Filtered(BLANK_SCORE)
    if max(scores) <= 0 or max(scores) < 2 * min(scores):
        raise Filtered("scores too close")
    answers = [as_text(cells["human_ref_a"]), as_text(cells["human_ref_b"])]
    return _scored(as_text(cells["history"]), answers, scores, [(0, 1) if as_label(cells["labels"]) else (1, 0)])


def se(cells: Cells) -> Record:
    """A Stack Exchange question with its scored answers, in HTML."""
    answers = _reply_list(cells["answers"])
    if not all(isinstance(answer, dict) and "text" in answer for answer in answers):
        raise BadValue(f"answers holds {excerpt(answers)}. Give each answer a text and a pm_score.")
    scores = [as_score(answer.get("pm_score")) for answer in answers]
    texts = [html_to_text(as_text(answer["text"])) for answer in answers]
    return _scored(html_to_text(as_text(cells["question"])), texts, scores, pairs_by_score(scores))


def _has_voted_answers(cells: Cells) -> bool:
    return any("pm_score" in answer for answer in objects_in(cells["answers"]))


def objects_in(value: object) -> list[dict[str, Any]]:
    """The objects in a cell's list."""
    items = as_structure(value)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _reply_list(value: object) -> list[Any]:
    replies = as_structure(value) if objects_in(value) else as_list(value)
    if len(replies) > MAX_REPLIES:
        raise BadValue(f"the row lists {len(replies):,} replies. Keep at most {MAX_REPLIES:,}.")
    return replies


def score_key(replies: object) -> str | None:
    """The key under which the replies of a cell's list hold their scores."""
    objects = objects_in(replies)
    return next((key for key in _SCORE_KEYS if any(key in reply for reply in objects)), None)


def _scored_reply(reply: dict[str, Any]) -> object:
    """The text of a reply that holds its score, or the whole message if it has a thought, a call or a mark."""
    if is_message(reply) and reply.keys() - _SCORED_TEXT and as_turns(reply)[0].keys() - {"role", "content", "name"}:
        return reply
    return next((reply[key] for key in TEXT_KEYS if key in reply), reply if is_message(reply) else "")


def unread_beside_scores(replies: object) -> set[str]:
    """The keys of a list's replies that reach no record."""
    beside_texts = {key for reply in objects_in(replies) if not is_message(reply) for key in reply.keys() - TEXT_KEYS}
    return (unread_keys(replies) | beside_texts) - {score_key(replies)}


def ranked(cells: Cells) -> Record:
    """A list of replies: best first, or with scores beside or inside them. A reply without its score gets NaN."""
    replies, scores = _reply_list(cells["responses"]), as_scores(cells.get("scores"))
    key = score_key(cells["responses"])
    if key and not scores:
        sign = -1 if key == "rank" else 1
        scores = [sign * as_score(reply.get(key)) if isinstance(reply, dict) else math.nan for reply in replies]
    elif not scores:
        scores = [math.nan if "scores" in cells else float(place) for place in range(len(replies), 0, -1)]
    if len(scores) != len(replies):
        raise BadValue(f"{len(replies)} replies have {len(scores)} scores. Give each reply one score.")

    def content(reply: object) -> Content:
        return as_content(_scored_reply(reply) if isinstance(reply, dict) and (key or not is_message(reply)) else reply)

    return prompted(cells, list(map(content, replies)), pairs=pairs_by_score(scores), scores=scores)


def nectar(cells: Cells) -> Record:
    """A list of `answers` that hold their ranks or scores."""
    return ranked(cells | {"responses": cells["answers"], "scores": None})


def _has_scored_answers(cells: Cells) -> bool:
    return score_key(cells["answers"]) is not None


def lists_replies(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


def completion(cells: Cells) -> Record:
    """A prompt with one reply, and perhaps its label. Alpaca's `output` may be a ranked list."""
    reply = cells["completion"]
    if lists_replies(reply):
        return ranked(cells | {"responses": reply})
    return prompted(cells, ["" if reply == [] else as_content(reply)], label=_label(cells))


def conversation(cells: Cells) -> Record:
    """A whole conversation, and perhaps a label for its last turn."""
    prompt, reply = split_reply(as_conversation(cells["messages"]))
    record = in_context(cells, prompt, [reply] if reply else [], label=_label(cells), whole=True)
    if reply and not record.prompt:
        raise Drop("no user turn")
    return record


def _is_monologue(cells: Cells) -> bool:
    roles = [message["role"] for message in as_conversation(cells["messages"])]
    return roles == ["assistant"] and cells.keys().isdisjoint(("system", "label"))


def monologue(cells: Cells) -> Record:
    """A document written as a lone assistant turn, as ms-swift and xtuner write those for pre-training."""
    if not _is_monologue(cells):
        return conversation(cells)
    return Record(as_conversation(cells["messages"])[0]["content"], whole=True)


def rated(cells: Cells) -> Record:
    """One of a prompt's replies, with its helpfulness."""
    prompt = {name: cells[name] for name in CONTEXT_COLUMNS if name in cells}
    prompt["prompt"] = split_helpsteer(cells["prompt"])
    return prompted(prompt, [as_text(cells["completion"])], scores=[as_score(cells["helpfulness"])])


def prompt_only(cells: Cells) -> Record:
    return prompted(cells, [])


def text(cells: Cells) -> Record:
    """A document, with no division into prompt and reply."""
    return Record(as_text(cells["text"]), whole=True)


def review(cells: Cells) -> Record:
    """A document whose line breaks are written in HTML, as IMDb's are."""
    return Record(re.sub(r"<br\s*/?>", "\n", as_text(cells["text"])), whole=True)


@dataclass(frozen=True)
class Layout:
    read: Callable[[Cells], Record]
    needs: tuple[str, ...]
    optional: tuple[str, ...] = ()
    one_of: tuple[str, ...] = ()  # it also needs one of these
    holds: Callable[[Cells], bool] | None = None  # for detection: whether the cells have its form
    paired: bool = False  # its records have pairs
    grouped: bool = False  # rows that share a prompt form one example
    templated: bool = False  # plain text goes through the chat template, if there is one

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.needs, *self.optional, *self.one_of

    def lacking(self, columns: Collection[str]) -> list[str]:
        """The columns that it needs and that are not among these."""
        lacks_one = self.one_of and not any(name in columns for name in self.one_of)
        return [name for name in self.needs if name not in columns] + ([self.one_of[0]] if lacks_one else [])

    def columns_read(self, cells: Cells) -> set[str]:
        """The columns of this row that reach its record."""
        read = cells.keys() & self.columns
        if not pairs.has_context(cells):
            read.discard("context")
        if "response_a" in self.needs:
            read -= set([name for name in VOTE_COLUMNS if name in cells][1:])
        replies = [as_content(cells[name]) for name in self.needs[:2]] if self.read is pairs.pair else []
        if replies and pairs.hold_their_prompt(cells, *replies):
            return read - {*PROMPT_COLUMNS, "history"}
        if self.read is completion:
            read.discard("label" if lists_replies(cells["completion"]) else "scores")
        return read - (set(prompt_columns(cells)[1]) - set(self.needs))


def _sides(chosen: str, rejected: str) -> Layout:
    read = partial(pairs.sides, chosen, rejected)
    return Layout(read, (chosen, rejected), (*_BESIDE_PROMPT, "context"), paired=True, templated=True)


_SHP = ("history", "human_ref_a", "human_ref_b", "score_a", "score_b", "labels")
_PAIR, _COMPARED = ("chosen", "rejected"), ("response_a", "response_b")
_BESIDE_VOTE = (*_BESIDE_PROMPT, "context", "winner_model_b", "winner_tie")
# Detection takes the first that fits, but one with pairs before any other if the mode needs them.
LAYOUTS = {
    "shp": Layout(shp, _SHP, paired=True, grouped=True),
    "se": Layout(se, ("question", "answers"), holds=_has_voted_answers, paired=True),
    "colossal": Layout(
        pairs.colossal, (*_PAIR, "context"), CONTEXT_COLUMNS, holds=pairs.has_context_turns, paired=True
    ),
    "pair": Layout(pairs.pair, _PAIR, _BESIDE_PROMPT, paired=True),
    "hh": Layout(pairs.hh, _PAIR, CONTEXT_COLUMNS, paired=True),
    "ranked": Layout(ranked, ("responses",), (*CONTEXT_COLUMNS, "scores"), PROMPT_COLUMNS, paired=True),
    "nectar": Layout(
        nectar, ("answers",), CONTEXT_COLUMNS, PROMPT_COLUMNS, holds=_has_scored_answers, paired=True, templated=True
    ),
    "completion": Layout(completion, ("completion",), (*CONTEXT_COLUMNS, "label", "scores"), PROMPT_COLUMNS),
    "monologue": Layout(monologue, ("messages",), holds=_is_monologue),
    "conversation": Layout(conversation, ("messages",), ("system", "tools", "label")),
    "openai": _sides("preferred_output", "non_preferred_output"),
    "llama_factory": _sides("chosen_messages", "rejected_messages"),
    "response_pair": _sides("chosen_response", "rejected_response"),
    "swift": Layout(pairs.swift, ("messages",), ("system", "tools"), pairs.SWIFT_REJECTED, paired=True),
    "swift_query": Layout(
        pairs.swift, ("completion", "rejected_response"), _BESIDE_PROMPT, paired=True, templated=True
    ),
    "comparison": Layout(pairs.comparison, _COMPARED, _BESIDE_VOTE, VOTE_COLUMNS, paired=True, templated=True),
    "rated": Layout(
        rated, ("prompt", "completion", "helpfulness"), CONTEXT_COLUMNS, paired=True, grouped=True, templated=True
    ),
    "prompt": Layout(prompt_only, (), CONTEXT_COLUMNS, PROMPT_COLUMNS),
    "text": Layout(text, ("text",)),
    "review": Layout(review, ("text",)),
}
