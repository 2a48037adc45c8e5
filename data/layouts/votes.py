"""Votes: whether a completion is desirable, or which of two completions won."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from conf.schema import Votes
from data.errors import BadValue, Filtered, UserError, excerpt
from data.layouts.columns import ALIASES, column_override
from data.layouts.prompts import Cells
from data.layouts.values import CARRIED, LABELS, as_label, as_number, as_score, is_blank, vote_word
from data.layouts.vote_columns import Kind, Vote
from data.reading.rows import column_name

VOTE_COLUMNS = ("winner", "preference", "winner_model_a")
_TIES = {"tie", "tie(bothbad)", "draw", "equal", "same", "=", "both", "bothbad", "bothgood", "neither", "none"}
_SIDES = (("a", "left", "first"), ("b", "right", "second"))
_NUMBER = re.compile(r"-?\d[\d.]*")
_ONE_SIDED = 3  # this many preferences without a negative value suggest an unsigned column
# A vote followed by text: "👎 wrong city", "Bad: too long", "1 - Very bad", "1 out of 5".
_LEADING = re.compile(
    r"\s*(👍|👎|thumbs?[ _-]?(?:up|down)\b|[a-z]+(?=:\s|\s[-–—]\s)"
    r"|(?P<number>[-+]?\d+(?:\.\d+)?)(?=\s*(?:[/:(=]|[-–—]\s*[a-z]|out of\b|stars?\b)))",
    re.IGNORECASE,
)
_SCORE_WORDS = {"score", "scores", "rating", "reward", "rank", "ranking", "grade"}
_SIGNED = (
    "rows have a signed preference, read as negative for the first reply and positive for the second; if it is "
    "otherwise, name the column in data.columns.winner and its values in data.votes.a and data.votes.b"
)


class VoteReader:
    """Reads one file's votes, using the default vote words and the user's lists.

    Once the user lists a number, the default numbers lose their meaning, because 1 of 5 stars is not an approval.
    """

    def __init__(self, votes: Votes, notes: Counter[str]) -> None:
        self._notes = notes
        _check_distinct(votes)
        self._skipped = set(map(vote_word, votes.skip or ()))
        self._own_labels = _by_word(votes.bad, votes.good)
        self._own_sides = _by_word(votes.a, votes.b)
        self._labels = _extended(LABELS, self._own_labels)
        self._sides: dict[str, int] = {}
        self._low: set[str] = set()  # which of 0 and -1 were seen as labels
        self._is_signed = self._is_doubtful = self._lacks_sign = False

    def learn_sides(self, names: dict[str, str], first_rows: list[Cells], mapped: bool) -> None:
        """Take the words for each side from its column's name, and find out whether `preference` is signed."""
        columns = [vote_word(names[name]) for name in ("response_a", "response_b")]
        first, second = map(_words_for, _SIDES, _numbers_of(columns), columns)
        defaults = dict.fromkeys(first - second, 0) | dict.fromkeys(second - first, 1)
        self._sides = _extended(defaults, self._own_sides)
        given = [vote_word(cells["preference"]) for cells in first_rows if "preference" in cells]
        has_negative = any(word.startswith("-") for word in given)
        is_helpsteers = vote_word(names.get("preference", "")) in map(vote_word, ALIASES["preference"])
        self._is_signed = mapped or (not self._own_sides and (is_helpsteers or has_negative))
        self._is_doubtful = not mapped and not is_helpsteers
        self._lacks_sign = self._is_signed and not mapped and not has_negative and "winner" not in names

    def check_sign(self, names: dict[str, str], first_rows: list[Cells]) -> None:
        """Raise BadValue if the preference is never negative, because the second completion would always win."""
        if not self._lacks_sign:
            return
        others = [standard for standard in names if standard not in ("preference", "response_a", "response_b")]
        votes = {key: {vote_word(row[key]) for row in first_rows if not is_blank(row.get(key))} for key in others}
        sides = {standard: {self._sides.get(word) for word in words - _TIES} for standard, words in votes.items()}
        winner = next((names[standard] for standard in others if sides[standard] == {0, 1}), None)
        if winner or len(first_rows) >= _ONE_SIDED:
            mapping = column_override("winner", winner) if winner else "data.columns.winner=NAME"
            raise BadValue(
                f"{excerpt(names['preference'])} is never negative in the first rows, so it does not say which side "
                f"won. Name the column that does: {mapping}. If it is negative where the first side won, name it in "
                "data.columns.preference."
            )

    def is_against(self, votes: list[Vote]) -> bool:
        """Whether the first real vote, skipping remarks and counts, is against the completion."""
        for column, value, kind, is_inverse in votes:
            vote = self._without_remark(value)
            word = vote_word(vote)
            if word not in self._labels and word not in self._skipped:
                if kind is Kind.SIGNS or (kind is Kind.REMARKS and _is_remark(vote)):
                    continue
            elif kind is Kind.SIGNS and word == "0" and word not in self._own_labels:
                continue
            return self.label(vote, column) == is_inverse
        return False

    def _without_remark(self, value: object) -> object:
        """The vote at the start of a text, or else the value. A leading number counts only if the user listed it."""
        if not isinstance(value, str) or not (start := _LEADING.match(value)):
            return value
        known = self._skipped.union(self._own_labels if start["number"] else self._labels)
        return start[1] if vote_word(start[1]) in known and vote_word(value) not in known else value

    def label(self, value: object, column: str) -> bool:
        word = self._word(self._without_remark(value), "blank label")
        if word not in self._labels:
            raise BadValue(
                f"unknown label {excerpt(value)} in {excerpt(column)}. Use 1/0, 1/-1, true/false, yes/no, up/down, "
                "good/bad or thumbs, or list your own: 'data.votes.good=[4,5]' 'data.votes.bad=[1,2]' "
                "'data.votes.skip=[3]'. "
                "If the column holds no labels, set data.columns.label=none."
            )
        if word in ("0", "-1") and word not in self._own_labels:
            self._low.add(word)
            if len(self._low) == 2:
                raise BadValue(
                    f"{excerpt(column)} holds both 0 and -1, so 0 may be no vote. If it is, set "
                    "'data.votes.skip=[0]'. If both are undesirable, set 'data.votes.good=[1]' 'data.votes.bad=[0,-1]'."
                )
        return bool(self._labels[word])

    def winner(self, cells: Cells) -> int:
        """The position of the completion that won. A tie is filtered out."""
        if "winner" in cells:
            return self._side(cells["winner"], cells)
        if "preference" not in cells:
            return _flagged(cells)
        if not self._is_signed:
            return self._side(cells["preference"], cells)
        self._word(cells["preference"], "blank vote")
        if not (preference := as_number(cells["preference"])):
            raise Filtered("tie")
        self._notes[_SIGNED] += self._is_doubtful
        return int(preference > 0)

    def _side(self, value: object, cells: Cells) -> int:
        word = self._word(value, "blank vote")
        if word in self._sides:
            return self._sides[word]
        if word in _TIES:
            raise Filtered("tie")
        completions = [cells["response_a"], cells["response_b"]]
        if completions.count(value) == 1 and len(word) > 1:  # the cell repeats the winning completion
            return completions.index(value)
        models = [vote_word(cells.get(name, "")) for name in ("model_a", "model_b")]
        if models.count(word) == 1:
            return models.index(word)
        raise BadValue(
            f"unknown winner {excerpt(value)}. Use A, B or tie, or list your own: 'data.votes.a=[0]' "
            "'data.votes.b=[1]' 'data.votes.skip=[unsure]'. If the number is negative for the first completion and "
            "positive for the second, name its column in data.columns.preference."
        )

    def _word(self, value: object, blank: str) -> str:
        if is_blank(value):
            raise Filtered(blank)
        if (word := vote_word(value)) in self._skipped:
            raise Filtered("a vote in data.votes.skip")
        return word


def _is_remark(value: object) -> bool:
    """Whether a cell holds three words or more, which do not start with a rating."""
    if not isinstance(value, str) or len(value.split()) < 3:
        return False
    return not ((start := _LEADING.match(value)) and start["number"])


def score_columns(columns: Collection[str], names: dict[str, str]) -> list[tuple[str, str]]:
    """The pairs of columns that score the two sides, such as `score_chosen` and `score_rejected`."""
    by_name = {column_name(re.sub(r"(?<=[a-z])(?=[A-Z])|\.", "_", column)): column for column in columns}
    own = tuple(column_name(names.get(side, side)) for side in ("chosen", "rejected"))
    sides = [("chosen", "rejected"), own, (own[0].partition("_")[0], own[1].partition("_")[0])]
    twins = {
        (column, by_name[twin]): None
        for name, column in by_name.items()
        if not _SCORE_WORDS.isdisjoint(name.split("_")) and not name.startswith(CARRIED)
        for good, bad in sides
        if (twin := name.replace(good, bad)) != name and twin in by_name
    }
    return list(twins)


def is_tie(values: Cells, twins: list[tuple[str, str]]) -> bool:
    """Whether both completions have scores, and all of those scores are equal."""
    gaps = []
    for twin in twins:
        cells = (values[column] for column in twin)
        with suppress(BadValue):  # a column of remarks, or of lists
            chosen, rejected = (as_score(cell.replace(",", ".") if isinstance(cell, str) else cell) for cell in cells)
            gaps.append(chosen - rejected)
    return {gap for gap in gaps if gap == gap} == {0}


def _check_distinct(votes: Votes) -> None:
    """Raise UserError if a vote is listed with opposite meanings."""
    for one, other in (("good", "bad"), ("a", "b")):
        if both := sorted(_by_word(getattr(votes, one)).keys() & _by_word(getattr(votes, other))):
            raise UserError(f"{excerpt(both[0])} is in data.votes.{one} and in data.votes.{other}. Keep it in one.")


def _numbers_of(columns: list[str]) -> list[str]:
    """The numbers in two column names that differ only by number, unlike `llama2` and `gpt4`. Otherwise 1 and 2."""
    found = [number[0] for column in columns if (number := re.search(r"\d+(?=\D*$)", column))]
    is_numbered = len(set(found)) == 2 and len({re.sub(r"\d+", "", column) for column in columns}) == 1
    return found if is_numbered else ["1", "2"]


def _words_for(side: tuple[str, ...], number: str, column: str) -> set[str]:
    nouns = ("", "model", "response", "answer", "option")
    return {column, *(vote_word(f"{noun} {mark}") for noun in nouns for mark in (*side, number))}


def _by_word(*groups: list[str] | None) -> dict[str, int]:
    """Maps each listed vote to the position of its list."""
    return {vote_word(vote): at for at, group in enumerate(groups) for vote in group or ()}


def _extended(defaults: dict[str, int], own: dict[str, int]) -> dict[str, int]:
    lists_numbers = any(map(_NUMBER.fullmatch, own))
    return {
        word: meaning for word, meaning in defaults.items() if not (lists_numbers and _NUMBER.fullmatch(word))
    } | own


def _flagged(cells: Cells) -> int:
    """The winner, from one boolean column for each side."""
    flags = [cells.get(name) for name in ("winner_model_a", "winner_model_b", "winner_tie")]
    first, second, tie = (not is_blank(flag) and as_label(flag) for flag in flags)
    if all(map(is_blank, flags)):
        raise Filtered("blank vote")
    if not first and all(map(is_blank, flags[1:])):
        raise BadValue(
            "winner_model_a alone does not tell a tie from a win of model b. If there are no ties, set "
            "data.columns.winner=winner_model_a data.votes.a=1 data.votes.b=0."
        )
    if is_blank(flags[1]) and not (first or tie):
        return 1
    if tie or first == second:
        raise Filtered("tie")
    return int(second)
