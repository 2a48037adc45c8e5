"""Giving rollouts their rewards, with the work shared between the ranks."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TypeVar

from accelerate.utils import set_seed

from data.corpus.rendering import Rendering
from pipeline.process.abandoning import from_every_rank
from pipeline.rollouts.episodes import Prompt, Rollout
from pipeline.runs.run import Run
from pipeline.runs.summary import Metrics, TermCounts
from trainers.models.builder import compute_precision
from trainers.rewards.classifier import Classifier
from trainers.rewards.judge import Judge
from trainers.rewards.rewards import Rewards
from trainers.rewards.terms import Grade, Reply

T = TypeVar("T")


def make_rewards(run: Run, rendering: Rendering) -> Rewards:
    """The run's rewards, checked as far as they can be without weights. A finished run needs no server."""
    config, device = run.config, run.ranks.device
    dtype, trust = compute_precision(config, device), config.model.trust_remote_code
    rewards = Rewards(config.reward, rendering, device, dtype, trust, config.cache_folder)
    for name, judge in rewards.judges.items():  # one that has moved keeps its verdicts
        server, earlier = judge.server, (run.earlier.judges or {}).get(name, [])
        server.addresses = list(dict.fromkeys([*earlier, server.url]))
    run.summary.judges = {name: judge.server.addresses for name, judge in rewards.judges.items()} or None
    if run.earlier.status != "finished":
        for judge in rewards.judges.values():
            run.ranks.on_main(judge.check)
    return rewards


def pin_rewards(run: Run, rewards: Rewards) -> None:
    """Record the reward models and rubrics, which a restart must find again. A function may need mending."""
    for name, term in rewards.terms.items():
        if isinstance(term, Classifier):
            run.pin(term.files.setting, term.fingerprint(), f"The model at {term.files.setting}={term.files.path}")
        elif isinstance(term, Judge):
            run.pin(f"reward.terms.{name}.rubric", term.fingerprint(), f"The file at {term.server.setting}rubric")


def score_rollouts(
    run: Run,
    rewards: Rewards,
    prompts: Sequence[Prompt],
    rollouts: Sequence[Rollout],
    *,
    step: int | None = None,
    counted: bool = True,
) -> Metrics:
    """Fill in the rollouts' rewards, and return the means of what the functions logged.

    A row's samples go to the reward together. The functions are told `step`, or else the steps taken so far.
    Unless `counted` is off, the summary counts the samples that each term scored and skipped.
    """
    ranks, by_index = run.ranks, {prompt.index: prompt for prompt in prompts}
    owner = {index: at % ranks.size for at, index in enumerate(by_index)}
    mine = [rollout for rollout in rollouts if owner[rollout.index] == ranks.rank]
    replies = [
        Reply(by_index[r.index].record, by_index[r.index].columns, r.reply, r.reply_ids, r.finished) for r in mine
    ]
    # A reward that draws random numbers repeats itself after a restart.
    set_seed(hash((run.config.seed, *(token for rollout in mine for token in rollout.reply_ids))) % 2**32)
    told = (run.summary.steps or 0) if step is None else step
    shares = _from_every_rank(run, lambda: rewards(replies, told, ranks.main))
    for judge in rewards.judges.values():
        _warn_of(run, judge)
    in_order = [iter(grades) for grades, _ in shares]
    grades = [next(in_order[owner[rollout.index]]) for rollout in rollouts]
    for rollout, grade in zip(rollouts, grades, strict=True):
        rollout.reward, rollout.terms, rollout.extra = grade.reward, grade.terms, grade.extra
    if counted and grades:
        _count(run, grades)
    logged: dict[str, list[float]] = {}
    for name, values in (item for _, metrics in shares for item in metrics.items()):
        logged.setdefault(name, []).extend(value for value in values if abs(value) < 1e300)  # their sum is finite
    return {name: fmean(values) for name, values in logged.items() if values}


def compare_rollouts(
    run: Run, judge: Judge, ours: Sequence[Rollout], theirs: Sequence[Rollout]
) -> list[tuple[float, float] | None]:
    """The judge's result for each of our replies against theirs, in both orders, as `Judge.compare` gives it."""
    ranks = run.ranks
    pairs = [(b.prompt, a.reply, b.reply) for a, b in zip(ours, theirs, strict=True)]
    shares = _from_every_rank(run, lambda: judge.compare(pairs[ranks.rank :: ranks.size]))
    _warn_of(run, judge)
    return [shares[at % ranks.size][at // ranks.size] for at in range(len(pairs))]


def why_unscored(run: Run) -> str:
    """The reasons for which the terms have skipped samples so far, for a message."""
    counts = run.summary.rewards or {}
    return "; ".join(f"{name}: {reason}" for name, term in counts.items() for reason in term.skipped)


def _from_every_rank(run: Run, work: Callable[[], T]) -> list[T]:
    """Every rank's result of the work. An error or a signal on one rank is raised on all, so that they can save."""
    return from_every_rank(run.ranks, work, lambda stop: run.end("interrupted", str(stop)))


def _warn_of(run: Run, judge: Judge) -> None:
    """Warn of each way in which the judge has failed to give a verdict on any rank, once in a run."""
    for complaints in run.ranks.gather(judge.server.complaints):
        for opening, rest in complaints.items():
            if not any(warning.startswith(opening) for warning in run.summary.warnings or []):
                run.warn(opening + rest)


def _count(run: Run, grades: Sequence[Grade]) -> None:
    """Add the grades to the summary. A warning stands there for as long as a term has scored nothing."""
    summary = run.summary
    summary.rewards = summary.rewards or {}
    for name in run.config.reward.terms:
        counts = summary.rewards.setdefault(name, TermCounts())
        for grade in grades:
            if reason := grade.skipped.get(name):
                counts.skipped[reason] = counts.skipped.get(reason, 0) + 1
            else:
                counts.scored += 1
        opening, warnings = f"The reward {name} has applied to no sample", summary.warnings or []
        if counts.scored:
            summary.warnings = [warning for warning in warnings if not warning.startswith(opening)] or None
        elif not any(warning.startswith(opening) for warning in warnings):
            run.warn(f"{opening} so far ({', '.join(counts.skipped)}). Check that it suits these rows.")
