"""The progress of training. A checkpoint stores this as state.json, beside the weights and the optimizer's state."""

from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import TypeAdapter

from pipeline.runs import migrate
from pipeline.runs.summary import Metrics, RoundSummary, Summary


@dataclass
class RoundState:
    """The progress of iterative training, between two rounds."""

    rounds: int = 0  # finished
    steps: int = 0
    prompts: dict[str, Any] = field(default_factory=dict)  # the prompt loader's state
    tag: float | None = None  # conditional SFT: the reward that sampling asks for


@dataclass
class TrainState:
    """New, resumed and forked runs all start from one of these. The best and the final checkpoint store one too."""

    step: int = 0
    loader: dict[str, Any] = field(default_factory=dict)  # the data source's state; empty before its first step
    step_metrics: Metrics = field(default_factory=dict)  # for the callbacks
    is_step_done: bool = False  # whether the step's evaluation and callbacks have run
    # Only when training in rounds:
    progress: RoundState | None = None
    round: RoundSummary | None = None  # the round that has just ended; None inside a round
    # `Run.save` fills these in.
    summary: Summary = field(default_factory=Summary)
    config: dict[str, Any] | None = None  # in case config.yaml is lost
    metrics: dict[str, int | float] | None = None  # the step's line of metrics.jsonl so far

    @property
    def number(self) -> int:
        """The number of an evaluation: the finished rounds in iterative training, and otherwise the step."""
        return self.progress.rounds if self.progress else self.step

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        return _parse(migrate.train_state(stored))  # type: ignore[return-value]


_parse = TypeAdapter(TrainState).validate_python
