"""The process in which math-verify compares answers. It is run as a script, and imports nothing of preftune.

It reads [reply, answer] from each line, and writes true or false.
"""

import json
import logging
import os
import re
import signal
import sys
from typing import Any

_MARKED = re.compile(r"\\boxed|\\\(|\\\[|(?<!\\)\$.*(?<!\\)\$", re.DOTALL)
_WORDS = re.compile(r"(?<!\S)(?:[^\W\d_]{3,}(?:[\s.,:!?]|$)|[^\W\d_]{2} \w|[^\W\d_]+: )")
_IN_BRACES = re.compile(r"\{[^{}]*\}")
_PERCENTAGE = re.compile(r"(-?[\d.,]+)\s*\\?%")
_EMPHASIS = re.compile(r"(?<!\S)(\*{1,3}|_{1,3}|`)(?=[^\s*_])([^*_`\n]+)\1(?![\w(*])")  # Markdown's, and no product


def parsed(text: str) -> list[Any]:
    """The answer in a text. One without words or delimiters is first read whole, as LaTeX."""
    from math_verify import parse

    text = _EMPHASIS.sub(r"\2", text).strip()
    is_bare = "\n" not in text and not _MARKED.search(text) and not _WORDS.search(_IN_BRACES.sub("", text))
    found = parse("\\boxed{" + text.removesuffix(".") + "}" if is_bare else text, parsing_timeout=None)
    if not _is_unparsed(found):
        return found
    if found and (share := _PERCENTAGE.fullmatch(found[0])):  # which its grammar of LaTeX may lack
        return parse(f"{share[1]}%", parsing_timeout=None)
    return parse(text, parsing_timeout=None) if is_bare and "\\" not in text else found


def _is_unparsed(forms: list[Any]) -> bool:
    return all(isinstance(form, str) for form in forms)  # math-verify falls back on the text


def is_equal(reply: str, answer: str) -> bool:
    from math_verify import verify

    wanted = parsed(answer)
    return not _is_unparsed(wanted) and verify(wanted, parsed(reply), timeout_seconds=None)


def serve(seconds: float) -> None:
    """Answer until the input ends. A comparison that takes more than `seconds` of CPU time ends the process."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process, and the run must finish its step
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints
    logging.disable(logging.WARNING)  # math-verify warns that its own timeouts are off
    is_equal("1", "1")  # the imports and the grammar take their time outside the limit
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(json.dumps(is_equal(*json.loads(line))), file=results, flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
