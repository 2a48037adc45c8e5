"""One episode's calls of the model. Whoever makes them, the exact tokens are recorded here."""

import asyncio
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from conf.schema import Config
from data.episodes import Episode, Prompt, Trace, Turn
from data.errors import Drop, UserError, first_line
from data.layouts.tasks import completed
from data.records import Message, Turns
from data.tokens.completion_text import completion_text
from data.tokens.dialogue import Dialogue, DialogueFormat
from data.tokens.template import Tools
from trainers.sampling.turn_queue import TurnService

TOO_MANY_TURNS, TOO_LONG, REJECTED = "agent.max_turns", "data.max_length", "the chat template"
_KEPT_CHARACTERS = 2000  # of a message that the model never saw


class Refused(Exception):
    """The model cannot be called. `limit` is what prevents it, and the episode's `ending`."""

    def __init__(self, limit: str, message: str) -> None:
        super().__init__(message)
        self.limit = limit


@dataclass(frozen=True)
class Batch:
    """What the episodes that are sampled together share."""

    config: Config
    form: DialogueFormat
    service: TurnService


@dataclass
class Reply:
    message: Message
    turn: Turn
    problem: str | None  # what is wrong with a malformed call


class Session:
    """`number` is the episode's in the batch's service."""

    def __init__(self, batch: Batch, number: int, row: Prompt, seed: Sequence[int]) -> None:
        self.batch, self.number, self.seed = batch, number, seed
        self.trace = Trace(completed(row.record.prompt))
        self.episode = Episode(row, [], trace=self.trace)
        self.dialogue, self._calls = Dialogue(batch.form, row.record.options), count()
        self.forfeited: str | None = None  # the reward term that the user's code did not get to give
        self._seen = 0  # how many of the trace's messages the model has seen or written

    @property
    def has_turns_left(self) -> bool:
        return len(self.episode.turns) < self.batch.config.agent.max_turns

    async def complete(
        self, messages: Turns, tools: Tools, max_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> Reply:
        """The model's next turn. It is cut after the token that completes any of the texts `stop`."""
        config, form, trace = self.batch.config, self.batch.form, self.trace
        if (call := next(self._calls)) >= config.agent.max_turns:
            raise self._refusal(TOO_MANY_TURNS, f"The episode has had its {config.agent.max_turns} calls of the model.")
        try:
            prompt = self.dialogue.prompt(messages, tools)
        except (Drop, UserError) as error:
            self.note(messages, is_seen=False)
            raise self._refusal(REJECTED, f"The messages are refused: {first_line(error.__cause__ or error)}") from None
        if (room := config.data.max_length - len(prompt.ids)) <= 0:
            self.note(messages, is_seen=False)
            raise self._refusal(TOO_LONG, f"This model's maximum context length is {config.data.max_length} tokens.")
        self.note(messages)
        limit = min(room, max_tokens or room, config.sampling.max_new_tokens)
        turn = await self._sample(prompt.ids, [*self.seed, call], limit)
        ids = turn.without_stop
        if stopped := self._stopped(ids, stop):
            turn = replace(turn, ids=(ids := ids[:stopped]), logprobs=turn.logprobs[:stopped], finish_reason="stop")
        message, problem = form.parser.parse(ids, tools, finished=turn.finished)
        for text in stop if stopped else ():
            message["content"] = message["content"].partition(text)[0]
        self.dialogue.add(prompt, ids, None if stopped else message)
        trace.messages.append(message)
        trace.tools, self._seen = tools, len(trace.messages)
        if trace.ending != TOO_MANY_TURNS:  # an agent may recover from the other refusals
            trace.ending = TOO_LONG if limit == room and not turn.finished else None
        trace.calls += len(message.get("tool_calls", ())) + bool(problem)
        trace.errors += bool(problem)
        trace.malformed += bool(problem)
        self.episode.turns.append(turn)
        self.episode.text = message["content"] if stopped else completion_text(turn, messages, form.tokenizer)
        return Reply(message, turn, problem)

    def note(self, messages: Turns, *, is_seen: bool = True) -> None:
        """Add to the trace the messages that follow the last reply among these."""
        trace = self.trace
        del trace.messages[self._seen :]
        replies = [at + 1 for at, message in enumerate(messages) if message["role"] == "assistant"]
        new = messages[max(replies, default=0) :] if trace.messages else messages
        trace.messages += new if is_seen else [each | {"content": each["content"][:_KEPT_CHARACTERS]} for each in new]
        trace.start = trace.start if self._seen else len(trace.messages)
        self._seen = len(trace.messages) if is_seen else self._seen

    async def _sample(self, prompt: list[int], seed: Sequence[int], limit: int) -> Turn:
        service = self.batch.service
        try:
            return await asyncio.wrap_future(service.request(self.number, prompt, seed, limit))
        except Exception as error:  # the sampler's failure is the run's, and no agent may swallow it
            service.fail(error)
            raise

    def _stopped(self, ids: list[int], stop: Sequence[str]) -> int | None:
        """The fewest tokens that hold one of the texts."""

        def holds(length: int) -> bool:
            return any(text in self.batch.form.tokenizer.decode(ids[:length]) for text in stop)

        return bisect_left(range(len(ids)), True, key=holds) if holds(len(ids)) else None

    def _refusal(self, limit: str, message: str) -> Refused:
        self.trace.ending = limit
        return Refused(limit, message)
