"""What each `mode` is. Code outside `pipeline/algorithms/` asks for these traits, and never for a mode's name."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Traits:
    title: str  # for the model card
    algorithm: str  # the class that `pipeline.fit` drives, as module:name
    loss_input: Literal["targets", "pairs", "labels", "episodes"]  # what its loss is a function of
    default_loss: str
    sampling: Literal["never", "each round", "each step"] = "never"  # when it samples its own training data
    is_reward_model: bool = False  # whether the model gives a score, and not text
    has_teacher: bool = False


_OFFLINE = "pipeline.algorithms.offline:Offline"
MODES = {
    "sft": Traits("supervised fine-tuning", _OFFLINE, "targets", "nll"),
    "dpo": Traits("direct preference optimization", _OFFLINE, "pairs", "sigmoid"),
    "kto": Traits("Kahneman-Tversky optimization", _OFFLINE, "labels", "kto"),
    "reward": Traits("reward modelling on pairs", _OFFLINE, "pairs", "bradley_terry", is_reward_model=True),
    "iterative": Traits("iterative DPO", "pipeline.algorithms.iterative:Iterative", "pairs", "sigmoid", "each round"),
    "grpo": Traits(
        "group relative policy optimization", "pipeline.algorithms.grpo:Grpo", "episodes", "grpo", "each step"
    ),
    "distill": Traits(
        "distillation", "pipeline.algorithms.distill:Distill", "episodes", "reverse_kl", "each step", has_teacher=True
    ),
}
# For each `mode.processor`, the mode whose loss trains on the examples that the processor builds.
PROCESSORS = {"iter_dpo": "dpo", "ranked": "dpo", "labels": "kto", "rs": "sft", "csft": "sft"}
