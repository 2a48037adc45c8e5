"""Resolves a run's folder to its model, wherever a setting names a model. Importing this loads no torch."""

from copy import deepcopy
from pathlib import Path

from conf.schema import Config
from data.errors import UserError
from data.hub import is_model_folder
from data.storage import user_path
from pipeline.process.console import say
from pipeline.runs.ref import RunRef, Weights, run_that_saved
from pipeline.runs.stored import BEST, StoredRun, is_run, job_folders, read_summary


def resolve_run_paths(config: Config) -> Config:
    """The config with each run's folder that it names as a model replaced by that run's model.

    A task that uses a run's model also takes the options that the run gave its template and its processor.
    """
    config = deepcopy(config)
    model, scores, uses = config.model, config.mode.trains_reward_model, config.task in ("chat", "eval", "generate")
    if config.task == "eval" and "mode" not in config.overridden and is_run(folder := user_path(model.path)):
        scores |= read_summary(RunRef.named(folder, "model.path").folder).is_reward_model  # it takes the run's mode
    model.path = model_of(model.path, "model.path", reward=scores, as_trained=uses)
    if uses and (trained := run_that_saved(model.path)):
        config.data.template_options = trained.config.data.template_options | config.data.template_options
        config.data.processor_options = trained.config.data.processor_options | config.data.processor_options
    if model.reference:
        model.reference = model_of(model.reference, "model.reference", reward=scores, as_trained=uses)
    if config.teacher.path:
        config.teacher.path = model_of(config.teacher.path, "teacher.path", as_trained=True)
    for name, term in config.reward.terms.items():
        if term.path:
            key = "reward.path" if name == "model" else f"reward.terms.{name}.path"
            term.path = model_of(term.path, key, reward=True)
    return config


def model_of(path: str, key: str, *, reward: bool = False, as_trained: bool = False) -> str:
    """The model of the run in `path`, or else `path` itself. `key` is the setting that names it.

    `reward` asks for a reward model, where there is one. With `as_trained`, adapters stay on their quantized base.
    """
    folder = user_path(path)
    is_unmerged = folder.name in ("model", BEST) and not is_model_folder(folder)
    if is_unmerged and is_model_folder(adapter := Weights(folder).adapter):
        say(f"{key}={path} was saved without a merged model, so {adapter} is used.")
        return str(adapter)
    if not folder.is_dir() or is_model_folder(folder):
        return path
    if not is_run(folder):
        if jobs := job_folders(folder):
            raise UserError(f"{key}={path} holds several runs. Name one, such as {jobs[0]}.")
        return path
    ref, named = RunRef.named(folder, key, reward=reward), f"{key}={path}"
    run = StoredRun.read(ref.folder)
    _require_model(run, named, reward)
    chosen, why, best = _as_model(ref.weights(), run, named), "", run.summary.best
    if best and chosen.is_relative_to(run.folder / BEST):
        why = f", of step {best.step:,}, which had the best {best.metric}"
    if as_trained and run.config.model.quantization != "none" and is_model_folder(adapter := Weights(chosen).adapter):
        chosen, why = adapter, f"{why}, on its base in {run.config.model.quantization}"
    if best and (others := ref.all_weights()[1:]) and not others[0].is_checkpoint:
        why += f". The last step's model is {others[0].path}"
    say(f"{named} is a run. Its model is {chosen}{why}.")
    return str(chosen)


def _as_model(weights: Weights | None, run: StoredRun, named: str) -> Path:
    """A folder that transformers can load. A checkpoint is exported to one, once."""
    status = run.summary.status
    if weights is None and run.summary.is_finished:
        raise UserError(f"{named} has finished, but {run.folder / 'model'} is missing. Restore it, or name another.")
    if weights is None:
        raise UserError(f"{named} has saved no weights yet (it is {status}). Wait for it, or repeat its command.")
    if not weights.is_checkpoint:
        return weights.path
    from pipeline.saving.export import write_export
    from trainers.distributed.ranks import join_ranks

    say(f"{named} has saved no model (it is {status}), so its checkpoint {weights.path} is used.")
    ranks, model = join_ranks(), weights.export_folder / "model"
    return model if ranks.on_main(model.exists) else write_export(weights, model.parent, Config(), ranks)


def _require_model(run: StoredRun, named: str, reward: bool) -> None:
    summary = run.summary
    if summary.task != "train":
        raise UserError(f"{named} is a run of task={summary.task}, which saves no model. Name a training run.")
    if summary.is_reward_model and not reward:
        raise UserError(
            f"{named} trained a reward model, which generates no completions. To evaluate it, set mode=reward."
        )
