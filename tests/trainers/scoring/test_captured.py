"""The passes of fixed shapes that a GPU captures as CUDA graphs. A CPU runs them uncaptured."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from data.batching.batches import packed_batch
from data.examples import Example, Response
from tests.support import launch
from tests.trainers.architectures import VOCABULARY, build
from tests.trainers.fast_paths import (
    install,
    stand_in_for_attention,
    stand_in_for_mixers,
    trim_last_block,
    walk_as_documented,
)
from tests.trainers.scoring.test_fast_paths import packed
from tests.trainers.scoring.test_scoring import plain_scores
from trainers.distributed.ranks import join_ranks
from trainers.kernels import batched_delta, compiling
from trainers.kernels.mixers import passes_state
from trainers.models.token_rows import delta_of, train_rows
from trainers.scoring import captured, scorer_paths
from trainers.scoring.executor import Executor


def varied_batches():
    """Of several lengths, with more sharing and longer spans than the first. The last repeats the first's length."""
    rng = random.Random(0)

    def ids(count):
        return [rng.randrange(3, VOCABULARY) for _ in range(count)]

    sizes = [(2, 6, 2, 4), (1, 60, 9, 3), (20, 3, 2, 5), (1, 300, 2, 40), (3, 5, 2, 3)]
    return [
        [Example(ids(prompt), [Response(ids(reply + at)) for at in range(replies)]) for _ in range(count)]
        for count, prompt, replies, reply in sizes
    ]


def stand_in_for_a_gpu(monkeypatch):
    stand_in_for_attention(monkeypatch)
    stand_in_for_mixers(monkeypatch)
    monkeypatch.setattr(compiling, "_variant", lambda step, signature: step)


def all_gradients(model):
    return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "llama4_text", "qwen3_5_text", "lfm2"])
def test_padded_passes_give_a_plain_passs_scores_and_gradients(family, monkeypatch):
    stand_in_for_a_gpu(monkeypatch)
    monkeypatch.setattr(scorer_paths, "has_flash", lambda *_: True)  # so that the comparison can be in fp32
    scorer, plain, captures = packed(build(family)), build(family), []
    install(scorer, "The fused state passing")
    body = captured.CapturedBody(scorer, lambda work: captures.append(work) or work)
    for batches in (varied_batches(), varied_batches()[-2:]):
        scorer.zero_grad(), plain.zero_grad(), captures.clear()
        body.gradients.attach()
        for rows in batches:
            scores, expected = scorer(body.with_states(packed_batch(rows))), plain_scores(plain, rows)
            torch.testing.assert_close(scores, expected, rtol=1e-4, atol=1e-4)
            scores.sum().backward(), expected.sum().backward()
        assert (all_gradients(scorer) - all_gradients(plain)).norm() < 1e-4 * all_gradients(plain).norm()
    assert captures == []


@pytest.mark.parametrize(
    ("family", "fused", "captures"),
    [("qwen3_5_text", True, True), ("qwen3_5_text", False, False), ("bamba", True, False)],
)
def test_a_hybrid_is_captured_only_if_its_state_passing_is_fused(family, fused, captures, monkeypatch, caplog):
    stand_in_for_a_gpu(monkeypatch)
    scorer = packed(build(family), torch.bfloat16)
    install(scorer, "Variable-length attention", *["The fused state passing"] * fused)
    assert captured.can_capture(scorer) == captures and "is not used" not in caplog.text
    for mixer in filter(passes_state, scorer.modules()):
        mixer.forward.passes_state = False
        assert not captured.can_capture(scorer)


def test_a_kernel_that_loses_the_states_at_a_branch_is_not_used(monkeypatch, caplog):
    def along_the_row(plan, *others):
        walk_as_documented(replace(plan, parents=torch.arange(len(plan.parents))), *others)

    stand_in_for_a_gpu(monkeypatch)
    monkeypatch.setattr(batched_delta, "walk_trees", along_the_row)
    install(scorer := packed(build("qwen3_5_text"), torch.bfloat16), "The fused state passing")
    assert not scorer.fused_mixers and "The fused state passing is not used: it differs" in caplog.text


def test_two_ranks_with_graphs_give_a_plain_passs_gradients_even_if_only_one_loses_them(tmp_path):
    launch(tmp_path, ranks=2, script=Path(__file__).with_name("captured_on_two_ranks.py"))
    results = json.loads((tmp_path / "results.json").read_text())
    assert all(result["error"] < 1e-4 for result in results.values())
    assert {name: result["graphs"] for name, result in results.items()} == {
        "several micro-batches": [True, True],
        "a rank without examples": [True, True],
        "a gradient left over": [True, True],
        "a later hook": [True, False],
        "an earlier hook": [True, False],
    }


def test_a_row_grows_by_at_most_a_quarter_to_one_of_few_lengths():
    lengths = {tokens: captured.padded_length(tokens) for tokens in range(512, 8193)}
    assert all(tokens <= length <= 1.25 * tokens for tokens, length in lengths.items())
    assert len(set(lengths.values())) == 21 and lengths[8192] == 8192


@pytest.fixture
def executor(monkeypatch):
    stand_in_for_attention(monkeypatch)
    install(scorer := packed(build("llama"), torch.bfloat16), "Variable-length attention")
    executor = Executor(scorer, join_ranks(), 64)
    executor.may_capture = True
    return executor


def row_lengths(executor):
    """Of the passes of one step."""
    seen, embeddings = [], executor.scorer.model.get_input_embeddings()
    forward = embeddings.forward
    embeddings.forward = lambda ids: seen.append(ids.shape[1]) or forward(ids)
    shard = executor.shard(varied_batches()[0], training=True).built()
    executor.within_memory(lambda: executor.backward(shard, lambda micro, scores: scores.sum()))
    embeddings.forward = forward
    return seen


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.norm.requires_grad_(False),
        lambda model: model.model.norm.register_forward_hook(lambda *_: None),
        lambda model: model.model.norm.weight.register_hook(lambda _: None),
        lambda model: model.model.norm.weight.register_post_accumulate_grad_hook(lambda _: None),
        lambda model: setattr(model.model.norm.weight, "data", torch.ones(32)),
    ],
    ids=["frozen", "a hook on a layer", "a hook on a weight", "a hook on its gradient", "moved"],
)
def test_the_graphs_end_with_a_change_that_they_would_miss(change, executor):
    with executor.training():
        assert row_lengths(executor) == [128]
        change(executor.scorer.model)
        assert row_lengths(executor) == [32]


def test_preftunes_own_hooks_keep_the_graphs_and_their_rows_get_their_gradient(executor):
    model = executor.scorer.model
    train_rows(model, model.get_input_embeddings(), [varied_batches()[0][0].prompt[0]])
    trim_last_block(executor.scorer)
    assert row_lengths(executor) == [32] and executor.scorer.trims
    expected = delta_of(model.get_input_embeddings()).grad
    with executor.training():
        assert row_lengths(executor) == [128]
    assert (delta_of(model.get_input_embeddings()).grad - expected).norm() < 0.03 * expected.norm()


def test_a_later_round_captures_no_hook(executor):
    with executor.training():
        executor.scorer.model.model.norm.register_forward_hook(lambda *_: None)
    with executor.training():
        assert row_lengths(executor) == [32]


def test_a_model_whose_own_head_runs_gets_no_graphs(executor):
    executor.scorer.logits = None
    with executor.training():
        assert row_lengths(executor) == [32]


def test_the_graphs_are_the_first_to_go_when_memory_runs_out(executor, monkeypatch, caplog):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    freed = []
    executor.spare_memory["a reward model"] = lambda: freed.append(True)
    with executor.training():
        monkeypatch.setattr(captured, "_Row", too_large)
        assert row_lengths(executor) == [32] and executor.micro_tokens == 64
    assert "Out of memory. Continuing without CUDA graphs or a reward model" in caplog.text and freed == [True]


def test_graphs_that_do_not_read_their_new_inputs_are_not_used(executor, monkeypatch, caplog):
    def only_once(work):
        waiting = [work]
        return lambda: waiting and waiting.pop()()

    monkeypatch.setattr(captured, "GraphPool", lambda device: only_once)
    with executor.training():
        assert row_lengths(executor) == [32]
    assert "A CUDA graph is not used: it differs" in caplog.text
