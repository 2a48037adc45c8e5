"""The cache that a later request extends, and the copies of the weights that a draw runs on."""

from collections import Counter
from contextlib import contextmanager
from itertools import starmap

import pytest
import torch

from conf.schema import Lora, Sampling
from tests.support import plain_log_prob
from tests.trainers.architectures import VOCABULARY, build
from trainers.kernels.graphs import dry_run
from trainers.memory.estimate import SamplingBudget
from trainers.models.adapters import add_adapter, unwrap_peft
from trainers.sampling import decoding
from trainers.sampling.decoding import OpenTurn
from trainers.sampling.engine import SamplingEngine
from trainers.sampling.prefixes import Prefix, Prefixes
from trainers.sampling.turn_decoding import Asked
from trainers.sampling.weights import sampling_weights
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

STOPS, PROMPTS, RESULT = list(range(100, 160)), [[5, 6, 7, 8, 9], [5, 6, 10]], [20, 21, 22]


@contextmanager
def watched(family, episodes, **settings):
    """A batch of turns, and the tokens of each of its passes."""
    choose_packing(scorer := Scorer(build(family)), "packed", 128)
    engine, passes = SamplingEngine(scorer, Sampling(max_new_tokens=6, **settings), STOPS, VOCABULARY), []
    with engine.turn_batch(episodes) as batch:
        scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
        yield batch, passes


def asked(episode, prompt):
    return Asked(episode, *OpenTurn.seeded(prompt, 1, [episode, len(prompt)], 6))


def following(turn, plain):
    """The prompt after a turn, whose score must be that of a plain pass."""
    assert sum(turn.logprobs) == pytest.approx(plain_log_prob(plain, turn.input.ids, turn.ids).item(), abs=1e-3)
    return turn.input.ids + turn.ids + RESULT


def next_turns(batch, prompts, plain):
    batch.waiting += (wave := list(starmap(asked, enumerate(prompts))))
    while len(batch):
        batch.step()
    return [following(turn, plain) for _, turn in wave]


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2", "gpt_oss", "llama4_text", "qwen3_5_text", "lfm2"])
def test_a_next_turn_computes_only_its_new_tokens_and_scores_as_a_plain_pass(family):
    with watched(family, 4) as (batch, passes):
        prompts = next_turns(batch, PROMPTS * 2, plain := build(family))
        for _ in range(2):
            passes.clear()
            prompts = next_turns(batch, prompts, plain)
            assert passes[:2] == [len(prompts) * len(RESULT), len(prompts)]


@pytest.mark.parametrize(("family", "computed"), [("llama", 1 + 1 + 1), ("qwen3_5_text", 4 + 1 + 1)])
def test_a_rewritten_history_reuses_what_its_model_allows(family, computed):
    with watched(family, 3) as (batch, passes):
        next_turns(batch, PROMPTS[:1], plain := build(family))
        passes.clear()
        prompts = next_turns(batch, [[5, 6, 7, 30, 31], [5, 6, 7, 32, 33], [40, 41]], plain)
        assert passes[0] == computed
        next_turns(batch, prompts, plain)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize(("tokens", "graphs"), [(40, False), (100_000, False), (100_000, True)])
def test_turns_that_join_a_running_batch_score_as_plain_passes_in_any_memory(family, tokens, graphs):
    with watched(family, 10, batch_tokens=tokens) as (batch, _):
        batch.capture = dry_run(torch.device("cpu")) if graphs else None
        plain, turns = build(family), Counter()
        batch.waiting += [asked(at, PROMPTS[at // 5]) for at in (0, *range(10))]
        while len(batch):
            for episode, turn in batch.step():
                turns[episode] += 1
                batch.waiting += [asked(episode, following(turn, plain))][: turns[episode] < 3]
        assert sorted(turns.values()) == [3] * 9 + [4]


def test_a_model_that_cannot_continue_a_state_computes_each_prompt_whole():
    with watched("mamba", 1) as (batch, passes):
        (prompt,) = next_turns(batch, PROMPTS[:1], plain := build("mamba"))
        passes.clear()
        next_turns(batch, [prompt], plain)
        assert passes[0] == len(prompt)


def test_the_oldest_prefix_goes_first_and_a_shared_piece_counts_once():
    prefixes, prompt = Prefixes(limit=10), Prefix().extended([1, 2, 3, 4])
    for ids in ([5, 5], [6, 6], [7, 7]):
        prefixes.add(prompt.extended(ids))
    assert prefixes.tokens == 10 and prefixes.longest([1, 2, 3, 4, 5, 5, 9])[0].ids == [1, 2, 3, 4, 5, 5]
    prefixes.add(prompt.extended([8]))
    assert prefixes.tokens == 9 and prefixes.longest([1, 2, 3, 4, 5, 5, 9])[0].ids == [1, 2, 3, 4]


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
