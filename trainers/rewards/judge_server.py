"""Getting a judge's verdicts: several questions at a time, each only once, and again where the server fails.

A trial question tells a server that is down, which stops the run, from one that fails on a single reply.
"""

import asyncio
import hashlib
import json
import random
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential

from conf.schema import Reward
from data.errors import ServerLost, UserError
from data.storage import make_folder, write_text
from trainers.rewards.judge_client import Answer, Failure, JudgeClient, ending_of
from trainers.rewards.terms import Skipped
from trainers.rewards.waiting import all_of

FOLDER = "verdicts-v1"
TRIES = 4  # for a question
PATIENT_TRIES = 11  # for a server that is down or limits the rate: with the pauses, about a minute
STALLS = 2  # timeouts for a question, the second twice as long, as the judge may just be slow
FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 0.5, 8.0, 60.0  # seconds
_JITTER = random.Random()  # apart from the global generator, which is seeded for the rewards

Verdict = float | Skipped
UNREADABLE, CUT = Skipped("unreadable verdict"), Skipped("cut verdict")
REFUSED, FAILED = Skipped("refused by the server"), Skipped("no answer from the server")


@dataclass(frozen=True)
class Question:
    instructions: str
    case: str
    read: Callable[[str], float | None]  # finds the verdict in the judge's words


class JudgeServer:
    """One model on one server. `setting` is how its keys begin, as `reward.`."""

    def __init__(
        self,
        url: str,
        model: str,
        setting: str,
        concurrency: int,
        cache: Path,
        timeout: float = Reward.timeout,
        api_key_env: str | None = None,
        reasoning_effort: str | None = None,
    ) -> None:
        self.url, self.model, self.setting, self.folder = url.rstrip("/"), model, setting, cache / FOLDER
        self._client, self._timeout = JudgeClient(self.url, model, setting, api_key_env, reasoning_effort), timeout
        self._title = f"The judge {setting}model={model}"
        self.addresses = [self.url]  # all that the run has known this judge by, whose verdicts hold for it
        self.complaints: dict[str, str] = {}  # the first warning of each kind, by its opening words
        self._slots = asyncio.Semaphore(concurrency)
        self._has_read = False  # a verdict on anything but the trial question
        self._unread: Answer | None = None  # the last answer that held none

    async def check(self, trial: Question) -> None:
        """Refuse a wrong address, key or model, and a judge that cannot be read. A kept verdict spares the question."""
        if self._kept(trial) is None or not await self._client.is_open(self._timeout):
            try:
                await self._require_verdict(trial, TRIES)
            except ServerLost as error:
                raise UserError(str(error)) from None

    async def verdicts(self, questions: Sequence[Question], trial: Question) -> list[Verdict]:
        """The judge's verdict on each question. It raises ServerLost if the judge fails on `trial` too.

        So it does if no answer of these can be read, and none on a real question ever could.
        """
        probe: asyncio.Task[None] | None = None
        lost = False

        async def until_healthy() -> None:
            """One trial question serves all the questions that fail while it is open."""
            nonlocal probe
            if not probe or (probe.done() and not probe.exception()):
                probe = asyncio.create_task(self._require_verdict(trial, PATIENT_TRIES))
            await probe

        async def in_turn(question: Question) -> Verdict:
            nonlocal lost
            async with self._slots:
                try:
                    return FAILED if lost else await self._verdict(question, until_healthy)
                except ServerLost:
                    lost = True  # the rest need not wait for it too
                    raise

        distinct = list(dict.fromkeys(questions))
        found = dict(zip(distinct, await all_of(map(in_turn, distinct)), strict=True))
        # The fault may be the server's, as when credit runs out in the midst of a batch.
        if REFUSED in found.values() or (found and all(verdict in (UNREADABLE, CUT) for verdict in found.values())):
            await until_healthy()
        self._has_read |= any(isinstance(verdict, float) for verdict in found.values())
        if self._unread and not self._has_read:
            deed, quoted, remedy = self._why_unread(self._unread)
            raise ServerLost(f"{self._title} has graded no reply so far, and {deed} ({quoted}). {remedy}")
        return [found[question] for question in questions]

    async def _verdict(self, question: Question, until_healthy: Callable[[], Awaitable[None]]) -> Verdict:
        if (value := self._kept(question)) is not None:
            return value
        make_folder(self.folder, "cache_dir")  # before anything is paid for
        try:
            answer = await self._ask(question, TRIES, until_healthy)
        except Failure as failure:
            if failure.is_refusal:
                remedy = "If it is too long, give the judge a longer context, or lower sampling.max_new_tokens."
                return self._complain(REFUSED, "refused to reply", failure.quoted, remedy)
            await until_healthy()
            remedy = "Raise reward.timeout." if failure.stalled else "See the server's log."
            return self._complain(FAILED, "kept failing on a reply", failure.quoted, remedy)
        if (value := self._take(question, answer)) is not None:
            return value
        self._unread = answer
        return self._complain(CUT if answer.limit else UNREADABLE, *self._why_unread(answer))

    async def _require_verdict(self, trial: Question, tries: int) -> None:
        """Ask, whatever is kept, a question on which no working judge fails."""
        try:
            answer = await self._ask(trial, tries)
        except Failure as failure:
            raise ServerLost(self._explain(failure)) from None
        if self._take(trial, answer) is None:
            deed, quoted, remedy = self._why_unread(answer)
            raise ServerLost(f"{self._title} {deed} to a trial question ({quoted}). {remedy}")

    async def _ask(
        self, question: Question, tries: int, until_healthy: Callable[[], Awaitable[None]] | None = None
    ) -> Answer:
        """Ask until there is an answer, or raise the last failure. Tries are not spent on a server that is down."""
        failures: list[Failure] = []

        async def attempt() -> Answer:
            timeout = self._timeout * 2 ** sum(failure.stalled for failure in failures)
            try:
                return await self._client.ask(question.instructions, question.case, timeout)
            except Failure as failure:
                failures.append(failure)
                raise

        async def check_health(state: RetryCallState) -> None:
            if until_healthy and failures[-1].status != 429 and (failures[-1].stalled or len(failures) > 1):
                await until_healthy()

        return await AsyncRetrying(
            retry=retry_if_exception(lambda error: isinstance(error, Failure) and not error.is_refusal),
            stop=lambda state: _is_exhausted(failures, tries),
            wait=lambda state: _pause(failures[-1], state),
            before_sleep=check_health,
            reraise=True,
        )(attempt)

    def _file(self, address: str, question: Question) -> Path:
        effort = [self._client.reasoning_effort] if self._client.reasoning_effort else []
        asked = json.dumps([address, self.model, question.instructions, question.case, *effort])
        name = hashlib.sha256(asked.encode()).hexdigest()
        return self.folder / name[:2] / f"{name[2:]}.json"

    def _kept(self, question: Question) -> float | None:
        for address in self.addresses:
            with suppress(OSError, ValueError, LookupError, TypeError):  # none is stored, or it is damaged
                stored = json.loads(self._file(address, question).read_bytes())
                # Earlier releases also kept answers that broke off, so their last "1" may be the start of a 10.
                is_doubtful = "whole" not in stored and re.search(r"(?<![\d./])1\Z", stored["said"])
                if isinstance(stored["verdict"], float) and not is_doubtful:
                    return stored["verdict"]
        return None

    def _take(self, question: Question, answer: Answer) -> float | None:
        """The verdict of an answer, if it is whole and holds one. Only such an answer is kept."""
        if answer.limit or (value := question.read(answer.text)) is None:
            return None
        file, said = self._file(self.url, question), self._client.without_key(answer.text)
        make_folder(file.parent, "cache_dir")
        write_text(file, json.dumps({"verdict": value, "said": said, "whole": True}) + "\n")
        return value

    def _why_unread(self, answer: Answer) -> tuple[str, str, str]:
        """What the judge did, the quote, and the remedy."""
        ending, setting = ending_of(self._client.without_key(answer.text)), self.setting
        if not answer.limit:
            return "gave no verdict in its answer", ending, f"Use another {setting}model or {setting}rubric."
        remedy = f"Raise the server's limits on length, ease its filter, or lower {setting}reasoning_effort."
        return "gave a cut answer", f"finish_reason {answer.limit}, {ending}", remedy

    def _complain(self, kind: Skipped, deed: str, quoted: str, remedy: str) -> Skipped:
        rest = f" ({quoted}). Each such reply goes without a reward. {remedy}"
        self.complaints.setdefault(f"{self._title} {deed}", rest)
        return kind

    def _explain(self, failure: Failure) -> str:
        """Why the trial question failed, and the remedy."""
        setting, quoted, variable = self.setting, failure.quoted, self._client.key_variable
        server = f"The judge at {setting}url={self.url}"
        check = f"{setting}url and {setting}model; the address usually ends in /v1"
        if failure.status is None:
            slow = " If it is only slow, raise reward.timeout." if failure.stalled else ""
            return f"{server} does not answer ({quoted}). Start its server, or correct {setting}url.{slow}"
        if failure.status in (401, 403) and variable:
            return f"{server} refuses the key in {variable} ({quoted}). Set it to one that may use {self.model}."
        if failure.status in (401, 403):
            return (
                f"{server} needs a key ({quoted}). Set {setting}api_key_env to the name of the environment variable "
                "that holds it."
            )
        if failure.is_refusal:
            return f"{server} refuses even a short question for {self.model} ({quoted}). Fix that, or check {check}."
        if failure.status < 300:
            return f"{server} keeps failing ({quoted}). Fix that, or check {check}."
        return f"{server} keeps failing ({quoted}). Fix that, wait, or lower reward.concurrency."


def _is_exhausted(failures: list[Failure], tries: int) -> bool:
    limit = PATIENT_TRIES if failures[-1].status == 429 else tries
    return len(failures) >= limit or sum(failure.stalled for failure in failures) == STALLS


def _pause(failure: Failure, state: RetryCallState) -> float:
    """Seconds before the next try. They vary, so that questions which failed together do not return together."""
    if failure.retry_after:
        return min(failure.retry_after, _LONGEST_RETRY_AFTER)
    return wait_exponential(FIRST_PAUSE, max=_LONGEST_PAUSE)(state) * _JITTER.uniform(0.75, 1.25)
