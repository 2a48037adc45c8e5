"""How far bf16 takes a model's scores from those of fp32, measured as it loads."""

import torch

from data.batching.batches import make_batch
from data.examples import Example, Response
from data.tokens.tokenizer import Tokenizer
from trainers.distributed.sharding import reshard
from trainers.models.structure import is_reward_model
from trainers.patches.widening import widen_layers
from trainers.scoring.scorer import Scorer

MOST_ERROR = 0.06  # nats for a token. GPT-2 and SmolLM2 measure up to 0.02, and pythia-70m 0.09 to 0.22.
_TEXT = (
    "Can you tell me how to make a cup of tea? Boil some water, pour it over the leaves, and wait for a few minutes."
)


@torch.no_grad()
def bf16_error(scorer: Scorer, tokenizer: Tokenizer) -> float:
    """The median difference in a token's log-probability, which a mixture's rare change of experts leaves alone."""
    if scorer.precision == torch.float32 or is_reward_model(scorer.model):
        return 0.0
    ids = tokenizer(_TEXT)["input_ids"][:24]
    example = Example(ids[:1], [Response(ids[1 : at + 1], [False] * (at - 1) + [True]) for at in range(1, len(ids))])
    batch = make_batch([example], scorer.packed).to(scorer.model.device)
    rounded = scorer(batch)
    widen_layers(scorer.model)
    precision, scorer.precision = scorer.precision, torch.float32
    try:
        exact = scorer(batch)
    finally:
        scorer.precision = precision
    reshard(scorer)
    return (rounded - exact).abs().median().item()
