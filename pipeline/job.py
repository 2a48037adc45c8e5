"""One Hydra job: from its raw config to the metric that it returns, or to a clear error."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from conf.schema import Config
from data.errors import UserError
from pipeline import sweeps
from pipeline.config.arguments import for_hydra
from pipeline.config.command import Command
from pipeline.config.continuing import with_earlier_settings
from pipeline.config.conversion import to_config
from pipeline.config.settings import differences
from pipeline.process import launch
from pipeline.process.console import allow_any_text, copied_to, is_first_rank, route_warnings, say
from pipeline.reporting.report import add_report, write_report
from pipeline.reporting.results import chosen_metric, show_summary
from pipeline.runs.log_file import LogFile
from pipeline.runs.stored import StoredRun
from pipeline.stages.named_runs import with_models_of_runs
from trainers.runtime.memory import free_memory, is_lean, keep_freed_memory, prepare_process, return_freed_memory

ConfigStore.instance().store(name="schema", node=Config)
OmegaConf.register_new_resolver("sweep_root", sweeps.choose_root, use_cache=True, replace=True)


def prepare_arguments() -> None:
    """Make the command's arguments fit for Hydra, or end the process with what is wrong in them."""
    allow_any_text()
    try:
        sys.argv[1:] = for_hydra(sys.argv[1:])
    except UserError as error:
        launch.report(error)
        sys.exit(1)


def run_job(raw: DictConfig) -> float | None:
    """Run one job and return its metric. An error ends the process, unless a plain sweep can go on to its next job."""
    allow_any_text()
    route_warnings()
    prepare_process()
    try:
        with launch.signals_interrupt():
            return perform(raw, Command.running()).metric
    except (Exception, launch.Interrupted) as error:
        if isinstance(error, launch.Interrupted) or launch.is_one_of_many() or not sweeps.is_plain_sweep():
            launch.leave(error)
        launch.report(error)
        sweeps.note_failure()
        return None


@dataclass
class Outcome:
    folder: Path | None = None  # of the run, if the task has one
    metric: float | None = None  # for a sweeper


def perform(raw: DictConfig, command: Command) -> Outcome:
    """Do the task of a config that `command` composed. The command line and `preftune.py` both end here."""
    config = to_config(with_earlier_settings(raw, command))
    if config.task == "report":
        if is_first_rank():
            write_report(Path(str(config.run_dir)).expanduser())
        return Outcome()
    launch.apply_launch_settings(config)
    return _run(config)


def _run(config: Config) -> Outcome:
    # Imported here, so that --help and a mistake in the config do not wait for torch.
    import torch

    from pipeline.runs.run import AlreadyFinished, open_run
    from pipeline.tasks.chat import chat
    from pipeline.tasks.dispatch import run_task
    from pipeline.tasks.export import export
    from trainers.kernels.attention import prefer_flash_attention
    from trainers.runtime.ranks import join_ranks

    free_memory()  # what the sweep's last job left
    ranks = join_ranks()
    if ranks.device.type == "cpu" and is_lean(config):
        return_freed_memory()
    elif ranks.device.type == "cpu":
        keep_freed_memory()
    elif ranks.device.type == "cuda":
        prefer_flash_attention()
        torch.cuda.reset_peak_memory_stats()
    first, *others = ranks.gather(replace(config, cache_dir=""))
    if unlike := [change for other in others for change in differences(first, other, free_too=True)]:
        raise UserError(
            f"The ranks were given different settings: {unlike[0]}. Give every machine the same command. "
            "A sweeper that draws its values needs one seed, as in hydra.sweeper.sampler.seed=0."
        )
    if without_a_run := {"chat": chat, "export": export}.get(config.task):
        without_a_run(config, ranks)
        return Outcome()
    config = with_models_of_runs(config)
    if root := sweeps.sweep_root():
        say(f"\nJob {sweeps.describe_job()}", "bold")
    try:
        with open_run(config, sweeps.job_folder(config), ranks, root) as run:
            run_task(run)
        ranks.on_main(lambda: _conclude(run.folder))
    except AlreadyFinished:
        say(f"The run in {run.folder} is finished, and is left as it is.")
    return Outcome(run.folder, ranks.on_main(lambda: chosen_metric(StoredRun.read(run.folder), config.metric)))


def _conclude(folder: Path) -> None:
    """Show a finished run's summary, and write its report."""
    run = StoredRun.read(folder)
    with copied_to(LogFile(folder).begin().write):
        show_summary(run)
        if run.config.task not in ("inspect", "plan"):
            add_report(folder)
