"""Greedy completions of the first held-out prompts, for the user to read."""

from dataclasses import dataclass, replace

from data.examples import Example
from data.tokens.completion_text import markers_of
from data.tokens.tokenizer import decode_with_marks
from pipeline.evaluation.evaluator import Evaluator, completions_file
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.runs.summary import Metrics
from pipeline.setup.models import Models
from trainers.distributed.sharding import is_sharded
from trainers.sampling.sampler import engine_for
from trainers.scoring.loaded import LoadedModel

_SHOWN_TOKENS = 128  # unless the user sets a limit


def greedy_completions(run: Run, model: LoadedModel, examples: list[Example]) -> list[tuple[str, str]]:
    """Prompts with their completions. A sharded model may not fit one device, so it generates none."""
    config, tokenizer = run.config, model.vocabulary.tokenizer
    prompts = [example.prompt for example in examples[: config.train.show_replies]]
    if not prompts or config.mode.trains_reward_model or is_sharded(model.scorer):
        return []
    limit = min(config.sampling.max_new_tokens, config.data.max_length - max(map(len, prompts)))
    if "sampling.max_new_tokens" not in config.overridden:
        limit = min(limit, _SHOWN_TOKENS)
    settings = replace(config.sampling, temperature=0, max_new_tokens=limit)
    turns = engine_for(model, settings).sample(prompts, 1, [[0]] * len(prompts))
    return [
        (decode_with_marks(tokenizer, turn.input.ids), markers_of(tokenizer).decode(turn, tokenizer))
        for (turn,) in turns
    ]


@dataclass
class BeforeAndAfter(Evaluator):
    """The policy's completions before and after training."""

    examples: list[Example]

    def measure(self, models: Models, state: TrainState, metrics: Metrics) -> Metrics:
        if state.step == self.run.summary.first_step:
            before = greedy_completions(self.run, models.policy, self.examples)
            self.run.summary.replies = [{"prompt": prompt, "before": text} for prompt, text in before]
        return metrics

    def finish(self, models: Models, state: TrainState) -> None:
        shown = self.run.summary.replies or []
        for entry, (_, text) in zip(shown, greedy_completions(self.run, models.policy, self.examples), strict=False):
            entry["after"] = text
        self.run.tracker.table(state.step, "replies", shown)


@dataclass
class ReferenceComparison(Evaluator):
    """The policy's completions beside the reference's."""

    examples: list[Example]

    def use_reference(self, reference: LoadedModel, fingerprint: str) -> None:
        self.theirs = greedy_completions(self.run, reference, self.examples)

    def measure(self, models: Models, state: TrainState, metrics: Metrics) -> Metrics:
        ours = self.theirs if self.is_reference(state) else greedy_completions(self.run, models.policy, self.examples)
        both = zip(self.theirs, ours, strict=True)
        shown = [{"prompt": prompt, "reference": theirs, "policy": own} for (prompt, theirs), (_, own) in both]
        self.run.write_lines(completions_file(state), shown)
        self.run.summary.replies = shown
        return metrics
