"""The reward for giving a row's exact answer."""

import re
from collections.abc import Sequence
from decimal import Decimal

from trainers.rewards.answers import final_part
from trainers.rewards.terms import Reply, RewardTerm, answers_of

# The text's last number, unless it is part of a fraction, a power or a LaTeX command.
_LAST_NUMBER = re.compile(r"(?<![\w./{^])(?<!\d,)(-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+))(?![/}^])\D*$")


def final_answer(text: str) -> str:
    """The text's final part, without what a comparison ignores."""
    text = re.sub(r"\\?\$", "", text).replace("{,}", ",").replace("−", "-")
    return " ".join(final_part(text, depth=1)[1].split()).removesuffix(".").casefold()


def is_exact(reply: str, answer: str) -> bool:
    """Whether the reply gives the answer. A number is compared by value with the reply's last number."""
    given, wanted = final_answer(reply), final_answer(answer)
    expected, found = _LAST_NUMBER.match(wanted), _LAST_NUMBER.search(given)
    if expected and expected[1] == wanted and found:
        return Decimal(found[1].replace(",", "")) == Decimal(wanted.replace(",", ""))
    return given == wanted


def exact_term(column: str) -> RewardTerm:
    def score(replies: Sequence[Reply]) -> list[float]:
        answers = answers_of(replies, column)
        return [float(is_exact(reply.text, str(answer))) for reply, answer in zip(replies, answers, strict=True)]

    return score
