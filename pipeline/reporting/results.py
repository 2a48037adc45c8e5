"""A run's results as tables, for the terminal, the report and the model card."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from data.errors import UserError
from pipeline.process.console import cell_text, say, show_table
from pipeline.reporting.diagnoses import diagnose
from pipeline.reporting.intervals import Z_95, accuracy_interval, describe_intervals
from pipeline.reporting.verdict import verdict
from pipeline.runs.metric_names import ranking_metrics
from pipeline.runs.stored import BEST, StoredRun
from pipeline.runs.summary import Benchmark, Metrics, Summary

Columns = dict[str, list[Any]]


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[Any]]
    note: str = ""

    @classmethod
    def of_columns(cls, title: str, columns: Columns, note: str = "") -> "Table":
        return cls(title, list(columns), list(map(list, zip(*columns.values(), strict=True))), note)

    def holds_numbers(self, column: int) -> bool:
        return any(isinstance(row[column], int | float) for row in self.rows)

    def show(self) -> None:
        show_table(self.title, self.header, self.rows)
        if self.note:
            say(self.note)


def main_metrics(run: StoredRun) -> tuple[str, ...]:
    """The run's main metrics. GRPO's loss is not one, as it stays near 0 however well the model learns."""
    if run.config.weighs_samples:
        return "eval/reward", "train/reward", "eval/teacher_kl"
    return "eval/reward", "eval/teacher_kl", "eval/loss", "train/loss"


def results_of(run: StoredRun) -> Metrics:
    """Each metric's last value. If the run kept its best weights, the held-out values are those of these weights."""
    kept = run.summary.best.eval if run.summary.best else {}
    stale = "eval/" if run.summary.best_is_earlier else ()
    last = {name: value for name, value in run.last_metrics.items() if not name.startswith(stale)}
    return last | {f"eval/{name}": value for name, value in kept.items()}


def ranking_metric(runs: Sequence[StoredRun], swept: Collection[str]) -> str | None:
    """The most suitable metric that all these runs have logged."""
    names = ranking_metrics(runs[0].config, swept)
    return next((name for name in names if all(run.curve(name) for run in runs)), None)


def result_metric(run: StoredRun, name: str | None, swept: Collection[str] = ()) -> float | None:
    """The run's value of the metric `name`, or by default, of a metric that can rank a sweep over `swept`."""
    metrics = results_of(run)
    if name is None:
        return metrics.get(ranking_metric([run], swept) or "")
    if name not in metrics:
        raise UserError(
            f"The run in {run.folder} is saved, but has no metric={name}. Choose from: {', '.join(metrics)}."
        )
    return metrics[name]


def best_columns(runs: Sequence[StoredRun]) -> Columns:
    """The step and the value of each run's best evaluation, if any run kept one."""
    kept = [run.summary.best for run in runs]
    names = [best.metric for best in kept if best]
    values = {f"best {name}": [best.value if best and best.metric == name else None for best in kept] for name in names}
    return {"best step": [best and best.step for best in kept], **values} if names else {}


def stages_table(runs: Sequence[StoredRun]) -> Table:
    """A row for each stage of a staged run, with its main metric."""
    names = [next(filter(run.curve, (run.config.metric or "", *main_metrics(run))), "") for run in runs]
    columns: Columns = {
        "stage": [run.folder.name for run in runs],
        "status": [run.summary.status for run in runs],
        "steps": [run.summary.steps for run in runs],
        "metric": names,
        "first": [run.curve(name)[0][1] if name else None for run, name in zip(runs, names, strict=True)],
        "last": [run.last_metrics.get(name) for run, name in zip(runs, names, strict=True)],
    }
    return Table.of_columns("Stages", columns | best_columns(runs))


def held_out_table(summary: Summary) -> Table | None:
    rows: list[list[Any]] = []
    if rounds := summary.rounds:
        columns = [name for name in ("reward", "kl", "length", "win_rate") if any(name in r.eval for r in rounds)]
        rows = [[entry.round, entry.examples, entry.reward, *map(entry.eval.get, columns)] for entry in rounds]
        return Table("Rounds", ["round", "examples", "sampled reward", *(f"held-out {name}" for name in columns)], rows)
    evaluations = _evaluations_to_show(summary)
    names = dict.fromkeys(name for metrics in evaluations.values() for name in metrics)
    for name in (name for name in names if name.removesuffix("_stderr") not in (summary.benchmarks or {})):
        values = [metrics.get(name) for metrics in evaluations.values()]
        rows.append([name, *values])
        intervals = [None if value is None else accuracy_interval(summary, name, value) for value in values]
        if any(intervals):
            rows.append(["95% interval", *(found and f"{found[0]:.2f} to {found[1]:.2f}" for found in intervals)])
    title = "Completions" if summary.written else "Training rows" if summary.on_training_rows else "Held out"
    return Table(title, ["", *evaluations], rows, describe_intervals(summary)) if rows else None


def benchmarks_table(summary: Summary) -> Table | None:
    after = "value" if summary.task != "train" else "last step" if summary.best_is_earlier else "after"
    sides = {"before": summary.benchmarks_before, after: summary.benchmarks}
    if summary.benchmarks_before == summary.benchmarks and not summary.is_finished:
        del sides[after]
    shown = {heading: results for heading, results in sides.items() if results}

    def cells(result: Benchmark | None) -> list[Any]:
        if not result or result.stderr is None:
            return [result and result.value, None]
        return [result.value, " to ".join(cell_text(result.value + side * Z_95 * result.stderr) for side in (-1, 1))]

    names = dict.fromkeys(name for results in shown.values() for name in results)
    rows = [[name, *(cell for results in shown.values() for cell in cells(results.get(name)))] for name in names]
    return (
        Table("Benchmarks", ["", *(h for heading in shown for h in (heading, "95% interval"))], rows) if rows else None
    )


def _evaluations_to_show(summary: Summary) -> dict[str, Metrics]:
    """The first, the best and the last evaluation, by their headings."""
    if not summary.eval_before:
        return {"value": summary.eval or {}}
    first, last, best = summary.first_step, summary.eval_step, summary.best
    if last == first:
        return {f"at step {first:,}" if first else "before training": summary.eval_before}
    shown = {f"at step {first:,}" if first else "before": summary.eval_before}
    if best and best.step not in (first, last):
        shown[f"best, step {best.step:,}"] = best.eval
    return shown | {f"after step {last:,}" if last else "after": summary.eval or {}}


def progress_notes(run: StoredRun) -> list[str]:
    """Sentences on where the run began, why it ended early, and which weights it kept."""
    summary, sentences = run.summary, []
    if earlier := summary.continued:
        how = "" if earlier.exact else ", from its weights alone"
        sentences.append(f"The run continues from {earlier.folder} after step {earlier.step:,}{how}.")
    if summary.ended_early:
        sentences.append(f"The run ended early. {summary.ended_early}")
    if best := summary.best:
        when = f"at step {best.step:,}" if best.step > summary.first_step else "before training"
        where = f"are in {run.folder / BEST}" if summary.status == "finished" else "go to best/ when the run ends"
        sentences.append(f"The best {best.metric} was {cell_text(best.value)}, {when}. Those weights {where}.")
    return sentences


def data_table(summary: Summary) -> Table | None:
    if not summary.data:
        return None
    rows = []
    for split, title in ((summary.data.train, "training"), (summary.data.eval, "held out")):
        for name, source in split.sources.items():
            dropped = "; ".join(f"{count:,} {reason}" for reason, count in source.dropped.items())
            rows.append([name, title, source.rows, source.examples, dropped or "none"])
    return Table("Data", ["source", "use", "rows read", "examples", "rows left out"], rows)


def _show_completions(run: StoredRun) -> None:
    config = run.config
    are_random = (config.samples or "length" in (run.summary.eval or {})) and config.sampling.temperature > 0
    for entry in run.summary.replies or []:
        for name, text in entry.items():
            is_completion = name != "prompt"
            limit = 3000 if is_completion and config.agent else 600  # an agent's has several messages
            say(f"\n{name.capitalize()}{' (one random sample)' * (is_completion and are_random)}:", "bold")
            say(text if len(text) <= limit else "..." + text[-limit:])


def show_summary(run: StoredRun) -> None:
    summary = run.summary
    for table in filter(None, (held_out_table(summary), benchmarks_table(summary))):
        table.show()
    _show_completions(run)
    diagnoses = diagnose(run)
    for diagnosis in diagnoses:
        say(f"\n{diagnosis.title}", "bold yellow")
        say(f"{diagnosis.seen} {diagnosis.remedy}")
    if diagnoses and run.config.run_dir:
        say("A run with other settings needs another run_dir.")
    for warning in summary.warnings or []:
        say(f"\nWarning: {warning}", "yellow")
    if speed := summary.speed:
        unit = "pairs" if speed.pairs_per_second else "examples"
        rates = f"{speed.pairs_per_second or speed.examples_per_second:.2f} {unit}/s"
        rates += f" and {speed.tokens_per_second:,.0f} tokens/s"
        say(f"\n{summary.steps:,} steps in the {summary.layout} layout, at {rates}.")
    if (reference := summary.reference) and reference.scored + reference.cached:
        say(f"Reference: {reference.scored:,} sequences scored, {reference.cached:,} from the cache.")
    for sentence in progress_notes(run):
        say(sentence)
    say(f"Results are in {run.folder}")
    if found := verdict(run):
        say(f"\n{found}", "bold")
