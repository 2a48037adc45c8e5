"""How far training has moved the model on a few general conversations, which have nothing to do with its data."""

import json
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib.resources import files

import torch
from torch import Tensor

from data.batching.batches import Batch
from data.corpus.rendering import Rendering
from data.errors import Drop, UserError
from data.examples import Example
from data.records import Record
from pipeline.evaluation.evaluator import Evaluator
from pipeline.process.console import activity
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.setup.models import Models
from trainers.kernels.divergence import FORWARD_KL, over_top_tokens
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.scorer import Scorer
from trainers.scoring.tokens import next_token_log_probs, read_tokens

_TOP_TOKENS = 32


class DriftEvaluator(Evaluator):
    """The KL from the reference per token. Only the reference's likeliest tokens are kept, so it can be freed."""

    def __init__(self, run: Run, rendering: Rendering) -> None:
        super().__init__(run)
        self.examples, self._tokens = _general_examples(rendering), len(rendering.tokenizer)

    @activity("Measuring the drift")
    def use_reference(self, reference: LoadedModel, fingerprint: str) -> None:
        if self.examples:
            top = read_tokens(reference.executor, self.examples, 2 * _TOP_TOKENS, lambda _: partial(_top, self._tokens))
            self._log_probs, self._ids = top.T.split(_TOP_TOKENS, 1)

    @activity("Measuring the drift")
    def finish(self, models: Models, state: TrainState) -> None:
        if self.examples:
            executor, ids = models.policy.executor, self._ids.long().to(self.run.ranks.device)
            own = read_tokens(executor, self.examples, _TOP_TOKENS, lambda places: partial(_picked, ids[places]))
            self.run.summary.drift = max(over_top_tokens(own.T, self._log_probs, FORWARD_KL).mean().item(), 0.0)


def _general_examples(rendering: Rendering) -> list[Example]:
    """Through the chat template if there is one. A row that the template or the length limit refuses is left out."""
    encoder, examples = rendering.encoder(), []
    for line in files("data").joinpath("general/train.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        with suppress(Drop, UserError):
            draft = encoder.drafter.draft_as_chat(Record(row["prompt"], [f" {row['completion']}"]), Counter())[0]
            examples.append(encoder.fit(draft, encoder.encode([draft])[0]))
    return examples


def _top(tokens: int, scorer: Scorer, batch: Batch) -> Tensor:
    """[2K, scored] the highest log-probabilities, and then their tokens."""
    tops = (part[:, :tokens].topk(_TOP_TOKENS) for _, part in next_token_log_probs(scorer, batch))
    return torch.cat([torch.cat([top.values, top.indices], 1) for top in tops]).T


def _picked(ids: Tensor, scorer: Scorer, batch: Batch) -> Tensor:
    return torch.cat([part.gather(1, ids[rows]) for rows, part in next_token_log_probs(scorer, batch)]).T
