"""The calls that start a job. They import the pipeline when first called, so `import preftune` is quick."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from preftune.results import Comparison, Run, load


class Table(Protocol):
    """A table that offers its rows to Arrow, as those of Polars and pyarrow do."""

    def __arrow_c_stream__(self) -> Any: ...


StrPath: TypeAlias = str | os.PathLike[str]
# A Dataset, a DatasetDict and a DataFrame are iterable too.
Data: TypeAlias = StrPath | Iterable[Any] | Table
Function: TypeAlias = Callable[..., Any]
Rewards: TypeAlias = Function | str | Sequence[Function | str] | Mapping[str, Function]
Functions: TypeAlias = Function | str | Sequence[Function | str]
Environment: TypeAlias = Function | str | Mapping[str, Function]


def train(
    *overrides: StrPath,
    data: Data | None = None,
    eval_data: Data | None = None,
    reward: Rewards | None = None,
    loss: Function | str | None = None,
    callbacks: Functions | None = None,
    tools: Functions | None = None,
    environment: Environment | None = None,
    agent: Function | str | None = None,
    teacher: StrPath | None = None,
    run_dir: StrPath | None = None,
) -> Run:
    """Train as the command does with these overrides, such as "mode=kto", and return the run.

    `data` and `eval_data` take a path, a hub id, a Dataset, a DataFrame or a list of dicts. `reward` takes a
    function or several, and `loss` one. Each of `callbacks` is called after every step, as `f(step, metrics, model)`.
    `tools` and `environment` are as TRL's `tools` and `environment_factory`. `agent(row, base_url)` runs an episode.
    `teacher` is the model of "mode=distill", or the address of its vLLM server.
    Repeating a call with its `run_dir` resumes from the last checkpoint, or returns the finished run.
    A mistake raises UserError, and an interrupt saves and raises KeyboardInterrupt.
    """
    return _call(None, **locals())


def inspect(
    *overrides: StrPath,
    data: Data | None = None,
    eval_data: Data | None = None,
    reward: Rewards | None = None,
    loss: Function | str | None = None,
    callbacks: Functions | None = None,
    tools: Functions | None = None,
    environment: Environment | None = None,
    agent: Function | str | None = None,
    teacher: StrPath | None = None,
    run_dir: StrPath | None = None,
) -> Run:
    """Show what `train` would make of the data with the same arguments. It loads no weights."""
    return _call("inspect", **locals())


def evaluate(
    *overrides: StrPath,
    data: Data | None = None,
    eval_data: Data | None = None,
    reward: Rewards | None = None,
    loss: Function | str | None = None,
    tools: Functions | None = None,
    environment: Environment | None = None,
    agent: Function | str | None = None,
    teacher: StrPath | None = None,
    run_dir: StrPath | None = None,
) -> Run:
    """Measure the model that "model.path=..." names. The metrics are in the run's `summary["eval"]`.

    All rows of `data` are evaluated, unless it has a held-out split, or `eval_data` or "data.eval_fraction=..." is
    given.
    """
    return _call("eval", **locals())


def generate(
    *overrides: StrPath,
    data: Data | None = None,
    reward: Rewards | None = None,
    tools: Functions | None = None,
    environment: Environment | None = None,
    agent: Function | str | None = None,
    run_dir: StrPath | None = None,
) -> Run:
    """Sample completions of every row from the model that "model.path=..." names, and score them if there is a reward.

    The run's `rows_path` is the file of results, which `train` takes as `data`.
    """
    return _call("generate", **locals())


def score(
    *overrides: StrPath, data: Data | None = None, reward: Rewards | None = None, run_dir: StrPath | None = None
) -> Run:
    """Score the rows' own completions. The run's `rows_path` is the file of the rows with their rewards."""
    return _call("score", **locals())


def compare(*runs: StrPath | Run, metric: str | None = None, run_dir: StrPath | None = None) -> Comparison:
    """Compare runs, or the jobs of a sweep, by `metric` or else by their main held-out metric."""
    from pipeline.calling.call import call
    from pipeline.calling.keywords import Keywords

    folders = [run.folder if isinstance(run, Run) else run for run in runs]
    return Comparison.read(
        call("compare", [f"metric={metric}"] if metric else [], Keywords(runs=folders, run_dir=run_dir))
    )


def _call(task: str | None, overrides: Sequence[StrPath], **keywords: Any) -> Run:
    from pipeline.calling.call import call
    from pipeline.calling.keywords import Keywords

    return load(call(task, overrides, Keywords(**keywords)))
