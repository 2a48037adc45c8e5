"""Layouts: how a row's columns become a record. A new layout is one function and one line in LAYOUTS."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from data.errors import BadValue, Drop, Filtered, excerpt
from data.html import html_to_text
from data.records import Content, Record, Turns, pairs_by_score
from data.turns import is_transcript, merge_speakers, split_transcripts, turn
from data.values import as_content, as_label, as_list, as_number, as_text, as_tools, as_turns

Cells = dict[str, Any]
MAX_REPLIES = 1000

PROMPT_COLUMNS = ("prompt", "instruction", "question", "input", "messages")
_BESIDE_PROMPT = (*PROMPT_COLUMNS, "system", "history", "tools")


def _prompted(cells: Cells, replies: list[Content], **known: Any) -> Record:
    """A record from the row's prompt columns and these replies."""
    column = next(name for name in PROMPT_COLUMNS if name in cells)
    prompt = as_turns(cells[column]) if column == "messages" else as_content(cells[column])
    instruction = column in ("instruction", "question") and isinstance(prompt, str)
    if isinstance(prompt, str) and column != "input":
        prompt = join_input(prompt, cells.get("input"))
    earlier = _history(cells.get("history"))
    adaptable = all(isinstance(part, str) for part in (prompt, *replies))
    if adaptable and not (instruction or earlier or as_text(cells.get("system")) or cells.get("tools")):
        return Record(prompt, replies, **known)
    turns = earlier + ([turn("user", prompt)] if isinstance(prompt, str) else prompt)
    replies = [[turn("assistant", reply)] if isinstance(reply, str) else reply for reply in replies]
    replies = [reply[len(turns) :] if reply[: len(turns)] == turns else reply for reply in replies]
    return _in_context(cells, turns, replies, adaptable=adaptable, **known)


def _in_context(cells: Cells, prompt: Turns, replies: list[Any], **known: Any) -> Record:
    if (system := as_text(cells.get("system"))).strip() and prompt[:1] != [turn("system", system)]:
        prompt = [turn("system", system), *prompt]
    return Record(prompt, replies, tools=as_tools(cells.get("tools")), **known)


def join_input(instruction: str, extra: object) -> str:
    """Alpaca's `input` follows its instruction after a blank line."""
    return "\n\n".join(filter(None, (instruction, as_text(extra))))


def _history(value: object) -> Turns:
    turns = []
    for exchange in as_list(value):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadValue(f"history holds {excerpt(exchange)}. Write each entry as [question, answer].")
        turns += [turn("user", as_text(exchange[0])), turn("assistant", as_text(exchange[1]))]
    return turns


def _label(cells: Cells) -> bool | None:
    return as_label(cells["label"]) if "label" in cells else None


def pair(cells: Cells) -> Record:
    """Chosen and rejected, after a prompt or each holding it."""
    chosen, rejected = as_content(cells["chosen"]), as_content(cells["rejected"])
    if not chosen or not rejected:
        raise Drop("empty reply")
    column = next((name for name in PROMPT_COLUMNS if name in cells and cells[name] is not None), None)
    if isinstance(chosen, list) and isinstance(rejected, list):
        whole = chosen[0]["role"] != "assistant" and rejected[0]["role"] != "assistant"
        if column is None or (whole and not isinstance(cells[column], list)):
            chosen, rejected = merge_speakers(chosen), merge_speakers(rejected)
            if chosen[:-1] != rejected[:-1]:
                raise Drop("sides differ before the last turn")
            return _in_context(cells, chosen[:-1], [chosen[-1:], rejected[-1:]], pairs=[(0, 1)])
    if cells.keys() & PROMPT_COLUMNS:
        return _prompted(cells, [chosen, rejected], pairs=[(0, 1)])
    if not isinstance(chosen, str) or not isinstance(rejected, str):
        raise BadValue("one side is text and the other is messages. Write both in one form.")
    if is_transcript(chosen):
        return hh(cells)
    # Back to the start of a word, whose leading space belongs to the reply.
    shared = commonprefix([chosen + " ", rejected + " "])
    at = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip(" "))
    if at == 0:
        raise Drop("no shared prompt")
    return Record(chosen[:at], [chosen[at:], rejected[at:]], [(0, 1)])


def hh(cells: Cells) -> Record:
    """Two Human/Assistant transcripts that differ in their last reply."""
    prompt, *replies = split_transcripts(as_text(cells["chosen"]), as_text(cells["rejected"]))
    return Record(prompt, replies, [(0, 1)], adaptable=True)


def _scored(question: str, answers: list[str], scores: list[float], pairs: list[tuple[int, int]]) -> Record:
    replies = [[turn("assistant", answer)] for answer in answers]
    return Record([turn("user", question)], replies, pairs, scores, adaptable=True)


def shp(cells: Cells) -> Record:
    """Two Reddit comments, kept when one has at least twice the other's score."""
    scores = [as_number(cells["score_a"]), as_number(cells["score_b"])]
    if max(scores) <= 0 or max(scores) < 2 * min(scores):
        raise Filtered("scores too close")
    answers = [as_text(cells["human_ref_a"]), as_text(cells["human_ref_b"])]
    return _scored(
        as_text(cells["history"]), answers, scores, [(0, 1) if as_label(cells["labels"]) else (1, 0)]
    )


def se(cells: Cells) -> Record:
    """A Stack Exchange question with its scored answers, in HTML."""
    answers = _reply_list(cells["answers"])
    if not all(isinstance(answer, dict) and answer.keys() >= {"text", "pm_score"} for answer in answers):
        raise BadValue(f"answers holds {excerpt(answers)}. Give each answer a text and a pm_score.")
    scores = [as_number(answer["pm_score"]) for answer in answers]
    texts = [html_to_text(as_text(answer["text"])) for answer in answers]
    return _scored(html_to_text(as_text(cells["question"])), texts, scores, pairs_by_score(scores))


def _reply_list(value: object) -> list[Any]:
    if len(replies := as_list(value)) > MAX_REPLIES:
        raise BadValue(f"the row lists {len(replies):,} replies. Keep at most {MAX_REPLIES:,}.")
    return replies


def ranked(cells: Cells) -> Record:
    """A list of replies: best first, or with scores beside or inside them."""
    replies, given = _reply_list(cells["responses"]), as_list(cells.get("scores"))
    if replies and all(isinstance(reply, dict) and "score" in reply for reply in replies):
        given = [reply["score"] for reply in replies]
        replies = [next((r[k] for k in ("text", "response", "content") if k in r), r) for r in replies]
    if (given or "scores" in cells) and len(given) != len(replies):
        raise BadValue(f"{len(replies)} replies have {len(given)} scores. Give each reply one score.")
    scores = [as_number(score) for score in given or range(len(replies), 0, -1)]
    contents = [as_content(reply) for reply in replies]
    return _prompted(cells, contents, pairs=pairs_by_score(scores), scores=scores)


def completion(cells: Cells) -> Record:
    """A prompt with one reply, and perhaps its label. Alpaca's `output` may be a ranked list."""
    reply = cells["completion"]
    if isinstance(reply, list) and reply and isinstance(reply[0], str):
        return ranked(cells | {"responses": reply})
    return _prompted(cells, [as_content(reply)], label=_label(cells))


def conversation(cells: Cells) -> Record:
    """A whole conversation, and perhaps a label for its last turn."""
    turns = as_turns(cells["messages"])
    end = len(turns)
    while end and turns[end - 1]["role"] == "assistant":
        end -= 1
    replies = [turns[end:]] if turns[end:] else []
    return _in_context(cells, turns[:end], replies, label=_label(cells), whole=True)


def prompt_only(cells: Cells) -> Record:
    return _prompted(cells, [])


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
    prompted: bool = False  # it also needs one of PROMPT_COLUMNS
    grouped: bool = False  # rows that share a prompt form one example

    def fits(self, columns: Collection[str]) -> bool:
        has_prompt = any(name in columns for name in PROMPT_COLUMNS)
        return all(name in columns for name in self.needs) and (has_prompt or not self.prompted)


# Detection takes the first that fits.
LAYOUTS = {
    "shp": Layout(
        shp, ("history", "human_ref_a", "human_ref_b", "score_a", "score_b", "labels"), grouped=True
    ),
    "se": Layout(se, ("question", "answers")),
    "pair": Layout(pair, ("chosen", "rejected"), _BESIDE_PROMPT),
    "hh": Layout(hh, ("chosen", "rejected")),
    "ranked": Layout(ranked, ("responses",), (*_BESIDE_PROMPT, "scores"), prompted=True),
    "completion": Layout(completion, ("completion",), (*_BESIDE_PROMPT, "label", "scores"), prompted=True),
    "conversation": Layout(conversation, ("messages",), ("system", "tools", "label")),
    "prompt": Layout(prompt_only, (), _BESIDE_PROMPT, prompted=True),
    "text": Layout(text, ("text",)),
    "review": Layout(review, ("text",)),
}
