"""Runs episodes: the model calls tools until it answers, or the user's own agent calls the model.

Each episode is a task on one event loop, so none waits for another.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any

from conf.schema import Agent
from data.episodes import Episode, Trace
from data.errors import UserError, excerpt
from data.image_store import opened
from data.layouts.tasks import completed
from data.layouts.tools import Tool
from data.layouts.turns import as_messages, turn
from data.records import Message, Record, Turns
from data.tokens.images import image_format
from trainers.agents.environments import Environment, Environments
from trainers.agents.running import Raised, Runner, TimedOut
from trainers.agents.session import TOO_LONG, TOO_MANY_TURNS, Refused, Session
from trainers.agents.tools import error_text, result_text, schema_of
from trainers.runtime.event_loop import start_portal
from trainers.runtime.plugins import import_function
from trainers.runtime.process_state import preserve_process_state
from trainers.scoring.executor import OnProgress

if TYPE_CHECKING:
    from trainers.agents.endpoint import Endpoint
    from trainers.agents.mcp_server import McpServer

log = logging.getLogger("preftune")

TIMED_OUT = "agent.timeout"
FUNCTION_REWARD = "agent"  # the name of the term that `agent.function` returns
_CHARACTERS_PER_TOKEN = 32  # a result with more for each token of the context is not even tokenized


class Driver:
    """Making it loads the user's code and connects to the MCP server, so a mistake is found before any weights load."""

    def __init__(self, settings: Agent, rank: int = 0) -> None:
        self.settings, self.rank, self._runner = settings, rank, Runner(settings.timeout)
        self._function = settings.function and import_function(settings.function, "agent.function")
        functions = {name: import_function(name, "agent.tools") for name in settings.tools or ()}
        self._tools = [schema_of(function, name) for name, function in functions.items()]
        self._functions = dict(zip(_names(self._tools), functions.values(), strict=True))
        self.environments: Environments | None = None
        if name := settings.environment:
            self.environments = Environments(import_function(name, "agent.environment", Mapping), name, self._runner)
        self._mcp: McpServer | None = None
        self._endpoint: Endpoint | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._reported: set[tuple[str, str]] = set()  # a tool's name, and the type of an error that it has raised
        self._portal = start_portal("episodes")
        try:
            self._portal.start_task_soon(self._start).result()
        except BaseException:
            self.close()
            raise

    @property
    def listed(self) -> list[Tool]:
        """The longest list of tools that a prompt may have."""
        own = self.environments.tools.values() if self.environments else ()
        return self._tools + max(own, key=lambda tools: len(str(tools)), default=[])

    @property
    def reward_names(self) -> list[str]:
        """The reward terms that the user's code gives in an episode."""
        return self.environments.reward_names if self.environments else [FUNCTION_REWARD] * bool(self._function)

    def start(self, sessions: Sequence[Session]) -> Callable[[OnProgress | None], None]:
        """Begin a batch's episodes, and return a function that serves them until they have ended."""
        if not sessions:
            return lambda on_progress: None
        service = sessions[0].batch.service
        self._runner.on_main_thread = service.on_main_thread
        self._portal.call(self._begin, sessions)

        def finish(on_progress: OnProgress | None) -> None:
            try:
                with preserve_process_state():
                    service.serve(on_progress)
            except BaseException:
                self._portal.call(self._cancel)
                raise
            _fill_forfeited(sessions)

        return finish

    def environment_of(self, trace: Trace | None) -> Any:
        """The instance that an episode of this rank holds."""
        return (
            self.environments.held[trace.holder[1]].instance if self.environments and trace and trace.holder else None
        )

    def release(self, episodes: Sequence[Episode]) -> None:
        """Let other episodes have these episodes' environments."""
        for trace in (episode.trace for episode in episodes if episode.trace):
            if self.environments and trace.holder and trace.holder[0] == self.rank:
                self.environments.release(trace.holder[1])
            trace.holder = None

    def close(self) -> None:
        self._portal.call(self._close)
        if self.environments:
            self.environments.close()

    async def _start(self) -> None:
        if self._function:
            from trainers.agents.endpoint import Endpoint

            self._endpoint = Endpoint()
        if self.settings.mcp:
            from trainers.agents.mcp_server import McpServer

            self._mcp = McpServer(self.settings)
            self._tools += await self._mcp.tools()
        if self.environments:
            await self.environments.start()
        for own in self.environments.tools.values() if self.environments else [[]]:
            if twice := [name for name, count in Counter(_names(self._tools + own)).items() if count > 1]:
                raise UserError(f"Two tools are named {twice[0]}, so the model could not tell them apart. Rename one.")

    async def _close(self) -> None:
        self._cancel()
        if server := self._endpoint or self._mcp:
            await server.close()
        await self._portal.stop(cancel_remaining=True)

    def _begin(self, sessions: Sequence[Session]) -> None:
        for session in sessions:
            self._tasks.add(task := asyncio.create_task(self._play(session)))
            task.add_done_callback(self._tasks.discard)

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _play(self, session: Session) -> None:
        try:
            await (self._run_function if self._function else self._run_tools)(session)
        except Raised as error:
            session.trace.failure = str(error)
        except TimedOut:
            session.trace.failure = f"the environment took over {TIMED_OUT}={self.settings.timeout:g} seconds"
        except Exception as error:
            session.batch.service.fail(error)
        session.batch.service.leave(session.number)

    async def _run_function(self, session: Session) -> None:
        """The agent may take `agent.timeout` between two calls of the model."""
        assert self._endpoint and self._function
        trace, tools = session.trace, session.episode.row.record.tools
        row = _row_of(session) | ({"tools": deepcopy(tools)} if tools else {})
        with self._endpoint.address_of(session) as address:
            try:
                job = partial(self._function, row, address.url)
                reward = await self._runner.call("", job, left=lambda: self.settings.timeout - address.idle_seconds())
                trace.rewards[FUNCTION_REWARD] = _as_reward(reward)
            except TimedOut:
                trace.ending, trace.errors = TIMED_OUT, min(trace.errors + 1, trace.calls)
            except Raised:
                if not trace.ending:  # else it has only passed on the refusal of a call
                    raise
        session.forfeited = None if FUNCTION_REWARD in trace.rewards else FUNCTION_REWARD

    async def _run_tools(self, session: Session) -> None:
        trace, environment = session.trace, None
        if self.environments:
            if trace.holder and not self.environments.held[trace.holder[1]].is_sound:
                self.release([session.episode])
            if not trace.holder:  # a chat keeps its environment from one question to the next
                trace.holder = self.rank, await self.environments.acquire(row := _row_of(session))
                observation = await self.environments.held[trace.holder[1]].reset(row)
                seen = "" if observation is None else await self._text_of(observation, session)
                trace.prompt = completed(trace.prompt, seen)
            environment = self.environments.held[trace.holder[1]]
        own = self.environments.tools[environment.kind] if self.environments and environment else []
        messages = list(as_messages(Record(trace.prompt)).turns)
        try:
            while results := await self._take_turn(session, messages, own, environment):
                messages += results
                if trace.ending:
                    session.note(messages, is_seen=False)
                    break
        except Refused:
            pass
        if environment and environment.reward_name and environment.is_sound:
            trace.rewards[environment.reward_name] = _as_reward(await environment.call("get_reward"))
        elif environment:
            session.forfeited = environment.reward_name

    async def _take_turn(
        self, session: Session, messages: Turns, own: list[Tool], environment: Environment | None
    ) -> Turns:
        """Add the model's turn to the messages, and return what its calls give. An answer gives nothing."""
        reply = await session.complete(messages, self._tools + own or None)
        messages.append(reply.message)
        calls = [call["function"] for call in reply.message.get("tool_calls", ())]
        if (calls or reply.problem) and not session.has_turns_left:
            session.trace.ending = TOO_MANY_TURNS
            return []
        if reply.problem:
            return [turn(session.batch.form.error_role, error_text(f"The tool call is malformed: {reply.problem}."))]
        in_order = asyncio.Lock()  # an environment has a state, so its calls do not overlap

        async def call_method(name: str, arguments: dict[str, Any]) -> Any:
            assert environment
            async with in_order:
                if not environment.is_sound:
                    raise TimedOut
                return await environment.call(name, **arguments)

        def call_tool(name: str, arguments: dict[str, Any]) -> Awaitable[Any]:
            if name in _names(own):
                return call_method(name, arguments)
            if name in self._functions:
                return self._runner.call(name, partial(self._functions[name], **arguments))
            if self._mcp and name in _names(self._tools):
                return self._mcp.call(name, arguments, with_images=bool(image_format(session.batch.form.tokenizer)))
            raise Raised(LookupError(f"There is no tool named {excerpt(name)}."))

        return list(await asyncio.gather(*(self._result(session, call_tool, **deepcopy(call)) for call in calls)))

    async def _result(
        self, session: Session, call_tool: Callable[..., Awaitable[Any]], name: str, arguments: dict[str, Any]
    ) -> Message:
        trace = session.trace
        try:
            text = await self._text_of(await call_tool(name, arguments), session)
        except Raised as raised:
            text, trace.errors = error_text(raised.text), trace.errors + 1
            if name in _names(trace.tools or ()):
                self._warn_once(name, raised)
        except TimedOut:
            text = error_text(f"The tool did not answer within {self.settings.timeout:g} seconds.")
            trace.ending, trace.errors = TIMED_OUT, trace.errors + 1
        if len(text) > _CHARACTERS_PER_TOKEN * session.batch.config.data.max_length:
            trace.ending = trace.ending or TOO_LONG
        return {"role": "tool", "name": name, "content": text}

    def _warn_once(self, name: str, raised: Raised) -> None:
        """The model is shown only the error's message, as in TRL, but the user needs its type and place too."""
        if (name, raised.kind) not in self._reported:
            self._reported.add((name, raised.kind))
            log.warning(f"The tool {name} raised {str(raised).rstrip('.')}. The model gets the message and continues.")

    async def _text_of(self, result: Any, session: Session) -> str:
        if type(result) is str:
            return result
        return await self._runner.call("", partial(result_text, result, session.batch.form.tokenizer))


def _fill_forfeited(sessions: Sequence[Session]) -> None:
    """An episode that ended before it gave its reward gets 0, or its group's lowest. Without one it would escape."""
    for session in sessions:
        if name := session.forfeited:
            group = (other.trace.rewards.get(name) for other in sessions if other.episode.row is session.episode.row)
            session.trace.rewards[name] = min(0.0, *(reward or 0.0 for reward in group))


def _names(tools: Sequence[Tool]) -> list[str]:
    return [tool["function"]["name"] for tool in tools]


def _row_of(session: Session) -> dict[str, Any]:
    columns = {name: opened(cell) for name, cell in session.episode.row.columns.items()}
    return deepcopy(columns | {"prompt": session.trace.prompt})


def _as_reward(value: Any) -> float | None:
    try:
        return None if value is None else float(value + 0)  # text is no reward, even if it spells a number
    except (TypeError, ValueError, OverflowError):
        raise Raised(TypeError(f"a reward must be a number or None, not {excerpt(value)}")) from None
