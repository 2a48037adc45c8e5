"""Giving rollouts their rewards, with the work shared between the ranks."""

from collections.abc import Sequence

from accelerate.utils import set_seed

from data.corpus.rendering import Rendering
from pipeline.runs.run import Run
from pipeline.sampled.rollouts import Prompt, Rollout
from trainers.models.builder import compute_precision
from trainers.rewards.classifier import Classifier
from trainers.rewards.rewards import Rewards
from trainers.rewards.terms import Reply


def make_rewards(run: Run, rendering: Rendering) -> Rewards:
    config, device = run.config, run.ranks.device
    return Rewards(config.reward, rendering, device, compute_precision(config, device), config.model.trust_remote_code)


def pin_rewards(run: Run, rewards: Rewards) -> None:
    """Record the reward models, which a restart must find again. A function may change, as it may need mending."""
    for term in rewards.terms.values():
        if isinstance(term, Classifier):
            run.pin(term.files.setting, term.fingerprint(), f"The model at {term.files.setting}={term.files.path}")


def score_rollouts(run: Run, rewards: Rewards, prompts: Sequence[Prompt], rollouts: Sequence[Rollout]) -> None:
    """Fill in the rollouts' rewards. A prompt's samples go to the reward together."""
    ranks, by_index = run.ranks, {prompt.index: prompt for prompt in prompts}
    owner = {index: at % ranks.size for at, index in enumerate(by_index)}
    mine = [rollout for rollout in rollouts if owner[rollout.index] == ranks.rank]
    replies = [
        Reply(by_index[r.index].record, by_index[r.index].columns, r.reply, len(r.reply_ids), r.finished) for r in mine
    ]
    # A reward that draws random numbers repeats itself after a restart.
    set_seed(hash((run.config.seed, *(token for rollout in mine for token in rollout.reply_ids))) % 2**32)
    scored = rewards(replies)
    shares = [iter(share) for share in ranks.gather(scored)]
    for rollout in rollouts:
        rollout.reward, rollout.terms = next(shares[owner[rollout.index]])
