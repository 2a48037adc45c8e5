"""A report's charts, as Plotly's JSON. Only their titles, which the page escapes, hold a user's text."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean
from typing import Any

from pipeline.reporting.evaluations import reward_curve
from pipeline.reporting.intervals import ACCURACY, accuracy_interval
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Best

Chart = dict[str, Any]
Trace = dict[str, Any]
Curve = list[tuple[int, float]]
# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")
_MAX_BUCKETS, _MAX_TICKS = 400, 6
_LABEL_SIZE = (0.16, 0.12)  # the size of a point's label, as fractions of the chart's width and height
_STEP_CHARTS = {
    "Loss": ["loss"],
    "KL to the teacher (nats per token)": ["teacher_kl"],
    "Rewards": ["rewards/chosen", "rewards/rejected"],
    "Margin": ["rewards/margins"],
    "Accuracy": ["rewards/accuracies"],
    "Log-probabilities": ["logps/chosen", "logps/rejected"],
    "KL": ["kl"],
    "Gradient norm": ["grad_norm"],
    "Learning rate": ["learning_rate"],
    "Speed (tokens per second)": ["tokens_per_second"],
    "Memory (GB)": ["memory_gb"],
}
_UNSMOOTHED = ("train/learning_rate", "train/memory_gb")  # these have no noise, so they are not smoothed
_Y_AXES = {
    "Learning rate": {"rangemode": "tozero", "tickformat": ".2~e"},
    "Speed (tokens per second)": {"rangemode": "tozero", "tickformat": ",~r"},
    "Memory (GB)": {"rangemode": "tozero"},
}
_GRPO_CHARTS = {
    "Reward": ["reward"],
    "Entropy (nats per token)": ["entropy"],
    "KL (nats per token)": ["kl"],
    "Completion length (tokens)": ["completions/mean_length"],
    "Share of truncated completions": ["completions/clipped_ratio"],
    "Share of groups with equal rewards": ["frac_reward_zero_std"],
    "Clip fraction": ["clip_ratio/region_mean"],
    "Share of capped importance weights": ["cispo_clip_ratio"],
    "Gap to vLLM's log-probabilities": ["sampling/sampling_logp_difference/mean"],
}
_AGENT_CHARTS = {
    "Turns in an episode": "turns",
    "Tool calls in an episode": "tools/call_frequency",
    "Share of tool calls that fail": "tools/failure_frequency",
    "Share of malformed tool calls": "tools/malformed_frequency",
}
_TERM = re.compile("train/rewards/(.+)/mean|eval/reward/(.+)")
_GRPO_HELD_OUT = {"reward": "reward", "completions/mean_length": "length"}  # the same quantity in an evaluation
# In rounds that train on targets or labels, these held-out metrics are other quantities than in training.
_INCOMPARABLE_IN_ROUNDS = {("targets", "loss"), ("labels", "kl")}


def colour(number: int) -> str:
    return _COLOURS[number] if number < len(_COLOURS) else f"hsl({number * 137 % 360}, 55%, 45%)"


def charts(runs: Sequence[StoredRun]) -> list[Chart]:
    """The charts that have data. In a sweep each colour is a job, so each metric gets a chart of its own."""
    jobs = [f"job {at + 1}" for at in range(len(runs))] if len(runs) > 1 else [""]
    best = runs[0].summary.best if len(runs) == 1 else None
    found = [
        _chart("Held-out reward against KL", "KL from the reference (nats per completion)", _reward_by_kl(runs, jobs))
    ]
    for title, names in (_GRPO_CHARTS | _STEP_CHARTS).items():
        for group in [names] if len(runs) == 1 else [[name] for name in names]:
            short = [name.rpartition("/")[2] for name in group]
            labels, traces = short if len(group) > 1 else jobs, list[Trace]()
            for at, (run, name) in enumerate(product(runs, group)):
                traces += _traces(run, _metrics_to_plot(run, title, name), labels[at], colour(at))
            heading = title if group == names else f"{title}: {short[0]}"
            found.append(_chart(heading, "step", traces, legend=len(group) > 1, best=best))
    at = 2  # after the charts of the reward
    found[at:at] = [
        _chart(
            title, "step", [t for n, run in enumerate(runs) for t in _traces(run, names, jobs[n], colour(n))], best=best
        )
        for title, names in _episode_charts(runs).items()
    ]
    return [chart for chart in found if chart["data"]]


def _episode_charts(runs: Sequence[StoredRun]) -> dict[str, list[str]]:
    """The metrics of each reward term, if there are several, and those of an agent's turns and tools."""
    logged = dict.fromkeys(name for run in runs for line in run.lines for name in line)
    terms = dict.fromkeys(found[1] or found[2] for name in logged if (found := _TERM.fullmatch(name)))
    by_term = {f"Reward: {term}": [f"train/rewards/{term}/mean", f"eval/reward/{term}"] for term in terms}
    of_agent = {
        title: [f"{part}/{name}" for part in ("train", "round", "eval")] for title, name in _AGENT_CHARTS.items()
    }
    return (by_term if len(terms) > 1 else {}) | of_agent


def _buckets(curve: Curve) -> list[Curve]:
    size = math.ceil(len(curve) / _MAX_BUCKETS)
    return [curve[start : start + size] for start in range(0, len(curve), size)]


def downsample(curve: Curve) -> Curve:
    """Keep a long curve's ends, and the lowest and the highest point of each bucket, so that no spike is lost."""
    extremes = {pick(part, key=lambda point: point[1]) for part in _buckets(curve) for pick in (min, max)}
    return sorted({curve[0], *extremes, curve[-1]})


def _bucket_means(curve: Curve) -> dict[str, list[float]]:
    """The mean point of each bucket. The page smooths a long curve from these means."""
    buckets = _buckets(curve)
    return {axis: [fmean(point[at] for point in part) for part in buckets] for at, axis in enumerate("xy")}


def _metrics_to_plot(run: StoredRun, title: str, name: str) -> list[str]:
    """The training metric that a chart shows for this run, and the held-out one if that is the same quantity."""
    mode, train = run.config.mode, f"train/{name}"
    if title in _GRPO_CHARTS:
        if not mode.samples_each_step or ("clip_ratio" in name and not any(value for _, value in run.curve(train))):
            return []
        return [train, f"eval/{_GRPO_HELD_OUT[name]}"] if name in _GRPO_HELD_OUT else [train]
    if mode.samples_each_step and name == "kl":  # GRPO's KL is per token, and has a chart of its own
        return []
    return (
        [train] if mode.has_rounds and (mode.loss_input, name) in _INCOMPARABLE_IN_ROUNDS else [train, f"eval/{name}"]
    )


def _traces(run: StoredRun, metrics: list[str], label: str, color: str) -> Iterator[Trace]:
    for at, metric in enumerate(filter(run.curve, metrics)):
        logged, split = run.curve(metric), "held out" if metric.startswith("eval/") else "training"
        curve, marked = downsample(logged), split == "held out" or len(logged) == 1
        trace = {
            "name": label,
            "legendgroup": label,
            "showlegend": at == 0,  # the legend explains the colours, and the page explains lines and dots
            "hovertemplate": f"step %{{x}}: %{{y:.4g}}<extra>{label} {split}</extra>",
            "x": [step for step, _ in curve],
            "y": [value for _, value in curve],
            "mode": "lines+markers" if marked else "lines",
            "line": {"color": color, "width": 2 if marked else 1.3, "dash": "dot" if marked else "solid"},
            "marker": {"size": 8 if len(curve) < 25 else 4},
            "opacity": 1 if marked else 0.8,
        }
        if not marked and metric not in _UNSMOOTHED:
            trace["meta"] = {"noisy": True, "means": _bucket_means(logged) if curve != logged else None}
        yield trace | (_interval_bars(run, curve) if metric == f"eval/{ACCURACY}" else {})


def _interval_bars(run: StoredRun, curve: Curve) -> dict[str, Any]:
    """The 95% interval of each held-out accuracy, if the run recorded its counts."""
    intervals = [found for _, value in curve if (found := accuracy_interval(run.summary, ACCURACY, value))]
    if not intervals:
        return {}
    below = [value - low for (_, value), (low, _) in zip(curve, intervals, strict=True)]
    above = [high - value for (_, value), (_, high) in zip(curve, intervals, strict=True)]
    return {
        "error_y": {"array": above, "arrayminus": below, "thickness": 1, "width": 3},
        "customdata": intervals,
        "hovertemplate": "step %{x}: %{y:.3f} (%{customdata[0]:.3f} to %{customdata[1]:.3f})<extra>held out</extra>",
    }


def _reward_by_kl(runs: Sequence[StoredRun], labels: list[str]) -> list[Trace]:
    """A line for each run, its points labelled by their round or step."""
    traces = []
    for at, run in enumerate(runs):
        if found := reward_curve(run):
            trace: Trace = {"name": labels[at], "line": {"color": colour(at)}}
            for axis, name in (("x", "kl"), ("y", "reward")):
                trace[axis] = [point[name] for point in found.values()]
                errors = [point.get(f"{name}_stderr", 0) for point in found.values()]
                trace[f"error_{axis}"] = {"array": errors, "thickness": 1, "width": 2, "color": "#b4bac2"}
            unit = "round" if run.rounds else "step"
            trace |= {"mode": "lines+markers+text", "textposition": "top left", "cliponaxis": False}
            trace |= {"hovertemplate": f"{unit} %{{customdata}}: %{{y:.4g}} at a KL of %{{x:.4g}}"}
            traces.append(trace | {"text": list(found), "customdata": list(found)})
    _drop_crowded_labels(traces)
    return traces


def _drop_crowded_labels(traces: list[Trace]) -> None:
    """Blank each label that would touch another. Each line's last point has priority, and then its first."""

    def extent(axis: str, share: float) -> float:
        bars = [bar for trace in traces for bar in zip(trace[axis], trace[f"error_{axis}"]["array"], strict=True)]
        return share * (max(value + error for value, error in bars) - min(value - error for value, error in bars))

    if not traces:
        return
    width, height = map(extent, "xy", _LABEL_SIZE)
    points = [(trace, at) for trace in traces for at in range(len(trace["x"]))]
    taken: list[tuple[float, float]] = []
    for trace, at in sorted(points, key=lambda point: (point[1] < len(point[0]["x"]) - 1, point[1])):
        x, y = trace["x"][at], trace["y"][at]
        if any(abs(x - other_x) <= width and abs(y - other_y) <= height for other_x, other_y in taken):
            trace["text"][at] = ""
        else:
            taken.append((x, y))


def _chart(title: str, x_title: str, traces: list[Trace], legend: bool = False, best: Best | None = None) -> Chart:
    axis = {"gridcolor": "#e8eaed", "zerolinecolor": "#c4c8ce", "automargin": True}
    layout: dict[str, Any] = {
        "xaxis": axis | {"title": {"text": x_title, "standoff": 6}, "nticks": _MAX_TICKS, "tickangle": 0},
        "yaxis": axis | _Y_AXES.get(title, {"exponentformat": "e"}),
        "uirevision": title,  # keeps the zoom when the slider moves
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#3c4450"},
        "showlegend": legend,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
    }
    if x_title == "step" and (steps := [step for trace in traces for step in trace["x"]]):
        layout["xaxis"] |= {"tickformat": ",d"}
        if max(steps) - min(steps) < _MAX_TICKS - 1:  # there are no half steps
            layout["xaxis"] |= {"dtick": 1}
    if best:
        step, line = best.step, {"color": "#009e73", "width": 1.5, "dash": "dash"}
        layout["shapes"] = [{"type": "line", "x0": step, "x1": step, "yref": "paper", "y0": 0, "y1": 1, "line": line}]
        label = {"text": "best", "font": {"color": line["color"]}, "showarrow": False}
        layout["annotations"] = [label | {"x": step, "yref": "paper", "y": 1, "yanchor": "bottom"}]
        layout["margin"] |= {"t": 20}
    return {"title": title, "data": traces, "layout": layout}
