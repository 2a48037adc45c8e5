"""A run's verdict: whether the model improved, how sure that is, and what to try if not."""

from pipeline.reporting.diagnoses import lower_lr, rewards_alike
from pipeline.reporting.intervals import ACCURACY, accuracy_interval, wilson_interval
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Best, Metrics

_BARELY = 1.0  # nats, by which a held-out reply's log-probability has moved
_BARELY_SHARE = 0.01  # of the SFT loss
_BARELY_KL = 0.1  # nats in a sampled reply
_FAR = 1.6  # nats a token. A style that a model has taken on costs it less, as its own samples do.


def verdict(run: StoredRun) -> str | None:
    """One or two sentences on a finished training."""
    summary = run.summary
    if summary.task != "train" or summary.status != "finished":
        return None
    evaluations = [entry.eval for entry in summary.rounds or []] or [summary.eval_before or {}, summary.eval or {}]
    before, after = evaluations[0], best.eval if (best := _bettered(run)) else evaluations[-1]
    if not before or not after:
        return (
            "Nothing was held out, so there is no telling whether the model improved. "
            "To find out, measure it on other rows with task=eval."
        )
    if run.config.mode.is_online:
        return _of_samples(run, before, after)
    return _of_rankings(run, before, after) if ACCURACY in after else _of_imitation(run, before, after)


def _bettered(run: StoredRun) -> Best | None:
    """The best evaluation, if the run keeps one and it is not the one before training."""
    best = run.summary.best
    return best if best and best.step > run.summary.first_step else None


def _faster(run: StoredRun) -> str:
    if alike := next(rewards_alike(run), None):
        return f"{alike.title}, which no learning rate can make up for."
    return f"Try train.lr={4 * run.config.train.lr:.2g}, or more steps."


def _failed(run: StoredRun, outcome: str, finding: str) -> str:
    return f"The model {outcome}: {finding}. Try {lower_lr(run)}, or more data."


def _unsure(finding: str, advice: str = "") -> str:
    advice = advice or "Try more rows, to train on and to hold out."
    return f"It is not clear that the model improved: {finding}. {advice}"


def _of_rankings(run: StoredRun, before: Metrics, after: Metrics) -> str | None:
    """For pairs and labels. An accuracy counts signs, so it reaches 1 on a model that has hardly moved."""
    summary, was, now = run.summary, before[ACCURACY], after[ACCURACY]
    if not (interval := accuracy_interval(summary, ACCURACY, now)):
        return None
    count = (summary.accuracy_counts or {})[ACCURACY]
    finding = f"its accuracy on {count.cases:,} held-out {count.unit} went from {was:.2f} to {now:.2f}"
    finding += f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})"
    moves = [abs(after[name] - before[name]) for name in ("logps/chosen", "logps/rejected") if name in after]
    if moves and max(moves) < _BARELY:
        return (
            f"The model barely moved: whatever its accuracy, the held-out replies' log-probabilities changed by only "
            f"{max(moves):.2g} nats, so it will answer much as before. {_faster(run)}"
        )
    if interval[1] < was:
        return _failed(run, "got worse", finding)
    if interval[0] <= was and after["loss"] > before["loss"]:
        return _failed(run, "did not improve", f"its held-out loss rose, and {finding}")
    remedy = _nearer_the_chosen(run, after)
    if interval[0] > was:
        return f"The model improved{' at ranking' if remedy else ''}: {finding}. {remedy}".strip()
    return _unsure(finding, remedy)


def _nearer_the_chosen(run: StoredRun, after: Metrics) -> str:
    """Advice, if the chosen replies are still unlike the model's own. Preferences alone seldom bridge such a gap."""
    mode, tokens = run.config.mode, run.summary.chosen_tokens
    if not tokens or "logps/chosen" not in after or mode.sft_weight >= 1 or mode.loss in ("orpo", "apo_down"):
        return ""
    if (cost := -after["logps/chosen"] / tokens) < _FAR:
        return ""
    return (
        f"But the chosen replies are still far from what it writes, at {cost:.1f} nats a token: to teach it their "
        "style, add the SFT term with mode.sft_weight=1."
    )


def _of_imitation(run: StoredRun, before: Metrics, after: Metrics) -> str:
    """For SFT, by a sign test: how many held-out examples became likelier."""
    was, now, counts = before["loss"], after["loss"], run.summary.likelier
    if (best := _bettered(run)) and best.step != run.summary.eval_step:  # the count is of the last evaluation
        return (
            f"The model improved until step {best.step:,}, whose weights are kept: its held-out loss went from "
            f"{was:.3f} to {now:.3f}. That step was chosen on the same rows, so measure it on others to be sure."
        )
    finding = f"its held-out loss went from {was:.3f} to {now:.3f}"
    if abs(now - was) < _BARELY_SHARE * was:
        return f"The model barely moved: {finding}. {_faster(run)}"
    low, high = 0.0, 1.0
    if counts:
        finding += f", and {counts.likelier:,} of {counts.examples:,} held-out examples became likelier"
        low, high = wilson_interval(counts.likelier / counts.examples, counts.examples)
    if now > was:
        return _failed(run, "got worse" if high < 0.5 else "did not improve", finding)
    return f"The model improved: {finding}, which is more than chance." if low > 0.5 else _unsure(finding)


def _of_samples(run: StoredRun, before: Metrics, after: Metrics) -> str | None:
    if "reward" not in before or "reward" not in after:
        return None
    gain, errors = after["reward"] - before["reward"], [side.get("reward_stderr") for side in (before, after)]
    finding = f"its held-out reward went from {before['reward']:.3g} to {after['reward']:.3g}"
    margin = float("inf")
    if None not in errors:
        margin = 1.96 * sum(error**2 for error in errors if error) ** 0.5
        finding += f" (a change of {gain:+.2g} ± {margin:.2g} at 95%)"
    if gain > margin:
        return f"The model improved: {finding}, at a KL of {after['kl']:.2g} nats."
    if gain < -margin:
        return _failed(run, "got worse", finding)
    if abs(after["kl"]) < _BARELY_KL:
        return f"The model barely moved: its KL from the start is {max(after['kl'], 0):.2g} nats. {_faster(run)}"
    return _unsure(finding, "Try more steps, and more held-out prompts.")
