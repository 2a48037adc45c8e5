"""A run's folder where a model is named, and the model that this means. Importing this loads no torch."""

from copy import deepcopy
from pathlib import Path

from conf.schema import Config
from data.errors import UserError
from data.hub import holds_model
from data.storage import user_path
from pipeline.process.console import say
from pipeline.runs.stored import (
    BEST,
    BEST_CHECKPOINT,
    STAGES,
    StoredRun,
    is_run,
    job_folders,
    read_summary,
    run_around,
    stage_folders,
    stage_names,
)


def with_models_of_runs(config: Config) -> Config:
    """The config with each run's folder that it names as a model replaced by that run's model.

    A task that uses a run's model also takes the options that the run gave its template.
    """
    config = deepcopy(config)
    model, scores, uses = config.model, config.mode.name == "reward", config.task in ("chat", "eval")
    model.path = model_of(model.path, "model.path", reward=scores, as_trained=uses)
    if uses and (trained := run_that_saved(model.path)):
        config.data.template_options = trained.config.data.template_options | config.data.template_options
    if model.reference:
        model.reference = model_of(model.reference, "model.reference", reward=scores, as_trained=uses)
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
    if not folder.is_dir() or holds_model(folder):
        return path
    if not is_run(folder):
        if jobs := job_folders(folder):
            raise UserError(f"{key}={path} holds several runs. Name one, such as {jobs[0]}.")
        return path
    run = StoredRun.read(_last_stage(folder, key, reward) if (folder / STAGES).is_file() else folder)
    _require_model(run, f"{key}={path}", reward)
    chosen, why, best = run.folder / "model", "", run.summary.best
    if best and (run.folder / BEST).is_dir():
        chosen, why = run.folder / BEST, f", of step {best.step:,}, which had the best {best.metric}"
        why += f". The last step's is {run.folder / 'model'}"
    elif as_trained and run.config.model.quantization != "none" and (run.folder / "adapter").is_dir():
        chosen, why = run.folder / "adapter", f", on its base in {run.config.model.quantization}"
        why += f". {run.folder / 'model'} needs no base"
    if not chosen.is_dir():
        raise UserError(f"{key}={path} is a finished run, but {chosen} is missing. Restore it, or name another model.")
    say(f"{key}={path} is a run. Its model is {chosen}{why}.")
    return str(chosen)


def run_that_saved(path: str) -> StoredRun | None:
    """The run in whose folder this model lies, as its result or as an export."""
    folder = user_path(path).resolve()
    home = run_around(folder.parent) if folder.is_dir() and folder.name in ("model", "adapter", BEST) else None
    is_ours = home and folder.relative_to(home).parts[0] in ("model", "adapter", BEST, "exports")
    return StoredRun.read(home) if home and is_ours and not (home / STAGES).exists() else None


def _last_stage(root: Path, key: str, reward: bool) -> Path:
    """The last stage that trained the kind of model that is asked for, or else the last of all."""
    started, names = stage_folders(root), stage_names(root)
    if len(started) < len(names):
        finished = [stage for stage in started if read_summary(stage).status == "finished"]
        other = f", or name a finished stage, as in {key}={finished[-1]}" if finished else ""
        raise UserError(f"{key}={root} has not finished its stages. Wait for it or repeat its command{other}.")
    fitting = [stage for stage in started if (read_summary(stage).mode == "reward") == reward]
    return (fitting or started)[-1]


def _require_model(run: StoredRun, named: str, reward: bool) -> None:
    summary, folder = run.summary, run.folder
    if summary.task != "train":
        raise UserError(f"{named} is a run of task={summary.task}, which saves no model. Name a training run.")
    if summary.mode == "reward" and not reward:
        raise UserError(f"{named} trained a reward model, which writes no replies. To evaluate it, set mode=reward.")
    if summary.status != "finished":
        ways = ["Wait for it, or repeat its command to finish it."]
        if best := next(folder.glob(f"{BEST_CHECKPOINT}/step-*"), None):
            ways.append(f"task=export checkpoint={best} makes a model of its best step so far.")
        if any(folder.glob("checkpoints/step-*")):
            ways.append(f"task=export run_dir={folder} makes a model of its last checkpoint.")
        raise UserError(f"{named} is a run that has not finished (it is {summary.status}). {' '.join(ways)}")
