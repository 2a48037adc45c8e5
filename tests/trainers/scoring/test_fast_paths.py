"""The fast paths against the plain ones, as far as a CPU can run them. tests/gpu has the rest."""

import inspect
from dataclasses import replace

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_5 import modeling_qwen3_5

from conf.schema import Config, Mode, Sampling
from data.batching.batches import packed_batch
from data.examples import Example, Response
from tests.trainers.architectures import build
from tests.trainers.fast_paths import (
    ATTENTION_AND_HEAD,
    fresh_compiler,
    install,
    kernel_as_documented,
    stand_in_for_attention,
    trim_last_block,
)
from tests.trainers.scoring.test_scoring import assert_equals_plain_pass, examples, gradients, plain_scores
from trainers.kernels import head, varlen
from trainers.kernels.attention import SegmentAttention
from trainers.patches import state_passing
from trainers.scoring import scorer_paths
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

CPU = torch.device("cpu")


def packed(model, precision=torch.float32):
    speed_up_layers(model, CPU)
    choose_packing(scorer := Scorer(model, precision), "packed", 64)
    return scorer


def test_a_layer_that_only_has_the_name_of_a_known_one_stays_as_it_is(caplog):
    class ShiftedRMSNorm(LlamaRMSNorm):
        def forward(self, hidden):
            return super().forward(hidden) + 0.01 * hidden

    model = build("llama")
    model.model.norm = ShiftedRMSNorm(32)
    assert_equals_plain_pass(model, "packed", "packed", lambda model: speed_up_layers(model, CPU))
    assert "The faster ShiftedRMSNorm is not used: it differs" in caplog.text


@pytest.fixture
def eager_head(monkeypatch):
    monkeypatch.setattr(scorer_paths, "fused_kernels", head.Kernels)


@pytest.mark.parametrize("family", ["gpt_neox", "qwen3"])  # the second has grouped keys, and a window in one layer
def test_variable_length_attention_gives_a_plain_passs_scores_and_gradients(family, monkeypatch, eager_head):
    stand_in_for_attention(monkeypatch)
    scorer = packed(model := build(family), torch.bfloat16)
    install(scorer, *ATTENTION_AND_HEAD)
    assert scorer.attention is varlen.VarlenAttention
    scores, expected = scorer(packed_batch(examples())), plain_scores(plain := build(family), examples())
    torch.testing.assert_close(scores, expected, rtol=2e-3, atol=0.02)
    ours, theirs = (
        torch.cat([part.flatten() for part in gradients(*side)]) for side in ((model, scores), (plain, expected))
    )
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize(
    ("kernel", "warning"),
    [
        (varlen.flash_kernel, "Error"),  # there is none for a CPU
        (lambda *args: kernel_as_documented(*args, last=False), "it differs"),
        (lambda *args: kernel_as_documented(*args[:4], replace(args[4], window=None)), "it differs"),
    ],
    ids=["missing", "aligned to the first key", "without windows"],
)
def test_a_kernel_that_fails_or_is_wrong_is_not_used(kernel, warning, monkeypatch, eager_head, caplog):
    stand_in_for_attention(monkeypatch, kernel)
    install(scorer := packed(build("mistral", sliding_window=500), torch.bfloat16), *ATTENTION_AND_HEAD)
    assert scorer.attention is SegmentAttention
    assert "Variable-length attention is not used" in caplog.text and warning in caplog.text


@pytest.fixture
def graphs(monkeypatch):
    return fresh_compiler(monkeypatch, runs_as_traced=True)


def test_the_fused_head_is_right_and_is_compiled_once_for_each_width_of_its_tiles(graphs, monkeypatch):
    monkeypatch.setattr(head, "CPU_TILE", 1)
    install(scorer := packed(model := build("gemma2")), *ATTENTION_AND_HEAD)
    assert scorer.kernels == head.fused_kernels() and len(graphs) == 2 * 2
    for rows in (examples(), examples()[1:], examples()[:1]):
        scores, expected = scorer(packed_batch(rows)), plain_scores(plain := build("gemma2"), rows)
        torch.testing.assert_close(scores, expected, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(gradients(model, scores), gradients(plain, expected), rtol=1e-4, atol=1e-4)
    assert len(graphs) == 2 * 2


def test_neither_autocast_nor_a_lone_token_compiles_the_fused_head_again(graphs, monkeypatch):
    monkeypatch.setattr(head, "row_multiple", lambda *_: 1)
    install(scorer := packed(build("llama"), torch.bfloat16), *ATTENTION_AND_HEAD)
    for rows in (examples(), [Example([0], [Response([0])])]):
        scorer(packed_batch(rows)).sum().backward()
        with torch.no_grad():
            scorer(packed_batch(rows))
    assert scorer.kernels == head.fused_kernels() and len(graphs) == 2


def test_a_fused_head_that_is_wrong_is_not_used(monkeypatch, caplog):
    wrong = head.Kernels(logsumexp=lambda raw, transform: raw.amax(1))
    monkeypatch.setattr(scorer_paths, "fused_kernels", lambda: wrong)
    install(scorer := packed(build("llama")), *ATTENTION_AND_HEAD)
    assert scorer.kernels == head.Kernels()
    assert "The fused head is not used: it differs" in caplog.text


@pytest.mark.parametrize(
    ("family", "passes_state"), [("qwen3_5_text", True), ("qwen3_next", True), ("lfm2", True), ("bamba", False)]
)
def test_with_state_passing_a_recurrent_layer_computes_each_token_once(family, passes_state):
    scorer, batch, seen = packed(build(family)), packed_batch(examples()), []
    (projection,) = (layer for name, layer in scorer.model.named_modules() if ".0." in name and "out_proj" in name)
    projection.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].shape[:-1].numel()))
    scorer(batch)
    assert (sum(seen) == batch.forest.size) == passes_state


def test_state_passing_that_is_wrong_falls_back_to_whole_rows(monkeypatch, caplog):
    monkeypatch.setattr(
        state_passing,
        "chunks_of",
        lambda forest, device: [replace(s, depth=0, path=s.path[s.depth :]) for s in forest.segments],
    )
    assert_equals_plain_pass(build("qwen3_5_text"), "packed", "packed", lambda model: speed_up_layers(model, CPU))
    assert "State passing in Qwen3_5GatedDeltaNet is not used: it differs" in caplog.text


def test_a_delta_rule_library_whose_backward_pass_raises_is_not_used(monkeypatch, caplog):
    plain = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)

    def library(*inputs, **options):
        output, state = plain(*inputs, **options)
        output.register_hook(lambda _: 1 / 0)
        return output, state

    library.__wrapped__ = plain
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", library)
    monkeypatch.setattr(scorer_paths, "find_spec", lambda name: True)
    install(scorer := Scorer(build("qwen3_5_text")), "flash-linear-attention")
    scorer(scorer.batch_of(examples())).sum().backward()
    assert "flash-linear-attention is not used: ZeroDivisionError" in caplog.text


def test_the_last_feed_forward_layer_sees_only_scored_places_unless_others_matter():
    trim_last_block(scorer := packed(build("gpt2")))
    seen = []
    scorer.model.transformer.h[-1].mlp.c_fc.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    scorer(packed_batch([Example([5, 6, 7, 8], [Response([9, 10]), Response([11, 12, 13])])]))
    assert seen == [4]
    scorer = packed(build("llama"))
    scorer.model.model.norm.register_forward_hook(lambda module, inputs, output: output + output.roll(1, 1))
    trim_last_block(scorer)
    assert not scorer.trims


@pytest.mark.parametrize("with_kl", [False, True])
def test_the_fused_entropy_and_kl_are_used_only_if_they_are_right(with_kl, graphs, monkeypatch, caplog):
    scorer = packed(build("gemma2"))
    right = head.with_fused_entropy(head.Kernels())
    wrong = replace(
        right, entropy_and_kl=lambda raw, transform, other: right.entropy_and_kl(1.1 * raw, transform, other)
    )
    config = Config(mode=Mode(name="grpo", kl="exact" if with_kl else "sampled"), sampling=Sampling(temperature=0.7))
    for kernels, expected in ((wrong, head.Kernels()), (right, right)):
        monkeypatch.setattr(scorer_paths, "with_fused_entropy", lambda _, kernels=kernels: kernels)
        install(scorer, "The fused entropy", config=config)
        assert scorer.kernels == expected
    assert len(graphs) == 1 + with_kl and caplog.text.count("The fused entropy is not used: it differs") == 1
