"""Per-token scores for groups of completions, at the temperature at which they were sampled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from data.batching.batches import Batch, batch_tokens
from data.examples import Example, Response
from trainers.kernels.head import OtherHead, token_log_probs_entropy_kl
from trainers.scoring.executor import Executor, Shard
from trainers.scoring.scorer import Reading, Scorer

_WHOLE_ROWS = 128  # of logits at once


def token_shard(
    executor: Executor, groups: Sequence[Example], temperature: float, *, training: bool, with_balance: bool = False
) -> Shard:
    """This rank's shard of some groups. Its scores are [3, tokens]: log-probability, entropy and KL."""
    packed, read = executor.scorer.packed, partial(token_scores, temperature=temperature)
    for_each_rank = sum(batch_tokens([group], packed) for group in groups) // executor.ranks.size + 1
    parts = [part for group in groups for part in _divided(group, min(executor.micro_tokens, for_each_rank), packed)]
    sizes = [sum(completion.trained for completion in part.responses) for part in parts]
    micro_batches = executor.micro_batches(parts, sizes, int(training), with_balance)
    return Shard([replace(m, read=read) for m in micro_batches], (3 + with_balance, sum(sizes)), with_balance)


def completion_log_probs(executor: Executor, groups: Sequence[Example], temperature: float) -> Tensor:
    """[tokens] the completions' log-probabilities, without gradient, on every rank's CPU."""

    def score() -> Tensor:
        return executor.forward(token_shard(executor, groups, temperature, training=False))[0].cpu()

    return executor.within_memory(score)


def read_tokens(
    executor: Executor, examples: Sequence[Example], rows: int, read_at: Callable[[Tensor], Reading]
) -> Tensor:
    """[rows, tokens] without gradient, on every rank's CPU. `read_at` makes the reading of some tokens' places."""

    def read() -> Tensor:
        shard = token_shard(executor, examples, 1.0, training=False)
        micro_batches = [replace(m, read=read_at(m.places) if m.examples else None) for m in shard.micro_batches]
        return executor.forward(Shard(micro_batches, (rows, shard.shape[1]))).cpu()

    return executor.within_memory(read)


def next_token_log_probs(scorer: Scorer, batch: Batch) -> Iterator[tuple[slice, Tensor]]:
    """Without gradient: a few of the scored tokens at a time, with [those, vocabulary] log-probabilities."""
    if not scorer.logits:
        yield slice(None), scorer.all_logits(batch).log_softmax(1)
        return
    states, head = predicting_states(scorer, batch), scorer.model.get_output_embeddings()
    for part in (slice(first, first + _WHOLE_ROWS) for first in range(0, len(states), _WHOLE_ROWS)):
        yield part, scorer.logits.of(head(states[part]).float()).log_softmax(1)


def _divided(group: Example, budget: int, packed: bool) -> Iterator[Example]:
    """Divide a group into parts within the budget. A packed part may always hold twice its prompt's tokens."""
    limit, part = max(budget, 2 * len(group.prompt)) if packed else budget, list[Response]()
    for completion in group.responses:
        if part and batch_tokens([Example(group.prompt, [*part, completion])], packed) > limit:
            yield replace(group, responses=part)
            part = []
        part.append(completion)
    yield replace(group, responses=part)


def predicting_states(scorer: Scorer, batch: Batch) -> Tensor:
    return scorer.final_states(batch, batch.predictors).to(scorer.precision)


def token_scores(scorer: Scorer, batch: Batch, temperature: float, other: OtherHead | None = None) -> Tensor:
    if scorer.logits:
        head, transform = scorer.model.get_output_embeddings(), scorer.logits.at(temperature)
        return token_log_probs_entropy_kl(
            predicting_states(scorer, batch), head, batch.targets, transform, scorer.kernels, other
        )
    log_probs = (scorer.all_logits(batch) / temperature).log_softmax(1)
    entropy = torch.special.entr(log_probs.detach().exp()).sum(1)
    return torch.stack([log_probs.gather(1, batch.targets[:, None])[:, 0], entropy, torch.zeros_like(entropy)])
