"""A run of several stages: its root folder, and the checks of all stages before the first one trains."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from conf.schema import Config
from data.errors import UserError
from data.image_store import images_of
from data.locks import lost_folder
from data.reading.in_memory import rows_of
from data.storage import remove_scratch, user_path, write_text
from pipeline.algorithms.base import make_algorithm
from pipeline.callbacks import Callbacks
from pipeline.config.keys import GENERATE
from pipeline.config.stage_configs import Stage
from pipeline.evaluation.benchmarks import BenchmarkEvaluator
from pipeline.process.console import say
from pipeline.rollouts.grader import Grader
from pipeline.runs.attempts import Attempt, has_saved_work
from pipeline.runs.folders import lock_folder, new_folder, remove_folder, resume_hint
from pipeline.runs.metric_names import require_possible_metric
from pipeline.runs.migrate import has_first_defaults, with_first_defaults
from pipeline.runs.run import Run
from pipeline.runs.stored import (
    SERVER_LOG,
    STAGES,
    STAGES_VERSION,
    StoredRun,
    stage_folders,
    stage_names,
    summary_or_blank,
)
from pipeline.saving.best import require_evaluations
from pipeline.setup.auto_settings import choose_for_model
from pipeline.setup.data import rendering_of
from pipeline.setup.named_runs import resolve_run_paths
from pipeline.tasks.generation import prepare_generation
from trainers.distributed.ranks import Ranks
from trainers.models.vocabulary import load_vocabulary
from trainers.training.checkpoints import Checkpoints
from trainers.training.optimizer import require_optimizer

log = logging.getLogger("preftune")

_DO_WORK = ("train", GENERATE)  # the tasks of stages whose results later stages use


@dataclass
class StagedRun:
    root: Path
    stages: Sequence[Stage]
    ranks: Ranks

    def check_all(self) -> None:
        """Check the losses, the rewards and the data of the stages that have yet to train. It loads no weights."""
        for stage in self.stages:
            with _naming_stage(stage):
                require_possible_metric(stage.config)
        pending = [stage for stage in self.stages if not self.ranks.on_main(partial(_is_done, self.root / stage.name))]
        # A stage checks itself before it trains, and an earlier release checked its run's stages at the start.
        if len(pending) < 2 or self._has_first_defaults:
            return
        checked: dict[str, Config] = {}
        for stage in pending:
            say(f"Checking the stage {stage.name}.")
            config = stage.under(self.root)
            if source := checked.get(stage.source or ""):  # its starting model has the tokenizer of its result
                config.model.path, config.model.revision = source.model.path, source.model.revision
                config.data.template = config.data.template or source.data.template
            with _naming_stage(stage), _only_trial_advice():
                checked[stage.name] = self._dry_run(stage, config, checked)

    def _dry_run(self, stage: Stage, config: Config, earlier: dict[str, Config]) -> Config:
        """Prepare a stage as `fit` would, except for the inputs that the `earlier` stages have yet to write.

        Returns the config, with any template that the stage's data give the tokenizer.
        """

        def writer_of(path: str | None) -> Config | None:
            place = user_path(path or "").resolve()
            return next((earlier[name] for name in earlier if place.is_relative_to((self.root / name).resolve())), None)

        if not stage.generates:
            make_algorithm(config)  # this checks the settings while they still name the reference
        Callbacks(config.callbacks or [], self.ranks)
        require_optimizer(config.train, self.ranks.device)
        if writer_of(config.model.reference):
            config.model.reference = None
        if writer := writer_of(config.teacher.path):  # its starting model has the teacher's tokenizer
            config.teacher.path, config.teacher.revision = writer.model.path, writer.model.revision
        config.reward.terms = {name: term for name, term in config.reward.terms.items() if not writer_of(term.path)}
        config.sampling.engine = "builtin"  # no server can have the stage's model yet
        config = resolve_run_paths(config)
        run = Run(Attempt(config), Checkpoints(self.root / stage.name / "checkpoints", self.ranks, keep=1))
        run.is_dry_run = True
        with run.on_exit:  # such as an agent's MCP server
            choose_for_model(run)
            if config.benchmarks:
                BenchmarkEvaluator(run)
            if any(writer_of(source.path) or writer_of(source.eval_path) for source in config.data.sources.values()):
                Grader(run, rendering_of(run, load_vocabulary(config)))  # the rewards can still be checked
                return config
            if stage.generates:
                prepare_generation(run)
                return config
            algorithm = make_algorithm(config)
            data = algorithm.prepare(run)
        require_evaluations(config, len(data.held_out))
        algorithm.check_size(len(data.train))
        config.data.template = StoredRun(run.folder, config, run.summary).template
        return config

    @contextmanager
    def config_of(self, stage: Stage) -> Iterator[Config]:
        """The config to run a stage with, once the earlier ones have run. An error in the block names the stage."""
        with _naming_stage(stage):
            if stage.config.task in _DO_WORK:
                is_unconfigured = self._has_first_defaults and not self._has_trained(stage)
                yield with_first_defaults(stage.under(self.root)) if is_unconfigured else stage.under(self.root)
            else:  # nothing has trained, so the first model is used, with the template that the last stage gave it
                template, source = stage.config.data.template, stage.source
                if source and not template:
                    template = self.ranks.on_main(lambda: StoredRun.read(self.root / source).template)
                yield replace(stage.config, data=replace(stage.config.data, template=template))

    @cached_property
    def _has_first_defaults(self) -> bool:
        first = self.stages[0]
        summary = self.ranks.on_main(lambda: summary_or_blank(self.root / first.name))
        return has_first_defaults(summary) and self._has_trained(first)

    def _has_trained(self, stage: Stage) -> bool:
        folder = self.root / stage.name
        return self.ranks.on_main(lambda: has_saved_work(folder) and summary_or_blank(folder).task == "train")


@contextmanager
def open_stages(stages: Sequence[Stage], folder: Path | None, ranks: Ranks) -> Iterator[StagedRun]:
    """Lock the root folder, and list the stages in it. If none of them starts, the root is left as it was."""
    names, config = [stage.name for stage in stages], stages[0].config
    root = ranks.on_main(lambda: folder or new_folder("stages" if config.task in _DO_WORK else config.task))
    with ExitStack() as held:
        ranks.on_main(lambda: lock_folder(root, held))
        listed = ranks.on_main(lambda: _compatible_stages(root, names))
        held.enter_context(rows_of(root / name for name in names))
        held.enter_context(images_of(config.cache_folder))
        try:
            ranks.on_main(lambda: remove_scratch(root))
            ranks.on_main(lambda: _write_stages(root, names))
            yield StagedRun(root, stages, ranks)
        except BaseException as error:
            if lost_folder(root) or not ranks.main:
                raise
            started = {path.name for path in stage_folders(root)}
            if folder is None and not started and not any(root.glob(f"*/{SERVER_LOG}")):
                remove_folder(root)  # this command has just made it
            elif isinstance(error, UserError) and started <= set(listed):
                _write_stages(root, listed)
            message = "".join([str(error), *getattr(error, "__notes__", [])])
            if folder is None and started and resume_hint(root) not in message:
                error.add_note(resume_hint(root))
            raise


def _is_done(folder: Path) -> bool:
    summary = summary_or_blank(folder)
    return summary.task in _DO_WORK and summary.is_finished


def _write_stages(root: Path, names: list[str]) -> None:
    if not names:
        (root / STAGES).unlink(missing_ok=True)
    elif names != stage_names(root):
        write_text(root / STAGES, json.dumps({"format_version": STAGES_VERSION, "stages": names}) + "\n")


def _compatible_stages(root: Path, names: list[str]) -> list[str]:
    """The stages that the root lists. It is refused unless `names` begins with those that have started to train."""
    if found := [name for name in ("summary.json", "metrics.jsonl", "checkpoints") if (root / name).exists()]:
        raise UserError(f"{root} holds the {found[0]} of a run without stages. Choose another run_dir.")
    listed = stage_names(root)
    for folder in stage_folders(root):
        count = listed.index(folder.name) + 1
        if summary_or_blank(folder).task in _DO_WORK and names[:count] != listed[:count]:
            raise UserError(
                f"{root} holds a run with stages=[{','.join(listed)}], not [{','.join(names)}]. Stages can only be "
                f"added at the end. Restore them, move {folder} away, or choose another run_dir."
            )
    return listed


@contextmanager
def _naming_stage(stage: Stage) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        error.add_note(f"This is in the stage {stage.name}. +stage.{stage.name}.KEY=VALUE sets a key for it alone.")
        raise


@contextmanager
def _only_trial_advice() -> Iterator[None]:
    """Hide the warnings that a stage will repeat when it runs. The advice for a quick trial cannot wait until then."""

    def is_advice(record: logging.LogRecord) -> bool:
        return record.module == "trials"

    log.addFilter(is_advice)
    try:
        yield
    finally:
        log.removeFilter(is_advice)
