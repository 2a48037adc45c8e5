"""What only a GPU can show. `make gpu` runs these tests, so they need no download, and no package beyond its wheels.

With PREFTUNE_REHEARSAL set, as under `make gpu-rehearsal`, their bodies run on the CPU, with stand-ins for its kernels.
"""

import math
import os
import subprocess
import sys
from contextlib import contextmanager
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from conf.schema import Config, Sampling
from data.batching.batches import packed_batch, to_device
from pipeline.job import _prepare_device
from tests.pipeline.algorithms import test_grpo as test_online
from tests.support import Result, pair_rows, plain_log_prob, plainly
from tests.tiny import saved
from tests.trainers.architectures import VOCABULARY, build
from tests.trainers.fast_paths import ATTENTION_AND_HEAD, FUSED_LAYERS, fresh_compiler, install, walk_as_documented
from tests.trainers.models.test_published import assert_scores_as_trained, held_out
from tests.trainers.models.test_quantization import rounded
from tests.trainers.patches.test_fusing import made
from tests.trainers.sampling import test_fixed_step
from tests.trainers.scoring.test_captured import all_gradients, stand_in_for_a_gpu, varied_batches
from tests.trainers.scoring.test_scoring import examples, gradients, plain_scores
from tests.trainers.training import test_adamw
from tests.trainers.training.test_loop import trainer_and_step
from trainers.distributed import sharding
from trainers.distributed.ranks import join_ranks
from trainers.kernels import batched_delta, head, linear, rotary, varlen
from trainers.kernels.head import fused_kernels
from trainers.kernels.varlen import FlexAttention, VarlenAttention
from trainers.memory.estimate import SamplingBudget
from trainers.models import builder
from trainers.models.structure import blocks
from trainers.patches import state_passing
from trainers.patches.fast_path import random_tensors, trial_forest
from trainers.runtime.memory import free_memory
from trainers.sampling.engine import SamplingEngine
from trainers.scoring import captured, loaded
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer
from trainers.scoring.scorer_paths import ScorerSetup
from trainers.training.sequence_trainer import SequenceTrainer

GPU = torch.device("cuda" if torch.cuda.is_available() else "cpu")
REHEARSED = GPU.type == "cpu"
pytestmark = pytest.mark.skipif(REHEARSED and not os.environ.get("PREFTUNE_REHEARSAL"), reason="needs a GPU")
not_rehearsed = pytest.mark.skipif(REHEARSED, reason="needs a GPU")


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """Make a CPU take the GPU's paths. What would be compiled runs as written, and is traced where that is tested."""
    if not REHEARSED:
        _prepare_device(Config(), join_ranks())
    else:
        stand_in_for_a_gpu(monkeypatch)
        monkeypatch.setattr(head, "row_multiple", lambda *_: 1)
        monkeypatch.setattr(loaded, "ScorerSetup", lambda scorer, config, on_gpu: ScorerSetup(scorer, config, True))


@pytest.fixture
def compiled_anew(monkeypatch):
    """Forget what earlier tests compiled, so that only loading can have compiled what a pass needs."""
    monkeypatch.setattr(rotary, "FUSED", set())
    return fresh_compiler(monkeypatch, runs_as_traced=REHEARSED)


def our_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "preftune"]


def fast(family, precision=torch.bfloat16, model=None):
    speed_up_layers(model := (model or build(family)).to(GPU), GPU, precision)
    choose_packing(scorer := Scorer(model, precision), "packed", 64)
    install(scorer, *FUSED_LAYERS, *ATTENTION_AND_HEAD)
    return scorer


def scores_and_gradient(model, scores):
    scores = scores.cpu()
    return scores.detach(), torch.cat([part.flatten().cpu() for part in gradients(model, scores)])


HYBRID = pytest.param("qwen3_5_text", marks=not_rehearsed)  # its error in bf16 depends much on how a device rounds


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "mistral", "gemma2", HYBRID, "lfm2", "bamba"])
def test_the_kernels_are_used_and_give_a_plain_passs_scores_and_gradients(family, caplog):
    scorer, plain = fast(family), build(family)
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


def relative_errors(scorer, plain, rows):
    """Of the scores and of the gradient, against a plain pass in fp32 on the CPU."""
    ours = scores_and_gradient(scorer.model, scorer(packed_batch(rows).to(GPU)))
    theirs = scores_and_gradient(plain, plain_scores(plain, rows))
    return [((a - b).norm() / b.norm()).item() for a, b in zip(ours, theirs, strict=True)]


@pytest.fixture
def before_ampere(monkeypatch):
    """Take the paths of a T4, which has no bf16, no FlashAttention and no products into fp32."""
    for home in (linear, varlen, builder):
        monkeypatch.setattr(home, "is_ampere", lambda device: False)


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


@pytest.mark.parametrize(
    ("family", "weights"), [("gpt2", "fp32"), ("qwen3", "fp32"), ("llama", "lora"), ("lfm2", "fp32")]
)
def test_cuda_graphs_give_a_plain_passs_scores_and_gradients_as_the_weights_change(family, weights, caplog):
    model, plain = made(family, weights)
    for weight in (weight for weight in model.parameters() if weight.dtype == torch.bfloat16):
        weight.data = weight.data.half()
    body = captured.captured_body(scorer := fast(family, torch.float16, model))
    assert body and our_warnings(caplog) == []
    for _ in range(2):
        scorer.zero_grad(), plain.zero_grad()
        body.start_step()
        for rows in varied_batches():
            (expected := plain_scores(plain, rows)).mean().backward()
            with torch.no_grad():
                scores = scorer(body.with_states(packed_batch(rows).to(GPU)))
            torch.testing.assert_close(scores.cpu(), expected.detach(), rtol=1e-3, atol=0.01)
            scorer(body.with_states(packed_batch(rows).to(GPU))).mean().backward()
        assert (all_gradients(model) - all_gradients(plain)).norm() < 5e-3 * all_gradients(plain).norm()
        for weight in (weight for side in (model, plain) for weight in side.parameters() if weight.requires_grad):
            weight.data.mul_(0.75)


@not_rehearsed
def test_a_model_that_makes_the_host_wait_gets_no_graphs_and_still_trains_and_samples(caplog):
    scorer = fast("llama")
    norm = scorer.model.model.norm.forward
    scorer.model.model.norm.forward = lambda hidden: norm(hidden + 0 * hidden.sum().item())
    assert captured.captured_body(scorer) is None
    SamplingEngine(scorer, Sampling(max_new_tokens=16), [2], VOCABULARY).sample([[5, 6]], 2, [[0]])
    assert ["synchronizing" in warning for warning in our_warnings(caplog)] == [True, True]
    assert relative_errors(scorer, build("llama"), examples())[1] < 0.02


@not_rehearsed
def test_fsdp_on_one_rank_of_nccl_gives_a_plain_passs_scores_and_gradients(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    ranks, source, device = join_ranks(), build("llama"), torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    try:
        speed_up_layers(model := deepcopy(source).to("meta"), device, torch.bfloat16)
        sharding.shard(scorer := Scorer(model, torch.bfloat16), blocks(model), torch.bfloat16, ranks)
        sharding.scatter_into(model, source, ranks)
        choose_packing(scorer, "packed", 64)
        install(scorer, *FUSED_LAYERS, *ATTENTION_AND_HEAD)
        for rows in (examples()[:1], examples()[1:]):
            scorer(packed_batch(rows).to(GPU)).sum().backward()
        ours = torch.cat([weight.grad.full_tensor().flatten().cpu() for weight in model.parameters()])
    finally:
        dist.destroy_process_group()
    plain_scores(source, examples()).sum().backward()
    assert (ours - all_gradients(source)).norm() < 0.02 * ours.norm() and our_warnings(caplog) == []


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


def test_cuda_graphs_of_delta_nets_give_a_plain_passs_scores_and_gradients(caplog):
    scorer, plain = fast("qwen3_5_text", torch.float16), build("qwen3_5_text")
    body = captured.captured_body(scorer)
    assert body and our_warnings(caplog) == []
    body.start_step()
    for rows in 2 * varied_batches():
        scores, expected = scorer(body.with_states(packed_batch(rows).to(GPU))), plain_scores(plain, rows)
        scores.mean().backward(), expected.mean().backward()
        torch.testing.assert_close(scores := scores.detach().cpu(), expected.detach(), rtol=1e-3, atol=0.01)
    assert (all_gradients(scorer) - all_gradients(plain)).norm() < 0.02 * all_gradients(plain).norm()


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


@not_rehearsed
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_on_this_gpu_follow_one_process_and_ddp_has_graphs(parallel, run, pairs, tmp_path):
    usual = ["model=tiny", "data=local", f"data.path={pairs}", "data.eval_fraction=0", "train.show_replies=0"]
    usual += ["train.batch_size=4", "train.lr=1e-4"]
    ranks = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    ranks += ["--nproc-per-node=2", Path(__file__).with_name("on_one_gpu.py"), *plainly(usual)]
    ranks += ["train.precision=fp16", f"parallel={parallel}", "run_dir=two", "cache_dir=cache"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONFAULTHANDLER": "1"}
    done = subprocess.run(ranks, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "is not used" not in done.stdout + done.stderr, done.stderr[-5000:]
    assert_same_curves(Result(tmp_path / "two"), run(*usual, "train.layout=padded"), rel=5e-3)
    assert (tmp_path / "captured").exists() == (parallel == "ddp")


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


@not_rehearsed
def test_a_run_lets_the_allocators_segments_grow_and_reports_the_memory_of_its_graphs(run):
    result = run("train.precision=bf16", "train.max_steps=2")
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    assert 1e9 * result.summary["speed"]["peak_gpu_gb"] > torch.cuda.max_memory_allocated()


@not_rehearsed  # tests/trainers/training/test_loop.py looks for the same on a CPU
@pytest.mark.parametrize("mode", ["sft", "dpo", "kto"])
def test_the_host_does_not_wait_inside_a_step(mode):
    trainer, step = trainer_and_step(fast("llama"), mode)
    trainer.executor.may_capture = mode != "sft"
    with trainer.executor.training():
        trainer.queue(trainer.prepare(step), 1e-3)  # the first makes the optimizer's state and the graphs
        torch.cuda.set_sync_debug_mode("error")
        try:
            queued = trainer.queue(trainer.prepare(step), 1e-3)
            with pytest.raises(RuntimeError, match="synchroniz"):
                trainer.read(queued)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@not_rehearsed
def test_a_pinned_copy_arrives_whole_though_its_source_is_gone(monkeypatch):
    pinned, pin = [], torch.Tensor.pin_memory
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(len(tensor)) or pin(tensor))
    copies = [to_device(torch.full((1 << 20,), number), GPU) for number in range(20)]
    assert [copy.unique().tolist() for copy in copies] == [[number] for number in range(20)]
    assert len(pinned) == 20


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen3_5_text"])
def test_continuous_batching_samples_what_generate_samples(family, caplog):
    def draw(scorer):
        settings = Sampling(max_new_tokens=100, batch_tokens=5 * (311 + 1536 * (family == "qwen3_5_text")))
        sampler = SamplingEngine(scorer, settings, list(range(100, 112)), VOCABULARY)
        return [turn for own in sampler.sample(test_fixed_step.PROMPTS, 3, test_fixed_step.SEEDS) for turn in own]

    scorer = fast(family, torch.float32)
    for ours, plain in zip(draw(scorer), draw(Scorer(build(family).to(GPU))), strict=True):
        assert (ours.ids, ours.finished) == (plain.ids, plain.finished)
        assert ours.logprobs == pytest.approx(plain.logprobs, rel=1e-4)
    assert our_warnings(caplog) == [] and (REHEARSED or scorer.captures_decoding)


@pytest.mark.parametrize(("family", "weights"), [("qwen3", "fp32"), ("llama", "lora"), ("qwen3_moe", "fp32")])
def test_samples_in_bf16_have_a_plain_passs_log_probabilities_as_the_weights_change(family, weights, caplog):
    model, plain = made(family, weights)
    settings, budget = Sampling(max_new_tokens=100), SamplingBudget(4096, copies_weights=True)
    sampler = SamplingEngine(scorer := fast(family, model=model), settings, list(range(100, 112)), VOCABULARY, budget)
    for _ in range(2):
        drawn = sampler.sample(test_fixed_step.PROMPTS, 3, test_fixed_step.SEEDS)
        turns = [turn for own in drawn for turn in own]
        errors = [abs(sum(t.logprobs) - plain_log_prob(plain, t.input.ids, t.ids).item()) for t in turns]
        assert sum(errors) < 0.01 * sum(len(turn.ids) for turn in turns)
        for weight in (weight for side in (model, plain) for weight in side.parameters() if weight.requires_grad):
            weight.data.mul_(0.75)
    assert our_warnings(caplog) == [] and (REHEARSED or scorer.captures_decoding)


@not_rehearsed
def test_before_ampere_samples_have_a_plain_passs_log_probabilities_though_attentions_logits_are_huge(before_ampere):
    model = build("qwen2", use_sliding_window=False, layer_types=["full_attention"] * 2, rope_theta=1e12)
    scorer = fast("qwen2", torch.float16, deepcopy(model))
    for attention in (side.model.layers[0].self_attn for side in (model, scorer.model)):
        for projection in (attention.q_proj, attention.k_proj):
            projection.weight.data[3::4], projection.bias.data[3::4] = 0, 192  # each head's pair that hardly turns
    sampler = SamplingEngine(scorer, Sampling(max_new_tokens=20), [2], VOCABULARY)
    for turn in sampler.sample([[5, 6, 7]], 4, [[0]])[0]:
        assert sum(turn.logprobs) == pytest.approx(plain_log_prob(model, [5, 6, 7], turn.ids).item(), abs=0.2)
    assert scorer.continuous and scorer.captures_decoding


def test_greedy_completions_in_bf16_are_likely_ones(caplog):
    sampler = SamplingEngine(fast("llama"), Sampling(max_new_tokens=1, temperature=0), [2], VOCABULARY)
    ((sample,),) = sampler.sample([[5, 6, 7]], 1, [[0]])
    plain = build("llama")
    best = plain(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(0).max()
    assert best - plain_log_prob(plain, [5, 6, 7], sample.ids) < 0.05
    assert our_warnings(caplog) == []


def assert_same_curves(ours, plain, rel):
    for name in ("train/loss", "train/grad_norm"):
        assert ours.curve(name) == pytest.approx(plain.curve(name), rel=rel)


@pytest.mark.parametrize("mode", ["sft", "dpo", "kto"])
def test_a_whole_run_in_bf16_follows_the_padded_one_in_fp32(mode, run, caplog):
    usual, rows = (f"mode={mode}", "train.lr=1e-4"), pair_rows(32)
    ours = run(*usual, "train.precision=bf16", "train.micro_tokens=200", rows=rows)
    assert_same_curves(ours, run(*usual, "train.layout=padded", rows=rows), rel=0.02)
    assert "is not used" not in caplog.text and ours.summary["layout"] == "packed"


@not_rehearsed
@pytest.mark.parametrize("adapter", [[], ["model.lora.rank=4"]], ids=["all weights", "lora"])
def test_before_ampere_auto_trains_in_fp16_and_resumes(adapter, before_ampere, run, stop_at, caplog):
    usual = ("train.lr=1e-4", "train.batch_size=4", "train.save_every=2", *adapter)
    stop_at(3, *usual, "train.precision=auto")
    ours = run(*usual, "train.precision=auto", folder="stopped")
    assert_same_curves(ours, run(*usual, "train.layout=padded"), rel=5e-3)
    assert ours.summary["inputs"]["train.precision"] == "fp16" and "is not used" not in caplog.text


@pytest.mark.parametrize("kl", ["sampled", "exact"])
def test_a_grpo_step_in_bf16_is_a_plain_loops_in_fp32(kl, run, caplog):
    ours = run(*test_online.GRPO, "mode.beta=0.1", f"mode.kl={kl}", "train.max_steps=1", "train.precision=bf16")
    (expected,) = test_online.plain_loop(ours, beta=0.1, exact=kl == "exact")
    for name in ("grad_norm", "entropy"):
        assert ours.curve(f"train/{name}") == pytest.approx([expected[name]], rel=0.02)
    assert "is not used" not in caplog.text


@pytest.mark.parametrize("kl", ["sampled", "exact"])
def test_grpo_steps_in_fp16_are_a_plain_loops_in_fp32(kl, run, caplog):
    ours = run(
        *test_online.GRPO, "mode.beta=0.1", f"mode.kl={kl}", "train.precision=fp16", "sampling.max_new_tokens=24"
    )
    expected = test_online.plain_loop(ours, beta=0.1, exact=kl == "exact")
    for name in ("grad_norm", "entropy", "kl"):
        assert ours.curve(f"train/{name}") == pytest.approx([step[name] for step in expected], rel=0.02, abs=1e-5)
    assert len(expected) > 1 and "is not used" not in caplog.text


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_qlora_trains_as_lora_does_on_the_dequantized_weights_and_saves_what_it_trained(
    kind, run, pairs, tmp_path, caplog
):
    source = saved(model := build("llama"), tmp_path / "source")
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = rounded(weight.data.to(GPU), kind).cpu()
    usual = ("model.lora.rank=8", "train.max_steps=3", "train.batch_size=4", *held_out(pairs))
    plain = run(f"model.path={saved(model, tmp_path / 'expanded')}", *usual)
    quantized = (f"model.path={source}", f"model.quantization={kind}", *usual)
    exact, rough = run(*quantized), run(*quantized, "train.precision=bf16")
    assert exact.curve()[0] == pytest.approx(math.log(2), abs=1e-4)
    assert_same_curves(exact, plain, rel=1e-3)
    assert_same_curves(rough, plain, rel=0.03)
    assert_scores_as_trained(AutoModelForCausalLM.from_pretrained(exact.folder / "model"), exact)
    assert "is not used" not in caplog.text


@pytest.mark.parametrize("name", test_adamw.LEAN)
def test_a_lean_optimizer_moves_the_weights_as_adamw_does_on_a_cpu(name, monkeypatch):
    settings = {"lr": 1e-2, "scales": [30, 1, 1, 1, 1] * 4, "max_norm": 0.5, "weight_decay": 2.0}
    expected, started, step = test_adamw.change("adamw", **settings), test_adamw.started, test_adamw.step

    def step_on_gpu(layer, optimizer, gradient_of, *others):
        step(layer, optimizer, lambda weight: gradient_of(weight).to(GPU), *others)

    def started_on_gpu(name, **settings):
        layer, optimizer = started(name, **settings)
        return layer.to(GPU), optimizer

    monkeypatch.setattr(test_adamw, "step", step_on_gpu)
    monkeypatch.setattr(test_adamw, "started", started_on_gpu)
    assert (test_adamw.change(name, **settings).cpu() - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("name", test_adamw.LEAN)
def test_a_run_with_a_lean_optimizer_resumes_after_a_crash_and_follows_adamws(name, run, stop_at, caplog):
    usual = ("mode=sft", "train.batch_size=4", "train.save_every=2")
    lean = (*usual, f"train.optimizer={name}", "train.precision=bf16")
    stop_at(3, *lean)
    ours, plain = run(*lean, folder="stopped"), run(*usual)
    falls = [torch.tensor(curve[1:]) - curve[0] for curve in (ours.curve(), plain.curve())]
    assert (falls[0] - falls[1]).norm() < 0.05 * falls[1].norm()
    assert "is not used" not in caplog.text


@contextmanager
def room_for(share, needed, monkeypatch):
    """Leave a share of what the steps need: in bytes on a GPU, whose allocator then fails, and in tokens on a CPU."""
    if REHEARSED:
        forward = Scorer.forward

        def within_room(scorer, batch, *others, **options):
            needed.append(batch.forest.size)
            if share and needed[-1] > share * needed[0]:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return forward(scorer, batch, *others, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Scorer, "forward", within_room)
            yield
        return
    free_memory()
    torch.cuda.reset_peak_memory_stats()
    before, total = torch.cuda.memory_allocated(), torch.cuda.get_device_properties(GPU).total_memory
    if share:
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + share * needed[0]) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    needed.append(torch.cuda.max_memory_allocated() - before)


def test_a_step_that_runs_out_of_memory_is_repeated_in_halves_with_the_same_result(run, monkeypatch, caplog):
    count, train, needed = 8 if REHEARSED else 128, SequenceTrainer.train, []  # on a GPU, gigabytes of activations
    rows = [row | {"prompt": row["prompt"].ljust(900, "?")} for row in pair_rows(count)]
    usual = (f"train.batch_size={count}", "train.max_steps=2", f"train.micro_tokens={1024 * count}")

    def run_with(share):
        def limited(trainer, *arguments, **options):
            with room_for(share, needed, monkeypatch):
                yield from train(trainer, *arguments, **options)

        monkeypatch.setattr(SequenceTrainer, "train", limited)
        return run(*usual, "train.gradient_checkpointing=false", rows=rows)

    whole = run_with(None)
    assert "Out of memory" not in caplog.text
    assert_same_curves(run_with(0.4), whole, rel=1e-3)
    assert "Out of memory. Continuing with train.micro_tokens=" in caplog.text
