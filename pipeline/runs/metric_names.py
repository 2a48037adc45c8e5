"""Which metrics a run can log, which one ranks it, and in which direction. Importing this loads no torch."""

import difflib
import re
from collections.abc import Collection

from conf.schema import Config
from data.errors import UserError
from pipeline.config.keys import split_stage

_LOWEST = re.compile(r"/(loss|router_loss|teacher_loss|kl|teacher_kl|grad_norm|memory_gb|\w*perplexity)$")
_HIGHEST = re.compile(
    r"/(reward(/[^/]+)?|rewards/[^/]+/mean|win_rate(_low|_high)?|accuracy|accuracies|margins|logps/chosen"
    r"|tokens_per_second|acc|acc_norm|exact_match[\w-]*|f1)$"
)
_REWARD_METRICS = ("loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
_PAIR_METRICS = (*_REWARD_METRICS, "logps/chosen", "logps/rejected")
_LOSS_METRICS = {"targets": ("loss", "logps/chosen"), "pairs": _PAIR_METRICS, "labels": (*_PAIR_METRICS, "kl")}
_STEP_METRICS = ("grad_norm", "learning_rate", "epoch", "tokens_per_second", "memory_gb", "router_loss")
_SAMPLE_METRICS = (
    *("reward", "reward_stderr", "reference_reward", "kl", "kl_stderr"),
    *("win_rate", "win_rate_low", "win_rate_high", "length", "finished", "unscored"),
)
_GROUP_METRICS = (
    *("loss", "reward", "reward_std", "unscored", "kl", "entropy", "frac_reward_zero_std", "frac_raw_reward_zero_std"),
    *("cispo_clip_ratio", "clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean"),
    "completions/clipped_ratio",
    *(f"completions/{kind}_{name}" for name in ("length", "terminated_length") for kind in ("mean", "min", "max")),
    *(f"sampling/sampling_logp_difference/{kind}" for kind in ("mean", "max")),
    *(f"sampling/importance_sampling_ratio/{kind}" for kind in ("min", "mean", "max")),
)
_AGENT_METRICS = (
    *("turns", "tools/call_frequency", "tools/failure_frequency", "tools/malformed_frequency"),
    *("episodes/failed", "episodes/timed_out", "episodes/too_long", "episodes/out_of_turns"),
)


def builtin_metrics(config: Config) -> list[str]:
    """The metrics that training with this config may log, without those that the user's code adds."""
    mode, terms, sources = config.mode, config.reward.terms, config.data.sources
    if mode.samples_each_step:
        held_out = []
        train = [*_GROUP_METRICS, *(f"rewards/{term}/{kind}" for term in terms for kind in ("mean", "std"))]
    else:
        train = [*(_REWARD_METRICS if mode.trains_reward_model else _LOSS_METRICS[mode.loss_input])]
        held_out = [*_PAIR_METRICS] if mode.is_online and mode.loss_input == "targets" else [*train]
    if mode.has_teacher:
        train.append("teacher_loss")
        held_out += ["loss", "loss_stderr", "teacher_kl", "teacher_kl_stderr", "length", "finished"]
    if config.learns_from_reward:
        held_out += [*_SAMPLE_METRICS, *(f"{kind}/{term}" for term in terms for kind in ("reward", "unscored"))]
    for_agents = _AGENT_METRICS if config.agent else ()
    held_out += for_agents
    held_out += [f"{source}/{name}" for source in sources for name in held_out if len(sources) > 1]
    rounds = ["round", "reward", "examples", *for_agents] if mode.has_rounds else []
    train += for_agents if mode.samples_each_step else ()
    parts = {"eval": held_out, "train": [*train, *_STEP_METRICS], "round": rounds}
    return list(dict.fromkeys(f"{part}/{name}" for part, names in parts.items() for name in names))


def require_possible_metric(config: Config) -> None:
    """Refuse a `metric` that this run cannot log. It needs neither data nor weights."""
    name = config.metric
    if not name or config.task != "train" or name in (known := builtin_metrics(config)):
        return
    if config.callbacks and not config.train.keeps_best and not difflib.get_close_matches(name, known, 1, 0.9):
        return  # a callback may log it at any step, but after the best model has been chosen
    functions = [term.function for term in config.reward.terms.values() if term.function]
    parts = ["eval/", "train/"] if config.mode.has_custom_loss or config.mode.algorithm else []
    if config.agent.reads_rows or any(not function.startswith("trainers.rewards") for function in functions):
        parts += ["eval/", "train/" if config.mode.samples_each_step else "round/"]
    if not name.startswith(tuple(parts)) and not (config.benchmarks and re.fullmatch("eval/.+/.+", name)):
        raise unknown_metric(name, known)


def unknown_metric(name: str, known: Collection[str]) -> UserError:
    """The error for an unknown `metric`. It suggests the nearest name, and lists those with the same prefix."""
    near = [other for other in known if other.endswith(f"/{name}")] or difflib.get_close_matches(name, known, 1, 0.75)
    part = name.partition("/")[0]
    listed = [other for other in known if other.startswith(f"{part}/")] or known
    hint = f"Did you mean {near[0]}? " if near else ""
    return UserError(f"This run has no metric={name}. {hint}Choose from: {', '.join(listed)}.")


def best_sign(config: Config, name: str) -> int | None:
    """1 if the metric's highest value is the best, -1 if its lowest is, and None if only the user can tell."""
    if config.metric_best != "auto":
        return 1 if config.metric_best == "highest" else -1
    return -1 if _LOWEST.search(name) else 1 if _HIGHEST.search(name) else None


def required_sign(config: Config, name: str) -> int:
    if sign := best_sign(config, name):
        return sign
    raise UserError(f"Which value of metric={name} is the best? Set metric_best=lowest or metric_best=highest.")


def ranking_metrics(config: Config, swept: Collection[str] = ()) -> tuple[str, ...]:
    """The metrics that can rank jobs which differ in the keys `swept`, best first. All have the same direction.

    A preference loss is a function of the mode's settings and of the reference, so it cannot rank jobs that vary them.
    """
    if config.metric:
        return (config.metric,)
    keys, names = {split_stage(key)[1] for key in swept}, ["loss"]
    if len(config.reward.terms) == 1 and not keys.isdisjoint(("reward.length_penalty", "reward.unfinished_penalty")):
        return tuple(f"{part}/reward/{name}" for part in ("eval", "train") for name in config.reward.terms)
    if config.mode.has_teacher and not config.learns_from_reward:
        return ("eval/teacher_kl", "train/loss")
    if config.has_reward:
        return ("eval/reward", "train/reward", "round/reward")
    if not keys.isdisjoint(("mode", "mode.name", "stages", "experiment")):  # some jobs may be SFT
        names = ["rewards/accuracies", "logps/chosen"]
    elif config.mode.loss_input != "targets" and any(key.startswith(("mode.", "model.reference")) for key in keys):
        names = ["rewards/accuracies"]
    return tuple(f"{part}/{name}" for part in ("eval", "train") for name in names)
