"""Impossible settings, refused before anything loads."""

import math
import operator
import re
from collections.abc import Iterator
from dataclasses import Field
from typing import Any
from urllib.parse import urlsplit

from conf.schema import Columns, Config, Data, Hub, Lora, Mode, Reward, Sampling, Term
from data.errors import UserError
from pipeline.config.settings import settings

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "most": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
KEYS_OF_PRESETS = {
    "model": ("path", "revision", "label"),
    "function": ("function",),
    "judge": ("url", "model", "rubric", "api_key_env", "reasoning_effort"),
}
# Those of the greedy replies that are shown, and those that get a more exact message.
_READ_WITHOUT_A_REWARD = (
    "sampling.max_new_tokens",
    "sampling.batch_tokens",
    "reward.concurrency",
    "reward.timeout",
    *(f"reward.{name}" for names in KEYS_OF_PRESETS.values() for name in names),
)
_READ_BY_VLLM = ("url", "folder", "patience", "merge_lora", "ahead")
_TRACKERS = ("tensorboard", "mlflow")
_COLDEST, _HOTTEST = 0.01, 2  # of the temperatures above 0 that vLLM keeps to


def check_config(config: Config) -> None:
    """Raise one UserError that lists every impossible setting."""
    problems = [
        *_by_rule(config),
        *_of_data(config.data),
        *of_lengths(config),
        *_of_training(config),
        *_of_ending(config),
    ]
    problems += [*_of_rewards(config.reward), *_of_sampling(config)]
    problems += _of_groups(config) if config.mode.samples_each_step else []
    if problems:
        raise UserError("\n".join(problems))


def is_read(item: Field[Any], mode: Mode) -> bool:
    """Whether this mode and its loss read the key. A user's own loss may read those of any other."""
    suits_loss = mode.has_own_loss or _loss(mode) in item.metadata.get("losses", [_loss(mode)])
    return bool(mode.algorithm) or (_suits_mode(item, mode) and suits_loss)


def _suits_mode(item: Field[Any], mode: Mode) -> bool:
    active = [mode.name, *([mode.trains_as, mode.processor] if mode.has_rounds else [])]
    return bool(mode.algorithm) or not set(active).isdisjoint(item.metadata.get("modes", active))


def _loss(mode: Mode) -> str:
    return mode.loss or mode.loss_traits.default_loss


def _by_rule(config: Config) -> Iterator[str]:
    """The problems of single keys, by the rules that the schema gives each."""
    mode = config.mode
    for name, value, item in settings(config):
        rules = item.metadata
        if value is None:
            continue
        if value == "":
            yield f"{name} is empty. Give it a value."
        elif isinstance(value, float) and not math.isfinite(value):
            yield f"{name}={value} is not a finite number."
        elif "choices" in rules and value not in rules["choices"]:
            yield f"{name}={value} is unknown. Choose one of: {', '.join(map(str, rules['choices'])).lower()}."
        elif not _suits_mode(item, mode) and value != item.default:
            chosen = f"mode={mode.name}" + (f" and mode.processor={mode.processor}" if mode.has_rounds else "")
            yield f"{name} has no effect with {chosen}. Leave it out; it is for {', '.join(rules['modes'])}."
        elif not is_read(item, mode) and value != item.default:
            losses = ", ".join(rules["losses"])
            yield f"{name} has no effect with mode.loss={_loss(mode)}. Leave it out; it is for {losses}."
        else:
            for rule, (holds, words) in _BOUNDS.items():
                if rule in rules and not holds(value, rules[rule]):
                    yield f"{name}={value} is impossible: it must be {words} {rules[rule]}."


def _of_data(data: Data) -> Iterator[str]:
    if not data.sources:
        yield "No dataset is named. Set data=hh, or data.path=FILE."
    if "local" not in data.sources and (data.path or data.eval_path or data.columns != Columns()):
        yield (
            "data.path, data.eval_path and data.columns are for your own data, and this run reads only "
            "presets. Set data.path and leave data out, or mix, as in 'data=[hh,local]'."
        )
    for name, source in data.sources.items():
        if source.path is None:
            key = "data.path" if name == "local" else f"data.sources.{name}.path"
            yield f"The source {name} has no path. Set {key} to a file, a folder or a hub id."
    unweighted = [name for name, source in data.sources.items() if source.weight is None]
    if 0 < len(unweighted) < len(data.sources):
        yield f"Weights go to every source or to none. Set data.sources.{unweighted[0]}.weight too."


def of_lengths(config: Config) -> Iterator[str]:
    """The problems of the limits on tokens, as far as they are given or chosen."""
    data, samples = config.data, config.mode.is_online or config.reward.terms
    if "data.max_length" in config.auto:
        return
    if data.prompt_floor >= data.max_length:
        yield (
            f"data.max_prompt_length={data.prompt_floor} leaves no room for a response. "
            f"Set it below data.max_length={data.max_length}."
        )
    if samples and "sampling.max_new_tokens" not in config.auto and config.sampling.max_new_tokens >= data.max_length:
        yield (
            f"sampling.max_new_tokens leaves no room for a prompt in data.max_length={data.max_length}. "
            "Lower it, or raise data.max_length if the model's context allows."
        )


def _of_training(config: Config) -> Iterator[str]:
    mode = config.mode
    if mode.beta == 0 and not mode.samples_each_step:
        yield f"mode.beta={mode.beta} is impossible: it must be above 0."
    if mode.options and not (mode.has_own_loss or mode.algorithm):
        yield "mode.options is read only by a loss of your own. Leave it out, or set mode.loss=file.py:function."
    if not config.model.lora.rank and config.model.lora != Lora():
        yield "model.lora.alpha and model.lora.targets have no effect without adapters. Set model.lora.rank."
    if config.model.save_merged is False and not config.model.lora.rank and config.task in ("train", "plan"):
        yield "model.save_merged=false has no effect without adapters. Set model.lora.rank, or leave it out."
    if config.model.reference_revision and not config.model.reference:
        yield "model.reference_revision has no effect without model.reference. Set that too, or leave it out."
    if (kind := config.model.quantization) != "none":
        if not config.model.lora.rank and config.task in ("train", "plan"):
            yield f"Weights in {kind} cannot be trained. Set model.lora.rank=16 to train adapters beside them."
        if config.parallel == "fsdp":
            yield f"parallel=fsdp cannot shard weights in {kind}. Set parallel=ddp, or leave model.quantization out."
    betas = config.train.betas
    if len(betas) != 2 or not all(isinstance(beta, float) and 0 <= beta < 1 for beta in betas):
        yield f"train.betas={betas} is impossible. Give two numbers from 0 to below 1, as in 'train.betas=[0.9,0.95]'."
    if config.checkpoint and config.task != "export":
        yield "checkpoint is read only by task=export. To go on with a run, repeat its command and run_dir."
    if config.task == "export" and not (config.checkpoint or config.run_dir):
        yield "task=export needs a checkpoint. Set run_dir=RUN for its last, or checkpoint=RUN/checkpoints/step-N."
    if unknown := set(config.trackers or ()) - set(_TRACKERS):
        yield f"trackers takes {' and '.join(_TRACKERS)}, not {min(unknown)}. For wandb, set wandb.mode=online."
    if config.hub != Hub() and (config.task != "export" or not config.hub.id):
        yield "hub.id and hub.private are for an upload. Leave them out, or set task=export and hub.id=YOU/NAME."
    if config.task == "report" and not config.run_dir:
        yield "task=report needs a folder. Set run_dir to a run's folder or a sweep's root."


def _of_ending(config: Config) -> Iterator[str]:
    """The problems of keeping the best, and of going on from another run's end."""
    train = config.train
    never = not train.eval_every and "train.eval_every" not in config.auto and not config.mode.has_rounds
    if train.patience and never:
        yield "train.patience counts evaluations, and none comes before the last step. Set train.eval_every above 0."
    if train.keeps_best and config.metric and not config.metric.startswith("eval/"):
        yield f"train.keep_best goes by a held-out metric, and metric={config.metric} is none. Name one like eval/loss."
    if config.continue_from and config.task not in ("train", "plan", "inspect"):
        yield f"continue_from has no effect with task={config.task}. For that run's result, set model.path=RUN/model."


def _of_rewards(reward: Reward) -> Iterator[str]:
    for name, term in reward.terms.items():
        if sum(kind is not None for kind in (term.path, term.function, term.column, term.url)) != 1:
            key = {"model": "reward.path", "function": "reward.function", "judge": "reward.url"}.get(name)
            yield f"The reward {name} needs {key or 'exactly one of path, function, column and url'}. Set it."
        for key in ("label", "revision"):
            if getattr(term, key) and not term.path:
                yield f"reward.terms.{name}.{key} is for a model. Leave it out."
        if term.equality != Term.equality and not term.column:
            yield f"reward.terms.{name}.equality is for a column of answers. Leave it out."
        if term.url or (name == "judge" and not (term.path or term.function or term.column)):
            yield from _of_judge(term, reward.prefix(name))
        else:
            given = (key for key in KEYS_OF_PRESETS["judge"] if getattr(term, key))
            yield from (f"reward.terms.{name}.{key} is for a judge. Leave it out, or set its url." for key in given)
    for preset, names in KEYS_OF_PRESETS.items():
        if preset not in reward.terms:
            given = (name for name in names if getattr(reward, name))
            yield from (f"reward.{name} is read only by reward={preset}. Add reward={preset}." for name in given)
    for name in ("concurrency", "timeout"):
        if getattr(reward, name) != getattr(Reward, name) and not any(term.url for term in reward.terms.values()):
            yield f"reward.{name} has no effect without a judge. Leave it out."


def _of_judge(term: Term, prefix: str) -> Iterator[str]:
    if not term.model:
        yield f"A judge needs {prefix}model. Set it to the model's name on the server."
    if not term.rubric:
        yield f"A judge needs {prefix}rubric. Set it to a file that says what makes a reply good."
    if term.url and not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+])(:\d{1,5})?(/[^\s@?#]*)?", term.url):
        yield (  # it is not quoted, as it may hold a secret
            f"{prefix}url is not a plain address. Write it as http://HOST:PORT/v1 or https://HOST/v1, "
            f"and put any key in the variable that {prefix}api_key_env names, as the config is saved."
        )
    if term.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+", term.api_key_env):
        yield f"{prefix}api_key_env takes the name of an environment variable, such as JUDGE_KEY, and not the key."


def _of_sampling(config: Config) -> Iterator[str]:
    mode, sampling, reward = config.mode, config.sampling, config.reward
    iterative = mode.has_rounds
    if mode.is_online and not reward.terms and config.task != "inspect":
        yield f"mode={mode.name} needs a reward. Set reward=model reward.path=..., or see docs/rewards.md."
    if reward.terms and not mode.is_online and (config.task == "train" or mode.trains_reward_model):
        yield f"A reward has no effect in mode={mode.name}. It is for grpo, iterative, and task=eval of a policy."
    if iterative and config.train.eval_every:
        yield "train.eval_every has no effect with mode=iterative, which evaluates after each round. Leave it out."
    if config.task == "chat" or (config.task == "eval" and not reward.terms):
        # These tasks refuse the keys that they do not read, which for an evaluation depends on its rows.
        yield from _of_engine(config) if config.task == "eval" else ()
        return
    if not mode.is_online and not reward.terms:
        for name, value, item in (*settings(sampling, "sampling."), *settings(reward, "reward.")):
            if value not in (item.default, {}) and name not in _READ_WITHOUT_A_REWARD:
                yield f"{name} has no effect without a reward. Leave it out, or set reward=..."
        return
    yield from _of_engine(config)
    if sampling.min_first_tokens > sampling.max_first_tokens:
        yield "sampling.min_first_tokens is above sampling.max_first_tokens. Lower it."
    compares = mode.processor != "csft" and mode.threshold is None
    if iterative and compares and (mode.samples < 2 or sampling.temperature == 0):
        yield (
            f"mode.processor={mode.processor} compares a prompt's samples, so they must differ. "
            "Set mode.samples to 2 or more, and sampling.temperature above 0."
        )


def _of_engine(config: Config) -> Iterator[str]:
    sampling, learns = config.sampling, config.mode.samples_each_step and config.task in ("train", "plan")
    if sampling.engine != "vllm":
        for name, value, item in settings(sampling, "sampling."):
            if item.name in _READ_BY_VLLM and value != item.default:
                yield f"{name} has no effect with the built-in sampler. Leave it out, or set sampling.engine=vllm."
        return
    if not _is_address(sampling.url or ""):
        yield (
            "sampling.engine=vllm needs the server's address, as in sampling.url=http://127.0.0.1:8000. "
            "A key for it goes in the environment variable VLLM_API_KEY."
        )
    if sampling.ahead and not config.mode.samples_each_step:
        yield f"sampling.ahead has no effect with mode={config.mode.name}. Leave it out; it is for grpo."
    if sampling.merge_lora and not config.model.lora.rank:
        yield "sampling.merge_lora has no effect without adapters. Leave it out, or set model.lora.rank."
    if sampling.temperature and not _COLDEST <= sampling.temperature <= _HOTTEST:
        yield (
            f"vLLM takes a sampling.temperature of 0, or from {_COLDEST} to {_HOTTEST}. "
            "Change it, or set sampling.engine=builtin."
        )
    for name in ("top_p", "top_k", "min_p"):
        if learns and getattr(sampling, name) != getattr(Sampling, name):
            yield (
                f"With sampling.{name}, vLLM's log-probabilities are over the nucleus, which would bias mode=grpo. "
                f"Leave sampling.{name} out, or set sampling.engine=builtin."
            )


def _is_address(url: str) -> bool:
    """Whether it names an HTTP server, and holds nothing that might be a secret, as it is stored with the run."""
    try:
        parts = urlsplit(url)
        named = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return named and url.isprintable() and set(url).isdisjoint("@?# ")


def _of_groups(config: Config) -> Iterator[str]:
    mode, sampling = config.mode, config.sampling
    if config.task in ("train", "plan") and (mode.samples < 2 or sampling.temperature == 0):
        yield (
            "mode=grpo compares a prompt's samples, so they must differ. "
            "Set mode.samples to 2 or more, and sampling.temperature above 0."
        )
    if mode.updates == 1 and (mode.clip, mode.clip_high) != (Mode.clip, None):
        yield (
            "mode.clip and mode.clip_high have no effect with mode.updates=1, where every ratio is 1. "
            "Leave them out, or raise mode.updates."
        )
    if mode.kl != "sampled" and not mode.beta:
        yield f"mode.kl={mode.kl} has no effect with mode.beta=0. Set mode.beta above 0, or leave mode.kl out."
    if mode.importance_cap != Mode.importance_cap and sampling.engine == "builtin":
        yield "mode.importance_cap has no effect with the built-in sampler, which needs no correction. Leave it out."
