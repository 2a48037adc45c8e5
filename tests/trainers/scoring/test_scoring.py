from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, RobertaConfig

from data.batching.batches import make_batch, packed_batch
from data.errors import UserError
from data.examples import Example, Response
from tests.support import plain_log_prob
from tests.trainers.architectures import MULTIMODAL, PACKABLE, UNPACKABLE, VOCABULARY, build
from tests.trainers.fast_paths import trim_last_block
from trainers.kernels import head
from trainers.memory.checkpointing import checkpoint_blocks
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer


def examples():
    generator = torch.Generator().manual_seed(1)

    def ids(count):
        return torch.randint(3, VOCABULARY, (count,), generator=generator).tolist()

    masked = Response(ids(7), [True, True, False, False, True, False, True])
    return [
        Example(ids(11), [Response(ids(9)), Response(ids(3)), Response(ids(1))]),
        Example(ids(1), [masked]),
        Example(ids(3), [Response(ids(2)), Response(ids(14))]),
    ]


@st.composite
def any_examples(draw):
    ids = st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=9)
    one = st.builds(Example, ids, st.lists(st.builds(Response, ids), min_size=1, max_size=3))
    return draw(st.lists(one, min_size=1, max_size=6))


def plain_scores(model, batch):
    return torch.stack([plain_log_prob(model, e.prompt, r.ids, r.mask) for e in batch for r in e.responses])


def gradients(model, scores):
    weights = torch.linspace(-1, 2, len(scores))
    return torch.autograd.grad((scores * weights).sum(), list(model.parameters()), materialize_grads=True)


def assert_equals_plain_pass(model, wanted, layout, prepare=lambda model: None):
    expected = plain_scores(model, examples())
    expected_gradients = gradients(model, expected)
    prepare(model)
    scorer = Scorer(model)
    choose_packing(scorer, wanted, 64)
    assert scorer.packed == (layout == "packed")
    scores = scorer(make_batch(examples(), scorer.packed))
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(gradients(model, scores), expected_gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("family", [*PACKABLE, *MULTIMODAL])
def test_scores_and_gradients_equal_a_plain_forward_pass(family, layout):
    assert_equals_plain_pass(build(family), layout, layout)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral", "gemma2", "gemma3_text"])
def test_the_test_models_windows_change_their_scores(family):
    narrow, wide = (plain_scores(build(family, sliding_window=size), examples()) for size in (5, 64))
    assert (narrow - wide).abs().max() > 0.01


@pytest.mark.parametrize("family", UNPACKABLE)
def test_a_model_that_cannot_be_packed_falls_back_and_is_right(family, caplog):
    assert_equals_plain_pass(build(family), "auto", "padded")
    assert "cannot use the packed layout" in caplog.text
    choose_packing(scorer := Scorer(model := build(family)), "auto", 64)
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("the head gave whole logits"))
    assert scorer(make_batch(examples(), packed=False)).isfinite().all()
    with pytest.raises(UserError, match=r"train\.layout=auto or padded"):
        choose_packing(Scorer(build(family)), "packed", 64)


def test_a_long_window_that_attention_does_not_ask_for_is_not_packed(caplog):
    model = build("llama")
    model.config.sliding_window = 40  # beyond the probe's reach
    choose_packing(scorer := Scorer(model), "auto", 64)
    assert not scorer.packed
    assert "window of 40" in caplog.text
    choose_packing(scorer, "auto", 40)
    assert scorer.packed


def test_a_kind_of_layer_that_is_not_known_is_not_packed(caplog):
    model = build("llama")
    model.config.layer_types = ["full_attention", "indexed_attention"]
    model.config.use_cache = False  # older releases of transformers have no cache for that kind
    assert_equals_plain_pass(model, "auto", "padded")
    assert "layers of the kind indexed_attention" in caplog.text


def test_a_layer_that_mixes_tokens_in_an_unknown_way_is_not_packed(caplog):
    model = build("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    assert_equals_plain_pass(model, "auto", "padded")
    assert "packed and padded scores differ" in caplog.text


def test_logits_that_the_model_changes_in_an_unknown_way_are_not_packed(caplog):
    model = build("llama")
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.05)
    assert_equals_plain_pass(model, "auto", "padded")
    assert "scores differ from its own" in caplog.text


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_5_text"])
def test_gradient_checkpointing_changes_nothing_but_runs_layers_twice(family):
    model, calls = build(family), []

    def prepare(model):
        checkpoint_blocks(model)
        mlp = next(module for name, module in model.named_modules() if name.endswith("0.mlp"))
        mlp.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))

    assert_equals_plain_pass(model, "packed", "packed", prepare)
    assert calls.count(True) == 2


@pytest.mark.parametrize("kept", [0, 80_000, 10**9])
@pytest.mark.parametrize("family", ["phi", "cohere", "gemma2"])
def test_the_head_is_right_whichever_tiles_it_keeps(family, kept, monkeypatch):
    monkeypatch.setattr(head, "CPU_TILE", 1)
    monkeypatch.setitem(head.KEPT, "cpu", kept)
    assert_equals_plain_pass(build(family), "packed", "packed")


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_bf16_scores_are_summed_in_fp32(layout):
    model = build("llama")
    long = [Example([5, 6], [Response(list(range(3, 603)))])]
    expected = plain_scores(model, long)
    scorer = Scorer(model, torch.bfloat16)
    choose_packing(scorer, layout, 1024)
    score = scorer(make_batch(long, scorer.packed))
    assert score.dtype == torch.float32
    assert 0 < abs(score - expected) < 1  # bf16 numbers of this size, about 4,000, lie 16 or 32 apart


PLAIN, PACKED = build("mistral"), Scorer(build("mistral"))
choose_packing(PACKED, "packed", 64)


@given(any_examples())
def test_a_score_does_not_depend_on_its_neighbours(batch):
    with torch.no_grad():
        torch.testing.assert_close(PACKED(packed_batch(batch)), plain_scores(PLAIN, batch), rtol=1e-5, atol=1e-5)


@st.composite
def any_forest(draw):
    """Examples of so few different tokens that they branch at every depth."""
    ids = st.lists(st.sampled_from([5, 5, 6, 7]), min_size=1, max_size=9)
    masked = ids.flatmap(
        lambda own: st.builds(Response, st.just(own), st.permutations([True, *(x > 5 for x in own[1:])]))
    )
    one = st.builds(Example, ids, st.lists(st.builds(Response, ids) | masked, min_size=1, max_size=3))
    return draw(st.lists(one, min_size=1, max_size=3))


@cache
def plain_and_fast(family):
    speed_up_layers(model := build(family), torch.device("cpu"))
    choose_packing(scorer := Scorer(model), "packed", 64)
    trim_last_block(scorer)
    return build(family), scorer


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gpt_oss", "llama4_text", "qwen3_5_text", "lfm2", "falcon_h1"])
@settings(max_examples=15)
@given(batch=any_forest())
def test_a_random_forest_has_a_plain_passs_scores_and_gradients(family, batch):
    plain, scorer = plain_and_fast(family)
    scores, expected = scorer(packed_batch(batch)), plain_scores(plain, batch)
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=1e-5)
    ours, theirs = (
        torch.cat([*map(torch.flatten, gradients(*side))]) for side in ((scorer.model, scores), (plain, expected))
    )
    assert (ours - theirs).norm() < 2e-5 * theirs.norm() + 1e-5


@pytest.mark.parametrize("layout", ["auto", "padded"])
def test_a_model_that_sees_later_tokens_is_refused(layout):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(RobertaConfig(vocab_size=VOCABULARY, initializer_range=0.2, **sizes))
    with pytest.raises(UserError, match="is not causal"):
        choose_packing(Scorer(model), layout, 64)
