"""A checkpoint's state.json: where the run stood, beside its weights and its optimizer."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from pipeline.runs.summary import RoundSummary, Summary


@dataclass
class RoundState:
    """Where an iterative run stands between two rounds."""

    rounds: int = 0  # finished
    steps: int = 0
    prompts: dict[str, Any] = field(default_factory=dict)  # the prompt loader's state
    tag: float | None = None  # conditional SFT: the reward that sampling asks for


@dataclass
class CheckpointState:
    step: int
    summary: Summary
    loader: dict[str, Any] = field(default_factory=dict)  # of the examples; empty at the end of a round
    # In iterative runs only:
    stage: str | None = None  # what comes next: training or evaluation
    progress: RoundState | None = None
    round: RoundSummary | None = None  # the one that has just been trained
    # `Run.save` adds these. The first checkpoints of this format had neither.
    config: dict[str, Any] | None = None  # in case config.yaml is lost
    metrics: dict[str, int | float] | None = None  # the step's line of metrics.jsonl so far


parse_state = TypeAdapter(CheckpointState).validate_python
