"""report.html: one self-contained page for a run, finished or not, for a staged run, or for a sweep."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path

from data import image_store, pictures
from data.errors import Drop, UserError, first_line
from data.images import MARK
from data.records import Content
from data.storage import write_text
from pipeline.process.console import say
from pipeline.reporting import results
from pipeline.reporting.charts import charts, colour
from pipeline.reporting.comparison import sorted_jobs, sweep_table, swept_settings
from pipeline.reporting.diagnoses import diagnose
from pipeline.reporting.evaluations import evaluations
from pipeline.reporting.pages import template
from pipeline.reporting.transcripts import best_and_worst
from pipeline.reporting.verdict import verdict
from pipeline.runs.stored import HELD_OUT, LOCK, StoredRun, read_lines, read_sweep, round_folder, stage_folders

log = logging.getLogger("preftune")

_GENERATOR_TAG = b'<meta name="generator" content="preftune">'
_SHOWN_COMPLETIONS = 5
_THUMBNAIL = 256  # pixels


def report_page(folder: Path) -> str:
    """The report of a run, a staged run or a sweep, as HTML. It writes nothing."""
    if stages := stage_folders(folder):
        return render(folder, "stages", [StoredRun.read(stage) for stage in stages])
    if (folder / "summary.json").exists():
        return render(folder, "run", [StoredRun.read(folder)])
    if runs := read_sweep(folder):
        return render(folder, "sweep", sorted_jobs(runs))
    if (folder / LOCK).exists() or any(folder.glob(f"*/{LOCK}")):
        raise UserError(f"The run in {folder} has not reached training. Try again once its reference is scored.")
    raise UserError(f"{folder} holds no run and no sweep. Set run_dir to a run's folder or a sweep's root.")


def write_report(folder: Path, page: str | None = None) -> None:
    """Write the folder's report.html, or this page. An existing file is replaced only if preftune wrote it."""
    page, path = page or report_page(folder), folder / "report.html"
    try:
        if path.exists() and _GENERATOR_TAG not in path.read_bytes():
            raise UserError(f"{path} was not written by preftune. Move it, and run task=report run_dir={folder}.")
        write_text(path, page)
    except OSError as error:
        raise UserError(
            f"{path} could not be written: {first_line(error)}. Fix that, and run task=report run_dir={folder}."
        ) from error
    say(f"The report is {path}")


def try_write_report(folder: Path) -> None:
    """Write the report at the end of a run or a sweep. A failure is only a warning, since the results are saved."""
    try:
        write_report(folder)
    except UserError as error:
        log.warning(str(error))
    except Exception as error:
        log.warning(f"The report failed with {error!r}. task=report run_dir={folder} shows where.")


def plotly_script() -> str:
    return files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8")


def render(folder: Path, kind: str, runs: Sequence[StoredRun], labels: Sequence[str] = ()) -> str:
    """A sweep's jobs share their charts. Each stage gets its own, since stages differ in their steps and losses.

    A comparison is drawn as a sweep, with `labels` for its runs.
    """
    is_sweep = kind == "sweep"
    swept = swept_settings(runs) if is_sweep else [{} for _ in runs]
    jobs = [
        {
            "config": run.config,
            "summary": run.summary,
            "label": labels[at]
            if labels
            else ", ".join(f"{name}={value}" for name, value in swept[at].items()) or run.folder.name,
            "colour": colour(at),
            "notes": results.progress_notes(run),
            "verdict": verdict(run),
            "diagnoses": diagnose(run),
            "held_out": results.held_out_table(run.summary),
            "benchmarks": results.benchmarks_table(run.summary),
            "data": results.data_table(run.summary),
            "completions": _completions(run),
            "episodes": best_and_worst(run),
            "wrong": read_lines(run.folder / HELD_OUT),
            "settings": (run.folder / "config.yaml").read_text(encoding="utf-8"),
        }
        for at, run in enumerate(runs)
    ]
    return template("report.html").render(
        name=folder.resolve().name,
        kind=kind,
        is_comparison=bool(labels),
        jobs=jobs,
        sweep=sweep_table("Jobs", runs, labels) if is_sweep else None,
        stages=results.stages_table(runs) if kind == "stages" else None,
        charts=[charts(runs)] if is_sweep else [charts([run]) for run in runs],
        plotly=plotly_script(),
        thumbnails=_thumbnails(runs),
    )


def _thumbnails(runs: Sequence[StoredRun]) -> Callable[[object], list[str]]:
    """A function from a text to its images, as data URLs. An image that is gone is left out."""

    @cache
    def url(digest: str) -> str | None:
        for run in runs:
            with image_store.images_of(run.config.cache_folder, run.folder), suppress(Drop):
                return pictures.thumbnail_url(pictures.decode(image_store.find(digest)[1]), _THUMBNAIL)
        return None

    return lambda text: list(filter(None, map(url, MARK.findall(str(text)))))


def _completions(run: StoredRun) -> list[dict[str, str]]:
    """The completions to show: those in the closing summary, or some of the last evaluation's samples."""
    shown = run.summary.replies or []
    folder = run.folder / round_folder(run.rounds[-1].round) if run.rounds else run.folder
    if evaluations(run) and (lines := read_lines(folder / "replies.jsonl")):
        picked = lines[:: run.config.sampling.eval_samples][: max(len(shown), _SHOWN_COMPLETIONS)]
        shown = [line | {"prompt": _prompt_text(line["prompt"])} for line in picked]
    names = {"before": "before", "after": "after", "reference": "before", "policy": "after", "prompt": "prompt"}
    return [{names[key]: text for key, text in entry.items() if key in names} for entry in shown]


def _prompt_text(prompt: Content) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)
