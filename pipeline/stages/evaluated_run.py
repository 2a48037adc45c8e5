"""The settings of `task=eval` on a run's model: those that its command gives, and for the rest the run's."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.schema import Config
from data.errors import UserError
from data.storage import user_path
from pipeline.config.layers import laid_over
from pipeline.process.console import say
from pipeline.runs.stored import StoredRun
from trainers.models import tiny

SAMPLED_PROMPTS = 256  # of the held-out ones in training, unless a key says otherwise
# These say how text becomes tokens. The other keys of `data` say which rows are read.
_OF_TOKENS = ("max_length", "max_prompt_length", "overlong", "chat", "template_options", "reasoning", "control_tokens")


def names_its_rows(config: Config, trained: Config) -> bool:
    """Whether an evaluation is of the rows that the run held out: it names no data, or a source that was trained on."""
    if "data" not in config.typed and list(config.data.sources) == ["demo"]:
        return True
    places = {_place(source.path) for source in trained.data.sources.values()}
    return any(_place(source.path) in places and not source.eval_path for source in config.data.sources.values())


def _has_cut_examples(run: StoredRun) -> bool:
    return bool((data := run.summary.data) and data.train.truncated + data.eval.truncated)


def _is_of_a_call(function: str | None) -> bool:
    """Whether this names a function that was given in Python, which no later job can find."""
    return (function or "").startswith("<")


def _place(path: str | None) -> Path:
    return user_path(path or "").resolve()


def with_settings_of(run: StoredRun, config: Config) -> Config:
    """The evaluation's config, with the mode, the tokens, the rewards and the reference of the run."""
    trained, merged, config = run.config, laid_over(run.config, config), deepcopy(config)
    taken = [f"data.{name}" for name in _OF_TOKENS]
    if names_its_rows(config, trained):
        if "data.eval_fraction" in config.auto and run.summary.data and not run.summary.data.eval.examples:
            raise UserError(f"The run in {run.folder} held no rows out. Name the rows to measure: data.eval_path=FILE.")
        config.seed, taken = merged.seed, ["data"]
    else:
        if "data.max_length" in (run.summary.chosen or {}) and not _has_cut_examples(run):  # it suited its rows alone
            taken.remove("data.max_length")
        is_plain = not any(source.chat for source in trained.data.sources.values())
        for name, source in config.data.sources.items():
            source.chat &= not is_plain or f"data.sources.{name}.chat" in config.typed
    if any(_is_of_a_call(term.function) for term in merged.reward.terms.values()):
        merged.reward = config.reward
    can_score = bool(merged.reward.terms) or not trained.mode.is_online
    if merged.mode.name == trained.mode.name and can_score and not _is_of_a_call(merged.mode.loss):
        taken += ["mode", *(["reward", "sampling"] if trained.mode.is_online else [])]
        _as_in_training(run, merged, config, own_rows="data" in taken)
    for key in taken:
        section, _, name = key.partition(".")
        value = getattr(merged, section)
        setattr(config, section, replace(getattr(config, section), **{name: getattr(value, name)}) if name else value)
    config.auto = frozenset(key for key in config.auto if key not in taken and key.partition(".")[0] not in taken)
    config.data.template = config.data.template if "data.template" in config.typed else None  # the model has it now
    _take_models(run, merged, config)
    reference = f", against {config.model.reference}" if config.model.reference else ""
    say(f"Keys that are not given are those of the run in {run.folder}: mode={config.mode.name}{reference}.")
    return config


def _as_in_training(run: StoredRun, merged: Config, config: Config, *, own_rows: bool) -> None:
    """Set what training derived, and leave out the server that it sampled on."""
    if (labels := run.summary.labels) and merged.mode.name == "kto" and "mode.balance" in config.auto:
        weights = {"desirable_weight": labels.desirable_weight, "undesirable_weight": labels.undesirable_weight}
        derived: dict[str, Any] = {
            name: weight for name, weight in weights.items() if f"mode.{name}" not in config.typed
        }
        merged.mode = replace(merged.mode, balance=False, **derived)
    if config.sampling.engine == "builtin":
        merged.mode.importance_cap = config.mode.importance_cap
    of_server = ("engine", "url", "folder", "patience", "merge_lora", "ahead")
    merged.sampling = replace(merged.sampling, **{name: getattr(config.sampling, name) for name in of_server})
    in_training = merged.sampling.eval_prompts or merged.data.max_eval_examples or SAMPLED_PROMPTS
    merged.sampling.eval_prompts = in_training if own_rows else config.sampling.eval_prompts


def _take_models(run: StoredRun, merged: Config, config: Config) -> None:
    """Measure against the run's reference, or else its starting model, held and computed as in training."""
    model, was = config.model, run.config.model
    config.train.precision = merged.train.precision
    if "model.reference" in config.typed or model.reference or config.mode.name == "reward":
        return
    key, path, revision = ("model.reference", was.reference, was.reference_revision)
    if path is None:
        key, path, revision = "model.path", was.path, was.revision
    commit = (run.summary.revisions or {}).get(key)
    if run.summary.defaults_version and not (commit or path == tiny.NAME or user_path(path).exists()):
        raise UserError(
            f"The run in {run.folder} is measured against {path}, which is not here. Set model.reference to where "
            "that model is now, or to null to compare the model with itself."
        )
    model.reference, model.reference_revision = path, commit or revision
    if (user_path(model.path) / "adapter_config.json").exists():
        model.quantization = merged.model.quantization
