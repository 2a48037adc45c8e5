"""The models that reply in a chat: with one turn, or as an agent with an episode."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass

from conf.schema import Config, Sampling
from data.episodes import Episode, Prompt
from data.layouts.turns import turn as message
from data.records import Record
from data.tokens.conversation import ChatPrompt, Conversation
from data.tokens.dialogue import DialogueFormat
from pipeline.process.console import printable, say
from pipeline.process.launch import Interrupted
from trainers.agents.driver import Driver
from trainers.agents.session import Batch, Session
from trainers.sampling.decoding import OpenTurn
from trainers.sampling.engine import SamplingEngine
from trainers.sampling.prompt_cache import PromptCache
from trainers.sampling.turn_decoding import WholeTurns
from trainers.sampling.turn_queue import QueuedTurns
from trainers.scoring.loaded import LoadedModel

_SHOWN_CHARACTERS = 2000  # of a tool's result


@dataclass
class ChatModel:
    label: str
    model: LoadedModel
    conversation: Conversation
    sampling: Sampling
    repetition_penalty: float
    cache: PromptCache | None

    def ask(self, question: str) -> ChatPrompt:
        """The prompt for a question. If the history is too long, the older half of the turns that fit is dropped too.

        Dropping turns invalidates the prompt cache, so dropping just enough would cost a full prefill in every turn.
        """
        prompt, turns = self.conversation.ask(question), self.conversation.turns
        if len(prompt.earlier) == len(turns):
            return prompt
        shorter = copy(self.conversation)
        shorter.turns = prompt.earlier[len(prompt.earlier) // 4 * 2 :]
        return shorter.ask(question)

    def reply(self, prompt: ChatPrompt, seed: list[int], *, interactive: bool) -> None:
        """Write the reply as it is sampled, and add it to the history. At a terminal, Ctrl-C stops the reply."""
        limit, conversation = self.sampling.max_new_tokens, self.conversation
        self._warn_of_truncation(prompt)
        room, ids = min(limit, conversation.context - len(prompt.ids)), list[int]()
        (turn,) = OpenTurn.seeded(prompt.ids, 1, seed, room)
        ending = f"truncated at sampling.max_new_tokens={room}" if room == limit else "truncated at the context's end"
        with until_ctrl_c(interactive) as stopped:
            self._stream(turn, prompt, ids)
        if not turn.finished:
            say(f"[{'stopped' if stopped else ending}]", "dim")
        conversation.add(prompt, conversation.text(prompt, ids), finished=turn.finished)

    def _stream(self, turn: OpenTurn, prompt: ChatPrompt, ids: list[int]) -> None:
        """Sample a turn, and write it as a line. `ids` gets its tokens as they come, without the stop token."""
        conversation, stops, shown = self.conversation, self.model.stop_ids(), ""
        sampler = SamplingEngine(self.model.scorer, self.sampling, stops, len(conversation.tokenizer))

        def show(token: int) -> None:
            nonlocal shown
            if token not in stops:
                ids.append(token)
                whole = conversation.text(prompt, ids).rstrip("\ufffd")  # a character's last bytes may follow
                new, shown = whole[len(shown) :], max(shown, whole, key=len)
                _write(new)

        _write(f"{self.label}: " if self.label else "")
        try:
            sampler.stream(turn, show, self.cache, self.repetition_penalty)
        finally:
            _write(conversation.text(prompt, ids)[len(shown) :] + "\n")

    def _warn_of_truncation(self, prompt: ChatPrompt) -> None:
        who, room = f"the {self.label or 'model'}", f"A prompt has room for {self.conversation.room:,} tokens"
        if lost := (len(self.conversation.turns) - len(prompt.earlier)) // 2:
            say(f"[{room}, so {who} no longer sees the oldest {lost} of its exchanges.]", "yellow")
        if prompt.is_cut:
            say(f"[{room}, so {who} sees only the end of this question.]", "yellow")


@dataclass(kw_only=True)
class AgentChatModel(ChatModel):
    """Each question starts an episode on the conversation so far. An environment lasts as long as the conversation."""

    driver: Driver
    form: DialogueFormat
    config: Config
    _last: Episode | None = None

    def ask(self, question: str) -> ChatPrompt:
        """The episode renders its own prompts."""
        return ChatPrompt([], self.conversation.turns, question, is_cut=False)

    def reply(self, prompt: ChatPrompt, seed: list[int], *, interactive: bool) -> None:
        conversation, asked, seen = self.conversation, message("user", prompt.question), 0

        def show_results() -> None:
            nonlocal seen
            for result in trace.messages[max(seen, trace.start) :]:
                if result["role"] != "assistant":
                    say(f"[{result.get('name', result['role'])}: {result['content'][:_SHOWN_CHARACTERS]}]", "dim")
            seen = len(trace.messages)

        def sample(turns: list[OpenTurn]) -> None:
            for turn in turns:
                show_results()
                self._stream(turn, prompt, [])

        batch = Batch(self.config, self.form, QueuedTurns(1, nullcontext(WholeTurns(sample))))
        record = Record([*conversation.system, *prompt.earlier, asked])
        session = Session(batch, 0, Prompt(0, [], record, {"task_number": seed[-1]}), seed)
        episode, trace = session.episode, session.trace
        if self._last and self._last.trace and prompt.earlier and not self._last.trace.failure:
            trace.holder = self._last.trace.holder
        elif self._last:
            self.driver.release([self._last])
        self._last = episode
        with until_ctrl_c(interactive) as stopped:
            self.driver.start([session])(None)
        show_results()
        if stopped or trace.failure or not episode.turns or trace.ending:
            cause = "stopped" if stopped else trace.failure or f"ended by {trace.ending or 'the agent'}"
            say(f"[{cause}; this exchange is left out of the conversation, which /reset clears]", "yellow")
            return
        if not episode.finished:
            say(f"[truncated at sampling.max_new_tokens={len(episode.turns[-1].ids)}]", "dim")
        if self.config.agent.function:  # it adds its own system prompt to each question
            conversation.turns = [*prompt.earlier, asked, message("assistant", episode.text)]
        else:
            conversation.turns = trace.messages[len(conversation.system) :]


@contextmanager
def until_ctrl_c(interactive: bool) -> Iterator[list[int]]:
    """At a terminal, Ctrl-C ends only the block, and is recorded in the yielded list. Otherwise it ends the job."""
    pressed: list[int] = []
    try:
        yield pressed
    except Interrupted as stop:
        if not interactive or stop.exit_code != 128 + signal.SIGINT:
            raise
        pressed.append(signal.SIGINT)


def _write(text: str) -> None:
    print(printable(text), end="", flush=True)
