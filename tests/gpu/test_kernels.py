"""The GPU's kernels against plain passes."""

from copy import deepcopy
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

from conf.schema import Config
from data.batching.batches import packed_batch
from tests.gpu.support import (
    GPU,
    REHEARSED,
    fast,
    needs_gpu,
    not_rehearsed,
    our_warnings,
    relative_errors,
    scores_and_gradient,
)
from tests.trainers.architectures import build
from tests.trainers.fast_paths import fresh_compiler, install, walk_as_documented
from tests.trainers.patches.test_fusing import made
from tests.trainers.scoring.test_captured import all_gradients, varied_batches
from tests.trainers.scoring.test_scoring import examples, plain_scores
from trainers.kernels import batched_delta, rotary
from trainers.kernels.head import fused_kernels
from trainers.kernels.varlen import FlexAttention, VarlenAttention
from trainers.patches import state_passing
from trainers.patches.fast_path import random_tensors, trial_forest
from trainers.scoring.scorer import Scorer

pytestmark = needs_gpu


@pytest.fixture
def compiled_anew(monkeypatch):
    """Forget what earlier tests compiled, so that only loading can have compiled what a pass needs."""
    monkeypatch.setattr(rotary, "FUSED", set())
    return fresh_compiler(monkeypatch, runs_as_traced=REHEARSED)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "mistral", "gemma2", "qwen3_5_text", "lfm2", "bamba"])
def test_the_kernels_are_used_and_give_a_plain_passs_scores_and_gradients(family, caplog):
    plain = build(family)
    for weight in plain.parameters() if family == "qwen3_5_text" else ():  # rounding them alone would move its scores
        weight.data = weight.data.bfloat16().float()
    scorer = fast(family, model=deepcopy(plain))
    assert scorer.attention is VarlenAttention and scorer.kernels == fused_kernels() and our_warnings(caplog) == []
    rows, count = [*examples(), *varied_batches()[1], *varied_batches()[2]], len(packed_batch(examples()).ends)
    scores, ours = scores_and_gradient(scorer.model, scorer(packed_batch(rows).to(GPU)))
    expected, theirs = scores_and_gradient(plain, plain_scores(plain, rows))
    torch.testing.assert_close(scores[:count], expected[:count], rtol=2e-3, atol=0.02)
    most = 0.02 * theirs.norm()
    if family == "qwen3_5_text":  # transformers' own pass in bf16 is a tenth off, so the test in fp32 is the strict one
        with torch.autocast(GPU.type, torch.bfloat16):
            rough = plain_scores(plain.to(GPU), rows)
        most = 1.5 * (scores_and_gradient(plain, rough)[1] - theirs).norm()
    assert (ours - theirs).norm() < most


@pytest.mark.parametrize("gpu", ["this", "before_ampere"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_in_fp16_the_kernels_are_five_times_as_near_to_a_plain_pass(family, gpu, request, caplog):
    if gpu != "this":
        request.getfixturevalue(gpu)
    scores, gradient = relative_errors(scorer := fast(family, torch.float16), build(family), examples())
    assert scores < 4e-4 and gradient < 4e-3
    assert scorer.attention is VarlenAttention and our_warnings(caplog) == []


@not_rehearsed  # a CPU has no backward pass for it
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks_go_through_flexattention_at_any_length(family, caplog):
    settings = {"head_dim": 16} | ({"num_local_experts": 2} if family == "gpt_oss" else {})  # so that all are chosen
    scorer = fast(family, torch.float16, build(family, **settings))
    assert scorer.attention is FlexAttention and our_warnings(caplog) == []
    for number, rows in enumerate(varied_batches()):
        with torch.compiler.set_stance("fail_on_recompile" if number > 2 else "default"):
            scores, gradient = relative_errors(scorer, build(family, **settings), rows)
        assert scores < 4e-4 and gradient < 4e-3


@not_rehearsed
def test_experts_multiply_in_bf16(monkeypatch, caplog):
    scorer, seen, grouped_mm = fast("qwen3_moe", model=build("qwen3_moe", num_experts=2)), set(), F.grouped_mm
    monkeypatch.setattr(
        F, "grouped_mm", lambda a, b, **rest: (b.is_cuda and seen.add(b.dtype)) or grouped_mm(a, b, **rest)
    )
    scores, gradient = relative_errors(scorer, build("qwen3_moe", num_experts=2), examples())
    assert seen == {torch.bfloat16} and scores < 2e-3 and gradient < 0.03 and our_warnings(caplog) == []


@not_rehearsed
def test_whole_rows_of_a_delta_net_train_where_flash_linear_attention_is_installed():
    if not find_spec("fla"):
        pytest.skip("needs flash-linear-attention")
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    scorer, plain = Scorer(build("qwen3_5_text", **sizes).to(GPU), torch.bfloat16), build("qwen3_5_text", **sizes)
    install(scorer, "flash-linear-attention", config=Config())
    scorer(scorer.batch_of(examples())).sum().backward()
    state_passing.use_plain_delta_rule(plain.model.layers[0].linear_attn)
    plain_scores(plain, examples()).sum().backward()
    assert torch.cosine_similarity(all_gradients(scorer), all_gradients(plain), 0) > 0.98


def test_delta_nets_in_fp32_give_a_plain_passs_scores_and_gradients(caplog):
    scorer, plain = fast("qwen3_5_text", torch.float32), build("qwen3_5_text")
    scores, ours = scores_and_gradient(scorer.model, scorer(packed_batch(examples()).to(GPU)))
    expected, theirs = scores_and_gradient(plain, plain_scores(plain, examples()))
    torch.testing.assert_close(scores, expected, rtol=1e-4, atol=1e-4)
    assert (ours - theirs).norm() < 2e-3 * theirs.norm() and our_warnings(caplog) == []


@not_rehearsed
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("keys", "values", "dtype"), [(128, 128, torch.bfloat16), (24, 40, torch.float16)])
def test_the_state_kernel_walks_a_forest_as_a_loop_does(backward, keys, values, dtype):
    plan = batched_delta.ChunkPlan.of(trial_forest(700), GPU, 48)
    sizes = [(49, 4, keys, values), (48, 4, keys, values), (48, 4, 64, values), *[(48, 4, 64, keys)] * 2, (48, 4, 1, 1)]
    finals, *others, kept = (part / 16 for part in random_tensors(GPU, *sizes))
    finals[0] = 0
    ours, plain = ([finals.clone(), *(part.to(dtype, copy=True) for part in others), kept + 0.7] for _ in range(2))
    batched_delta.walk_trees(plan, backward, *ours)
    walk_as_documented(plan, backward, *plain)
    for a, b in zip([ours[0][1:], *ours[1:3]], [plain[0][1:], *plain[1:3]], strict=True):
        assert (a - b).float().norm() <= (1e-3 if dtype == torch.float16 else 5e-3) * b.float().norm()


@pytest.mark.parametrize("weights", ["fp32", "lora"])
def test_the_fused_layers_add_up_gradients_and_compile_nothing_for_new_shapes(weights, compiled_anew, caplog):
    model, plain = made("qwen3", weights)
    scorer, batches = fast("qwen3", model=model), (examples(), examples()[1:], examples()[:1])
    assert our_warnings(caplog) == [] and scorer.kernels == fused_kernels() and rotary.FUSED
    at_load = len(compiled_anew)
    for rows in batches:
        scorer(packed_batch(rows).to(GPU)).sum().backward()
    assert len(compiled_anew) == at_load > 0
    sum(plain_scores(plain, rows).sum() for rows in batches).backward()
    ours, theirs = (
        torch.cat([weight.grad.flatten().cpu() for weight in side.parameters() if weight.requires_grad])
        for side in (model, plain)
    )
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
