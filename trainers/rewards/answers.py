"""Where a text gives its final answer."""

import re

BOX, HASHES = "\\boxed", "####"


def final_part(text: str, depth: int) -> tuple[str, str]:
    """The mark, and what the last \\boxed{...} holds, or what follows the last ####, or else no mark and all the text.

    A box counts if the braces in it lie at most `depth` deep.
    """
    inside = "[^{}]*"
    for _ in range(depth):
        inside = r"(?:[^{}]|\{" + inside + r"\})*"
    if boxed := re.findall(r"\\boxed\{(" + inside + r")\}", text):
        return BOX, boxed[-1]
    _, mark, rest = text.rpartition(HASHES)
    return mark, rest
