"""Hydra's multirun: the sweep's root folder, each job's folder, a sweeper's direction, and the final table."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from conf.schema import Config
from data.errors import UserError
from data.storage import user_path
from pipeline.composing import config_or_stages
from pipeline.config.command import Command
from pipeline.config.hydra_errors import as_user_error
from pipeline.config.keys import split_stage
from pipeline.config.overrides import key_of
from pipeline.config.settings import keys_that_may_change
from pipeline.process.console import is_main_rank, say
from pipeline.process.launch import is_distributed, report
from pipeline.reporting.comparison import keys_with_changed_models, sorted_jobs, sweep_table
from pipeline.reporting.report import try_write_report
from pipeline.runs.folders import job_path, new_folder
from pipeline.runs.metric_names import ranking_metrics, required_sign
from pipeline.runs.stored import StoredRun, as_jobs, job_folders

_UNSWEPT_ENV = "PREFTUNE_UNSWEPT_KEYS"  # an environment variable, so that submitted jobs inherit it
_SEARCHED_ENV = "PREFTUNE_SEARCHED_KEYS"  # the keys that an optimizing sweeper varies
_MAX_REQUEUES = 20  # after time limits, for a job that submitit runs on Slurm
_failed_jobs: list[str] = []  # of this process's sweep


def choose_root(run_dir: object) -> str:
    """The sweep's root folder: `run_dir`, or else a new one. Hydra resolves this once for a sweep, on every rank."""
    if run_dir is not None:
        return str(user_path(str(run_dir)))
    if not is_distributed():  # a login node that submits jobs needs no torch
        return str(new_folder("sweep"))
    from trainers.distributed.ranks import join_ranks

    return join_ranks().on_main(lambda: str(new_folder("sweep")))


def sweep_root() -> Path | None:
    """The root folder of the sweep that is running, or None outside a sweep."""
    if HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN:
        # Hydra stores the path as it is, so an ordinary read would interpolate any `${` in it.
        return Path(_unresolved(HydraConfig.get().runtime)["output_dir"])
    return None


def job_folder(config: Config) -> Path | None:
    """The folder that this job writes to, or None if it needs a new one."""
    if root := sweep_root():
        # A key that cannot alter results is in the folder name only if it is swept, so a rerun may change it.
        may_change, unswept = keys_that_may_change(config), os.environ.get(_UNSWEPT_ENV, "").split()
        unnamed = {key for key in unswept if split_stage(key)[1] in may_change} | {"run_dir"}
        overrides = [item for item in HydraConfig.get().overrides.task if key_of(item) not in unnamed]
        overrides = [item.lstrip("+") if split_stage(key_of(item))[0] else item for item in overrides]
        return job_path(root, overrides, [item for item in overrides if key_of(item) not in unswept])
    return user_path(config.run_dir) if config.run_dir else None


def searched_keys() -> list[str]:
    """The keys that the running sweeper varies. They decide which metric can compare its jobs."""
    return os.environ.get(_SEARCHED_ENV, "").split() if is_optimizing() else []


def as_job(config: Config) -> Config:
    """The config with the defaults for a sweep's job, if a sweep is running."""
    if sweep_root() is None:
        return config
    if "train.final_state" in config.auto:
        train = replace(config.train, final_state=False)
        config = replace(config, train=train, auto=config.auto - {"train.final_state"})
    direction = _given_direction(HydraConfig.get())
    if direction and config.metric_best == "auto" and not config.train.keeps_best:  # the table must rank alike
        config = replace(config, metric_best="highest" if direction == "maximize" else "lowest")
    return config


def is_optimizing() -> bool:
    """Whether an optimizing sweeper is running, which needs each job's metric."""
    return sweep_root() is not None and "direction" in HydraConfig.get().sweeper


def _given_direction(hydra: Any) -> str | None:
    """The sweeper's direction, if it has one and the user has set it. The plugin's own default is to minimize."""
    direction, overridden = hydra.sweeper.get("direction"), map(key_of, _unresolved(hydra.overrides.hydra))
    name = str(getattr(direction, "name", direction))
    return name if direction and (name != "minimize" or "hydra.sweeper.direction" in overridden) else None


def _unresolved(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=False)


def _set_direction(hydra: DictConfig) -> None:
    """Tell the sweeper whether to maximize or to minimize the jobs' metric. The first job's config stands for all."""
    loader = GlobalHydra.instance().config_loader()
    params = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
    overrides = OverridesParser.create(loader).parse_overrides([*params, *_unresolved(hydra.overrides.task)])
    searched = [item.key_or_group for item in overrides if item.is_sweep_override()]
    os.environ[_SEARCHED_ENV] = " ".join(searched)
    command = Command(tuple(map(_first_choice, overrides)), loader, hydra.job.config_name)
    found = config_or_stages(command.compose(), command)
    config = found if isinstance(found, Config) else found[-1].config
    name = ranking_metrics(config, searched)[0]
    if not (direction := _given_direction(hydra)):
        hydra.sweeper.direction = direction = "maximize" if required_sign(config, name) > 0 else "minimize"
    say(f"The sweeper will {direction} {name}.")


def _first_choice(override: Override) -> str:
    if not override.is_sweep_override():
        return str(override.input_line)
    sweep: Any = override.value()
    if override.is_interval_sweep():  # the interval's ends may be invalid values
        first = sweep.start if isinstance(sweep.start, int) else (sweep.start + sweep.end) / 2
    else:
        first = next(override.sweep_string_iterator())
    return f"{override.get_key_element()}={first}"


def is_sequential_sweep() -> bool:
    """Whether jobs run one after another in this process, so that the sweep can continue after a failure."""
    if sweep_root() is None:
        return False
    choices = HydraConfig.get().runtime.choices
    return choices["hydra/launcher"] == choices["hydra/sweeper"] == "basic"


def describe_job() -> str:
    return " ".join(HydraConfig.get().overrides.task)


def note_failure() -> None:
    _failed_jobs.append(describe_job())


class SweepTable(Callback):
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        _failed_jobs.clear()
        overrides = OverridesParser.create().parse_overrides(_unresolved(config.hydra.overrides.task))
        os.environ[_UNSWEPT_ENV] = " ".join(item.key_or_group for item in overrides if not item.is_sweep_override())
        launcher = config.hydra.launcher
        # The plugin's own default of 0 would end a job at its first time limit.
        if launcher.get("max_num_timeout") == 0 and "max_num_timeout" not in str(config.hydra.overrides.hydra):
            launcher.max_num_timeout = _MAX_REQUEUES
        if "direction" in config.hydra.sweeper:
            try:
                _set_direction(config.hydra)
            except Exception as error:  # Hydra would turn the error into a warning, and continue
                report(as_user_error(error))
                sys.exit(1)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        """Show the table, and exit with 1 unless all is well. Hydra would turn an exception into a warning."""
        try:
            is_complete = not is_main_rank() or _summarize(Path(config.hydra.sweep.dir))
        except Exception as error:
            report(error)
            is_complete = False
        if _failed_jobs:
            say(f"Failed, with the causes above: {'; '.join(_failed_jobs)}", "red")
        if _failed_jobs or not is_complete:
            sys.exit(1)


def _summarize(root: Path) -> bool:
    """Show the table of the jobs that can be read, and write the report. False if a job is missing or models differ."""
    runs, folders = [], job_folders(root)
    for folder in folders:
        try:
            runs.append(StoredRun.read(folder))
        except UserError as error:
            report(error)
    runs = as_jobs(root, runs)
    if runs:
        sweep_table(f"Jobs in {root}", sorted_jobs(runs)).show()
    mixed = keys_with_changed_models(runs)
    for key in mixed:
        report(UserError(f"The model at {key} changed between the jobs in {root}. Choose another run_dir."))
    if runs and len(runs) == len(folders):
        try_write_report(root)
    return len(runs) == len(folders) and not mixed
