"""Measuring a policy against its reference on held-out data: for `task=eval`, and while a run samples."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeVar

from torch import Tensor

from conf.schema import Mode
from data.corpus.corpus import Corpus
from data.errors import UserError
from data.tokens.tokenizer import Tokenizer
from pipeline.evaluation.examples import HeldOutExamples
from pipeline.evaluation.metrics import comparison_metrics, sample_metrics, unrewarded_metrics
from pipeline.evaluation.settings import SAMPLED_PROMPTS
from pipeline.process.console import progress, say
from pipeline.rollouts.episodes import HELD_OUT, Prompt, Rollout, sample_rollouts
from pipeline.rollouts.files import read_samples, write_samples
from pipeline.rollouts.rewards import compare_rollouts, make_rewards, pin_rewards, score_rollouts, why_unscored
from pipeline.rollouts.samplers import prepare_engine
from pipeline.runs.metrics import prefixed
from pipeline.runs.run import Run
from pipeline.setup.data import other_view, prepare_data, prompt_request, rendering_of
from pipeline.setup.loop import greedy_replies
from pipeline.setup.memory import Demand, require_fit
from pipeline.setup.models import Reference, cached_scores
from pipeline.setup.run_data import RunData
from trainers.losses.objectives import Metrics, Objective, make_objective
from trainers.models.vocabulary import load_vocabulary
from trainers.rewards.rewards import Rewards
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.reference import ReferenceScores
from trainers.training.loop import Trainer, require_finite

log = logging.getLogger("preftune")

T = TypeVar("T")


@dataclass
class HeldOutData:
    """What the held-out rows offer: labelled replies for a loss, prompts to sample from, or both."""

    objective: Objective
    labelled: HeldOutExamples = field(default_factory=HeldOutExamples)
    prompts: list[Prompt] = field(default_factory=list)

    @classmethod
    def of_prompts(cls, run: Run, data: RunData) -> "HeldOutData":
        """The prompts to sample from, and the held-out pairs or labels if the rows have any."""
        config = run.config
        mode = config.mode
        if mode.loss_input == "targets" and mode.has_rounds:
            mode = replace(mode, name="dpo", loss=None)
        limit = _most_prompts(run)
        prompts = _chosen_prompts(data.held_out, limit)
        if mode.samples_each_step:  # its loss is one of samples, so labelled replies have none
            return cls(make_objective(Mode()), prompts=prompts)
        held_out = cls(make_objective(mode), prompts=prompts)
        if corpus := other_view(config, data, held_out.objective.view):
            if config.task == "train" and len(prompts) < len(data.held_out):  # every round scores them again
                corpus = corpus.sample(limit)
            held_out.labelled = HeldOutExamples.of(corpus, held_out.objective, config.data.max_length)
        return held_out

    @classmethod
    def of_bare_prompts(cls, run: Run, data: RunData, objective: Objective) -> "HeldOutData":
        """Prompts whose replies are to be read and not scored, so that all are taken unless a key says otherwise."""
        return cls(objective, prompts=_chosen_prompts(data.held_out, run.config.sampling.eval_prompts))


def _chosen_prompts(corpus: Corpus, limit: int | None) -> list[Prompt]:
    sampled = corpus.sample(limit)
    if len(sampled) < len(corpus):
        say(
            f"Evaluation samples {len(sampled):,} of the {len(corpus):,} held-out prompts. "
            f"For all, set sampling.eval_prompts={len(corpus)}."
        )
    return [Prompt.from_row(row) for row in sampled.table]


def _most_prompts(run: Run) -> int | None:
    """How many held-out prompts are sampled. An evaluation takes all, as does a run of the first release."""
    config = run.config
    default = None if began_in_first_release(run) or config.task == "eval" else SAMPLED_PROMPTS
    return config.sampling.eval_prompts or config.data.max_eval_examples or default


class Evaluator:
    """Holds what the reference gave on the held-out data, and measures policies against it."""

    def __init__(self, run: Run, held_out: HeldOutData, rewards: Rewards | None) -> None:
        self.run, self.held_out, self.rewards = run, held_out, rewards
        self.reference = ReferenceScores()
        self.baseline: list[Rollout] = []  # the reference's samples
        self._logged: Metrics = {}  # by the reward functions, as they scored those
        self._greedy: list[tuple[str, str]] = []  # the reference's replies, where no prompts are sampled

    def use_reference(self, reference: LoadedModel, fingerprint: str) -> None:
        """Take the reference's scores and replies. The replies are drawn once for a run."""
        scored = self.held_out.labelled.step.scored
        if self.held_out.objective.uses_reference and scored:
            self.reference = cached_scores(self.run, reference, fingerprint, lambda: scored, len(scored))
        if not self.held_out.prompts:
            self._greedy = greedy_replies(self.run, reference, self.held_out.labelled.step)
            return
        file, count = "reference_replies.jsonl", self.run.config.sampling.eval_samples
        self.baseline = read_samples(self.run, file, self.held_out.prompts, count, reference.vocabulary.tokenizer)
        if not self.baseline:
            self.baseline = self._draw(reference, self.held_out.prompts, 0)
        earlier = [rollout.reward for rollout in self.baseline]
        self._logged = self._score(self.baseline, file, 0)  # anew in a restart, as the reward may have been mended
        if not self.rewards:
            return
        now = [rollout.reward for rollout in self.baseline]
        if set(earlier) != {None} and any(map(_differ, earlier, now)):
            log.warning("The reward now scores the same replies differently. Finished rounds keep their old figures.")
        if set(now) == {None} and self.run.config.task == "eval":
            raise UserError(
                f"None of the reference's replies has a reward ({why_unscored(self.run)}). "
                "Use a reward that applies to the held-out rows."
            )
        if set(now) == {None}:
            self.run.warn("The reward applies to none of the reference's held-out replies, so there is no win rate.")

    def measure(
        self,
        policy: LoadedModel,
        reference: Reference,
        number: int,
        file: str,
        *,
        is_reference: bool,
        prompts: list[Prompt] | None = None,
    ) -> Metrics:
        """The policy's held-out metrics. Its replies go to `file`, beside the reference's.

        `prompts` stand in for the held-out ones.
        """
        run, held_out = self.run, self.held_out
        trainer = Trainer(policy.executor, held_out.objective, self.reference, run.config.train)
        metrics = held_out.labelled.measure(run, trainer, policy.vocabulary.tokenizer, is_reference=is_reference)
        if held_out.prompts:
            # The sampled KL takes the place of KTO's own estimate.
            asked = prompts or held_out.prompts
            ours, log_ratios, logged = self.baseline, [0.0] * len(self.baseline), self._logged
            if not is_reference:
                ours = self._draw(policy, asked, number + 1)
                logged = self._score(ours, file, run.summary.steps or 0)
                log_ratios = self._log_ratios(policy, reference, ours)
            metrics |= self._compare(ours, log_ratios, asked, file, policy.vocabulary.tokenizer)
            return metrics | {name: value for name, value in logged.items() if name not in metrics}
        greedy = self._greedy if is_reference else greedy_replies(run, policy, held_out.labelled.step)
        replies = zip(self._greedy, greedy, strict=True)
        texts = [{"prompt": prompt, "reference": theirs, "policy": own} for (prompt, theirs), (_, own) in replies]
        run.write_lines(file, texts)
        run.summary.replies = texts
        return metrics

    def _compare(
        self, ours: list[Rollout], log_ratios: list[float], prompts: list[Prompt], file: str, tokenizer: Tokenizer
    ) -> Metrics:
        """Write the policy's samples beside the reference's, and return their metrics."""
        run = self.run
        judges = self.rewards.judges if self.rewards and run.config.task == "eval" else {}
        verdicts = {name: compare_rollouts(run, judge, ours, self.baseline) for name, judge in judges.items()}
        fact = "reward" if self.rewards else "finished"
        rows = [
            {"prompt": b.prompt, "reference": b.reply, "policy": a.reply}
            | {f"{side}_{fact}": getattr(r, fact) for side, r in (("reference", b), ("policy", a))}
            | {"log_ratio": log_ratio}
            | ({"verdicts": {name: results[at] for name, results in verdicts.items()}} if verdicts else {})
            | ({"extra": a.extra} if a.extra else {})
            for at, (a, b, log_ratio) in enumerate(zip(ours, self.baseline, log_ratios, strict=True))
        ]
        run.write_lines(file, rows)
        pairs = zip(ours, self.baseline, strict=True)
        texts = [{"prompt": tokenizer.decode(b.prompt_ids), "reference": b.reply, "policy": a.reply} for a, b in pairs]
        run.summary.replies = texts[:: run.config.sampling.eval_samples][: run.config.train.show_replies]
        run.tracker.table(run.summary.steps or 0, "replies", texts[:100])

        def figures(places: Sequence[int]) -> Metrics:
            def part(items: Sequence[T]) -> list[T]:
                return [items[at] for at in places]

            measured = sample_metrics if self.rewards else unrewarded_metrics
            metrics = measured(part(ours), part(self.baseline), part(log_ratios))
            for name, results in verdicts.items():
                metrics |= prefixed(name, comparison_metrics(part(ours), part(results)))
            return metrics

        metrics = figures(range(len(ours)))
        source = {prompt.index: prompt.source for prompt in prompts}
        if len(set(source.values())) > 1:
            for name in dict.fromkeys(source.values()):
                metrics |= prefixed(name, figures([at for at, r in enumerate(ours) if source[r.index] == name]))
        return metrics

    def _draw(self, model: LoadedModel, prompts: list[Prompt], stream: int) -> list[Rollout]:
        return sample_rollouts(self.run, model, prompts, self.run.config.sampling.eval_samples, (HELD_OUT, stream))

    def _score(self, rollouts: list[Rollout], file: str, step: int) -> Metrics:
        write_samples(self.run, file, rollouts)  # they stay if the reward fails
        if not self.rewards:
            return {}
        counted = self.run.config.task == "eval"  # a restart of training repeats some evaluations, and not others
        logged = score_rollouts(self.run, self.rewards, self.held_out.prompts, rollouts, step=step, counted=counted)
        write_samples(self.run, file, rollouts)
        return logged

    def _log_ratios(self, policy: LoadedModel, reference: Reference, ours: list[Rollout]) -> list[float]:
        """The policy's scores of its replies, less the reference's. That one reads them after its own prompts."""
        plain = [replace(a, prompt_ids=b.prompt_ids) for a, b in zip(ours, self.baseline, strict=True)]
        ratios = (_log_probs(policy, ours) - reference.use(lambda model: _log_probs(model, plain))).tolist()
        require_finite(ratios)
        return ratios


def _differ(old: float | None, new: float | None) -> bool:
    return old != new if old is None or new is None else abs(old - new) > 1e-3


def _log_probs(model: LoadedModel, rollouts: list[Rollout]) -> Tensor:
    with progress("Scoring", len(rollouts)) as bar:
        return model.executor.score([rollout.example() for rollout in rollouts], bar)


def prepare_sampling(run: Run) -> tuple[RunData, Rewards]:
    """The prompts, and the rewards, which come first so that a wrong one is refused at once."""
    vocabulary = load_vocabulary(run.config)
    rewards = make_rewards(run, rendering_of(run, vocabulary))
    data = prepare_data(run, prompt_request(run.config), vocabulary)
    rewards.expect_columns(chain(data.train.other_columns(), data.held_out.other_columns()))
    prepare_engine(run, data)
    if run.config.task == "train":  # before the first weights load, which are the reward model's
        require_fit(run, Demand.of_prompts(run.config, data))
    pin_rewards(run, rewards)
    return data, rewards


def began_in_first_release(run: Run) -> bool:
    return run.summary.build_version == 1
