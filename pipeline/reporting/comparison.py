"""Several runs side by side: the settings that differ, their metrics with intervals, and which is clearly the best."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict

from pipeline.config.overrides import is_within
from pipeline.config.settings import settings
from pipeline.process.console import cell_text
from pipeline.reporting.intervals import Z_95, accuracy_interval, margin_of
from pipeline.reporting.results import Columns, Table, best_columns, main_metrics, ranking_metric, results_of
from pipeline.runs.metric_names import best_sign
from pipeline.runs.stored import StoredRun

BEST_MARK = "best"
_PLACES = ("run_dir", "cache_dir")
_OF_A_LOSS = {
    *("mode.name", "mode.loss", "mode.processor", "mode.options", "mode.beta", "mode.gamma", "mode.tau", "mode.mix"),
    *("mode.label_smoothing", "mode.sft_weight", "mode.desirable_weight", "mode.undesirable_weight", "mode.balance"),
}
_OF_A_REFERENCE = {"model.reference", "model.reference_revision"}
_OF_A_DIVERGENCE = {f"teacher.{name}" for name in ("path", "revision", "quantization", "url", "top_tokens", "context")}
_OF_A_DIVERGENCE |= {"sampling.temperature", "mode.on_policy"}


def keys_with_changed_models(runs: Sequence[StoredRun]) -> list[str]:
    """The keys whose path held different models in two jobs.

    Both the files and the fingerprints must differ, since a fingerprint also depends on settings such as the precision.
    """
    seen = defaultdict(set)
    for run in runs:
        stamps, pins = run.summary.stamps or {}, run.summary.inputs
        for key, path, _ in settings(run.config):
            if key in stamps and key in pins:
                seen[key, path, run.config.model.revision].add((stamps[key], pins[key]))
    mixed = [key for (key, *_), found in seen.items() if all(len(set(part)) > 1 for part in zip(*found, strict=True))]
    return list(dict.fromkeys(mixed))


def swept_settings(runs: Sequence[StoredRun]) -> list[dict[str, str]]:
    """For each job, the settings that differ between jobs. A source that some jobs lack shows by its name alone."""
    values = [
        {"data": ", ".join(run.config.data.sources)} | {name: value for name, value, _ in settings(run.config)}
        for run in runs
    ]
    for key in keys_with_changed_models(runs):
        for run, job in zip(runs, values, strict=True):
            if key in run.summary.inputs:
                job[key] = f"{job[key]} (weights {run.summary.inputs[key][:6]})"
    names = dict.fromkeys(name for job in values for name in job)
    shared = [name for name in names if not name.startswith("data.sources.") or all(name in job for job in values)]
    swept = [name for name in shared if len({repr(job.get(name)) for job in values}) > 1 and name not in _PLACES]
    swept = [
        name for name in swept if name == (short := name.replace("data.sources.local.", "data.")) or short not in swept
    ]
    return [{name: str(job.get(name)) for name in swept} for job in values]


def sorted_jobs(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """The runs sorted by the settings that differ, numbers by their value."""

    def by_value(text: str) -> tuple[float, str]:
        try:
            return float(text), ""
        except ValueError:
            return 0.0, text

    jobs = zip(runs, swept_settings(runs), strict=True)
    return [run for run, _ in sorted(jobs, key=lambda job: list(map(by_value, job[1].values())))]


def sweep_table(title: str, runs: Sequence[StoredRun], labels: Sequence[str] = ()) -> Table:
    """A row for each run: the settings that differ between runs, its status and its main metrics."""
    swept, metrics = swept_settings(runs), [run.last_metrics for run in runs]
    finished = [run for run in runs if run.summary.is_finished]
    ranking = ranking_metric(finished, swept[0]) if len(finished) > 1 else None
    names = [run.config.metric or "" for run in runs] + [ranking or ""]
    names += [name for run in runs for name in main_metrics(run)] + ["eval/rewards/accuracies", "eval/kl"]
    names += [f"eval/{name}" for run in runs for name in run.summary.benchmarks or ()]
    columns: Columns = {"run": list(labels)} if labels else {}
    columns |= {key: [job[key] for job in swept] for key in (swept[0] if swept else ())}
    columns["status"] = [run.summary.status for run in runs]
    for name in (name for name in dict.fromkeys(names) if any(name in job for job in metrics)):
        columns[name] = [job.get(name) for job in metrics]
        intervals = [interval_of(run, name, job) for run, job in zip(runs, metrics, strict=True)]
        if any(intervals) and (labels or name == ranking):
            columns[f"{name} at 95%"] = [found and " to ".join(map(cell_text, found)) for found in intervals]
    if runs and all(run.summary.plan for run in runs):
        plans = [run.summary.plan or {} for run in runs]
        times = ("step_seconds", "run_seconds") if any(plan.get("step_seconds") for plan in plans) else ()
        columns |= {name: [plan.get(name) for plan in plans] for name in ("peak_gb", "fits", *times)}
    best, note = clear_winner(finished, ranking, swept[0]) if ranking else (None, "")
    marks: Columns = {"": [BEST_MARK * (run is best) for run in runs]} if best else {}
    return Table.of_columns(title, columns | best_columns(runs) | marks, note)


def interval_of(run: StoredRun, name: str, metrics: dict[str, float]) -> tuple[float, float] | None:
    """The 95% interval of one of these metrics of the run, if it has one."""
    if (value := metrics.get(name)) is None:
        return None
    if name.startswith("eval/") and (found := accuracy_interval(run.summary, name.removeprefix("eval/"), value)):
        return found
    if f"{name}_low" in metrics:
        return metrics[f"{name}_low"], metrics[f"{name}_high"]
    error = metrics.get(f"{name}_stderr", run.summary.loss_stderr if name == "eval/loss" else None)
    return None if error is None else (value - Z_95 * error, value + Z_95 * error)


def clear_winner(runs: Sequence[StoredRun], name: str, swept: Collection[str]) -> tuple[StoredRun | None, str]:
    """The run that leads each of the others by more than chance, if one does, and a sentence on the outcome."""
    results = [(run, metrics) for run in runs if name in (metrics := results_of(run))]
    signs = {best_sign(run.config, name) for run in runs}
    if len(results) < 2 or signs not in ({1}, {-1}):
        return None, ""
    if reason := _why_incomparable(runs, name, swept):
        return None, f"No run is marked as the best by {name}, since {reason}. task=eval can measure each alike."
    sign, word = (1, "highest") if signs == {1} else (-1, "lowest")
    (leader, top), *others = sorted(results, key=lambda result: -sign * result[1][name])

    def error(run: StoredRun, metrics: dict[str, float]) -> float | None:
        found = interval_of(run, name, metrics)
        return found and (found[1] - found[0]) / 2 / Z_95

    margins = [margin_of([error(leader, top), error(*other)]) for other in others]
    close = sum(abs(top[name] - own[name]) <= margin for (_, own), margin in zip(others, margins, strict=True))
    finding = f"the {word} {name}: {cell_text(top[name])}"
    if not close:
        return leader, f"The best run is {leader.folder}, clearly, with {finding}."
    why = "that metric has no interval" if error(leader, top) is None else f"{close} of the others may be as good"
    return None, f"{leader.folder} has {finding}. It is not clearly the best, as {why}."


def _why_incomparable(runs: Sequence[StoredRun], name: str, swept: Collection[str]) -> str | None:
    """A loss is per token, so it needs the same tokens. Any other held-out metric needs the same rows."""
    if not name.startswith("eval/") or name.removeprefix("eval/") in (runs[0].summary.benchmarks or {}):
        limits = {run.config.benchmark_limit for run in runs}
        return "the runs took different numbers of its questions" if len(limits) > 1 else None
    if name.startswith("eval/reward") and "/rewards/" not in name:
        terms = [{key: asdict(term) | {"url": None} for key, term in run.config.reward.terms.items()} for run in runs]
        if any(own != terms[0] for own in terms) and "stages" not in swept and not runs[0].config.stages:
            return "the runs have different rewards"
    config, is_loss = runs[0].config, name.endswith("/loss")
    is_divergence = "teacher" in name or (is_loss and config.mode.has_teacher)
    keys = {*(_OF_A_LOSS if is_loss else ()), *(_OF_A_DIVERGENCE if is_divergence else ())}
    if (is_loss and config.mode.has_implicit_reward) or (is_divergence and config.teaches_itself):
        keys |= _OF_A_REFERENCE
    if differing := sorted(key for key in swept if any(is_within(key, other) for other in keys)):
        return f"{differing[0]} changes what it measures"
    tokens = {tuple(value for key, value in run.summary.inputs.items() if key.endswith(".eval")) for run in runs}
    if len(tokens) > 1 and (is_loss or len(set(map(_held_out_rows, runs))) > 1):
        return "the runs were measured on different examples"
    return None


def _held_out_rows(run: StoredRun) -> str:
    """Which rows they are, whatever tokens they gave."""
    places, found = run.summary.places or {}, []
    for name, source in run.config.data.sources.items():
        key = "eval_path" if source.eval_path else "path"
        place = places.get(f"data.sources.{name}.{key}")
        found.append((place.digest or place.path if place else getattr(source, key), source.subset, source.eval_split))
    return repr((found, run.summary.data and run.summary.data.eval.rows))
