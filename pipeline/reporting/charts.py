"""A report's charts, as Plotly's JSON. They hold numbers and our own words, and none of a user's text."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from pipeline.reporting.evaluations import reward_curve
from pipeline.reporting.intervals import ACCURACY, accuracy_interval
from pipeline.runs.stored import StoredRun

Chart = dict[str, Any]
Curve = list[tuple[int, float]]
# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")
_MOST_STRETCHES, _MOST_TICKS = 400, 6
_LABEL_ROOM = (0.16, 0.12)  # that a point's label takes, as shares of the chart's width and height
_OVER_STEPS = {
    "Loss": ["loss"],
    "Rewards": ["rewards/chosen", "rewards/rejected"],
    "Margin": ["rewards/margins"],
    "Accuracy": ["rewards/accuracies"],
    "Log-probabilities": ["logps/chosen", "logps/rejected"],
    "KL": ["kl"],
    "Gradient norm": ["grad_norm"],
    "Learning rate": ["learning_rate"],
    "Speed (tokens a second)": ["tokens_per_second"],
    "Memory (GB)": ["memory_gb"],
}
_EXACT = ("learning_rate", "memory_gb")  # they have no noise to smooth away
_Y_AXES = {
    "Learning rate": {"rangemode": "tozero", "tickformat": ".2~e"},
    "Speed (tokens a second)": {"rangemode": "tozero", "tickformat": ",~r"},
    "Memory (GB)": {"rangemode": "tozero"},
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
# In rounds that train on targets or labels, the held-out figure is another quantity: DPO's loss, and a KL from samples.
_UNLIKE_IN_ROUNDS = {("targets", "eval/loss"), ("labels", "eval/kl")}


def colour(number: int) -> str:
    return _COLOURS[number] if number < len(_COLOURS) else f"hsl({number * 137 % 360}, 55%, 45%)"


def charts(runs: Sequence[StoredRun]) -> list[Chart]:
    """The charts that have data. In a sweep a colour is a job, so each metric has a chart of its own."""
    found = [_chart("Held-out reward against KL", "KL from the start (nats a reply)", _reward_by_kl(runs))]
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
    found = [chart for chart in found if chart["data"]]
    if len(runs) == 1 and (best := runs[0].summary.best):
        for chart in found:
            _mark_step(chart["layout"], best.step, "best")
    return found


def _stretches(curve: Curve) -> list[Curve]:
    size = math.ceil(len(curve) / _MOST_STRETCHES)
    return [curve[start : start + size] for start in range(0, len(curve), size)]


def thinned(curve: Curve) -> Curve:
    """A long curve's ends, and the lowest and the highest point of each stretch, so that no spike is lost."""
    extremes = {pick(part, key=lambda point: point[1]) for part in _stretches(curve) for pick in (min, max)}
    return sorted({curve[0], *extremes, curve[-1]})


def stretch_means(curve: Curve) -> dict[str, list[float]]:
    """The mean of each stretch, at its middle. The page smooths a long curve from these."""
    stretches = _stretches(curve)
    return {axis: [fmean(point[at] for point in part) for part in stretches] for at, axis in enumerate("xy")}


def _curves(run: StoredRun, name: str, label: str, shade: str) -> Iterator[dict[str, Any]]:
    mode = run.config.mode
    if mode.samples_each_step and name == "kl":  # it has a chart of its own, as it counts by the token
        return
    unlike = mode.has_rounds and (mode.loss_input, f"eval/{name}") in _UNLIKE_IN_ROUNDS
    yield from _traces(run, name, None if unlike else name, label, shade)


def _curves_of_grpo(runs: Sequence[StoredRun], name: str, held_out: str | None) -> Iterator[dict[str, Any]]:
    for at, run in enumerate(runs):
        never_clips = "clip_ratio" in name and not any(value for _, value in run.curve(f"train/{name}"))
        if run.config.mode.samples_each_step and not never_clips:
            yield from _traces(run, name, held_out, _job_name(runs, at), colour(at))


def _job_name(runs: Sequence[StoredRun], at: int) -> str:
    return f"job {at + 1}" if len(runs) > 1 else ""


def _traces(run: StoredRun, name: str, held_out: str | None, label: str, shade: str) -> Iterator[dict[str, Any]]:
    listed = False  # the legend tells the colours apart, and the page says what lines and dots are
    for prefix, metric, words in (("train", name, "training"), ("eval", held_out, "held out")):
        if metric and (whole := run.curve(f"{prefix}/{metric}")):
            curve, marked = thinned(whole), prefix == "eval" or len(whole) == 1
            trace = {
                "name": label,
                "legendgroup": label,
                "showlegend": not listed,
                "hovertemplate": f"step %{{x}}: %{{y:.4g}}<extra>{label} {words}</extra>",
                "x": [step for step, _ in curve],
                "y": [value for _, value in curve],
                "mode": "lines+markers" if marked else "lines",
                "line": {"color": shade, "width": 2 if marked else 1.3, "dash": "dot" if marked else "solid"},
                "marker": {"size": 8 if len(curve) < 25 else 4},
                "opacity": 1 if marked else 0.8,
            }
            if not marked and name not in _EXACT:
                trace["meta"] = {"noisy": True, "means": stretch_means(whole) if curve != whole else None}
            yield trace | (_interval_bars(run, curve) if (prefix, metric) == ("eval", ACCURACY) else {})
            listed = True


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


def _reward_by_kl(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """A line for each run, its points labelled by their round or step."""
    traces = []
    for at, run in enumerate(runs):
        if found := reward_curve(run):
            trace: dict[str, Any] = {"name": _job_name(runs, at), "line": {"color": colour(at)}}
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


def _drop_crowded_labels(traces: list[dict[str, Any]]) -> None:
    """Blank each label that would touch another. The lines' ends come first, then their starts."""

    def room(axis: str, share: float) -> float:
        bars = [bar for trace in traces for bar in zip(trace[axis], trace[f"error_{axis}"]["array"], strict=True)]
        return share * (max(value + error for value, error in bars) - min(value - error for value, error in bars))

    if not traces:
        return
    width, height = map(room, "xy", _LABEL_ROOM)
    points = [(trace, at) for trace in traces for at in range(len(trace["x"]))]
    taken: list[tuple[float, float]] = []
    for trace, at in sorted(points, key=lambda point: (point[1] < len(point[0]["x"]) - 1, point[1])):
        x, y = trace["x"][at], trace["y"][at]
        if any(abs(x - other_x) <= width and abs(y - other_y) <= height for other_x, other_y in taken):
            trace["text"][at] = ""
        else:
            taken.append((x, y))


def _mark_step(layout: dict[str, Any], step: int, words: str) -> None:
    """Draw an upright line at a step, if the chart is one over steps."""
    if layout["xaxis"]["title"]["text"] == "step":
        line = {"color": "#009e73", "width": 1.5, "dash": "dash"}
        layout["shapes"] = [{"type": "line", "x0": step, "x1": step, "yref": "paper", "y0": 0, "y1": 1, "line": line}]
        label = {"text": words, "font": {"color": line["color"]}, "showarrow": False}
        layout["annotations"] = [label | {"x": step, "yref": "paper", "y": 1, "yanchor": "bottom"}]
        layout["margin"] |= {"t": 20}


def _chart(title: str, x_title: str, traces: list[dict[str, Any]], legend: bool = False) -> Chart:
    axis = {"gridcolor": "#e8eaed", "zerolinecolor": "#c4c8ce", "automargin": True}
    layout: dict[str, Any] = {
        "xaxis": axis | {"title": {"text": x_title, "standoff": 6}, "nticks": _MOST_TICKS, "tickangle": 0},
        "yaxis": axis | _Y_AXES.get(title, {"exponentformat": "e"}),
        "uirevision": title,  # a zoom outlasts a move of the slider
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#3c4450"},
        "showlegend": legend,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
    }
    if x_title == "step" and (steps := [step for trace in traces for step in trace["x"]]):
        layout["xaxis"] |= {"tickformat": ",d"}
        if max(steps) - min(steps) < _MOST_TICKS - 1:  # there are no half steps
            layout["xaxis"] |= {"dtick": 1}
    return {"title": title, "data": traces, "layout": layout}
