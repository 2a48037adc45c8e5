"""Compares two answers mathematically, with math-verify.

math-verify runs in a separate process, because its timeouts need the main thread and cannot interrupt arithmetic such
as 9^{9^{9^9}}. A limit on the process's CPU time can, and it does not depend on how busy the machine is. On
Windows the limit is on elapsed time.
"""

import json
import logging
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from importlib.util import find_spec

from data.errors import UserError, excerpt
from trainers.rewards import equality_worker
from trainers.rewards.answers import BOX, Answer
from trainers.rewards.exact import is_same_text

log = logging.getLogger("preftune")

CPU_SECONDS = 5.0  # for one comparison


class MathEquality:
    """Whether two answers are the same text or mathematically equal."""

    def __init__(self) -> None:
        if not find_spec("math_verify"):
            raise UserError("reward=math needs math-verify. Run: pip install math-verify")
        self._worker: subprocess.Popen[str] | None = None
        self._warned = False

    def __call__(self, given: Answer, wanted: Answer) -> bool:
        return is_same_text(given, wanted) or self._compare(_for_math_verify(given), _for_math_verify(wanted))

    def _compare(self, given: str, wanted: str) -> bool:
        for _ in range(2):  # a signal may end a worker that is still starting
            worker = self._worker or self._start()
            if (line := _exchange(worker, json.dumps([given, wanted]))) and not line.startswith("Timeout"):
                return json.loads(line)
            if line:  # it is still writing its traceback
                worker.kill()
            code, self._worker = worker.wait(), None
            self._stop()
            if line or (hasattr(signal, "SIGPROF") and code == -signal.SIGPROF):
                if not self._warned:
                    ending = excerpt(given[-60:])
                    log.warning(f"A completion gets 0 if it takes over {CPU_SECONDS:g} s to check, as {ending} did.")
                self._warned = True
                return False  # skipping it would spare the policy the penalty for such answers
        raise UserError(f"math-verify's process ended with the code {code}. Run: pip install --upgrade math-verify")

    def _start(self) -> "subprocess.Popen[str]":
        line = [sys.executable, "-P", equality_worker.__file__, str(CPU_SECONDS)]
        self._worker = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0)
        self._stop = weakref.finalize(self, _end, self._worker)
        return self._worker


def _for_math_verify(found: Answer) -> str:
    """An answer's text for math-verify. A boxed answer keeps its box, so that its words are parsed as LaTeX too."""
    return f"{BOX}{{{found.text}}}" if found.marker == BOX else found.text


def _exchange(worker: "subprocess.Popen[str]", line: str) -> str:
    """Send a line and return the worker's answer, which is empty if the worker has exited."""
    assert worker.stdin and worker.stdout
    with suppress(OSError):  # a broken pipe, which Windows calls an invalid argument
        print(line, file=worker.stdin, flush=True)
    return worker.stdout.readline()


def _end(worker: "subprocess.Popen[str]") -> None:
    with suppress(OSError), worker:  # which closes the pipes, and waits
        worker.kill()
