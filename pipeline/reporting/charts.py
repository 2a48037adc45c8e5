"""A report's charts, as Plotly's JSON. They hold numbers and our own words, and none of a user's text."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from pipeline.reporting.evaluations import reward_curve
from pipeline.runs.stored import StoredRun

Chart = dict[str, Any]
# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")
_MOST_POINTS, _MOST_LABELS = 400, 8
_OVER_STEPS = {
    "Loss": ["loss"],
    "Rewards": ["rewards/chosen", "rewards/rejected"],
    "Margin": ["rewards/margins"],
    "Accuracy": ["rewards/accuracies"],
    "Log-probabilities": ["logps/chosen", "logps/rejected"],
    "KL": ["kl"],
    "Gradient norm": ["grad_norm"],
}
# For `mode=grpo`: the metric in training, and any held-out one that is the same quantity.
_OF_GRPO = {
    "Reward": ("reward", "reward"),
    "Entropy (nats a token)": ("entropy", None),
    "KL (nats a token)": ("kl", None),
    "Tokens in a reply": ("completions/mean_length", "length"),
    "Share of unfinished replies": ("completions/clipped_ratio", None),
    "Share of groups with equal rewards": ("frac_reward_zero_std", None),
    "Share that is clipped": ("clip_ratio/region_mean", None),
    "Share of weights that are capped": ("cispo_clip_ratio", None),
    "Gap to vLLM's log-probabilities": ("sampling/sampling_logp_difference/mean", None),
}
# In rounds that train as these modes, the held-out figure is another quantity: DPO's loss, and a KL from samples.
_UNLIKE_IN_ROUNDS = {("sft", "eval/loss"), ("kto", "eval/kl")}


def colour(number: int) -> str:
    return _COLOURS[number] if number < len(_COLOURS) else f"hsl({number * 137 % 360}, 55%, 45%)"


def charts(runs: Sequence[StoredRun]) -> list[Chart]:
    """The charts that have data. In a sweep a colour is a job, so each metric has a chart of its own."""
    found = [_chart("Held-out reward against KL", "KL from the start (nats a reply)", list(_reward_by_kl(runs)))]
    for title, names_in_grpo in _OF_GRPO.items():
        found.append(_chart(title, "step", list(_curves_of_grpo(runs, *names_in_grpo))))
    for title, names in _OVER_STEPS.items():
        if len(runs) == 1:
            labels = [name.rpartition("/")[2] if len(names) > 1 else "" for name in names]
            traces = [t for at, name in enumerate(names) for t in _curves(runs[0], name, labels[at], colour(at))]
            found.append(_chart(title, "step", traces, legend=len(names) > 1))
            continue
        for name in names:
            traces = [t for at, run in enumerate(runs) for t in _curves(run, name, _job_name(runs, at), colour(at))]
            found.append(_chart(f"{title}: {name.rpartition('/')[2]}" if len(names) > 1 else title, "step", traces))
    return [chart for chart in found if chart["data"]]


def thinned(curve: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """A long curve as the means of equal stretches, each at its last step."""
    size = max(1, math.ceil(len(curve) / _MOST_POINTS))
    stretches = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(stretch[-1][0], fmean(value for _, value in stretch)) for stretch in stretches]


def _curves(run: StoredRun, name: str, label: str, shade: str) -> Iterator[dict[str, Any]]:
    mode = run.config.mode
    if mode.name == "grpo" and name == "kl":  # it has a chart of its own, as it counts by the token
        return
    unlike = mode.name == "iterative" and (mode.trains_as, f"eval/{name}") in _UNLIKE_IN_ROUNDS
    yield from _traces(run, name, None if unlike else name, label, shade)


def _curves_of_grpo(runs: Sequence[StoredRun], name: str, held_out: str | None) -> Iterator[dict[str, Any]]:
    for at, run in enumerate(runs):
        never_clips = "clip_ratio" in name and not any(value for _, value in run.curve(f"train/{name}"))
        if run.config.mode.name == "grpo" and not never_clips:
            yield from _traces(run, name, held_out, _job_name(runs, at), colour(at))


def _job_name(runs: Sequence[StoredRun], at: int) -> str:
    return f"job {at + 1}" if len(runs) > 1 else ""


def _traces(run: StoredRun, name: str, held_out: str | None, label: str, shade: str) -> Iterator[dict[str, Any]]:
    listed = False  # the legend tells the colours apart, and the page says what lines and dots are
    for prefix, metric, words in (("train", name, "training"), ("eval", held_out, "held out")):
        if metric and (curve := thinned(run.curve(f"{prefix}/{metric}"))):
            marked = prefix == "eval" or len(curve) == 1
            yield {
                "name": label,
                "legendgroup": label,
                "showlegend": not listed,
                "hovertemplate": f"step %{{x}}: %{{y:.4g}}<extra>{label} {words}</extra>",
                "x": [step for step, _ in curve],
                "y": [value for _, value in curve],
                "mode": "lines+markers" if marked else "lines",
                "line": {"color": shade, "width": 2 if marked else 1.3, "dash": "dot" if marked else "solid"},
                "marker": {"size": 8},
                "opacity": 1 if marked else 0.8,
            }
            listed = True


def _reward_by_kl(runs: Sequence[StoredRun]) -> Iterator[dict[str, Any]]:
    """A line for each run, with some of its points labelled by their round or step. The last always is."""
    for at, run in enumerate(runs):
        if found := reward_curve(run):
            figures, labelled = found.values(), list(found)[:: -math.ceil(len(found) / _MOST_LABELS)]
            trace: dict[str, Any] = {"name": _job_name(runs, at), "line": {"color": colour(at)}}
            for axis, name in (("x", "kl"), ("y", "reward")):
                trace[axis] = [point[name] for point in figures]
                errors = [point.get(f"{name}_stderr", 0) for point in figures]
                trace[f"error_{axis}"] = {"array": errors, "thickness": 1, "width": 2}
            labels = [number if number in labelled else "" for number in found]
            yield trace | {
                "mode": "lines+markers+text",
                "text": labels,
                "textposition": "top left",
                "cliponaxis": False,
            }


def _chart(title: str, x_title: str, traces: list[dict[str, Any]], legend: bool = False) -> Chart:
    axis = {"gridcolor": "#e8eaed", "zerolinecolor": "#c4c8ce", "automargin": True}
    layout: dict[str, Any] = {
        "xaxis": axis | {"title": {"text": x_title, "standoff": 6}},
        "yaxis": axis,
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#3c4450"},
        "showlegend": legend,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
    }
    if x_title == "step" and all(trace["x"][-1] < 8 for trace in traces):  # there are no half steps
        layout["xaxis"] |= {"dtick": 1}
    return {"title": title, "data": traces, "layout": layout}
