"""The process in which math-verify compares answers. It runs as a script, and imports nothing from preftune.

Each input line is a JSON pair of the given and the expected answer. Each output line is true or false.
"""

import faulthandler
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

_MARKED = re.compile(r"\\boxed|\\\(|\\\[|(?<!\\)\$.*(?<!\\)\$", re.DOTALL)
_WORDS = re.compile(r"(?<!\S)(?:[^\W\d_]{3,}(?:[\s.,:!?]|$)|[^\W\d_]{2} \w|[^\W\d_]+: )")
_IN_BRACES = re.compile(r"\{[^{}]*\}")
_PERCENTAGE = re.compile(r"(-?[\d.,]+)\s*\\?%")
_EMPHASIS = re.compile(r"(?<!\S)(\*{1,3}|_{1,3}|`)(?=[^\s*_])([^*_`\n]+)\1(?![\w(*])")  # Markdown, but not 2*3*4


def parsed(text: str) -> list[Any]:
    """Parse the answer in a text. A text without words or math delimiters is first tried as one LaTeX expression."""
    from math_verify import parse

    text = _EMPHASIS.sub(r"\2", text).strip()
    is_bare = "\n" not in text and not _MARKED.search(text) and not _WORDS.search(_IN_BRACES.sub("", text))
    found = parse("\\boxed{" + text.removesuffix(".") + "}" if is_bare else text, parsing_timeout=None)
    if not _is_unparsed(found):
        return found
    if found and (percentage := _PERCENTAGE.fullmatch(found[0])):  # the LaTeX grammar may not support these
        return parse(f"{percentage[1]}%", parsing_timeout=None)
    return parse(text, parsing_timeout=None) if is_bare and "\\" not in text else found


def _is_unparsed(forms: list[Any]) -> bool:
    return all(isinstance(form, str) for form in forms)  # math-verify falls back on the text


def is_equal(given: str, answer: str) -> bool:
    from math_verify import verify

    wanted = parsed(answer)
    return not _is_unparsed(wanted) and verify(wanted, parsed(given), timeout_seconds=None)


@contextmanager
def _time_limit(seconds: float, results: TextIO) -> Iterator[None]:
    """End the process if the block takes longer. Neither timer needs the interpreter, which arithmetic may hold."""
    if hasattr(signal, "setitimer"):
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)
    else:  # Windows has no timer of CPU time. This one first writes a line that starts with "Timeout".
        faulthandler.dump_traceback_later(seconds, file=results, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


def serve(seconds: float) -> None:
    """Serve until the input ends. A comparison that takes more than `seconds` kills the process."""
    for number in signal.Signals:  # a scheduler or a terminal signals every process, and the run must finish its step
        if number.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGBREAK"):
            signal.signal(number, signal.SIG_IGN)
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keeps anything that a library prints out of the results
    logging.disable(logging.WARNING)  # math-verify warns that its own timeouts are off
    is_equal("1", "1")  # a warm-up, so that imports and the grammar do not count against the limit
    for line in sys.stdin:
        with _time_limit(seconds, results):
            verdict = is_equal(*json.loads(line))
        print(json.dumps(verdict), file=results, flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
