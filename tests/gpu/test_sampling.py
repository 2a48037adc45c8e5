"""Sampling on a GPU."""

import re
from copy import deepcopy

import pytest
import torch

from conf.schema import Sampling
from data.errors import ServerLost
from tests.gpu.support import GPU, REHEARSED, fast, needs_gpu, not_rehearsed, our_warnings
from tests.support import plain_log_prob
from tests.trainers.architectures import VOCABULARY, build
from tests.trainers.patches.test_fusing import made
from tests.trainers.sampling import test_fixed_step
from tests.trainers.sampling.served import PROMPTS, SMALL, on, plain_model, saved
from tests.trainers.sampling.stand_in import StandIn
from trainers.memory.estimate import SamplingBudget
from trainers.sampling.engine import SamplingEngine
from trainers.scoring.scorer import Scorer

pytestmark = needs_gpu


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
    assert scorer.sampling.continuous and scorer.captures_decoding


def test_greedy_completions_in_bf16_are_likely_ones(caplog):
    sampler = SamplingEngine(fast("llama"), Sampling(max_new_tokens=1, temperature=0), [2], VOCABULARY)
    ((sample,),) = sampler.sample([[5, 6, 7]], 1, [[0]])
    plain = build("llama")
    best = plain(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(0).max()
    assert best - plain_log_prob(plain, [5, 6, 7], sample.ids) < 0.05
    assert our_warnings(caplog) == []


@not_rehearsed
def test_the_trainer_leaves_a_colocated_server_its_share_whenever_that_wakes(run, tmp_path):
    model = plain_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=4, initializer_range=0.02)
    for weight in (weight for weight in model.parameters() if weight.ndim > 1):
        weight.data.mul_(0.2)
    server, free = StandIn(saved(model, tmp_path / "model")), []
    settings = ("mode=grpo", *SMALL, *on(server), "sampling.colocate=true", "train.precision=bf16", "train.lr=1e-4")
    settings += ("mode.samples=2", "train.batch_size=2", "train.max_steps=3")
    try:
        with pytest.raises(ServerLost, match="takes up to 100%") as refusal:
            run(*settings, rows=PROMPTS)
        server.share = float(re.search(r"--gpu-memory-utilization (\S+)", str(refusal.value))[1])

        def before(route, body):
            if route == "wake_up":  # other tests may share the GPU, so only this process and its context count
                free.append(1 - (torch.cuda.memory_reserved() + 1e9) / torch.cuda.mem_get_info()[1])
            if route == "sleep":  # the trainer's cache grows beyond what the share leaves
                torch.empty(torch.cuda.mem_get_info()[1] // 3, dtype=torch.uint8, device="cuda")

        server.before = before
        run(*settings, rows=PROMPTS)
    finally:
        server.stop()
    assert len(free) == 6 and min(free) >= server.share > 0.5
