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
from data.layouts.prompts import CONTEXT_COLUMNS, PROMPT_COLUMNS, Cells, prompt_columns, prompted, with_system_and_tools
from data.layouts.turns import split_completion, split_helpsteer, turn
from data.layouts.values import as_label, as_list, as_score, as_scores, as_structure, as_text
from data.layouts.votes import VOTE_COLUMNS
from data.reading.rows import is_message
from data.records import Content, Record, pairs_by_score

MAX_COMPLETIONS = 1000
BLANK_SCORE = "blank score"

_BESIDE_PROMPT = (*PROMPT_COLUMNS, *CONTEXT_COLUMNS)
_SCORE_KEYS = ("score", "reward", "overall_score", "rating", "rank")
TEXT_KEYS = ("text", "response", "content", "answer", "completion", "output", "reply")
_SCORED_TEXT = {"role", *_SCORE_KEYS, *TEXT_KEYS}


def _label(cells: Cells) -> bool | None:
    return as_label(cells["label"]) if "label" in cells else None


def _scored(question: str, answers: list[str], scores: list[float], ranks: Sequence[tuple[int, int]]) -> Record:
    completions = [[turn("assistant", answer)] for answer in answers]
    return Record([turn("user", question)], completions, ranks, scores, adaptable=True)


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
    answers = _completion_list(cells["answers"])
    if not all(isinstance(answer, dict) and "text" in answer for answer in answers):
        raise BadValue(f"answers holds {excerpt(answers)}. Give each answer a text and a pm_score.")
    scores = [as_score(answer.get("pm_score")) for answer in answers]
    texts = [html_to_text(as_text(answer["text"])) for answer in answers]
    return _scored(html_to_text(as_text(cells["question"])), texts, scores, pairs_by_score(scores))


def _has_voted_answers(cells: Cells) -> bool:
    return any("pm_score" in answer for answer in dicts_in(cells["answers"]))


def dicts_in(value: object) -> list[dict[str, Any]]:
    """The dicts in a cell that holds a list."""
    items = as_structure(value)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _completion_list(value: object) -> list[Any]:
    completions = as_list(value)
    if len(completions) > MAX_COMPLETIONS:
        raise BadValue(f"the row lists {len(completions):,} completions. Keep at most {MAX_COMPLETIONS:,}.")
    return completions


def score_key(completions: object) -> str | None:
    """The key under which each completion in a list holds its score, if there is one."""
    objects = dicts_in(completions)
    return next((key for key in _SCORE_KEYS if any(key in completion for completion in objects)), None)


def _scored_completion(item: dict[str, Any]) -> object:
    """The text of a scored completion, or the whole message if it has reasoning, a tool call or a loss flag."""
    if is_message(item) and item.keys() - _SCORED_TEXT and as_turns(item)[0].keys() - {"role", "content", "name"}:
        return item
    return next((item[key] for key in TEXT_KEYS if key in item), item if is_message(item) else "")


def unread_list_keys(completions: object) -> set[str]:
    """The keys of a list's completions that are not read."""
    others = {key for item in dicts_in(completions) if not is_message(item) for key in item.keys() - TEXT_KEYS}
    return (unread_keys(completions) | others) - {score_key(completions)}


def ranked(cells: Cells) -> Record:
    """A list of completions, best first or with scores. A completion whose score is missing gets NaN."""
    items, scores = _completion_list(cells["responses"]), as_scores(cells.get("scores"))
    key = score_key(cells["responses"])
    if key and not scores:
        sign = -1 if key == "rank" else 1
        scores = [sign * as_score(item.get(key)) if isinstance(item, dict) else math.nan for item in items]
    elif not scores:
        scores = [math.nan if "scores" in cells else float(score) for score in range(len(items), 0, -1)]
    if len(scores) != len(items):
        raise BadValue(f"{len(items)} completions have {len(scores)} scores. Give each completion one score.")

    def content(item: object) -> Content:
        is_wrapped = key or not is_message(item)
        return as_content(_scored_completion(item) if isinstance(item, dict) and is_wrapped else item)

    return prompted(cells, list(map(content, items)), pairs=pairs_by_score(scores), scores=scores)


def nectar(cells: Cells) -> Record:
    """A list of `answers` that hold their ranks or scores."""
    return ranked(cells | {"responses": cells["answers"], "scores": None})


def _has_scored_answers(cells: Cells) -> bool:
    return score_key(cells["answers"]) is not None


def lists_completions(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


def prompt_completion(cells: Cells) -> Record:
    """A prompt with one completion, and perhaps its label. Alpaca's `output` may be a ranked list."""
    completion = cells["completion"]
    if lists_completions(completion):
        return ranked(cells | {"responses": completion})
    return prompted(cells, ["" if completion == [] else as_content(completion)], label=_label(cells))


def conversation(cells: Cells) -> Record:
    """A whole conversation, and perhaps a label for its last turn."""
    prompt, completion = split_completion(as_conversation(cells["messages"]))
    record = with_system_and_tools(cells, prompt, [completion] if completion else [], label=_label(cells), whole=True)
    if completion and not record.prompt:
        raise Drop("no user turn")
    return record


def _is_monologue(cells: Cells) -> bool:
    roles = [message["role"] for message in as_conversation(cells["messages"])]
    return roles == ["assistant"] and cells.keys().isdisjoint(("system", "label"))


def monologue(cells: Cells) -> Record:
    """A document written as a single assistant turn, which is the pre-training format of ms-swift and xtuner."""
    if not _is_monologue(cells):
        return conversation(cells)
    return Record(as_conversation(cells["messages"])[0]["content"], whole=True)


def rated(cells: Cells) -> Record:
    """One of a prompt's completions, with its helpfulness."""
    prompt = {name: cells[name] for name in CONTEXT_COLUMNS if name in cells}
    prompt["prompt"] = split_helpsteer(cells["prompt"])
    return prompted(prompt, [as_text(cells["completion"])], scores=[as_score(cells["helpfulness"])])


def prompt_only(cells: Cells) -> Record:
    return prompted(cells, [])


def text(cells: Cells) -> Record:
    """A document, with no division into prompt and completion."""
    return Record(as_text(cells["text"]), whole=True)


def review(cells: Cells) -> Record:
    """A document whose line breaks are written in HTML, as IMDb's are."""
    return Record(re.sub(r"<br\s*/?>", "\n", as_text(cells["text"])), whole=True)


@dataclass(frozen=True)
class Layout:
    read: Callable[[Cells], Record]
    needs: tuple[str, ...]
    optional: tuple[str, ...] = ()
    one_of: tuple[str, ...] = ()  # at least one of these columns is also required
    matches: Callable[[Cells], bool] | None = None  # for detection: whether the cells have this layout's form
    paired: bool = False  # the records have preference pairs
    grouped: bool = False  # rows that share a prompt form one example
    templated: bool = False  # plain text goes through the chat template, if there is one

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.needs, *self.optional, *self.one_of

    def missing_columns(self, columns: Collection[str]) -> list[str]:
        """The required columns that are missing from `columns`."""
        lacks_one = self.one_of and not any(name in columns for name in self.one_of)
        return [name for name in self.needs if name not in columns] + ([self.one_of[0]] if lacks_one else [])

    def columns_read(self, cells: Cells) -> set[str]:
        """The columns of this row that the layout reads."""
        read = cells.keys() & self.columns
        if not pairs.has_context(cells):
            read.discard("context")
        if "response_a" in self.needs:
            read -= set([name for name in VOTE_COLUMNS if name in cells][1:])
        completions = [as_content(cells[name]) for name in self.needs[:2]] if self.read is pairs.pair else []
        if completions and pairs.contain_prompt(cells, *completions):
            return read - {*PROMPT_COLUMNS, "history"}
        if self.read is prompt_completion:
            read.discard("label" if lists_completions(cells["completion"]) else "scores")
        return read - (set(prompt_columns(cells)[1]) - set(self.needs))


def _sides(chosen: str, rejected: str) -> Layout:
    read = partial(pairs.sides, chosen, rejected)
    return Layout(read, (chosen, rejected), (*_BESIDE_PROMPT, "context"), paired=True, templated=True)


_SHP = ("history", "human_ref_a", "human_ref_b", "score_a", "score_b", "labels")
_PAIR, _COMPARED = ("chosen", "rejected"), ("response_a", "response_b")
_BESIDE_VOTE = (*_BESIDE_PROMPT, "context", "winner_model_b", "winner_tie")
# Detection takes the first layout that fits, but prefers a paired layout if the mode needs pairs.
LAYOUTS = {
    "shp": Layout(shp, _SHP, paired=True, grouped=True),
    "se": Layout(se, ("question", "answers"), matches=_has_voted_answers, paired=True),
    "colossal": Layout(
        pairs.colossal, (*_PAIR, "context"), CONTEXT_COLUMNS, matches=pairs.has_context_turns, paired=True
    ),
    "pair": Layout(pairs.pair, _PAIR, _BESIDE_PROMPT, paired=True),
    "hh": Layout(pairs.hh, _PAIR, CONTEXT_COLUMNS, paired=True),
    "ranked": Layout(ranked, ("responses",), (*CONTEXT_COLUMNS, "scores"), PROMPT_COLUMNS, paired=True),
    "nectar": Layout(
        nectar, ("answers",), CONTEXT_COLUMNS, PROMPT_COLUMNS, matches=_has_scored_answers, paired=True, templated=True
    ),
    "completion": Layout(prompt_completion, ("completion",), (*CONTEXT_COLUMNS, "label", "scores"), PROMPT_COLUMNS),
    "monologue": Layout(monologue, ("messages",), matches=_is_monologue),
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
