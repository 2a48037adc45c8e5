"""Asking a judge's OpenAI-compatible server: several questions at a time, and each only once.

This alone knows the key. Whatever the server says passes `without_key` before it is shown or stored.
"""

import asyncio
import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from data.errors import ServerLost, UserError, excerpt
from data.storage import make_folder, write_text
from trainers.rewards.terms import Skipped
from trainers.rewards.waiting import all_of
from trainers.runtime.api_keys import read_key, without_key

log = logging.getLogger("preftune")

FOLDER = "verdicts-v1"  # a new way to read a verdict needs a new version
RETRIES = 10  # with the library's pauses, about a minute
PATIENCE_SECONDS = 600  # for one verdict, with its retries
_KEY = "OPENAI_API_KEY"
_UNFIT_QUESTION = (400, 413, 422)  # too long or caught by a filter, though some servers refuse everything so

Verdict = float | Skipped
Read = Callable[[str], float | None]
UNREADABLE, CUT, REFUSED = Skipped("unreadable verdict"), Skipped("cut verdict"), Skipped("refused by the server")


class _Refused(Exception):
    """The server takes this question for an unfit one. The message quotes it."""


class JudgeServer:
    """One model on one server. `setting` is how its keys begin, as `reward.`."""

    def __init__(self, url: str, model: str, setting: str, concurrency: int, cache: Path) -> None:
        if not find_spec("openai"):
            raise UserError("reward=judge needs the openai library. Run: pip install openai")
        import openai

        self.url, self.model, self.setting, self.folder = url.rstrip("/"), model, setting, cache / FOLDER
        self.addresses = [self.url]  # all that the run has known this judge by, whose verdicts hold for it
        self.complaints: dict[str, str] = {}  # the first warning of each kind, by its opening words
        self._unreadable = self.folder / "unreadable"  # kept apart, to be deleted once the judge is mended
        self._key = read_key(_KEY)
        self._client = openai.AsyncOpenAI(base_url=self.url, api_key=self._key or "none", max_retries=RETRIES)
        self._slots = asyncio.Semaphore(concurrency)
        self._sampling: dict[str, Any] = {"temperature": 0}

    async def check(self, instructions: str, case: str, read: Read) -> None:
        """Refuse a wrong address, key or model, by the free list of models and by one verdict, which is kept."""
        import openai

        client, kept = self._client.with_options(max_retries=2), self._kept(instructions, case)
        try:
            await client.models.with_raw_response.list(timeout=30)
        except (openai.APIConnectionError, openai.AuthenticationError) as error:
            # A key may be allowed to ask and yet not to list, so only the verdict can refuse it.
            if isinstance(error, openai.APIConnectionError) or not self._key:
                raise UserError(self._explain(error)) from None
            kept = None
        except openai.APIStatusError:
            pass  # not every server has the list
        if kept is not None:
            return
        try:
            said, ending = await self.require_answer(instructions, case)
        except ServerLost as error:
            raise UserError(str(error)) from None
        self._take(instructions, case, said, ending, read)
        for opening, rest in self.complaints.items():
            log.warning(f"{opening} to a trial question{rest}")
        self.complaints.clear()

    async def require_answer(self, instructions: str, case: str) -> tuple[str, str]:
        """Ask, whatever is kept, a question that no working server refuses."""
        try:
            return await self._ask(instructions, case)
        except _Refused as refusal:
            raise ServerLost(
                f"{self._named} refuses even a short question for {self.model} ({refusal}). "
                f"Mend that at the server, or check {self.setting}url and {self.setting}model."
            ) from None

    async def verdicts(self, instructions: str, cases: Sequence[str], read: Read) -> list[Verdict]:
        """The judge's verdict on each case, as `read` finds it in the judge's words."""
        lost = False

        async def in_turn(case: str) -> Verdict:
            nonlocal lost
            async with self._slots:
                try:
                    return REFUSED if lost else await self._verdict(instructions, case, read)
                except ServerLost:
                    lost = True  # the rest need not wait for it too
                    raise

        distinct = list(dict.fromkeys(cases))
        found = dict(zip(distinct, await all_of(map(in_turn, distinct)), strict=True))
        return [found[case] for case in cases]

    @property
    def _named(self) -> str:
        return f"The judge at {self.setting}url={self.url}"

    def _name(self, address: str, instructions: str, case: str) -> Path:
        name = hashlib.sha256(json.dumps([address, self.model, instructions, case]).encode()).hexdigest()
        return Path(name[:2], f"{name[2:]}.json")

    def _stored(self, folder: Path, instructions: str, case: str) -> Iterator[tuple[Any, str]]:
        """The verdict and the words that a folder holds for a question, under each of the judge's addresses."""
        for address in self.addresses:
            with suppress(OSError, ValueError, LookupError, TypeError):  # none is stored, or it is damaged
                stored = json.loads((folder / self._name(address, instructions, case)).read_bytes())
                yield stored["verdict"], str(stored["said"])

    def _kept(self, instructions: str, case: str) -> float | None:
        values = (value for value, _ in self._stored(self.folder, instructions, case))
        return next((value for value in values if isinstance(value, float)), None)

    async def _verdict(self, instructions: str, case: str, read: Read) -> Verdict:
        if (value := self._kept(instructions, case)) is not None:
            return value
        for _, said in self._stored(self._unreadable, instructions, case):
            return self._cannot_read(said)
        make_folder(self.folder, "cache_dir")  # before anything is paid for
        try:
            said, ending = await self._ask(instructions, case)
        except _Refused as refusal:
            remedy = "If it is too long, give the judge a longer context, or lower sampling.max_new_tokens."
            return self._complain(REFUSED, "refused to reply", str(refusal), remedy)
        return self._take(instructions, case, said, ending, read)

    def _take(self, instructions: str, case: str, said: str, ending: str, read: Read) -> Verdict:
        """Read an answer, and keep it unless it is cut."""
        shown = without_key(said, self._key)
        if ending in ("length", "content_filter"):
            remedy = "Raise the server's limits on an answer's and a context's length, or ease its filter."
            return self._complain(CUT, "gave a cut answer", f"finish_reason {ending}, {_end_of(shown)}", remedy)
        value = read(said)
        file = (self._unreadable if value is None else self.folder) / self._name(self.url, instructions, case)
        make_folder(file.parent, "cache_dir")
        write_text(file, json.dumps({"verdict": value, "said": shown}) + "\n")
        return self._cannot_read(shown) if value is None else value

    def _cannot_read(self, said: str) -> Skipped:
        remedy = (
            f"Start a run with another {self.setting}model or {self.setting}rubric, "
            f"or mend the server and delete {self._unreadable}, where such answers are kept."
        )
        return self._complain(UNREADABLE, "gave no verdict in its answer", _end_of(said), remedy)

    def _complain(self, kind: Skipped, deed: str, quoted: str, remedy: str) -> Skipped:
        rest = f" ({quoted}). Each such reply goes without its grade. {remedy}"
        self.complaints.setdefault(f"The judge {self.setting}model={self.model} {deed}", rest)
        return kind

    async def _ask(self, instructions: str, case: str) -> tuple[str, str]:
        """The judge's words, and why they ended."""
        messages: Any = [{"role": "system", "content": instructions}, {"role": "user", "content": case}]
        sampling = self._sampling
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                answer = await self._client.chat.completions.create(model=self.model, messages=messages, **sampling)
            choice = answer.choices[0]
            return str(choice.message.content or ""), str(choice.finish_reason)
        except Exception as error:
            if getattr(error, "status_code", None) not in _UNFIT_QUESTION:
                raise ServerLost(self._explain(error)) from None
            if not (sampling and "temperature" in str(error)):  # which some reasoning models do not take
                raise _Refused(self._quoted(error)) from None
        self._sampling = {}
        return await self._ask(instructions, case)

    def _explain(self, error: Exception) -> str:
        """A failure's cause and its remedy."""
        import openai

        server, names = self._named, f"{self.setting}url and {self.setting}model"
        if isinstance(error, openai.APIConnectionError | TimeoutError):
            return f"{server} does not answer. Start its server, or correct {self.setting}url."
        if not isinstance(error, openai.APIStatusError):
            return f"{server} does not answer with a chat completion. Check {names}; the address usually ends in /v1."
        if error.status_code in (401, 403):
            problem = f"refuses the key in {_KEY}" if self._key else "needs a key"
            return f"{server} {problem} (HTTP {error.status_code}). Set {_KEY} to one that may use {self.model}."
        quoted = self._quoted(error)
        if error.status_code == 429 or error.status_code >= 500:
            return f"{server} keeps failing ({quoted}). Mend it, wait, or lower reward.concurrency."
        return (
            f"{server} refuses a request for {self.model} ({quoted}). Check {names}; the address usually ends in /v1."
        )

    def _quoted(self, error: Any) -> str:
        """The status and the words with which the server refused a request."""
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        return f"HTTP {error.status_code}: {excerpt(without_key(str(said), self._key), 300)}"


def _end_of(said: str) -> str:
    return f"ending in {excerpt(said[-120:], 200)}"
