"""Asking a judge's OpenAI-compatible server: several questions at a time, and each only once.

This alone knows the key. Whatever the server says passes `_without_key` before it is shown or stored.
"""

import asyncio
import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from data.errors import ServerLost, UserError, excerpt
from data.storage import make_folder, write_text
from trainers.rewards.terms import Skipped
from trainers.rewards.waiting import all_of

FOLDER = "verdicts-v1"  # a new way to read a verdict needs a new version
RETRIES = 10  # with the library's pauses, about a minute
PATIENCE_SECONDS = 600  # for one verdict, with its retries
_KEY = "OPENAI_API_KEY"
_UNFIT_QUESTION = (400, 413, 422)  # too long, or caught by a filter
_KEY_PIECE = 8  # characters of the key that are enough to hide a word

Verdict = float | Skipped
Read = Callable[[str], float | None]
UNREADABLE, REFUSED = Skipped("unreadable verdict"), Skipped("refused by the server")


class JudgeServer:
    """One model on one server. `setting` is how its keys begin, as `reward.`."""

    def __init__(self, url: str, model: str, setting: str, concurrency: int, cache: Path) -> None:
        if not find_spec("openai"):
            raise UserError("reward=judge needs the openai library. Run: pip install openai")
        import openai

        self.url, self.model, self.setting, self.folder = url.rstrip("/"), model, setting, cache / FOLDER
        self._key = os.environ.get(_KEY, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):  # the HTTP library would quote it in its error
            raise UserError(f"{_KEY} holds a space or a character that no key has. Set it to the key alone.")
        self._client = openai.AsyncOpenAI(base_url=self.url, api_key=self._key or "none", max_retries=RETRIES)
        self._slots = asyncio.Semaphore(concurrency)
        self._sampling: dict[str, Any] = {"temperature": 0}
        self._refusal = ""  # the server's last

    async def check(self, instructions: str, case: str, read: Read) -> None:
        """Refuse a wrong address, key or model, by the free list of models and by one verdict, which is kept."""
        import openai

        client = self._client.with_options(max_retries=2)
        try:
            await client.models.with_raw_response.list(timeout=30)
        except (openai.APIConnectionError, openai.AuthenticationError) as error:
            # A key may be allowed to ask and yet not to list, so only the verdict can refuse it.
            if isinstance(error, openai.APIConnectionError) or not self._key:
                raise UserError(self._explain(error)) from None
            self._file(instructions, case).unlink(missing_ok=True)
        except openai.APIStatusError:
            pass  # not every server has the list
        try:
            verdict = await self._verdict(instructions, case, read)
        except ServerLost as error:
            raise UserError(str(error)) from None
        if verdict == REFUSED:
            raise UserError(self._refusal)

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

    def _file(self, instructions: str, case: str) -> Path:
        name = hashlib.sha256(json.dumps([self.url, self.model, instructions, case]).encode()).hexdigest()
        return self.folder / name[:2] / f"{name[2:]}.json"

    async def _verdict(self, instructions: str, case: str, read: Read) -> Verdict:
        file = self._file(instructions, case)
        with suppress(OSError, ValueError, LookupError, TypeError):  # none is stored, or it is damaged
            value = json.loads(file.read_bytes())["verdict"]
            return UNREADABLE if value is None else float(value)
        make_folder(file.parent, "cache_dir")
        if not (answer := await self._ask(instructions, case)):
            return REFUSED
        said, is_whole = answer
        value = read(said) if is_whole else None
        write_text(file, json.dumps({"verdict": value, "said": self._without_key(said)}) + "\n")
        return UNREADABLE if value is None else value

    async def _ask(self, instructions: str, case: str) -> tuple[str, bool] | None:
        """The judge's words and whether they reached their end, or None if the server refuses this question."""
        messages: Any = [{"role": "system", "content": instructions}, {"role": "user", "content": case}]
        sampling = self._sampling
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                answer = await self._client.chat.completions.create(model=self.model, messages=messages, **sampling)
            choice = answer.choices[0]
            return str(choice.message.content or ""), choice.finish_reason not in ("length", "content_filter")
        except Exception as error:
            if getattr(error, "status_code", None) not in _UNFIT_QUESTION:
                raise ServerLost(self._explain(error)) from None
            self._refusal = self._explain(error)
            takes_no_temperature = sampling and "temperature" in str(error)  # as some reasoning models do not
        if not takes_no_temperature:
            return None
        self._sampling = {}
        return await self._ask(instructions, case)

    def _explain(self, error: Exception) -> str:
        """A failure's cause and its remedy."""
        import openai

        server, names = f"The judge at {self.setting}url={self.url}", f"{self.setting}url and {self.setting}model"
        if isinstance(error, openai.APIConnectionError | TimeoutError):
            return f"{server} does not answer. Start its server, or correct {self.setting}url."
        if not isinstance(error, openai.APIStatusError):
            return f"{server} does not answer with a chat completion. Check {names}; the address usually ends in /v1."
        if error.status_code in (401, 403):
            problem = f"refuses the key in {_KEY}" if self._key else "needs a key"
            return f"{server} {problem} (HTTP {error.status_code}). Set {_KEY} to one that may use {self.model}."
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        quoted = f"HTTP {error.status_code}: {excerpt(self._without_key(str(said)), 300)}"
        if error.status_code == 429 or error.status_code >= 500:
            return f"{server} keeps failing ({quoted}). Mend it, wait, or lower reward.concurrency."
        return (
            f"{server} refuses a request for {self.model} ({quoted}). Check {names}; the address usually ends in /v1."
        )

    def _without_key(self, text: str) -> str:
        """The text, less every word that holds the key or a piece of it."""
        if not self._key:
            return text
        pieces = {self._key[at : at + _KEY_PIECE] for at in range(max(1, len(self._key) - _KEY_PIECE + 1))}
        return re.sub(r"\S+", lambda word: "[key]" if any(piece in word[0] for piece in pieces) else word[0], text)
