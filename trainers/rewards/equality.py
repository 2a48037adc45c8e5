"""The reward for an answer that is mathematically equal to the row's, as math-verify finds.

math-verify runs in a process of its own. Its timeouts need the main thread, and cannot stop arithmetic such as
9^{9^{9^9}}. A limit on the process's CPU time can, and does not depend on how busy the machine is.
"""

import json
import logging
import re
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from importlib.util import find_spec
from typing import Any

from data.errors import UserError, excerpt
from trainers.rewards import equality_worker
from trainers.rewards.answers import BOX, final_part
from trainers.rewards.terms import Reply, Skipped, answers_of

log = logging.getLogger("preftune")

CPU_SECONDS = 5.0  # for one comparison
_DEPTH = 12  # of braces in a box
# The marks of a Markdown heading: a line of words, perhaps numbered, with more text below it.
_HEADING = re.compile(r"^ *#{4,}(?=[ *_]*(?:\d+[.):] [*_]*)?[^\W\d_]{2}.*\n\s*\S)", re.MULTILINE)


class MathEquality:
    """1 for a reply whose answer equals the one in the row's `column`, else 0."""

    def __init__(self, column: str) -> None:
        if not find_spec("math_verify"):
            raise UserError("reward=math needs math-verify. Run: pip install math-verify")
        self.column = column
        self._worker: subprocess.Popen[str] | None = None
        self._warned = False

    def __call__(self, replies: Sequence[Reply]) -> list[float | Skipped]:
        answers = map(_written, answers_of(replies, self.column))
        cases = [(reply.text, answer) for reply, answer in zip(replies, answers, strict=True)]
        found = {case: self._compare(*case) for case in dict.fromkeys(cases)}
        return [found[case] for case in cases]

    def _compare(self, reply: str, answer: str) -> float | Skipped:
        for _ in range(2):  # a signal may end a worker that is still starting
            worker = self._worker or self._start()
            if line := _exchange(worker, json.dumps([stated(reply), stated(answer)])):
                equal = json.loads(line)
                return Skipped("the row's answer cannot be parsed") if equal is None else float(equal)
            code, self._worker = worker.wait(), None
            self._stop()
            if code == -signal.SIGPROF:
                self._report_slow(reply)
                return 0.0  # leaving it out would spare the policy the cost of such answers
        raise UserError(f"math-verify's process ended with the code {code}. Run: pip install --upgrade math-verify")

    def _start(self) -> "subprocess.Popen[str]":
        line = [sys.executable, "-P", equality_worker.__file__, str(CPU_SECONDS)]
        self._worker = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0)
        self._stop = weakref.finalize(self, _end, self._worker)
        return self._worker

    def _report_slow(self, reply: str) -> None:
        if not self._warned:
            log.warning(f"A reply gets 0 if it takes over {CPU_SECONDS:g} s to check, as {excerpt(reply[-60:])} did.")
        self._warned = True


def stated(text: str) -> str:
    """The part of a text that math-verify is to read. A number after #### ends with its line."""
    text = _HEADING.sub("", text).rstrip("# \n").replace(f"{BOX} {{", f"{BOX}{{")
    mark, part = final_part(text, _DEPTH)
    if mark == BOX:
        return f"{BOX}{{{part}}}"
    line = part.strip().partition("\n")[0]
    return line if mark and re.search(r"\d", line) else part


def _written(answer: Any) -> str:
    """An answer as text. A float is written out, as 1e-05 would be read as a product with e."""
    return f"{Decimal(repr(answer)):f}" if isinstance(answer, float) else str(answer)


def _exchange(worker: "subprocess.Popen[str]", line: str) -> str:
    """Send a line, and return the worker's. It is empty if the worker has ended."""
    assert worker.stdin and worker.stdout
    with suppress(BrokenPipeError):
        print(line, file=worker.stdin, flush=True)
    return worker.stdout.readline()


def _end(worker: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError), worker:  # which closes the pipes, and waits
        worker.kill()
