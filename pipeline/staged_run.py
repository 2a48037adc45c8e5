"""A run of several stages: its root folder, and the checks of all stages before the first one trains."""

import json
import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path

import yaml

from conf.schema import FALLBACK_TEMPLATE, Config
from data.corpus.rendering import Rendering
from data.errors import UserError
from data.locks import lost_folder
from data.reading.in_memory import rows_of
from data.storage import remove_scratch, user_path, write_text
from pipeline.algorithms.base import make_algorithm
from pipeline.config.conversion import config_from_values
from pipeline.config.stage_configs import Stage
from pipeline.process.console import say
from pipeline.runs.folders import hold_folder, new_folder, remove_folder
from pipeline.runs.metric_names import require_possible_metric
from pipeline.runs.migrate import has_first_defaults, with_first_defaults
from pipeline.runs.stored import (
    STAGES,
    STAGES_VERSION,
    StoredRun,
    preview_in,
    read_config,
    read_summary,
    stage_folders,
    stage_names,
)
from pipeline.saving.best import require_evaluations
from pipeline.setup.auto_settings import choose_for_model, choose_held_out
from pipeline.setup.data import corpora
from pipeline.setup.named_runs import with_models_of_runs
from trainers.distributed.ranks import Ranks
from trainers.models.builder import compute_precision
from trainers.models.vocabulary import load_vocabulary
from trainers.rewards.rewards import Rewards
from trainers.runtime.plugins import import_function
from trainers.training.optimizer import require_optimizer

log = logging.getLogger("preftune")

_OF_A_PLAIN_RUN = ("summary.json", "metrics.jsonl", "checkpoints")


@dataclass
class StagedRun:
    root: Path
    stages: Sequence[Stage]
    ranks: Ranks
    earlier: list[str]  # the stages that an earlier command has started here

    def check_ahead(self) -> None:
        """Check the losses, the rewards and the data of the stages that are still to train. It loads no weights."""
        waiting = self.ranks.on_main(lambda: [s.name for s in self.stages if not _is_finished(self.root / s.name)])
        for stage in self.stages:
            with _blamed(stage):
                require_possible_metric(stage.config)
        # A stage checks itself before it trains, and an older run's stages were checked as it began.
        if len(waiting) < 2 or self._has_first_defaults:
            return
        say(f"Checking the stages {', '.join(waiting)}.")
        checked: dict[str, Config] = {}
        for stage in (stage for stage in self.stages if stage.name in waiting):
            config = stage.under(self.root)
            if source := checked.get(stage.source or ""):  # its tokenizer stands in for that of the model to come
                config.model.path, config.model.revision = source.model.path, source.model.revision
                config.data.template = config.data.template or source.data.template
            with _blamed(stage), _only_advice():
                checked[stage.name] = _check(config, [(self.root / name).resolve() for name in checked], self.ranks)

    @contextmanager
    def config_of(self, stage: Stage) -> Iterator[Config]:
        """The config to run a stage with, once those before it have run. An error in the block names the stage."""
        with _blamed(stage):
            if stage.config.task == "train":
                config = stage.under(self.ranks.on_main(lambda: self._root_of(stage)))
                if self._has_first_defaults and not self.ranks.on_main(lambda: _binds(self.root / stage.name)):
                    config = replace(config_from_values(with_first_defaults(config)), overridden=config.overridden)
                yield config
            else:  # nothing has trained, so the first model stands in
                template = stage.config.data.template or self.ranks.on_main(lambda: self._template_for(stage))
                yield replace(stage.config, data=replace(stage.config.data, template=template))

    @cached_property
    def _has_first_defaults(self) -> bool:
        first = self.root / self.stages[0].name
        return self.ranks.on_main(lambda: _binds(first) and has_first_defaults(read_summary(first)))

    def _template_for(self, stage: Stage) -> str | None:
        """The chat template that the stage before this one gives the model, if any."""
        return StoredRun.read(self.root / stage.source).template if stage.source else None

    def _root_of(self, stage: Stage) -> Path:
        """The root as the stage first spelled it. If it has moved since, the paths in config.yaml follow it."""
        path = self.root / stage.name / "config.yaml"
        if stage.name in self.earlier:
            with suppress(UserError):  # the run itself judges a damaged config
                stored = read_config(path)
                was = _root_in(stored, stage) or self.root
                if was.resolve() == self.root.resolve():
                    return was
                moved = replace(stage, config=stored).under(self.root)
                write_text(path, yaml.safe_dump(asdict(moved), sort_keys=False))
        return self.root


@contextmanager
def open_stages(stages: Sequence[Stage], folder: Path | None, ranks: Ranks) -> Iterator[StagedRun]:
    """Hold the root for these stages, and list them in it. If none of them begins, it is left as it was."""
    names, config = [stage.name for stage in stages], stages[0].config
    root = ranks.on_main(lambda: folder or new_folder("stages" if config.task == "train" else config.task))
    with ExitStack() as held:
        ranks.on_main(lambda: hold_folder(root, held))
        listed, earlier = ranks.on_main(lambda: (stage_names(root), _started(root, names)))
        held.enter_context(rows_of(root / name for name in names))
        try:
            ranks.on_main(lambda: remove_scratch(root))
            ranks.on_main(lambda: _list(root, names))
            yield StagedRun(root, stages, ranks, earlier)
        except BaseException as error:
            if lost_folder(root):
                raise
            started = [path.name for path in stage_folders(root)] if ranks.main else []
            if ranks.main and folder is None and not started:
                remove_folder(root)  # made here a moment ago
            elif ranks.main and isinstance(error, UserError) and set(started) <= set(listed):
                _list(root, listed)
            said = "".join([str(error), *getattr(error, "__notes__", [])])
            if folder is None and started and "To go on, repeat" not in said:
                error.add_note(f"To go on, repeat the command with {shlex.quote(f'run_dir={root}')}")
            raise


def _list(root: Path, names: list[str]) -> None:
    if not names:
        (root / STAGES).unlink(missing_ok=True)
    elif names != stage_names(root):
        write_text(root / STAGES, json.dumps({"format_version": STAGES_VERSION, "stages": names}) + "\n")


def _started(root: Path, names: list[str]) -> list[str]:
    """The stages that have started in a root. It is refused unless these names begin with them."""
    if found := [name for name in _OF_A_PLAIN_RUN if (root / name).exists()]:
        raise UserError(f"{root} holds the {found[0]} of a run without stages. Choose another run_dir.")
    listed = stage_names(root)
    started = [folder.name for folder in stage_folders(root) if not preview_in(folder)]
    for name in started:
        so_far = listed[: listed.index(name) + 1]
        if names[: len(so_far)] != so_far:
            raise UserError(
                f"{root} holds a run with stages=[{','.join(listed)}], not [{','.join(names)}]. Stages can only be "
                f"added at the end. Restore them, move {root / name} away, or choose another run_dir."
            )
    return started


def _is_finished(folder: Path) -> bool:
    with suppress(UserError):
        return read_summary(folder).status == "finished" and not preview_in(folder)
    return False


def _binds(folder: Path) -> bool:
    """Whether a stage has saved work, and so has settings of its own."""
    return _is_finished(folder) or ((folder / "summary.json").exists() and any(folder.glob("checkpoints/step-*")))


def _root_in(stored: Config, stage: Stage) -> Path | None:
    """The root under which a stored config names the models that this stage takes."""
    root = None
    for path, taken in ((stored.model.path, stage.start), (stored.reward.path, stage.reward)):
        if taken:
            parts, count = Path(path or "").parts, len(Path(taken).parts)
            if Path(*parts[-count:]) != Path(taken):
                return None
            root = Path(*parts[:-count])
    return root


def _check(config: Config, unwritten: Sequence[Path], ranks: Ranks) -> Config:
    """Make the checks with which a stage begins, of all but what lies in the `unwritten` folders of earlier stages.

    Returns the config, with any template that its data give the tokenizer.
    """

    def is_to_come(path: str | None) -> bool:
        return any(map(user_path(path or "").resolve().is_relative_to, unwritten))

    make_algorithm(config)  # while it still names its reference
    for name in config.callbacks or []:
        import_function(name, "callbacks")
    require_optimizer(config.train, ranks.device)
    if is_to_come(config.model.reference):
        config.model.reference = None
    config.reward.terms = {name: term for name, term in config.reward.terms.items() if not is_to_come(term.path)}
    config = with_models_of_runs(config)
    choose_for_model(config)
    vocabulary = load_vocabulary(config)
    rendering = Rendering(vocabulary.tokenizer, config.data, vocabulary.stops, date.today())
    precision, trust = compute_precision(config, ranks.device), config.model.trust_remote_code
    rewards = Rewards(config.reward, rendering, ranks.device, precision, trust, config.cache_folder)
    for judge in rewards.judges.values():
        ranks.on_main(judge.check)
    if any(is_to_come(path) for source in config.data.sources.values() for path in (source.path, source.eval_path)):
        return config
    had_template = bool(vocabulary.tokenizer.chat_template)
    algorithm = make_algorithm(config)
    choose_held_out(config, algorithm.request.view)
    train, held_out = corpora(config, rendering, algorithm.request, training=True)
    require_evaluations(config, len(held_out))
    algorithm.check_size(len(train))
    if vocabulary.tokenizer.chat_template and not had_template:
        config.data.template = config.data.template or FALLBACK_TEMPLATE
    return config


@contextmanager
def _blamed(stage: Stage) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        error.add_note(f"This is in the stage {stage.name}. +stage.{stage.name}.KEY=VALUE sets a key for it alone.")
        raise


@contextmanager
def _only_advice() -> Iterator[None]:
    """Hold back the warnings that a stage will give as it runs, but for the advice that spares a trial its wait."""

    def is_advice(record: logging.LogRecord) -> bool:
        return record.module == "trials"

    log.addFilter(is_advice)
    try:
        yield
    finally:
        log.removeFilter(is_advice)
