"""The layouts that hold a chosen and a rejected completion."""

import re
from dataclasses import replace
from os.path import commonprefix

from data.errors import BadValue, Drop, excerpt
from data.layouts.messages import as_content, as_conversation, as_turns
from data.layouts.prompts import CONTEXT_COLUMNS, PROMPT_COLUMNS, Cells, prompted, with_system_and_tools
from data.layouts.turns import is_transcript, merge_speakers, split_completion, split_helpsteer, split_transcripts, turn
from data.layouts.values import as_structure, as_text, is_blank
from data.records import Content, Record, Turns

SWIFT_REJECTED = ("rejected_response", "rejected_messages", "rejected")
# Matches up to the last Chinese or Japanese character. These scripts put no spaces between words.
_UNSPACED = re.compile(r".*[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]", re.DOTALL)


def contain_prompt(cells: Cells, chosen: Content, rejected: Content) -> bool:
    """Whether both sides are whole conversations, and no prompt column says where their completions start."""
    if isinstance(chosen, str) or isinstance(rejected, str) or not chosen or not rejected:
        return False
    given = next((cells[name] for name in PROMPT_COLUMNS if cells.get(name) is not None), None)
    if given is None:
        return True
    whole = chosen[0]["role"] != "assistant" and rejected[0]["role"] != "assistant"
    return whole and (not isinstance(given, list) or not given or as_turns(given[-1:])[0]["role"] == "assistant")


def _with_prompt(cells: Cells, chosen: Content, rejected: Content, *, may_diverge_early: bool) -> Record | None:
    """The record of two whole conversations, or of two completions beside a prompt column. None for other rows."""
    if not chosen or not rejected:
        raise Drop("empty reply")
    if isinstance(chosen, list) and isinstance(rejected, list) and contain_prompt(cells, chosen, rejected):
        return _conversations(cells, chosen, rejected, may_diverge_early=may_diverge_early)
    return prompted(cells, [chosen, rejected], pairs=[(0, 1)]) if cells.keys() & PROMPT_COLUMNS else None


def pair(cells: Cells) -> Record:
    """Chosen and rejected completions, with a prompt column or with the prompt at the start of both."""
    chosen, rejected = as_content(cells["chosen"]), as_content(cells["rejected"])
    if record := _with_prompt(cells, chosen, rejected, may_diverge_early=False):
        return record
    if not isinstance(chosen, str) or not isinstance(rejected, str):
        raise BadValue("one side is text and the other is messages. Write both in one form.")
    if is_transcript(chosen):
        return hh(cells)
    # Split at the start of the first word that differs. The word's leading space belongs to the completion.
    shared = commonprefix([chosen + " ", rejected + " "])
    at = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip(" "))
    if unspaced := _UNSPACED.match(shared, at):
        at = unspaced.end()
    if at == 0:
        raise Drop("no shared prompt")
    record = prompted(cells | {"prompt": chosen[:at]}, [chosen[at:], rejected[at:]], pairs=[(0, 1)])
    record.is_excerpt = isinstance(record.prompt, str)
    return record


def hh(cells: Cells) -> Record:
    """Two Human/Assistant transcripts that differ in their last completion."""
    prompt, *completions = split_transcripts(as_text(cells["chosen"]), as_text(cells["rejected"]))
    if context := {name: cells[name] for name in CONTEXT_COLUMNS if name in cells}:
        return prompted(context | {"prompt": prompt}, [*completions], pairs=[(0, 1)])
    return Record(prompt, completions, [(0, 1)], adaptable=True)


def _conversations(cells: Cells, chosen: Turns, rejected: Turns, *, may_diverge_early: bool) -> Record:
    """Two whole conversations, split where they diverge.

    Sides that diverge before the last question must ask the same questions. Each completion then has several turns.
    """
    chosen, rejected = merge_speakers(chosen), merge_speakers(rejected)
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    completions = [chosen[shared:], rejected[shared:]]
    if len(chosen) + len(rejected) > 2 * shared + 2:
        questions = [[m["content"] for m in side if m["role"] in ("system", "user")] for side in completions]
        if not may_diverge_early and any(questions):
            raise Drop("sides differ before the last turn")
        if questions[0] != questions[1]:
            raise Drop("sides answer different prompts")
        while shared and chosen[shared]["role"] == "tool":  # the results differ, so the call joins each completion
            shared -= 1
    record = with_system_and_tools(cells, chosen[:shared], [chosen[shared:], rejected[shared:]], pairs=[(0, 1)])
    if not record.prompt:
        raise Drop("no shared prompt")
    return record


def has_context(cells: Cells) -> bool:
    """Whether `context` holds the prompt, which is the case if the row has no other prompt column."""
    return "context" in cells and cells.keys().isdisjoint(PROMPT_COLUMNS)


def has_context_turns(cells: Cells) -> bool:
    return has_context(cells) and isinstance(cells["context"], list)


def colossal(cells: Cells) -> Record:
    """ColossalChat's pair, whose prompt is its `context`."""
    return pair(cells | {"prompt": cells["context"]})


def sides(chosen: str, rejected: str, cells: Cells) -> Record:
    """Two completions or two whole conversations, under the names that one trainer gives them."""
    request = as_structure(cells.get("input"))
    if isinstance(request, dict) and "messages" in request:  # OpenAI's request, with its tools
        cells = {name: value for name, value in cells.items() if name != "input"} | request
        if request.get("functions") and not request.get("tools"):
            cells["tools"] = request["functions"]
    return _named_pair(cells, cells[chosen], cells[rejected])


def _named_pair(cells: Cells, better: object, worse: object) -> Record:
    chosen, rejected = as_content(better), as_content(worse)
    if has_context(cells):
        cells = cells | {"prompt": cells["context"]}
    if record := _with_prompt(cells, chosen, rejected, may_diverge_early=True):
        return record
    if isinstance(chosen, str) and is_transcript(chosen):
        return hh(cells | {"chosen": chosen, "rejected": rejected})
    raise Drop("no prompt column")


def swift(cells: Cells) -> Record:
    """A conversation that ends with the better completion, and the worse completion or a whole worse conversation."""
    worse = next((cells[name] for name in SWIFT_REJECTED if not is_blank(cells.get(name)) and cells[name] != []), "")
    if isinstance(worse, list) and all(isinstance(text, str) for text in worse):
        if len(worse) > 1:
            raise BadValue(f"the rejected completion is the list {excerpt(worse)}. Give each item its own row.")
        worse = worse[0]
    if "messages" not in cells:
        return _named_pair(cells, cells["completion"], worse)
    chosen, rejected = as_conversation(cells["messages"]), as_content(worse)
    prompt, completion = split_completion(chosen)
    if not completion:
        raise Drop("the conversation does not end with a reply")
    if not rejected:
        raise Drop("empty reply")
    if isinstance(rejected, str):
        rejected = [*prompt, turn("assistant", rejected)]
    elif not any(message["role"] == "user" for message in rejected):  # it replaces all after the last question
        last_user = max((at for at, message in enumerate(chosen) if message["role"] == "user"), default=-1)
        rejected = chosen[: last_user + 1] + rejected
    return replace(_conversations(cells, chosen, rejected, may_diverge_early=True), whole=True)


def comparison(cells: Cells) -> Record:
    """Two completions or conversations, and the position of the winner."""
    completions, winner = [cells["response_a"], cells["response_b"]], cells["winner"]
    if "prompt" in cells:
        if listed := _listed_turns(cells["prompt"], completions):
            cells, completions = {name: cells[name] for name in cells.keys() & CONTEXT_COLUMNS}, listed
        else:
            cells = cells | {"prompt": split_helpsteer(cells["prompt"])}
    return _named_pair(cells, completions[winner], completions[1 - winner])


def _listed_turns(prompt: object, completions: list[object]) -> list[object] | None:
    """Two conversations, if the prompt and both completions are lists of turns, as in Arena's table."""
    questions = as_structure(prompt)
    if not isinstance(questions, list) or not all(isinstance(question, str) for question in questions):
        return None
    listed = [as_structure(completion) for completion in completions]
    if not all(isinstance(answers, list) for answers in listed):
        return None
    if any(len(answers) != len(questions) for answers in listed):
        raise Drop("sides answer different prompts")
    if any(is_blank(answer) for answers in listed for answer in answers):
        raise Drop("empty reply")
    return [
        as_conversation([{"input": user, "output": model} for user, model in zip(questions, answers, strict=True)])
        for answers in listed
    ]
