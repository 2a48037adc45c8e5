"""The user's environments, as TRL's `environment_factory` takes them: made once, and reset for each episode."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from data.errors import UserError
from data.layouts.tools import Tool
from trainers.agents.running import Raised, Runner, TimedOut, Worker, seconds_left
from trainers.agents.tools import schema_of

_START_FACTOR = 10  # making an environment may take this many timeouts, as it may start a container
_NAME_COLUMN = "environment"  # of a row, where there are several environments


@dataclass
class Environment:
    """One instance. It is made and called in one thread, as some clients and database connections require."""

    kind: str | None
    instance: Any
    worker: Worker
    runner: Runner
    is_sound: bool = True  # whether it may serve another episode

    async def call(self, method: str, /, **arguments: Any) -> Any:
        job = partial(getattr(self.instance, method), **arguments)
        try:
            return await self.runner.call(f"{self.kind}.{method}", job, self.worker)
        except TimedOut:
            self.is_sound = False
            raise

    async def reset(self, row: Mapping[str, Any]) -> Any:
        """`reset` gets the row's columns that it takes."""
        parameters = inspect.signature(self.instance.reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        names = [name for name in row if (takes_all or name in parameters) and not (self.kind and name == _NAME_COLUMN)]
        self.is_sound = False  # until it has succeeded
        observation = await self.call("reset", **{name: row[name] for name in names})
        self.is_sound = True
        return observation

    @property
    def reward_name(self) -> str | None:
        return type(self.instance).__name__ if hasattr(self.instance, "get_reward") else None


class Environments:
    """`factory` makes an environment, or maps the names in the rows' column `environment` to factories."""

    def __init__(self, factory: Any, name: str, runner: Runner) -> None:
        self.factories: Mapping[Any, Callable[[], Any]] = factory if isinstance(factory, Mapping) else {None: factory}
        self.name, self.runner = name, runner
        self.tools: dict[str | None, list[Tool]] = {}
        self.reward_names: list[str] = []
        self.held: dict[int, Environment] = {}  # by a key, from an episode's start until it has been scored
        self._free, self._keys = defaultdict[str | None, list[Environment]](list), count()

    async def start(self) -> None:
        """Make one of each kind, to learn its tools."""
        for kind in self.factories:
            try:
                made = await self._make(kind)
            except (Raised, TimedOut) as error:
                cause = str(error) or f"it took over {_START_FACTOR} times agent.timeout"
                raise UserError(f"The environment {self.name} cannot be made: {cause}. Fix it.") from None
            self._free[kind].append(made)
            if not callable(getattr(made.instance, "reset", None)):
                raise UserError(f"The environment {self.name} has no method `reset`. Add `def reset(self, **row)`.")
            methods = (name for name, _ in inspect.getmembers(type(made.instance), inspect.isfunction))
            public = [name for name in methods if name not in ("reset", "get_reward") and not name.startswith("_")]
            self.tools[kind] = [schema_of(getattr(made.instance, name), f"{self.name}.{name}") for name in public]
            self.reward_names += {made.reward_name} - {None, *self.reward_names}  # type: ignore[arg-type]

    async def acquire(self, row: Mapping[str, Any]) -> int:
        """The key in `held` of an environment for this row."""
        kind = None if None in self.factories else row.get(_NAME_COLUMN)
        if kind not in list(self.factories):
            raise UserError(
                f"A row has {_NAME_COLUMN}={kind!r}. Give each row a column `{_NAME_COLUMN}` with one of: "
                f"{', '.join(map(str, self.factories))}."
            )
        environment = self._free[kind].pop() if self._free[kind] else await self._make(kind)
        self.held[key := next(self._keys)] = environment
        return key

    def release(self, key: int) -> None:
        if (environment := self.held.pop(key)).is_sound:
            self._free[environment.kind].append(environment)
        else:
            environment.worker.close()

    def close(self) -> None:
        for environment in (*self.held.values(), *(each for free in self._free.values() for each in free)):
            environment.worker.close()
        self.held.clear()
        self._free.clear()

    async def _make(self, kind: str | None) -> Environment:
        worker, left = Worker(), seconds_left(_START_FACTOR * self.runner.timeout)
        try:
            return Environment(
                kind, await self.runner.call("", self.factories[kind], worker, left), worker, self.runner
            )
        except BaseException:
            worker.close()
            raise
