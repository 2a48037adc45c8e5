"""The conditions under which a run reads a config key. A field of the schema names one as its `used_when`.

`pipeline/config/usage.py` evaluates them: to refuse a key that has no effect, to give a shared key only to the stages
that read it, and to leave unused keys out of the model card. docs/config.md lists each key's purposes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Condition:
    """Its texts fill in the message: KEY has no effect SITUATION; it is for PURPOSE. Leave it out, or REMEDY."""

    holds: Callable[[Any], object]  # tests the Config; for a key of a reward term, it tests that Term
    purpose: str
    situation: str = "with {config.mode.description}"  # a format string
    remedy: str = ""
    preset: str | None = None  # the one preset that reads the key, through an interpolation
    prerequisite: "Condition | None" = field(default=None, compare=False)

    def __and__(self, other: "Condition") -> "Condition":
        return replace(other, prerequisite=self & other.prerequisite if other.prerequisite else self)

    @property
    def parts(self) -> list["Condition"]:
        """The conditions that were joined with `&`. The first one that fails supplies the message."""
        return [*(self.prerequisite.parts if self.prerequisite else []), self]


def loss_is(*names: str) -> Condition:
    """A custom loss may read the keys of any other loss."""
    purpose, situation = f"mode.loss={'/'.join(names)}", "with mode.loss={config.mode.loss_name}"

    def holds(config: Any) -> bool:
        mode = config.mode  # a student's reward has the loss of GRPO
        return mode.has_custom_loss or mode.loss_name in names or (mode.has_teacher and "grpo" in names)

    return Condition(holds, purpose, situation)


def pair_loss_is(*names: str) -> Condition:
    return PAIRS & loss_is(*names)


def processor_is(*names: str) -> Condition:
    return ROUNDS & Condition(lambda c: c.mode.processor in names, f"mode.processor={'/'.join(names)}")


def reward_is(name: str) -> Condition:
    choice = f"reward={name}"
    return Condition(lambda c: name in c.reward.terms, choice, "with other rewards", f"add {choice}", preset=name)


def _has_reward(config: Any) -> bool:
    """An evaluation may yet take a reward from its run. If it does not, the task refuses these keys itself."""
    return config.mode.is_online or config.has_reward or config.task in ("eval", "generate")


def _accepts_reward(config: Any) -> bool:
    """Outside training, any policy may be scored. An offline stage is only ever trained."""
    is_offline_training = config.task == "train" or (config.stages and config.task != "generate")
    return config.mode.is_online or not (is_offline_training or config.mode.trains_reward_model)


# Tasks
_WITH_TASK = "with task={config.task}"
TRAINING = Condition(lambda c: c.task in ("train", "plan", "inspect"), "training", _WITH_TASK)
CONTINUING = replace(TRAINING, remedy="set model.path=RUN/model to use that run's result")
EXPORT = Condition(lambda c: c.task == "export", "task=export", _WITH_TASK)
UPLOAD = EXPORT & Condition(lambda c: c.hub.id, "an upload", "without hub.id", "set hub.id=YOU/NAME")
GENERATING = Condition(lambda c: c.task == "generate", "task=generate", _WITH_TASK)
COMPARING = Condition(lambda c: c.task == "compare", "task=compare", _WITH_TASK)
BENCHMARKS = Condition(
    lambda c: TRAINING.holds(c) or c.task == "eval", "training and task=eval", _WITH_TASK
) & Condition(lambda c: not c.mode.trains_reward_model, "models that write text")
ANY_BENCHMARK = Condition(lambda c: c.benchmarks, "benchmarks", "without benchmarks", "set 'benchmarks=[hellaswag]'")
NOT_CHAT = Condition(lambda c: c.task != "chat", "tasks other than chat", _WITH_TASK)

# Modes. Under `mode=iterative`, the processor decides whether the loss is that of DPO, KTO or SFT.
BETA = Condition(lambda c: c.mode.has_implicit_reward or c.mode.is_online, "dpo, kto, iterative, grpo and distill")
PREFERENCES = Condition(lambda c: c.mode.has_implicit_reward, "dpo and kto")
PAIRS = Condition(lambda c: c.mode.has_implicit_reward and c.mode.loss_input == "pairs", "dpo")
LABELS = Condition(lambda c: c.mode.loss_input == "labels", "kto")
ONLINE = Condition(lambda c: c.mode.is_online, "iterative, grpo and distill")
ROUNDS = Condition(lambda c: c.mode.has_rounds, "iterative")
ROUND_REFERENCE = processor_is("iter_dpo", "ranked", "labels")
NO_ROUNDS = Condition(
    lambda c: not c.mode.has_rounds,
    "modes without rounds",
    "with mode={config.mode.name}, which evaluates after each round",
)
GROUPS = Condition(lambda c: c.mode.samples_each_step, "grpo and distill")
ADVANTAGES = GROUPS & Condition(lambda c: c.learns_from_reward, "runs with a reward", "without a reward")
CLIPPING = ADVANTAGES & Condition(
    lambda c: c.mode.updates > 1, "mode.updates above 1", "with mode.updates=1, where every ratio is 1"
)
KL_TERM = Condition(lambda c: c.mode.samples_each_step and not c.mode.has_teacher, "grpo") & Condition(
    lambda c: c.mode.beta, "mode.beta above 0", "with mode.beta=0"
)
TEACHER = Condition(lambda c: c.mode.has_teacher, "distill", remedy="set mode=distill")
TEACHER_MODEL = TEACHER & Condition(lambda c: c.teacher.path, "a teacher in this process", "without teacher.path")
TEACHER_SERVER = TEACHER & Condition(lambda c: c.teacher.url, "a teacher on a server", "without teacher.url")
CUSTOM_CODE = Condition(
    lambda c: c.mode.has_custom_loss or c.mode.algorithm,
    "a custom loss or algorithm",
    "with a built-in loss",
    "set mode.loss=file.py:function",
)

# Data and models
LOCAL_DATA = Condition(
    lambda c: "local" in c.data.sources,
    "your own data",
    "without data=local",
    "set data.path and leave data out. To mix, write 'data=[hh,local]'",
    preset="local",
)
REFERENCE = Condition(lambda c: c.model.reference, "a separate reference", "without model.reference", "set that too")
LORA = Condition(lambda c: c.model.lora.rank, "LoRA", "without adapters", "set model.lora.rank")
# `model.save_merged=true` describes any run without adapters, and an export takes its adapters from the stored run.
MERGING = replace(LORA, holds=lambda c: c.model.lora.rank or c.model.save_merged or c.task not in ("train", "plan"))

# Sampling and rewards
_NO_REWARD = ("without a reward", "set reward=...")
_NOT_SCORE = Condition(lambda c: c.task != "score", "tasks that sample", _WITH_TASK)
SAMPLING = _NOT_SCORE & Condition(lambda c: _has_reward(c) or c.task == "chat", "runs that sample", *_NO_REWARD)
BATCH_SAMPLING = SAMPLING & NOT_CHAT
HELD_OUT_SAMPLING = BATCH_SAMPLING & Condition(
    lambda c: c.task != "generate", "held-out prompts", _WITH_TASK, "set generate.samples or data.max_examples"
)
SCORING = NOT_CHAT & Condition(_has_reward, "runs with a reward", *_NO_REWARD)
VLLM = Condition(
    lambda c: c.sampling.engine == "vllm", "sampling.engine=vllm", "with the built-in sampler", "set that too"
)
SERVER = SAMPLING & VLLM
ANY_SERVER = SAMPLING & replace(VLLM, holds=lambda c: VLLM.holds(c) or c.teacher.url)
REWARDS = NOT_CHAT & Condition(
    _accepts_reward, "online modes, task=generate, task=score, and task=eval of a policy", "in mode={config.mode.name}"
)
AGENTS = Condition(
    lambda c: c.mode.is_online or c.task in ("eval", "generate", "chat"),
    "online modes, task=eval, task=generate and task=chat",
    "in mode={config.mode.name}",
)
AGENT = AGENTS & Condition(lambda c: c.agent, "agents", "without tools or an agent", "set agent.tools=[file.py:name]")
ANY_JUDGE = Condition(lambda c: any(term.url for term in c.reward.terms.values()), "a judge", "without a judge")

# Reward terms. A term of no kind counts as a judge, so that only its missing url is reported.
MODEL_TERM = Condition(lambda term: term.path, "a reward model", "without the term's path")
ANSWER_TERM = Condition(lambda term: term.column, "a column of answers", "without the term's column")
JUDGE_TERM = Condition(
    lambda term: term.url or not (term.path or term.function or term.column), "a judge", "without the term's url"
)
