"""Measuring a policy against its reference on held-out data: for `task=eval`, and while a run samples."""

import logging
from dataclasses import dataclass, field, replace

from torch import Tensor

from conf.schema import Mode
from pipeline.process.console import progress, say
from pipeline.runs.run import Run
from pipeline.sampled.engine import prepare_engine
from pipeline.sampled.grading import make_rewards, pin_rewards, score_rollouts
from pipeline.sampled.rollouts import Prompt, Rollout, sample_rollouts
from pipeline.sampled.sample_metrics import sample_metrics
from pipeline.sampled.stored_samples import read_samples, write_samples
from pipeline.stages.data_stage import RunData, other_view, prepare_data, prompt_request, rendering_of
from pipeline.stages.fitting import Demand, require_fit
from pipeline.stages.held_out import HeldOutExamples, prefixed
from pipeline.stages.loop_stage import greedy_replies
from pipeline.stages.model_stage import Reference, cached_scores
from trainers.models.vocabulary import load_vocabulary
from trainers.objectives.objectives import Metrics, Objective, make_objective
from trainers.rewards.rewards import Rewards
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.reference import ReferenceScores
from trainers.training.loop import Trainer, require_finite

log = logging.getLogger("preftune")

_SAMPLED_PROMPTS = 256  # unless a key says otherwise
_HELD_OUT = 1  # a stream of random numbers; training draws from 0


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
        if mode.trains_as == "sft" and mode.name == "iterative":
            mode = replace(mode, name="dpo", loss=None)
        limit = _most_prompts(run)
        sampled = data.held_out.sample(limit)
        if len(sampled) < len(data.held_out):
            say(
                f"Evaluation samples {len(sampled):,} of the {len(data.held_out):,} held-out prompts. "
                f"For all, set sampling.eval_prompts={len(data.held_out)}."
            )
        prompts = [Prompt.from_row(row) for row in sampled.table]
        if mode.name == "grpo":  # its loss is one of samples, so labelled replies have none
            return cls(make_objective(Mode()), prompts=prompts)
        held_out = cls(make_objective(mode), prompts=prompts)
        if corpus := other_view(config, data, held_out.objective.view):
            if config.task == "train" and len(sampled) < len(data.held_out):  # every round scores them again
                corpus = corpus.sample(limit)
            held_out.labelled = HeldOutExamples.of(corpus, held_out.objective, config.data.max_length)
        return held_out


def _most_prompts(run: Run) -> int | None:
    """How many held-out prompts are sampled. The first release took all, and its runs go on so."""
    config = run.config
    default = None if began_in_first_release(run) else _SAMPLED_PROMPTS
    return config.sampling.eval_prompts or config.data.max_eval_examples or default


class Evaluator:
    """Holds what the reference gave on the held-out data, and measures policies against it."""

    def __init__(self, run: Run, held_out: HeldOutData, rewards: Rewards | None) -> None:
        self.run, self.held_out, self.rewards = run, held_out, rewards
        self.reference = ReferenceScores()
        self.baseline: list[Rollout] = []  # the reference's samples
        self._greedy: list[tuple[str, str]] = []  # the reference's replies, where there is no reward to sample for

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
        self._score(self.baseline, file)  # anew in a restart, as the reward may have been mended
        if any(
            old is not None and abs(old - new.score) > 1e-3 for old, new in zip(earlier, self.baseline, strict=True)
        ):
            log.warning("The reward now scores the same replies differently. Finished rounds keep their old figures.")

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
            return metrics | self._compare_samples(policy, reference, number, file, is_reference, asked)
        ours = self._greedy if is_reference else greedy_replies(run, policy, held_out.labelled.step)
        replies = zip(self._greedy, ours, strict=True)
        texts = [{"prompt": prompt, "reference": theirs, "policy": own} for (prompt, theirs), (_, own) in replies]
        run.write_lines(file, texts)
        run.summary.replies = texts
        return metrics

    def _compare_samples(
        self,
        policy: LoadedModel,
        reference: Reference,
        number: int,
        file: str,
        is_reference: bool,
        prompts: list[Prompt],
    ) -> Metrics:
        run = self.run
        ours, log_ratios = self.baseline, [0.0] * len(self.baseline)
        if not is_reference:
            ours = self._draw(policy, prompts, number + 1)
            self._score(ours, file)
            log_ratios = (_log_probs(policy, ours) - self._reference_log_probs(reference, ours)).tolist()
            require_finite(log_ratios)
        rows = [
            {"prompt": b.prompt, "reference": b.reply, "policy": a.reply, "reference_reward": b.reward}
            | {"policy_reward": a.reward, "log_ratio": log_ratio}
            for a, b, log_ratio in zip(ours, self.baseline, log_ratios, strict=True)
        ]
        run.write_lines(file, rows)
        spell = policy.vocabulary.tokenizer.decode
        pairs = zip(ours, self.baseline, strict=True)
        texts = [{"prompt": spell(b.prompt_ids), "reference": b.reply, "policy": a.reply} for a, b in pairs]
        run.summary.replies = texts[:: run.config.sampling.eval_samples][: run.config.train.show_replies]
        run.tracker.table(run.summary.steps or 0, "replies", texts[:100])
        metrics = sample_metrics(ours, self.baseline, log_ratios)
        source = {prompt.index: prompt.source for prompt in prompts}
        if len(set(source.values())) > 1:
            compared = list(zip(ours, self.baseline, log_ratios, strict=True))
            for name in dict.fromkeys(source.values()):
                part = [item for item in compared if source[item[0].index] == name]
                metrics |= prefixed(name, sample_metrics(*zip(*part, strict=True)))
        return metrics

    def _draw(self, model: LoadedModel, prompts: list[Prompt], stream: int) -> list[Rollout]:
        return sample_rollouts(self.run, model, prompts, self.run.config.sampling.eval_samples, (_HELD_OUT, stream))

    def _score(self, rollouts: list[Rollout], file: str) -> None:
        assert self.rewards
        write_samples(self.run, file, rollouts)  # they stay if the reward fails
        score_rollouts(self.run, self.rewards, self.held_out.prompts, rollouts)
        write_samples(self.run, file, rollouts)

    def _reference_log_probs(self, reference: Reference, ours: list[Rollout]) -> Tensor:
        """The reference's scores of the policy's replies, after its own prompts."""
        plain = [replace(a, prompt_ids=b.prompt_ids) for a, b in zip(ours, self.baseline, strict=True)]
        return reference.use(lambda model: _log_probs(model, plain))


def _log_probs(model: LoadedModel, rollouts: list[Rollout]) -> Tensor:
    with progress("Scoring", len(rollouts)) as bar:
        return model.executor.score([rollout.example() for rollout in rollouts], bar)


def prepare_sampling(run: Run) -> tuple[RunData, Rewards]:
    """The prompts, and the rewards, which come first so that a wrong one is refused at once."""
    vocabulary = load_vocabulary(run.config)
    rewards = make_rewards(run, rendering_of(run, vocabulary))
    data = prepare_data(run, prompt_request(run.config), vocabulary)
    prepare_engine(run, data)
    if run.config.task == "train":  # before the first weights load, which are the reward model's
        require_fit(run, Demand.of_prompts(run.config, data))
    pin_rewards(run, rewards)
    return data, rewards


def began_in_first_release(run: Run) -> bool:
    return run.summary.build_version == 1
