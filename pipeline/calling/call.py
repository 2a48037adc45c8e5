"""One job for a Python caller: it ends in the run's folder or in an exception, never in an exit."""

import signal
import traceback
from collections.abc import Sequence
from pathlib import Path

from omegaconf.errors import OmegaConfBaseException

from data.errors import UserError
from data.storage import user_path
from pipeline.calling.guest import as_guest, libraries_set_aside
from pipeline.calling.keywords import Keywords, Request
from pipeline.config.conversion import explain
from pipeline.process import launch
from pipeline.runs.stored import run_around
from trainers.runtime.plugins import functions_given


def call(task: str | None, overrides: Sequence[object], keywords: Keywords) -> Path:
    """Do the job, and return its folder. `task` is None where the overrides may choose it."""
    with as_guest():
        try:
            with launch.interrupt_on_signals():
                return _perform(Request(task, overrides, keywords))
        except BaseException as error:
            launch.tell_other_ranks(error)
            stopped_by = error.signal_number if isinstance(error, launch.Interrupted) else None
            failure = _for_the_caller(error)
    if stopped_by not in (None, signal.SIGINT):
        signal.raise_signal(stopped_by)  # the run is saved, and the process now answers it in its own way
    raise failure


def _perform(request: Request) -> Path:
    from pipeline.job import perform  # its import writes to Hydra's store, which must not be the caller's

    command = request.command()
    try:
        raw = command.compose(sweep="For a sweep, loop.")
        task, named = raw.task, raw.checkpoint or raw.run_dir
    except OmegaConfBaseException as error:
        raise explain(error) from None
    if task == "chat":
        raise UserError("task=chat talks in a terminal. Run there: preftune task=chat model.path=RUN")
    existing = _run_worked_on(named, task) if task in ("export", "report") and named else None
    with libraries_set_aside(), functions_given(request.functions):
        folder = perform(raw, command).folder or existing
    assert folder
    return folder


def _run_worked_on(path: str, task: str) -> Path:
    """The run that a task works on, which is what the call returns."""
    if folder := run_around(user_path(path).resolve()):
        return folder
    raise UserError(
        f"{path} is not in a run's folder. Check the path. A sweep or a model that lies elsewhere takes the command: "
        f"preftune task={task} ..."
    )


def _for_the_caller(error: BaseException) -> BaseException:
    """The exception to raise. Where the command would print no traceback, it has none of our frames.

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
