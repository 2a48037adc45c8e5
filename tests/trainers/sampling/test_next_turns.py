"""The cache that a later request extends, and the copies of the weights that a draw runs on."""

import pytest
import torch

from conf.schema import Lora, Sampling
from tests.support import plain_log_prob
from tests.trainers.architectures import VOCABULARY, build
from trainers.memory.estimate import SamplingBudget
from trainers.models.adapters import add_adapter, unwrap_peft
from trainers.sampling import decoding
from trainers.sampling.engine import SamplingEngine
from trainers.sampling.prefixes import Prefix, Prefixes
from trainers.sampling.weights import sampling_weights
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

STOPS, PROMPTS, RESULT = list(range(100, 160)), [[5, 6, 7, 8, 9], [5, 6, 10]], [20, 21, 22]


def watched(family, **settings):
    """An engine, and the tokens of each of its passes."""
    choose_packing(scorer := Scorer(build(family)), "packed", 128)
    assert decoding.batches_continuously(scorer)
    decoding.continues_turns(scorer)
    passes = []
    scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
    return SamplingEngine(scorer, Sampling(max_new_tokens=6, **settings), STOPS, VOCABULARY), passes


def next_turns(engine, prompts, count, plain):
    """The prompts that follow `count` turns for each prompt, whose scores must be those of plain passes."""
    drawn = engine.sample(prompts, count, [[at] for at in range(len(prompts))], keep=True)
    turns = [turn for own in drawn for turn in own]
    for turn in turns:
        assert sum(turn.logprobs) == pytest.approx(plain_log_prob(plain, turn.input.ids, turn.ids).item(), abs=1e-3)
    return [turn.input.ids + turn.ids + RESULT for turn in turns]


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2", "gpt_oss", "llama4_text", "qwen3_5_text", "lfm2"])
def test_a_next_turn_computes_only_its_new_tokens_and_scores_as_a_plain_pass(family):
    (engine, passes), plain = watched(family), build(family)
    prompts = next_turns(engine, PROMPTS, 2, plain)
    for _ in range(2):
        passes.clear()
        prompts = next_turns(engine, prompts, 1, plain)
        assert passes[0] == len(prompts) * (1 + len(RESULT))


@pytest.mark.parametrize(("family", "reused"), [("llama", 3), ("qwen3_5_text", 0)])
def test_a_rewritten_history_reuses_what_attention_allows_beside_a_new_prompt(family, reused):
    (engine, passes), plain = watched(family), build(family)
    next_turns(engine, PROMPTS[:1], 1, plain)
    passes.clear()
    prompts = next_turns(engine, [[5, 6, 7, 30, 31], [40, 41]], 2, plain)
    assert passes[0] == 7 - reused
    next_turns(engine, prompts, 1, plain)


def test_a_model_that_cannot_continue_a_state_computes_each_prompt_whole():
    (engine, passes), plain = watched("mamba"), build("mamba")
    (prompt,) = next_turns(engine, PROMPTS[:1], 1, plain)
    passes.clear()
    next_turns(engine, [prompt], 1, plain)
    assert passes[0] == len(prompt)


def test_the_oldest_prefix_goes_first_and_a_shared_piece_counts_once():
    prefixes, prompt = Prefixes(limit=10), Prefix().extended([1, 2, 3, 4], [])
    for ids in ([5, 5], [6, 6], [7, 7]):
        prefixes.add(prompt.extended(ids, []))
    assert prefixes.tokens == 10 and prefixes.longest([1, 2, 3, 4, 5, 5, 9]).ids == [1, 2, 3, 4, 5, 5]
    prefixes.add(prompt.extended([8], []))
    assert prefixes.tokens == 9 and prefixes.longest([1, 2, 3, 4, 5, 5, 9]).ids == [1, 2, 3, 4]


def adapted(family, dtype=torch.float32, size=0.05):
    model = unwrap_peft(add_adapter(build(family).to(dtype), Lora(rank=2)))
    generator = torch.Generator().manual_seed(0)
    for weight in (weight for name, weight in model.named_parameters() if "lora_B" in name):
        weight.data.normal_(std=size, generator=generator)
    speed_up_layers(model, torch.device("cpu"), dtype)
    choose_packing(scorer := Scorer(model, dtype), "packed", 64)
    return scorer


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3_5_text", "mixtral"])
def test_merged_lora_samples_the_same_without_its_products_and_leaves_the_weights_alone(family):
    scorer, calls = adapted(family), []
    assert decoding.batches_continuously(scorer)
    before = {name: weight.clone() for name, weight in scorer.model.state_dict().items()}
    next(layer for name, layer in scorer.model.named_modules() if "lora_A." in name).register_forward_hook(
        lambda *_: calls.append(1)
    )

    def sample(copies):
        engine = SamplingEngine(scorer, Sampling(max_new_tokens=16), STOPS, VOCABULARY, SamplingBudget(999, copies))
        return [turn for own in engine.sample(PROMPTS, 2, [[0], [1]]) for turn in own]

    merged = sample(True)
    assert not calls
    for ours, plain in zip(merged, sample(False), strict=True):
        assert ours.ids == plain.ids and ours.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
    assert calls and all(torch.equal(weight, before[name]) for name, weight in scorer.model.state_dict().items())


@torch.no_grad()
def test_a_change_far_below_the_rounding_of_a_bf16_base_survives_the_merge_on_average():
    scorer = adapted("llama", torch.bfloat16, size=1e-5)
    layers = [layer for layer in scorer.model.modules() if hasattr(layer, "lora_B")]
    kept = learned = 0
    for layer in layers:
        change, identity = layer.get_delta_weight("default").float(), torch.eye(layer.in_features).bfloat16()
        with sampling_weights(scorer):
            kept += ((layer(identity).T.float() - layer.base_layer.weight.float()) * change).sum()
        learned += change.square().sum()
    assert kept / learned == pytest.approx(1, abs=0.2)
