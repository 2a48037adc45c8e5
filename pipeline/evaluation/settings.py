"""The settings of `task=eval` on a run's model: whatever the command does not set is inherited from the run."""

from copy import deepcopy
from dataclasses import asdict, replace
from itertools import islice

from conf.schema import Config, Source
from data.corpus.prepare import without_warnings
from data.errors import UserError
from data.layouts.columns import ABSENT
from data.layouts.detection import FIRST_ROWS, known_columns
from data.reading.in_memory import is_in_memory
from data.reading.sources import open_source
from data.storage import user_path
from pipeline.config.layers import merge_stored_run
from pipeline.config.rules import sampled_prompts
from pipeline.process.console import say
from pipeline.runs.inputs import local_input, resolve_path
from pipeline.runs.migrate import has_first_defaults
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import LocalInput
from trainers.models import tiny
from trainers.models.adapter_base import SETTINGS

# These keys of `data` control how a row becomes tokens. Its other keys select the rows.
_LENGTH_KEYS = ("max_length", "max_prompt_length", "overlong")
_TOKENIZATION_KEYS = (
    *_LENGTH_KEYS,
    "chat",
    "template_options",
    "processor_options",
    "reasoning",
    "control_tokens",
    "votes",
)


def names_no_data(config: Config) -> bool:
    return "data" not in config.overridden and list(config.data.sources) == ["demo"]


def _was_trained_on(source: Source, run: StoredRun) -> bool:
    """Whether a source's rows are the run's: they have the same path, or are a copy of the run's file."""
    place, places = local_input(source.path or ""), run.summary.places
    for name, trained in run.config.data.sources.items():
        was = local_input(trained.path or "") if places is None else places.get(f"data.sources.{name}.path")
        if place and was and (place.path == was.path or (place.digest and place.digest == was.digest)):
            return True
        if not place and source.path == trained.path:  # a hub id, a glob, or rows that were given in Python
            return True
    return False


def names_training_rows(config: Config, run: StoredRun) -> bool:
    """Whether an `eval_path` has the content of a file, or of rows given in Python, that the run trained on."""

    def digest(path: str | None, place: LocalInput | None = None) -> str | None:
        if path and is_in_memory(path):
            return path.partition(":")[2]
        return found.digest if path and (found := place or local_input(path)) else None

    places, sources = run.summary.places or {}, run.config.data.sources
    trained = {digest(source.path, places.get(f"data.sources.{name}.path")) for name, source in sources.items()}
    return any(digest(source.eval_path) in trained - {None} for source in config.data.sources.values())


def _inherit_reading(config: Config, trained: Config) -> None:
    """Read other rows as the run read its own: as plain text if it did, and with its column map where that applies."""
    is_plain = not any(source.chat for source in trained.data.sources.values())
    for name, source in config.data.sources.items():
        source.chat &= not is_plain or f"data.sources.{name}.chat" in config.overridden
        was = trained.data.sources.get(name, source).columns
        mapped = {key: column for key, column in asdict(was).items() if column and not getattr(source.columns, key)}
        if mapped:
            with without_warnings():
                rows, held_out = open_source(source, known_columns(replace(source.columns, **mapped)))
                present = {column for row in islice((held_out or rows).rows(), FIRST_ROWS) for column in row.values}
            present.add(ABSENT)
            found = {key: column for key, column in mapped.items() if {column, column.partition(".")[0]} & present}
            source.columns = replace(source.columns, **found)


def _is_python_argument(function: str | None) -> bool:
    """Whether this names a function that was given in Python, which no later job can find."""
    return (function or "").startswith("<")


def with_run_settings(run: StoredRun, config: Config) -> Config:
    """The evaluation's config, with the mode, the tokens, the rewards and the reference of the run."""
    if (
        any(key.startswith("reward.terms.") for key in config.overridden)
        and config.reward.terms.keys() - run.config.reward.terms.keys()
    ):
        config = replace(config, overridden=config.overridden | {"reward"})  # new terms replace the run's
    trained, merged, config = run.config, merge_stored_run(run.config, config), deepcopy(config)
    inherited = [f"data.{name}" for name in _TOKENIZATION_KEYS]
    named = [source for source in config.data.sources.values() if not source.eval_path]
    if names_no_data(config) or any(_was_trained_on(source, run) for source in named):
        if "data.eval_fraction" in config.auto and run.summary.data and not run.summary.data.eval.examples:
            raise UserError(f"The run in {run.folder} held no rows out. Name the rows to measure: data.eval_path=FILE.")
        config.seed, inherited = merged.seed, ["data"]
        for name, source in merged.data.sources.items():
            if names_no_data(config):
                source.path = source.path and resolve_path(run.summary, f"data.sources.{name}.path", source.path)
            source.eval_path = source.eval_path and resolve_path(
                run.summary, f"data.sources.{name}.eval_path", source.eval_path
            )
    else:
        truncated = (data := run.summary.data) and data.train.truncated + data.eval.truncated
        if "data.max_length" in (run.summary.chosen or {}) and not truncated:  # chosen for the run's own rows
            inherited.remove("data.max_length")
        _inherit_reading(config, trained)
    if any(_is_python_argument(term.function) for term in merged.reward.terms.values()):
        merged.reward = config.reward
    inherited.append("agent")
    can_score = merged.has_reward or trained.mode.has_teacher or not trained.mode.is_online
    if merged.mode.name == trained.mode.name and can_score and not _is_python_argument(merged.mode.loss):
        inherited += ["mode", *(["reward", "sampling", "teacher"] if trained.mode.is_online else [])]
        if merged.teacher.path and "teacher.path" not in config.overridden:
            merged.teacher.path = resolve_path(run.summary, "teacher.path", merged.teacher.path)
        _inherit_derived(run, merged, config, own_rows="data" in inherited)
    for key in inherited:
        section, _, name = key.partition(".")
        value = getattr(merged, section)
        setattr(config, section, replace(getattr(config, section), **{name: getattr(value, name)}) if name else value)
    config.auto = frozenset(
        key for key in config.auto if key not in inherited and key.partition(".")[0] not in inherited
    )
    if "data.template" not in config.overridden:  # the saved model has the template
        config.data.template = None
    _inherit_reference(run, merged, config)
    reference = f", against {config.model.reference}" if config.model.reference else ""
    say(f"Keys that are not given come from the run in {run.folder}: mode={config.mode.name}{reference}.")
    return config


def _inherit_derived(run: StoredRun, merged: Config, config: Config, *, own_rows: bool) -> None:
    """Take the values that training derived, but not the settings of its sampling server."""
    if (labels := run.summary.labels) and merged.mode.traits.loss_input == "labels" and "mode.balance" in config.auto:
        merged.mode.balance = False
        for name in ("desirable_weight", "undesirable_weight"):
            if f"mode.{name}" not in config.overridden:
                setattr(merged.mode, name, getattr(labels, name))
    if config.sampling.engine == "builtin":
        merged.mode.importance_cap = config.mode.importance_cap
    server_keys = ("engine", "url", "colocate", "folder", "patience", "merge_lora", "ahead")
    merged.sampling = replace(merged.sampling, **{name: getattr(config.sampling, name) for name in server_keys})
    in_training = sampled_prompts(merged, takes_all=False)
    merged.sampling.eval_prompts = in_training if own_rows else config.sampling.eval_prompts


def _inherit_reference(run: StoredRun, merged: Config, config: Config) -> None:
    """Measure against the run's reference, or else its starting model, in training's precision and quantization."""
    model, was = config.model, run.config.model
    config.train.precision = merged.train.precision
    if merged.train.precision == "auto" and run.summary.inputs.get("train.precision") == "fp32":
        config.train.precision = "fp32"
    if "model.reference" in config.overridden or model.reference or config.mode.trains_reward_model:
        return
    key, path, revision = ("model.reference", was.reference, was.reference_revision)
    if path is None:
        key, path, revision = "model.path", was.path, was.revision
    path = resolve_path(run.summary, key, path)
    commit = (run.summary.revisions or {}).get(key)
    if not (commit or path == tiny.NAME or user_path(path).exists() or has_first_defaults(run.summary)):
        raise UserError(
            f"The run in {run.folder} is measured against {path}, which is not here. Set model.reference to where "
            "that model is now, or to null to compare the model with itself."
        )
    model.reference, model.reference_revision = path, commit or revision
    if (user_path(model.path) / SETTINGS).exists():
        model.quantization = merged.model.quantization
