"""One job for a Python caller: it returns the run's folder or raises an exception, and never exits the process."""

import signal
import traceback
from collections.abc import Sequence
from pathlib import Path

from omegaconf.errors import OmegaConfBaseException

from data.errors import UserError
from data.storage import user_path
from pipeline.calling.isolation import isolated_job, isolated_libraries
from pipeline.calling.keywords import CallArguments, Keywords
from pipeline.config.conversion import explain
from pipeline.process import launch
from pipeline.runs.stored import enclosing_run
from trainers.runtime.plugins import functions_given


def call(task: str | None, overrides: Sequence[object], keywords: Keywords) -> Path:
    """Do the job, and return its folder. `task` is None where the overrides may choose it."""
    with isolated_job():
        try:
            with launch.interrupt_on_signals():
                return _perform(CallArguments(task, overrides, keywords))
        except BaseException as error:
            launch.tell_other_ranks(error)
            stopped_by = error.signal_number if isinstance(error, launch.Interrupted) else None
            failure = _caller_exception(error)
    if stopped_by not in (None, signal.SIGINT):
        signal.raise_signal(stopped_by)  # the run is saved, so the caller's own handler now gets the signal
    raise failure


def _perform(arguments: CallArguments) -> Path:
    from pipeline.job import perform  # its import writes to Hydra's store, which must not be the caller's

    command = arguments.command()
    try:
        raw = command.compose(sweep="For a sweep, loop.")
        task, named = raw.task, raw.checkpoint or raw.run_dir
    except OmegaConfBaseException as error:
        raise explain(error) from None
    if task == "chat":
        raise UserError("task=chat talks in a terminal. Run there: preftune task=chat model.path=RUN")
    if task == "compare" and not arguments.compares:
        raise UserError("task=compare gives no run. Call preftune.compare(RUN, RUN).")
    existing = _target_run(named, task) if task in ("export", "report") and named else None
    with isolated_libraries(), functions_given(arguments.functions):
        folder = perform(raw, command).folder or existing
    assert folder
    return folder


def _target_run(path: str, task: str) -> Path:
    """The run that a task works on, which is what the call returns."""
    if folder := enclosing_run(user_path(path).resolve()):
        return folder
    raise UserError(
        f"{path} is not in a run's folder. Check the path. A sweep or a model outside a run needs the command: "
        f"preftune task={task} ..."
    )


def _caller_exception(error: BaseException) -> BaseException:
    """The exception to raise. Where the command would print no traceback, the exception has none of preftune's frames.

    A notebook keeps the last exception, and with it all that its frames hold, such as a model.
    """
    cause = launch.cause_of(error)
    if cause is None and not isinstance(error, KeyboardInterrupt | SystemExit):
        return error
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    if isinstance(error, launch.Interrupted):
        return KeyboardInterrupt(cause)
    if isinstance(error, UserError | KeyboardInterrupt):
        return error.with_traceback(None)
    failure = UserError(cause.removeprefix("Error: ") if cause else f"The run was ended by {error!r}.")
    failure.__cause__ = error
    return failure
