"""Common ways in which training goes wrong, detected from a run's folder. docs/evaluating.md lists them.

An online run trains on its own samples, so the rules that read the dataset's held-out completions skip it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean

from pipeline.reporting.evaluations import evaluations
from pipeline.runs.stored import BEST, StoredRun
from pipeline.runs.summary import Labels, ReferenceCounts, SplitSummary

_EPISODE_LIMITS = {"out_of_turns": "agent.max_turns", "too_long": "data.max_length", "timed_out": "agent.timeout"}


@dataclass(frozen=True)
class Diagnosis:
    title: str
    seen: str
    remedy: str


def diagnose(run: StoredRun) -> list[Diagnosis]:
    general = (both_falling, length_bias, held_out_rising, mostly_truncated, unbalanced, kl_running_away)
    grpo_only = (entropy_collapsing, rewards_alike, completions_growing) if run.config.weighs_samples else ()
    checks = (*grpo_only, *general) if run.config.task == "train" else ()
    return [diagnosis for check in checks for diagnosis in check(run)]


def _recent(run: StoredRun, name: str) -> float | None:
    """A metric's mean over the last quarter of the logged steps, as one step's value is mostly noise."""
    values = [value for _, value in run.curve(name)]
    return fmean(values[-math.ceil(len(values) / 4) :]) if values else None


def _early(run: StoredRun, name: str) -> float | None:
    """A metric's mean over the first tenth of the logged steps."""
    values = [value for _, value in run.curve(name)]
    return fmean(values[: math.ceil(len(values) / 10)]) if values else None


def _continues_text(run: StoredRun) -> bool:
    """Whether the prompts are the beginnings of documents, which are not meant to end within the limit."""
    sources = run.summary.data.train.sources.values() if run.summary.data else ()
    return bool(sources) and {name for source in sources for name in source.layouts} <= {"text", "review"}


def lower_lr(run: StoredRun) -> str:
    """A learning rate that is low enough to make a difference, which halving it seldom is."""
    return f"train.lr={run.config.train.lr / 4:.2g}"


def _drift_advice(run: StoredRun) -> str:
    """Advice for a policy that drifts too far. Only in GRPO does a higher beta reliably hold it back.

    A GRPO policy settles at a KL of about (reward deviation / beta)^2 / 2 nats, and the advised beta puts that at a
    quarter of a completion's initial entropy. Scaled advantages stay large as the rewards converge, so with them the
    policy may never settle.
    """
    mode = run.config.mode
    entropy = (_early(run, "train/entropy") or 0) * (_early(run, "train/completions/mean_length") or 0)
    beta = max(2 * mode.beta, _reward_scale(run) * math.sqrt(2 / max(entropy, 1))) if mode.samples_each_step else 0
    unscaled = "" if mode.scale_advantages is False else " mode.scale_advantages=false"
    kl_term = f"mode.beta={float(f'{beta:.2g}'):g}{unscaled}, or " if beta else ""
    return f"Try {kl_term}{lower_lr(run)}."


def _keep_best_keys(run: StoredRun, metric: str) -> str:
    """The keys that keep the best weights by a held-out metric and stop soon after, with about 20 evaluations.

    A lower `train.max_steps` would not give those weights, as the learning rate's schedule shrinks with it.
    """
    steps = [step for step, _ in run.curve(metric)]
    every = min(run.config.train.eval_every or math.inf, math.ceil((steps[-1] - steps[0]) / 20))
    other = "" if run.config.metric in (None, metric) else f" metric={metric}"
    other += "" if run.config.metric_best == "auto" else " metric_best=auto"
    return f"train.keep_best=true train.eval_every={every} train.patience=5{other}"


def _longer_completions(run: StoredRun) -> str:
    """The keys that double the length limit of a completion, and leave prompts at least half of `data.max_length`."""
    length, limit = run.config.data.max_length, run.config.sampling.max_new_tokens
    room = f" data.max_length={length + limit}" if 4 * limit > length else ""
    return f"sampling.max_new_tokens={2 * limit}{room}"


def _reward_scale(run: StoredRun) -> float:
    """The scale of GRPO's rewards: their largest logged standard deviation."""
    return max((value for _, value in run.curve("train/reward_std")), default=0)


def _before_and_after(run: StoredRun, side: str) -> tuple[float, float] | None:
    """The mean log-probability of the chosen or the rejected completions, before and after training.

    It comes from the held-out data, or else from the latest batches, where the reference gives the value before.
    """
    curve = run.curve(f"eval/logps/{side}")
    if len(curve) > 1 and not run.config.mode.is_online:
        return curve[0][1], curve[-1][1]
    now, reward = _recent(run, f"train/logps/{side}"), _recent(run, f"train/rewards/{side}")
    has_reference = run.config.mode.loss_input != "targets" and run.summary.reference not in (None, ReferenceCounts())
    if now is None or reward is None or not has_reference:
        return None
    return now - reward / run.config.mode.beta, now


def both_falling(run: StoredRun) -> Iterator[Diagnosis]:
    mode, chosen, rejected = run.config.mode, _before_and_after(run, "chosen"), _before_and_after(run, "rejected")
    if not mode.has_implicit_reward or mode.loss == "apo_down":  # that loss is meant to lower both
        return
    if chosen and rejected and chosen[1] < min(1.1 * chosen[0], chosen[0] - 1) and rejected[1] < rejected[0]:
        yield Diagnosis(
            "The chosen completions are falling with the rejected",
            f"Their log-probability went from {chosen[0]:.1f} to {chosen[1]:.1f}, and that of the rejected from "
            f"{rejected[0]:.1f} to {rejected[1]:.1f}. The probability moves to completions outside the pairs.",
            f"Try mode.sft_weight={2 * mode.sft_weight or 0.2:g}, or {lower_lr(run)}.",
        )


def length_bias(run: StoredRun) -> Iterator[Diagnosis]:
    groups, before = run.summary.by_length or {}, run.summary.by_length_before
    if len(groups) < 2 or run.config.mode.is_online:
        return
    (weak_name, weak), (strong_name, strong) = sorted(groups.items(), key=lambda item: item[1].accuracy)
    gap = strong.accuracy - weak.accuracy
    learned = gap - (before[strong_name].accuracy - before[weak_name].accuracy if before else 0)
    stderr = 0.5 * math.sqrt(1 / weak.pairs + 1 / strong.pairs)  # the gap's standard error, at most
    if weak.accuracy < 0.5 and gap >= max(0.4, 3 * stderr) and learned >= 0.2:
        mode = run.config.mode
        plain = mode.loss_name == "sigmoid" and not mode.label_smoothing
        yield Diagnosis(
            "The model is learning length",
            f"It ranks {strong.accuracy:.0%} of the {strong.pairs:,} held-out pairs correctly where the "
            f"{strong_name} completion is chosen, and {weak.accuracy:.0%} of the {weak.pairs:,} where the "
            f"{weak_name} one is.",
            "Try mode.loss=sigmoid_norm mode.beta=5, which averages over tokens, or pairs of similar length."
            if plain
            else f"Try data in which the {weak_name} completion wins as often: +data.sources.NAME.path=FILE.",
        )


def held_out_rising(run: StoredRun) -> Iterator[Diagnosis]:
    curve = run.curve("eval/loss")
    if len(curve) < 2 or run.config.mode.is_online:
        return
    step, lowest = min(curve, key=lambda point: point[1])
    last = curve[-1][1]
    if last - lowest > max(0.05 * abs(lowest), 0.01):
        seen = f"It was {lowest:.4f} at step {step:,}, and is {last:.4f} at step {curve[-1][0]:,}."
        yield Diagnosis("The held-out loss is rising", seen, _overfitting_advice(run, step))


def _overfitting_advice(run: StoredRun, lowest_step: int) -> str:
    best, first_step = run.summary.best, run.summary.first_step
    if best and best.step > first_step:
        return (
            f"The run keeps step {best.step:,}, its best by {best.metric}. Once it has finished, use "
            f"{run.folder / BEST}, as model/ holds the last weights."
        )
    keys = _keep_best_keys(run, "eval/loss")
    if lowest_step > first_step or not run.config.train.eval_every:  # the lowest may lie between the two evaluations
        return f"Try {keys}, and use the weights in best/."
    return (
        f"No evaluation was better than the first. Try {lower_lr(run)} {keys}, and use the weights in best/. "
        "If those are still the first, the training data teach too little about the held-out data."
    )


def mostly_truncated(run: StoredRun) -> Iterator[Diagnosis]:
    config = run.config
    data = run.summary.data.train if run.summary.data else SplitSummary()
    read = data.examples - data.repeated + data.unused
    if data.cut_replies > read / 2:
        yield Diagnosis(
            "Most completions are truncated",
            f"In {data.cut_replies:,} of {read:,} training examples a completion is truncated to fit data.max_length, "
            "so the model never sees how it ends.",
            f"Try data.max_length={2 * config.data.max_length}, if the model's context allows it.",
        )
    samples, truncated = "recent", _recent(run, "train/completions/clipped_ratio") or 0
    if run.rounds:
        samples, truncated = "held-out", truncated_share(run.rounds[-1].eval)
    if truncated > 0.5 and config.learns_from_reward and not _continues_text(run) and not any(completions_growing(run)):
        yield Diagnosis(
            "Most sampled completions are truncated",
            f"{truncated:.0%} of the {samples} samples reach sampling.max_new_tokens without ending, so the reward "
            "judges unfinished text.",
            f"Try {_longer_completions(run)}.",
        )
    for name, key in _EPISODE_LIMITS.items():
        share = _recent(run, f"{'round' if run.rounds else 'train'}/episodes/{name}") or 0
        if share > 0.5 and config.learns_from_reward:
            yield Diagnosis(
                "Most episodes are cut short",
                f"{share:.0%} of the recent episodes reach {key}, so the reward judges unfinished work.",
                f"If the task needs it, try {key}={2 * attrgetter(key)(config):g}.",
            )


def truncated_share(held_out: dict[str, float]) -> float:
    """Of an evaluation's episodes, those that reach sampling.max_new_tokens."""
    return 1 - held_out["finished"] - sum(value for name, value in held_out.items() if name.startswith("episodes/"))


def unbalanced(run: StoredRun) -> Iterator[Diagnosis]:
    if not (labels := run.summary.labels):
        return
    good, bad = labels.desirable * labels.desirable_weight, labels.undesirable * labels.undesirable_weight
    if max(good, bad) > 2 * min(good, bad):
        yield Diagnosis(
            "The KTO classes are unbalanced",
            f"There are {labels.desirable:,} desirable and {labels.undesirable:,} undesirable examples. With "
            f"their weights, the larger side has {max(good, bad) / (good + bad):.0%} of the loss.",
            _balance_advice(run, labels),
        )


def _balance_advice(run: StoredRun, labels: Labels) -> str:
    mode = run.config.mode
    if labels.desirable and labels.undesirable:
        weighted = [name for name in ("desirable_weight", "undesirable_weight") if getattr(mode, name) != 1]
        return f"Try mode.balance=true{''.join(f' mode.{name}=1' for name in weighted)}."
    if mode.threshold is not None:
        return "Try mode.threshold=null, which compares each sample with its prompt's mean."
    if labels.desirable:
        return "Add examples of the other kind, or try mode=sft, which needs only desirable ones."
    return "Add examples of the other kind: undesirable ones alone do not show what to say."


def kl_running_away(run: StoredRun) -> Iterator[Diagnosis]:
    mode, seen, found = run.config.mode, None, evaluations(run)
    if len(found) > 1:
        (since, earlier), (_, last) = list(found.items())[-2:]
        when = "In the last round" if run.rounds else f"Since step {since:,}"
        gain = last.get("reward", math.nan) - earlier.get("reward", math.nan)
        if last["kl"] > max(10, last["length"]):
            seen = f"The held-out KL is {last['kl']:.1f} nats on completions of {last['length']:.0f} tokens."
        elif last["kl"] > max(10, 1.5 * earlier["kl"]) and gain <= last.get("reward_stderr", 0):
            seen = (
                f"{when} the held-out KL went from {earlier['kl']:.1f} to {last['kl']:.1f} nats, while "
                f"the reward moved by {gain:+.3f}."
            )
    elif mode.loss_input == "labels" and (kl := _recent(run, "train/kl")) and mode.beta * kl > 1:
        seen = f"KTO's estimate has reached {kl:.1f} nats: the policy favours other prompts' completions."
    if seen:
        yield Diagnosis("The KL is running away", seen, _drift_advice(run))


def entropy_collapsing(run: StoredRun) -> Iterator[Diagnosis]:
    early, recent = _early(run, "train/entropy"), _recent(run, "train/entropy")
    if early and recent is not None and recent < early / 5:
        yield Diagnosis(
            "The entropy has collapsed",
            f"It fell from {early:.2f} to {recent:.2f} nats per token, so the policy hardly explores. That does "
            "no harm if it has found the best ones.",
            _drift_advice(run),
        )


def rewards_alike(run: StoredRun) -> Iterator[Diagnosis]:
    raw, config = "train/frac_raw_reward_zero_std", run.config  # logged where the KL is taken from the reward
    name = raw if run.curve(raw) else "train/frac_reward_zero_std"
    if (recent := _recent(run, name) or 0) < 0.9:
        return
    seen = f"In {recent:.0%} of the recent groups every sample has the same reward, and such a group teaches nothing."
    if (early := _early(run, name) or 0) >= 0.75:
        yield Diagnosis(
            "The rewards hardly ever differ",
            seen,
            f"Read some completions in samples.jsonl. If better ones are only rare, try mode.samples="
            f"{4 * config.mode.samples}. If all are right, use harder prompts. "
            "If none is, give partial credit in the reward, or run SFT first.",
        )
        return
    stop = f", or stop in time with {_keep_best_keys(run, 'eval/reward')}" if run.curve("eval/reward")[1:] else ""
    yield Diagnosis(
        "The rewards no longer differ",
        f"{seen} At first it was {early:.0%}.",
        f"If the prompts are mastered, add harder ones{stop}. If not, the policy has converged too soon. "
        f"{_drift_advice(run)}",
    )


def completions_growing(run: StoredRun) -> Iterator[Diagnosis]:
    name, config = "train/completions/clipped_ratio", run.config
    early, recent = _early(run, name) or 0, _recent(run, name) or 0
    if recent > 0.5 and recent - early >= 0.25 and not _continues_text(run):
        # Enough to rank a truncated completion last in its group, whatever the reward's scale.
        penalty = float(f"{2 * config.reward.unfinished_penalty + 3 * _reward_scale(run):.2g}") or 1
        yield Diagnosis(
            "The completions are growing to the limit",
            f"At first {early:.0%} of the samples reached sampling.max_new_tokens without ending, and now "
            f"{recent:.0%} do.",
            f"If length alone earns reward, try reward.unfinished_penalty={penalty:g}. If the task needs the room, "
            f"try {_longer_completions(run)}.",
        )
