"""One Hydra job: from its raw config to the metric that it returns, or to a clear error."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from conf.schema import Config
from data.errors import UserError
from data.locks import FolderLost
from data.storage import user_path
from pipeline import sweeps
from pipeline.composing import config_or_stages
from pipeline.config.arguments import for_hydra
from pipeline.config.command import Command
from pipeline.config.conversion import schema_tree
from pipeline.config.hydra_errors import hydra_errors_as_user_errors
from pipeline.config.settings import differences
from pipeline.config.stage_configs import Stage
from pipeline.process import launch
from pipeline.process.console import activity, allow_any_text, is_main_rank, messages_to_stderr, route_warnings, say
from pipeline.reporting.report import try_write_report, write_report
from pipeline.reporting.results import result_metric, show_summary
from pipeline.runs.stored import StoredRun, stage_names
from pipeline.setup.named_runs import resolve_run_paths
from pipeline.tasks.comparison import compare
from trainers.runtime.memory import (
    expand_gpu_segments,
    free_memory,
    freeze_imports,
    is_low_memory,
    keep_freed_memory,
    prepare_process,
    return_freed_memory,
)

if TYPE_CHECKING:
    from pipeline.runs.run import Run
    from trainers.distributed.ranks import Ranks

ConfigStore.instance().store(name="schema", node=schema_tree())
OmegaConf.register_new_resolver("sweep_root", sweeps.choose_root, use_cache=True, replace=True)


@contextmanager
def as_command() -> Iterator[None]:
    """Rewrite the command's arguments for Hydra, which runs in the block. A mistake in them ends the process."""
    allow_any_text()
    try:
        with hydra_errors_as_user_errors():
            sys.argv[1:] = for_hydra(sys.argv[1:])
            yield
    except UserError as error:
        launch.report(error)
        sys.exit(1)


def run_job(raw: DictConfig) -> float | None:
    """Run one job and return its metric. An error ends the process, unless a plain sweep can run its next job."""
    allow_any_text()
    route_warnings()
    prepare_process()
    try:
        with launch.interrupt_on_signals():
            return perform(raw, Command.running()).metric
    except (Exception, launch.Interrupted) as error:
        if (
            isinstance(error, launch.Interrupted | FolderLost)
            or launch.is_distributed()
            or not sweeps.is_sequential_sweep()
        ):
            launch.leave(error)
        launch.report(error)
        sweeps.note_failure()
        return None


@dataclass
class Outcome:
    folder: Path | None = None  # of the run, if the task has one
    metric: float | None = None  # for a sweeper


def perform(raw: DictConfig, command: Command) -> Outcome:
    """Perform the task of a config that `command` composed. The command line and the Python API both call this."""
    config = config_or_stages(raw, command)
    if isinstance(config, Config) and config.task == "chat":
        return _chat(config)
    with activity("Working"):
        if not isinstance(config, Config):
            return _run_stages(config)
        if config.task == "compare":
            return Outcome(compare(config) if is_main_rank() else None)
        if config.task != "report":
            return _run(config)
        if is_main_rank():
            write_report(user_path(str(config.run_dir)))
    return Outcome()


def _chat(config: Config) -> Outcome:
    launch.apply_launch_settings(config)
    with messages_to_stderr(), activity("Loading libraries"):
        from pipeline.tasks.chat import chat

    with _joined([config]) as ranks:
        _prepare_device(config, ranks)
        chat(config, ranks)
    return Outcome()


def _run(config: Config) -> Outcome:
    launch.apply_launch_settings(config)
    with activity("Loading libraries"):  # only now, so that --help and a mistake in the config do not wait for torch
        from pipeline.tasks.export import export

    with _joined([config]) as ranks:
        if config.task == "export":
            _prepare_device(config, ranks)
            export(config, ranks)
            return Outcome()
        folder = _job_folder(config)
        if folder and (names := ranks.on_main(partial(stage_names, folder))):
            raise UserError(
                f"{folder} holds a run with stages=[{','.join(names)}]. "
                "Set them to resume it, or choose another run_dir."
            )
        folder = _run_in(config, folder, ranks, sweeps.sweep_root())
        return Outcome(folder, _metric(config, folder, ranks))


def _run_stages(stages: list[Stage]) -> Outcome:
    from pipeline.staged_run import open_stages

    for stage in stages:
        launch.apply_launch_settings(stage.config)
    configs, last = [stage.config for stage in stages], stages[-1]
    with _joined(configs) as ranks, open_stages(stages, _job_folder(last.config), ranks) as staged:
        root, trains = staged.root, last.config.task == "train" or last.generates
        if trains:
            staged.check_all()
        for number, stage in enumerate(stages, 1):
            say(f"\nStage {number} of {len(stages)}: {stage.name}, in {root / stage.name}", "bold")
            with staged.config_of(stage) as config:
                _run_in(config, root / stage.name, ranks, sweeps.sweep_root() or root, with_report=False)
        if trains and ranks.main and _lacks_report(root, root / last.name):
            try_write_report(root)
        return Outcome(root, _metric(last.config, root / last.name, ranks))


@contextmanager
def _joined(configs: list[Config]) -> Iterator["Ranks"]:
    """Join the other ranks for a job. If a node is lost before the block ends, the process ends."""
    from trainers.distributed.failures import requiring_heartbeats
    from trainers.distributed.ranks import join_ranks

    ranks = join_ranks()
    with requiring_heartbeats():
        _require_same_settings(configs, ranks)
        if any(config.parallel == "hsdp" for config in configs):
            ranks.per_node()  # it refuses unequal nodes
        yield ranks
        ranks.gather(None)  # a node that left early would seem lost


def _require_same_settings(configs: list[Config], ranks: "Ranks") -> None:
    first, *others = ranks.gather([replace(config, cache_dir="") for config in configs])
    pairs = [pair for other in others for pair in zip(first, other, strict=False)]
    mismatches = ["their stages" for other in others if len(other) != len(first)]
    if mismatches := mismatches + [change for pair in pairs for change in differences(*pair, all_keys=True)]:
        raise UserError(
            f"The ranks were given different settings: {mismatches[0]}. Give every machine the same command. "
            "A sweeper that samples its values needs one seed, as in hydra.sweeper.sampler.seed=0."
        )


def _prepare_device(config: Config, ranks: "Ranks") -> None:
    import torch

    from trainers.kernels.attention import prefer_flash_attention

    freeze_imports()
    free_memory()  # of the previous job or stage
    if ranks.device.type == "cpu" and is_low_memory(config):
        return_freed_memory()
    elif ranks.device.type == "cpu":
        keep_freed_memory()
    elif ranks.device.type == "cuda":
        prefer_flash_attention()
        torch.cuda.init()
        expand_gpu_segments()
        torch.cuda.reset_peak_memory_stats()


def _job_folder(config: Config) -> Path | None:
    if root := sweeps.sweep_root():
        say(f"\nJob {sweeps.describe_job()}", "bold")
        if stage_names(root):
            raise UserError(f"{root} holds a run with stages, and no sweep. Choose another run_dir.")
    return sweeps.job_folder(config)


def _run_in(
    config: Config, folder: Path | None, ranks: "Ranks", root: Path | None, *, with_report: bool = True
) -> Path:
    """Perform a task in its run folder, unless it is finished already, and return that folder.

    `root` is the folder of the sweep or the staged run that this run is part of. The user names it to resume.
    """
    from pipeline.runs.run import AlreadyFinished, open_run

    _prepare_device(config, ranks)
    with_report = with_report and config.task not in ("inspect", "plan")
    with ExitStack() as held:
        try:
            with open_run(resolve_run_paths(sweeps.as_job(config)), folder, ranks, root, held) as run:
                run_task(run)
        except AlreadyFinished:
            say(f"The run in {run.folder} is finished, and is left as it is.")
        else:
            ranks.on_main(lambda: show_summary(StoredRun.read(run.folder)))
        if with_report and ranks.main and (run.started or _lacks_report(run.folder, run.folder)):
            try_write_report(run.folder)
    return run.folder


def run_task(run: "Run") -> None:
    """Perform one of the tasks that have a run folder."""
    from pipeline.algorithms.base import make_algorithm
    from pipeline.fit import fit
    from pipeline.setup.auto_settings import choose_for_model
    from pipeline.tasks import evaluation, generation, inspection, planning, scoring
    from trainers.training.optimizer import require_optimizer

    if run.config.task == "eval":
        evaluation.inherit_run_settings(run)
    choose_for_model(run)
    if run.config.task == "train":
        require_optimizer(run.config.train, run.ranks.device)
        fit(run, make_algorithm(run.config))
    else:
        tasks = {"eval": evaluation.evaluate, "inspect": inspection.inspect, "plan": planning.plan}
        (tasks | {"generate": generation.generate, "score": scoring.score})[run.config.task](run)


def _lacks_report(folder: Path, last_run: Path) -> bool:
    """Whether a folder has no report, or one from before its last run ended."""
    report = folder / "report.html"
    return not report.exists() or report.stat().st_mtime < (last_run / "summary.json").stat().st_mtime


def _metric(config: Config, folder: Path, ranks: "Ranks") -> float | None:
    value = ranks.on_main(lambda: result_metric(StoredRun.read(folder), config.metric, sweeps.searched_keys()))
    if value is None and sweeps.is_optimizing():
        raise UserError(f"The run in {folder} has no loss or reward for the sweeper. Choose one with metric=NAME.")
    return value
