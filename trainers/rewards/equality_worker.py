"""The process in which math-verify compares answers. It is run as a script, and imports nothing of preftune.

It reads [reply, answer] from each line, and writes true, false, or null for an answer that it cannot parse.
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


def parsed(text: str) -> list[Any]:
    """What a text gives as its answer, after any ####. Text without words or delimiters is read whole, as LaTeX."""
    from math_verify import parse

    if "\\boxed" not in text:
        text = text.rpartition("####")[2]
    text = text.strip()
    is_bare = "\n" not in text and not _MARKED.search(text) and not _WORDS.search(_IN_BRACES.sub("", text))
    if is_bare:
        text = "\\boxed{" + text.removesuffix(".") + "}"
    return parse(text, parsing_timeout=None)


def is_equal(reply: str, answer: str) -> bool | None:
    from math_verify import verify

    wanted = parsed(answer)
    if all(isinstance(form, str) for form in wanted):  # math-verify falls back on the text
        return None
    return verify(wanted, parsed(reply), timeout_seconds=None)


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
