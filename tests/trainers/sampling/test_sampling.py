import gc
import inspect
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaTokenizer

from conf.schema import Sampling
from data.tokens.completion_text import Reasoning
from tests.episodes import turn_of
from tests.trainers.architectures import VOCABULARY, build
from trainers.sampling import decoding, kv_cache, prompt_cache
from trainers.sampling.decoding import OpenTurn
from trainers.sampling.engine import SamplingEngine
from trainers.sampling.prompt_cache import PromptCache
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12], [20], [5, 6, 32]]
SEEDS = [[0], [1], [2]]
FAMILIES = [
    "gpt2",
    "gpt_neox",
    "llama",
    "mistral",
    "gemma2",
    "bloom",
    "mamba",
    "gpt_oss",
    "llama4_text",
    "qwen3_5",
    "lfm2",
]
MANY_STOPS = list(range(100, 200))


def sampler(model, layout="auto", stops=(2,), **settings):
    choose_packing(scorer := Scorer(model), layout, 64)
    decoding.batches_continuously(scorer)  # so that its proof is not among the passes that a test counts
    return SamplingEngine(scorer, Sampling(**{"max_new_tokens": 10} | settings), list(stops), VOCABULARY).sample


def to_rounding(sampled):
    """Equal to the same completions, whose log-probabilities may be rounded otherwise."""
    return [[replace(s, logprobs=pytest.approx(s.logprobs, abs=1e-4)) for s in own] for own in sampled]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_completions_are_those_of_plain_forward_passes(family, caplog):
    model, expected = build(family), []
    for prompt in PROMPTS:
        ids = list(prompt)
        while len(ids) < len(prompt) + 10 and (ids == prompt or ids[-1] not in MANY_STOPS):
            ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
        expected.append([ids[len(prompt) :]] * 2)
    sampled = sampler(model, stops=MANY_STOPS, temperature=0)(PROMPTS, 2, SEEDS)
    assert [[sample.ids for sample in samples] for samples in sampled] == expected
    assert "Continuous batching is not used" not in caplog.text


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen3_next", "falcon_h1"])
def test_samples_depend_on_the_seed_and_not_on_batching_or_the_engine(family):
    def generate(*arguments, seeds=SEEDS, **settings):
        return sampler(build(family), *arguments, stops=MANY_STOPS, **settings)(PROMPTS, 4, seeds)

    assert generate(batch_tokens=1) == to_rounding(generate()) == generate("padded")
    assert to_rounding(generate()) != generate(seeds=[[3], [4], [5]])
    assert len({len(sample.ids) for samples in generate() for sample in samples}) > 3


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 0, 1.0, 0), (0.3, 0, 1.0, 0), (0.3, 0, 0.5, 0), (1.0, 5, 1.0, 0), (0.7, 0, 1.0, 0.3), (1.0, 20, 0.7, 0.1)],
)
def test_tokens_are_sampled_with_the_models_probabilities(temperature, top_k, top_p, min_p):
    model = build("llama")
    wanted = (model(torch.tensor([[5]])).logits[0, -1] / temperature).softmax(0).detach()
    ranked, order = wanted.sort(descending=True)
    ranked[top_k or VOCABULARY :] = 0
    ranked /= ranked.sum()
    wanted[order[(ranked.cumsum(0) - ranked >= top_p) | (ranked <= min_p * ranked[0])]] = 0
    wanted /= wanted.sum()
    cuts = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    (samples,) = sampler(model, max_new_tokens=1, temperature=temperature, **cuts)([[5]], 8000, [[0]])
    counts = Counter(sample.ids[0] for sample in samples)
    seen = torch.tensor([counts[token] / 8000 for token in range(VOCABULARY)])
    assert not seen[wanted == 0].any()
    assert (seen - wanted)[order].cumsum(0).abs().max() < 0.022  # Kolmogorov's bound at 0.1%


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_the_models_own_generation_settings_are_not_used(layout):
    model = build("llama")
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, min_new_tokens=9, num_beams=2)
    plain = sampler(build("llama"), layout, MANY_STOPS)(PROMPTS, 2, SEEDS)
    assert sampler(model, layout, MANY_STOPS)(PROMPTS, 2, SEEDS) == plain
    assert model.generation_config.top_k == 1


def test_prompts_compute_their_shared_prefix_once():
    model, tokens = build("llama"), []
    generate = sampler(model, max_new_tokens=1)
    model.get_input_embeddings().register_forward_pre_hook(lambda module, ids: tokens.append(ids[0].numel()))
    generate([[5, 6, 7, 8], [5, 6, 7, 9], [5, 6, 7, 9]], 2, SEEDS)
    assert tokens == [5]


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "bamba"])
def test_a_prompt_is_computed_once_and_a_finished_row_no_more(family):
    model, tokens = build(family), []
    generate = sampler(model, stops=MANY_STOPS)
    model.get_input_embeddings().register_forward_pre_hook(lambda module, ids: tokens.append(ids[0].numel()))
    (samples,) = generate(PROMPTS[:1], 6, SEEDS[:1])
    assert sum(tokens) == len(PROMPTS[0]) + sum(len(sample.ids) - 1 for sample in samples) < 8 + 6 * 9


def test_the_cache_grows_with_the_completions_and_not_with_their_limit(monkeypatch):
    capacities, layer = [], kv_cache.Table.layer

    def watched(self, *arguments):
        capacities.append((found := layer(self, *arguments))[0].shape[2])
        return found

    generate = sampler(build("llama"), stops=MANY_STOPS, max_new_tokens=4096)
    monkeypatch.setattr(kv_cache, "_MIN_GROWTH", 1)
    monkeypatch.setattr(kv_cache, "_ALIGNMENT", 1)
    monkeypatch.setattr(kv_cache.Table, "layer", watched)
    sampled = generate(PROMPTS, 2, SEEDS)
    longest = max(len(sample.ids) for own in sampled for sample in own)
    own = capacities[1::2]  # the others are the prompts'
    assert len(set(own)) > 2 and max(own) <= 1.5 * longest
    assert to_rounding(sampled) == sampler(build("llama"), "padded", MANY_STOPS, max_new_tokens=4096)(PROMPTS, 2, SEEDS)


@pytest.mark.parametrize("family", [*FAMILIES, "bamba"])
def test_a_kept_cache_gives_the_same_completions_and_a_turn_costs_no_more_as_a_chat_grows(family):
    model, tokens, costs = build(family), [], []
    engine = SamplingEngine(scorer := Scorer(model), Sampling(max_new_tokens=3), [2], VOCABULARY)
    cache, prompt = PromptCache.of(scorer), [5, 6, 7]
    if "cache_params" in inspect.signature(scorer.body.forward).parameters:  # an older transformers' Mamba
        assert cache is None
        return
    model.get_input_embeddings().register_forward_pre_hook(lambda module, ids: tokens.append(ids[0].numel()))
    for turn in range(7):
        expected, completion = [], []
        engine.stream(*OpenTurn.seeded(prompt, 1, [turn], engine.settings.max_new_tokens), expected.append)
        tokens.clear()
        engine.stream(*OpenTurn.seeded(prompt, 1, [turn], engine.settings.max_new_tokens), completion.append, cache)
        assert completion == expected
        costs.append(sum(tokens))
        # After the first turn, the template rewrites the end of each prompt and its completion.
        prompt = [*(prompt[:-1] if turn else prompt + completion), 30 + turn, 8, 9, 10]
    assert costs[1] == 7 and costs[4] == costs[5] == costs[6] <= 9


def test_only_the_completion_decides_whether_it_ended():
    (samples,) = sampler(build("llama"), stops=MANY_STOPS, max_new_tokens=4)([[5, 100, 100, 6]], 20, [[0]])
    assert {sample.finished for sample in samples} == {True, False}
    for sample in samples:
        stops = [token in MANY_STOPS for token in sample.ids]
        assert stops == ([False] * (len(stops) - 1) + [True] if sample.finished else [False] * 4)


def test_a_continuation_keeps_the_space_that_starts_it():
    vocabulary = {token: at for at, token in enumerate(["<unk>", "<s>", "</s>", "▁It", "▁was", "▁great"])}
    tokenizer = LlamaTokenizer(vocab=vocabulary, merges=[])
    assert Reasoning().decode(turn_of([4, 5, 2], prompt_ids=[1, 3]), tokenizer, after_input=True) == " was great"


def test_a_waiting_prompt_takes_a_slot_while_the_other_slot_continues():
    model, passes = build("llama"), []
    generate = sampler(model, stops=MANY_STOPS, max_new_tokens=20, batch_tokens=2 * (7 + 20))
    model.get_input_embeddings().register_forward_pre_hook(lambda module, ids: passes.append(ids[0].numel()))
    prompts, seeds = [[at] * 7 for at in range(3, 9)], [[at] for at in range(6)]
    sampled = generate(prompts, 1, seeds)
    assert passes[0] == 2 * 7 and passes.count(7 + 1) >= 2
    assert to_rounding(sampled) == sampler(build("llama"), "padded", MANY_STOPS, max_new_tokens=20)(prompts, 1, seeds)


def test_a_pass_admits_few_prompt_tokens_and_the_rest_join_the_next_passes(monkeypatch):
    model, passes = build("llama"), []
    generate, prompts = sampler(model, stops=MANY_STOPS), [[at] * 7 for at in range(3, 6)]
    expected = generate(prompts, 2, SEEDS)
    monkeypatch.setitem(decoding.PREFILL_TOKENS, "cpu", 7)
    model.get_input_embeddings().register_forward_pre_hook(lambda module, ids: passes.append(ids[0].numel()))
    assert generate(prompts, 2, SEEDS) == to_rounding(expected) and passes[0] == 7 <= passes[2] <= 7 + 4


def test_more_completions_than_a_slot_holds_are_the_same_completions():
    def generate(layout):
        return sampler(build("qwen3"), layout, MANY_STOPS, batch_tokens=300)(PROMPTS, 11, SEEDS)

    assert to_rounding(generate("packed")) == generate("padded")


def test_a_cache_that_gives_other_numbers_is_not_used(monkeypatch, caplog):
    expected = sampler(build("llama"))(PROMPTS, 2, SEEDS)
    assert not caplog.text
    monkeypatch.setattr(kv_cache, "additive", lambda hidden, like: like.new_zeros(hidden.shape))
    choose_packing(scorer := Scorer(build("llama")), "auto", 64)
    first, second = (SamplingEngine(scorer, Sampling(max_new_tokens=10), [2], VOCABULARY).sample for _ in range(2))
    assert first(PROMPTS, 2, SEEDS) == second(PROMPTS, 2, SEEDS) == to_rounding(expected)
    assert caplog.text.count("Continuous batching is not used: it differs") == 1


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_cache_and_the_cast_weights_are_freed_as_sampling_ends_without_a_collection(family):
    class Made(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function.overloadpacket in (torch.ops.aten.new_zeros, torch.ops.aten._to_copy):
                made.append(weakref.ref(result.untyped_storage()))
            return result

    choose_packing(scorer := Scorer(build(family), torch.bfloat16), "packed", 64)
    engine, made = SamplingEngine(scorer, Sampling(max_new_tokens=2), [2], VOCABULARY), []
    assert decoding.batches_continuously(scorer)
    gc.disable()
    try:
        with Made():
            engine.sample(PROMPTS, 2, SEEDS)
        assert made and not any(storage() is not None for storage in made)
    finally:
        gc.enable()


@pytest.mark.parametrize(("in_fp32", "is_used"), [(0, True), (0.01, False)])
def test_fp32_decides_on_a_chats_cache_however_far_off_bf16_is(in_fp32, is_used, monkeypatch):
    def compare(scorer):
        return [(torch.tensor(1.0 + (in_fp32 if scorer.precision == torch.float32 else 0.5)), torch.tensor(1.0))]

    monkeypatch.setattr(prompt_cache, "_compare", compare)
    assert (PromptCache.of(Scorer(build("llama"), torch.bfloat16)) is not None) == is_used
