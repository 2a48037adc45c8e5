"""A run's verdict: whether the model improved, how sure that is, and what to try if not."""

from pipeline.reporting.diagnoses import lower_lr, rewards_alike
from pipeline.reporting.intervals import ACCURACY, accuracy_interval, margin_of, wilson_interval
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Best, Metrics, Summary

# Below these thresholds, a model has barely moved.
_MIN_LOGP_CHANGE = 1.0  # nats of change in a held-out completion's log-probability
_MIN_LOSS_CHANGE = 0.01  # relative change in the SFT loss
_MIN_KL = 0.1  # nats per sampled completion
_HIGH_DRIFT = 0.5  # nats per token
_HIGH_NLL = 1.6  # nats per token. A model's own samples, and text in a style that it has learned, cost less.
_RECITING_NLL, _SMALL_FILE = 0.5, 500  # nats per token in training, and examples


def verdict(run: StoredRun) -> str | None:
    """A few sentences on a finished training run."""
    summary = run.summary
    if summary.task != "train" or summary.status != "finished":
        return None
    return " ".join(filter(None, (_held_out_verdict(run), _benchmarks_verdict(summary), _drift_verdict(run)))) or None


def _benchmarks_verdict(summary: Summary) -> str | None:
    before, after = summary.benchmarks_before or {}, summary.benchmarks or {}
    pairs = {name: (before[name], now) for name, now in after.items() if name in before}
    judged = {name: (was, now) for name, (was, now) in pairs.items() if None not in (now.stderr, now.higher_is_better)}
    worse = [
        f"{name} went from {was.value:.3g} to {now.value:.3g}"
        for name, (was, now) in judged.items()
        if (was.value - now.value) * (1 if now.higher_is_better else -1) > margin_of([was.stderr, now.stderr])
    ]
    whose = " That is its last step, not the weights in best/." * summary.best_is_earlier
    if worse:
        more = f", and {len(worse) - 3} more" * (len(worse) > 3)
        return f"It got worse on benchmarks: {'; '.join(worse[:3])}{more}.{whose}"
    return f"No benchmark got clearly worse.{whose}" if judged else None


def _drift_verdict(run: StoredRun) -> str | None:
    if (drift := run.summary.drift) is None:
        return None
    subject = "its last step has" if run.summary.best_is_earlier else "it has"
    start = "its reference" if run.config.model.reference or run.summary.continued else "where it began"
    advice = " That is a lot: 'benchmarks=[...]' shows what else changed." * (
        drift > _HIGH_DRIFT and not run.config.benchmarks
    )
    return f"On a few general prompts {subject} drifted {drift:.2g} nats per token from {start}.{advice}"


def _held_out_verdict(run: StoredRun) -> str | None:
    summary = run.summary
    evaluations = [entry.eval for entry in summary.rounds or []] or [summary.eval_before or {}, summary.eval or {}]
    before, after = evaluations[0], best.eval if (best := _best_after_start(run)) else evaluations[-1]
    if not (before and after) or after.keys() <= {
        f"{n}{end}" for n in summary.benchmarks or () for end in ("", "_stderr")
    }:
        return (
            "Nothing was held out, so it is unknown whether the model improved. "
            "To find out, measure it on other rows with task=eval."
        )
    if run.config.learns_from_reward:
        return _reward_verdict(run, before, after)
    if run.config.mode.has_teacher:
        return _teacher_verdict(run, before, after)
    return _preference_verdict(run, before, after) if ACCURACY in after else _sft_verdict(run, before, after)


def _best_after_start(run: StoredRun) -> Best | None:
    """The best evaluation, if the run keeps one and it is not the one before training."""
    best = run.summary.best
    return best if best and best.step > run.summary.first_step else None


def _higher_lr_advice(run: StoredRun) -> str:
    if alike := next(rewards_alike(run), None):
        return f"{alike.title}, which no learning rate can make up for."
    return f"Try train.lr={4 * run.config.train.lr:.2g}, or more steps."


def _failed(run: StoredRun, outcome: str, finding: str) -> str:
    return f"The model {outcome}: {finding}. Try {lower_lr(run)}, or more data."


def _unclear(finding: str, advice: str = "") -> str:
    advice = advice or "Try more rows, to train on and to hold out."
    return f"It is not clear that the model improved: {finding}. {advice}"


def _preference_verdict(run: StoredRun, before: Metrics, after: Metrics) -> str | None:
    """For pairs and labels. An accuracy counts signs, so it reaches 1 on a model that has hardly moved."""
    summary, was, now = run.summary, before[ACCURACY], after[ACCURACY]
    if not (interval := accuracy_interval(summary, ACCURACY, now)):
        return None
    count = (summary.accuracy_counts or {})[ACCURACY]
    finding = f"its accuracy on {count.cases:,} held-out {count.unit} went from {was:.2f} to {now:.2f}"
    finding += f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})"
    moves = [abs(after[name] - before[name]) for name in ("logps/chosen", "logps/rejected") if name in after]
    if moves and max(moves) < _MIN_LOGP_CHANGE:
        return (
            f"The model barely moved: whatever its accuracy, the held-out completions' log-probabilities changed by "
            f"only {max(moves):.2g} nats, so it will answer much as before. {_higher_lr_advice(run)}"
        )
    if interval[1] < was:
        return _failed(run, "got worse", finding)
    if interval[0] <= was and after["loss"] > before["loss"]:
        return _failed(run, "did not improve", f"its held-out loss rose, and {finding}")
    remedy = _sft_term_advice(run, after)
    if interval[0] > was:
        return f"The model improved{' at ranking' if remedy else ''}: {finding}. {remedy}".strip()
    return _unclear(finding, remedy)


def _sft_term_advice(run: StoredRun, after: Metrics) -> str:
    """Advice if the chosen completions are still unlike the model's own, a gap that preferences seldom close."""
    mode, tokens = run.config.mode, run.summary.chosen_tokens
    if not tokens or "logps/chosen" not in after or mode.sft_weight >= 1 or mode.loss in ("orpo", "apo_down"):
        return ""
    if (cost := -after["logps/chosen"] / tokens) < _HIGH_NLL:
        return ""
    return (
        f"But the chosen completions are still far from what it writes, at {cost:.1f} nats per token. To teach it "
        "their style, add the SFT term with mode.sft_weight=1."
    )


def _sft_verdict(run: StoredRun, before: Metrics, after: Metrics) -> str:
    """For SFT, by a sign test: how many held-out examples became likelier."""
    was, now, counts = before["loss"], after["loss"], run.summary.likelier
    if (best := _best_after_start(run)) and best.step != run.summary.eval_step:  # the count is of the last evaluation
        return (
            f"The model improved until step {best.step:,}, whose weights are kept: its held-out loss went from "
            f"{was:.3f} to {now:.3f}. That step was chosen on the same rows, so measure it on others to be sure."
        )
    finding = f"its held-out loss went from {was:.3f} to {now:.3f}"
    if abs(now - was) < _MIN_LOSS_CHANGE * was:
        return f"The model barely moved: {finding}. {_higher_lr_advice(run)}"
    low, high = 0.0, 1.0
    if counts:
        finding += f", and {counts.likelier:,} of {counts.examples:,} held-out examples became likelier"
        low, high = wilson_interval(counts.likelier / counts.examples, counts.examples)
    if now > was:
        return _failed(run, "got worse" if high < 0.5 else "did not improve", finding)
    found = f"The model improved: {finding}, which is more than chance." if low > 0.5 else _unclear(finding)
    return found + _recital_advice(run)


def _recital_advice(run: StoredRun) -> str:
    """A small file is often a list of facts, and the settings that are best on held-out rows do not teach those."""
    data, train, losses = run.summary.data, run.config.train, run.curve("train/loss")
    if not (data and losses) or data.train.examples > _SMALL_FILE or run.last_metrics["train/loss"] < _RECITING_NLL:
        return ""
    return (
        " It cannot yet recite the completions that it trained on. If it should, as for an FAQ, train on all rows with "
        f"data.eval_fraction=0 train.epochs=10 train.lr={3 * train.lr:.2g}."
    )


def _change(name: str, subject: str, before: Metrics, after: Metrics) -> tuple[float, float, str]:
    """A metric's change, half the width of that change's 95% interval, and both in words."""
    change, errors = after[name] - before[name], [side.get(f"{name}_stderr") for side in (before, after)]
    margin, finding = margin_of(errors), f"{subject} went from {before[name]:.3g} to {after[name]:.3g}"
    return (
        change,
        margin,
        finding + (f" (a change of {change:+.2g} ± {margin:.2g} at 95%)" if None not in errors else ""),
    )


def _teacher_verdict(run: StoredRun, before: Metrics, after: Metrics) -> str:
    name, subject = (
        ("teacher_kl", "KL to") if run.config.mode.loss_name == "reverse_kl" else ("loss", "divergence from")
    )
    change, margin, finding = _change(name, f"its held-out {subject} the teacher, in nats per token,", before, after)
    if abs(change) > margin:
        return f"The model improved: {finding}." if change < 0 else _failed(run, "got worse", finding)
    return _unclear(finding, "Try more steps, and more held-out prompts.")


def _reward_verdict(run: StoredRun, before: Metrics, after: Metrics) -> str | None:
    if "reward" not in before or "reward" not in after:
        return None
    gain, margin, finding = _change("reward", "its held-out reward", before, after)
    if gain > margin:
        return f"The model improved: {finding}, at a KL of {after['kl']:.2g} nats."
    if gain < -margin:
        return _failed(run, "got worse", finding)
    if abs(after["kl"]) < _MIN_KL:
        kl = max(after["kl"], 0)
        return f"The model barely moved: its KL from the reference is {kl:.2g} nats. {_higher_lr_advice(run)}"
    return _unclear(finding, "Try more steps, and more held-out prompts.")
