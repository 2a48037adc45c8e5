"""Guesses a column map for a row that fits no layout. The guess is only suggested to the user, never applied."""

import re

from data.layouts.layouts import dicts_in
from data.layouts.prompts import PROMPT_COLUMNS, Cells
from data.layouts.unread import is_prompt_name, score_paths, text_path
from data.layouts.values import LABELS, as_structure, vote_word, words_of
from data.layouts.vote_columns import VoteColumns
from data.reading.rows import column_name, is_message

_BAD = (
    "bad|worse|worst|rejected|reject|dispreferred|unpreferred|(non|not|less)_preferred|loser|losing|lost|lose|negative"
    "|neg|wrong|incorrect|poor|weak|weaker|unsafe|unhelpful|disliked|original|draft|l|k"
)
_GOOD = (
    "good|better|best|chosen|preferred|accepted|winner|winning|won|win|positive|pos|right|correct|ideal|gold|strong"
    "|stronger|safe|helpful|liked|approved|corrected|revised|improved|edited|w|j"
)
_PROMPTS = "prompt|question|query|instruction|problem|request|ask|task|user|human|customer|q"
_ANSWERS = "answers?|responses?|reply|completion|output|solution|target|assistant|bot|agent|summary|a"
_VOTES = "winner|won|prefer|preferred|preference|better|best|choice|chosen|selected|pick|picked|vote|verdict|label"
_FIRST, _SECOND = r"a|left|first|\w*?[01]", r"b|right|second|\w*?[12]"


def guess_map(values: Cells, names: dict[str, str], view: str) -> dict[str, str]:
    """Guess the column map that lets the row support the view. `names` holds the columns that are already standard."""
    cells = _flat(values)
    prompt_names = {names[name] for name in (*PROMPT_COLUMNS, "system", "tools", "history") if name in names}
    free = {column: cell for column, cell in cells.items() if column not in prompt_names}
    texts = [column for column, cell in free.items() if _is_content(cell) and is_prompt_name(column) is not False]
    guess = {}
    has_prompt = not names.keys().isdisjoint(PROMPT_COLUMNS)
    if not has_prompt and (prompt := _named(texts, _PROMPTS)):
        guess["prompt"], has_prompt = prompt, True
        texts.remove(prompt)
    if view != "prompts":
        guess |= _completions(free, texts, view, has_prompt)
    rest = [column for column in texts if column not in guess.values()]
    if not has_prompt and "messages" not in guess and rest:
        guess = {"prompt": rest[0]} | guess
    return {standard: actual for standard, actual in guess.items() if names.get(standard) != actual}


def has_several_answers(values: Cells) -> bool:
    """Whether more than one column is named for a completion."""
    return sum(bool(_named([column], _ANSWERS)) for column, cell in _flat(values).items() if _is_content(cell)) > 1


def _completions(free: Cells, texts: list[str], view: str, has_prompt: bool) -> dict[str, str]:
    short = [column for column, cell in free.items() if len(str(cell)) < 16]
    if (winner := _named(short[::-1], _VOTES)) and (first := _named([c for c in texts if c != winner], _FIRST)):
        second = _named([column for column in texts if column not in (first, winner)], _SECOND)
        if second:
            return {"response_a": first, "response_b": second, "winner": winner}
    if bad := _named(texts, _BAD):
        others = [column for column in texts if column != bad]
        if good := _named(others, _GOOD) or _named(others, _ANSWERS):
            return {"chosen": good, "rejected": bad}
    for column, cell in free.items():
        is_list = isinstance(cell, list) and len(cell) > 1 and all(isinstance(item, str) for item in cell)
        if (is_list or dicts_in(cell)) and column not in texts:
            scores = next(score_paths({column: cell} | free), None)
            if scores or (is_list and _named([column], _ANSWERS + "|candidates|ranked")):
                return {"responses": text_path(column, cell) or column} | ({"scores": scores} if scores else {})
    if view == "pairs":
        sides = texts if has_prompt else texts[1:]
        return {"chosen": sides[0], "rejected": sides[1]} if len(sides) == 2 and _are_alike(*sides) else {}
    votes = [column for column in short if vote_word(free[column]) in LABELS and is_prompt_name(column) is not False]
    votes = [vote.column for vote in VoteColumns([free]).votes(free)] or votes
    label = {"label": votes[0]} if view == "labels" and votes else {}
    completions = [column for column in texts if column not in label.values()]
    if not has_prompt and (conversations := [column for column in completions if not isinstance(free[column], str)]):
        return {"messages": conversations[0]} | label
    if not has_prompt and len(completions) == 1:
        return {"text": completions[0]}
    completion = _named(completions, _ANSWERS) or (completions[-1] if len(completions) == 2 - has_prompt else None)
    return {"completion": completion} | label if completion else {}


def _are_alike(first: str, second: str) -> bool:
    """Whether two columns may be a chosen and a rejected completion, unlike an `answer` and its `solution`."""
    share_a_word = not set(column_name(first).split("_")).isdisjoint(column_name(second).split("_"))
    is_numbered = _named([first], _FIRST) and _named([second], _SECOND)  # numbered columns imply no preference
    return not is_numbered and (share_a_word or not _named([first, second], _ANSWERS))


def _flat(values: Cells) -> Cells:
    """The row with the keys of its dict cells as columns of their own."""
    cells: Cells = {}
    for column, value in values.items():
        if isinstance(whole := as_structure(value), dict) and not is_message(whole):
            cells |= {f"{column}.{key}": cell for key, cell in whole.items()}
        else:
            cells[column] = whole
    return cells


def _is_content(cell: object) -> bool:
    if isinstance(cell, str):
        return bool(cell.strip())
    return is_message(cell) or (isinstance(cell, list) and bool(cell) and is_message(cell[0]))


def _named(columns: list[str], words: str) -> str | None:
    """The first column with one of these words in its name."""
    return next((column for column in columns if re.search(rf"(^|_)({words})(_|$)", words_of(column))), None)
