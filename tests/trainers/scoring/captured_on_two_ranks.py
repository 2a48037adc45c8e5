"""Steps in the fixed shapes of CUDA graphs on two ranks, which reduce their gradients without DDP."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

import pytest
import torch

from tests.trainers.architectures import build
from tests.trainers.fast_paths import install, stand_in_for_attention
from tests.trainers.scoring.test_captured import all_gradients, varied_batches
from tests.trainers.scoring.test_fast_paths import packed
from tests.trainers.scoring.test_scoring import plain_scores
from trainers.distributed.ranks import join_ranks
from trainers.scoring import captured
from trainers.scoring.executor import Executor


def step(executor, rows, left_over=False):
    """The gradient's relative error, and whether each rank still has its graphs."""
    executor.scorer.zero_grad()
    if left_over:  # as from a callback. The ranks' average of it is 0.
        executor.scorer.model.model.norm.weight.grad = torch.full((32,), 2.0 * ranks.rank - 1)
    executor.backward(executor.shard(rows, training=True), lambda micro, scores: scores.sum())
    plain_scores(plain := build("llama"), rows).sum().backward()
    error = (all_gradients(executor.scorer) - all_gradients(plain)).norm() / all_gradients(plain).norm()
    assert not executor.is_replicated
    return {"error": max(ranks.gather(error.item())), "graphs": ranks.gather(bool(executor._captured))}


def new_executor():
    install(scorer := packed(build("llama")), "Variable-length attention")
    scorer.model.model.norm.weight.data += ranks.rank  # the first rank's weights count, as under DDP
    executor = Executor(scorer, ranks, 64)
    executor.may_capture = True
    return executor


def hook_on_the_second_rank(executor):
    if ranks.rank:
        executor.scorer.model.model.norm.register_forward_hook(lambda *_: None)


if __name__ == "__main__":
    stand_in_for_attention(patch := pytest.MonkeyPatch())
    patch.setattr(captured, "has_flash", lambda *_: True)  # so that the comparison can be in fp32
    ranks, results, many = join_ranks(), {}, varied_batches()[2]
    with (executor := new_executor()).training():
        results["several micro-batches"] = step(executor, many)
        results["a rank without examples"] = step(executor, many[:1])
        results["a gradient left over"] = step(executor, many, left_over=True)
        hook_on_the_second_rank(executor)
        results["a later hook"] = step(executor, many)
    hook_on_the_second_rank(executor := new_executor())
    with executor.training():
        results["an earlier hook"] = step(executor, many)
    if ranks.main:
        Path("results.json").write_text(json.dumps(results))
