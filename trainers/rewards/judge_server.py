"""Gets a judge's verdicts with concurrent requests, a cache on disk and retries.

A trial question distinguishes a server that is down, which stops the run, from one that fails on a single completion.
"""

import asyncio
import hashlib
import json
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential

from conf.schema import Reward
from data import migrate
from data.errors import ServerLost, UserError
from data.storage import make_folder, write_text
from trainers.rewards.judge_client import Answer, Failure, JudgeClient, quote_ending
from trainers.rewards.terms import Skipped
from trainers.runtime.event_loop import gather_all

FOLDER = "verdicts-v1"
ATTEMPTS = 4  # for a question
OUTAGE_ATTEMPTS = 11  # for a server that is down or rate-limited: about a minute with the backoff
MAX_TIMEOUTS = 2  # for a question; the second timeout is twice as long, since the judge may just be slow
FIRST_BACKOFF, _MAX_BACKOFF, _MAX_RETRY_AFTER = 0.5, 8.0, 60.0  # seconds
_JITTER = random.Random()  # separate from the global generator, which is seeded for the rewards

Verdict = float | Skipped
UNREADABLE, TRUNCATED = Skipped("unreadable verdict"), Skipped("cut verdict")
REFUSED, FAILED = Skipped("refused by the server"), Skipped("no answer from the server")


@dataclass(frozen=True)
class Question:
    instructions: str
    case: str
    read: Callable[[str], float | None]  # parses the verdict from the judge's answer
    images: tuple[str, ...] = ()  # the hashes of those that the case marks


class JudgeServer:
    """The judge model and the server that the reward term `name` configures."""

    def __init__(self, config: Reward, name: str, cache: Path) -> None:
        term, self.setting = config.terms[name], config.prefix(name)  # the prefix of its config keys, such as `reward.`
        self._client, self._timeout = JudgeClient(term, self.setting), config.timeout
        self.url, self.model, self.folder = self._client.url, self._client.model, cache / FOLDER
        self._title = f"The judge {self.setting}model={self.model}"
        self.addresses = [self.url]  # every address that the run has used for this judge; all share the cache
        self.warnings: dict[str, str] = {}  # the first warning of each kind, keyed by its opening words
        self._concurrency = config.concurrency
        self._has_verdict = False  # whether any question but the trial question has had a readable verdict
        self._unreadable: Answer | None = None  # the last answer without a readable verdict

    async def check(self, trial: Question) -> None:
        """Reject a wrong address, key or model, and an unreadable judge. A cached verdict saves the trial request."""
        if self._cached(trial) is None or not await self._client.is_available(self._timeout):
            try:
                await self._require_verdict(trial, ATTEMPTS)
            except ServerLost as error:
                raise UserError(str(error)) from None

    async def verdicts(self, questions: Sequence[Question], trial: Question) -> list[Verdict]:
        """The judge's verdict on each question.

        Raises ServerLost if the judge fails on `trial` too, or if no real question has had a readable verdict yet.
        """
        probe: asyncio.Task[None] | None = None
        slots, lost = asyncio.Semaphore(self._concurrency), False  # a later call may be on another event loop

        async def until_healthy() -> None:
            """Wait for a successful trial question. All questions that fail meanwhile share that one request."""
            nonlocal probe
            if not probe or (probe.done() and not probe.exception()):
                probe = asyncio.create_task(self._require_verdict(trial, OUTAGE_ATTEMPTS))
            await probe

        async def with_slot(question: Question) -> Verdict:
            nonlocal lost
            async with slots:
                try:
                    return FAILED if lost else await self._verdict(question, until_healthy)
                except ServerLost:
                    lost = True  # the remaining questions fail without waiting
                    raise

        distinct = list(dict.fromkeys(questions))
        found = dict(zip(distinct, await gather_all(map(with_slot, distinct)), strict=True))
        # The server may be at fault, as when credit runs out in the middle of a batch.
        if REFUSED in found.values() or (found and set(found.values()) <= {UNREADABLE, TRUNCATED}):
            await until_healthy()
        self._has_verdict |= any(isinstance(verdict, float) for verdict in found.values())
        if self._unreadable and not self._has_verdict:
            problem, quoted, remedy = self._explain_unreadable(self._unreadable)
            raise ServerLost(f"{self._title} has graded no completion so far, and {problem} ({quoted}). {remedy}")
        return [found[question] for question in questions]

    async def _verdict(self, question: Question, until_healthy: Callable[[], Awaitable[None]]) -> Verdict:
        if (value := self._cached(question)) is not None:
            return value
        make_folder(self.folder, "cache_dir")  # fail before any request is paid for
        try:
            answer = await self._ask(question, ATTEMPTS, until_healthy)
        except Failure as failure:
            if failure.is_refusal:
                remedy = "If it is too long, give the judge a longer context, or lower sampling.max_new_tokens."
                return self._skip(REFUSED, "refused a request", failure.quoted, remedy)
            await until_healthy()
            remedy = "Raise reward.timeout." if failure.timed_out else "See the server's log."
            return self._skip(FAILED, "kept failing on a completion", failure.quoted, remedy)
        if (value := self._parse_and_cache(question, answer)) is not None:
            return value
        self._unreadable = answer
        return self._skip(TRUNCATED if answer.limit else UNREADABLE, *self._explain_unreadable(answer))

    async def _require_verdict(self, trial: Question, attempts: int) -> None:
        """Ask the trial question, on which no working judge fails, and bypass the cache."""
        try:
            answer = await self._ask(trial, attempts)
        except Failure as failure:
            raise ServerLost(self._explain(failure)) from None
        if self._parse_and_cache(trial, answer) is None:
            problem, quoted, remedy = self._explain_unreadable(answer)
            raise ServerLost(f"{self._title} {problem} to a trial question ({quoted}). {remedy}")

    async def _ask(
        self, question: Question, attempts: int, until_healthy: Callable[[], Awaitable[None]] | None = None
    ) -> Answer:
        """Retry until there is an answer, or raise the last failure. No attempts are spent while the server is down."""
        failures: list[Failure] = []

        async def attempt() -> Answer:
            timeout = self._timeout * 2 ** sum(failure.timed_out for failure in failures)
            try:
                return await self._client.ask(question.instructions, question.case, timeout, question.images)
            except Failure as failure:
                failures.append(failure)
                raise

        async def check_health(state: RetryCallState) -> None:
            if until_healthy and failures[-1].status != 429 and (failures[-1].timed_out or len(failures) > 1):
                await until_healthy()

        return await AsyncRetrying(
            retry=retry_if_exception(lambda error: isinstance(error, Failure) and not error.is_refusal),
            stop=lambda state: _is_exhausted(failures, attempts),
            wait=lambda state: _backoff(failures[-1], state),
            before_sleep=check_health,
            reraise=True,
        )(attempt)

    def _cache_file(self, address: str, question: Question) -> Path:
        effort = [self._client.reasoning_effort] if self._client.reasoning_effort else []
        asked = json.dumps([address, self.model, question.instructions, question.case, *effort])
        name = hashlib.sha256(asked.encode()).hexdigest()
        return self.folder / name[:2] / f"{name[2:]}.json"

    def _cached(self, question: Question) -> float | None:
        for address in self.addresses:
            with suppress(OSError, ValueError, LookupError, TypeError):  # the file is missing or damaged
                verdict = migrate.cached_verdict(json.loads(self._cache_file(address, question).read_bytes()))
                if isinstance(verdict, float):
                    return verdict
        return None

    def _parse_and_cache(self, question: Question, answer: Answer) -> float | None:
        """Parse and cache the verdict of a complete answer. A truncated or unreadable answer gives None."""
        if answer.limit or (value := question.read(answer.text)) is None:
            return None
        file, said = self._cache_file(self.url, question), self._client.redact(answer.text)
        make_folder(file.parent, "cache_dir")
        write_text(file, json.dumps({"verdict": value, "said": said, "whole": True}) + "\n")
        return value

    def _explain_unreadable(self, answer: Answer) -> tuple[str, str, str]:
        """What went wrong, a quote from the answer, and the remedy."""
        ending, setting = quote_ending(self._client.redact(answer.text)), self.setting
        if not answer.limit:
            return "gave no verdict in its answer", ending, f"Use another {setting}model or {setting}rubric."
        remedy = f"Raise the server's limits on length, ease its filter, or lower {setting}reasoning_effort."
        return "gave a truncated answer", f"finish_reason {answer.limit}, {ending}", remedy

    def _skip(self, kind: Skipped, problem: str, quoted: str, remedy: str) -> Skipped:
        rest = f" ({quoted}). Each such completion gets no reward. {remedy}"
        self.warnings.setdefault(f"{self._title} {problem}", rest)
        return kind

    def _explain(self, failure: Failure) -> str:
        """Why the trial question failed, and the remedy."""
        setting, quoted, variable = self.setting, failure.quoted, self._client.key_variable
        server = f"The judge at {setting}url={self.url}"
        check = f"{setting}url and {setting}model; the address usually ends in /v1"
        if failure.status is None:
            slow = " If it is only slow, raise reward.timeout." if failure.timed_out else ""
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


def _is_exhausted(failures: list[Failure], attempts: int) -> bool:
    limit = OUTAGE_ATTEMPTS if failures[-1].status == 429 else attempts
    return len(failures) >= limit or sum(failure.timed_out for failure in failures) == MAX_TIMEOUTS


def _backoff(failure: Failure, state: RetryCallState) -> float:
    """Seconds before the next attempt. The jitter keeps questions that failed together from retrying together."""
    if failure.retry_after:
        return min(failure.retry_after, _MAX_RETRY_AFTER)
    return wait_exponential(FIRST_BACKOFF, max=_MAX_BACKOFF)(state) * _JITTER.uniform(0.75, 1.25)
