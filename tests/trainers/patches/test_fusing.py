"""The GPU's fused layers, on a CPU. Their functions run as written, unless a test says that they are compiled."""

import functools
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from conf.schema import Lora
from data.batching.batches import make_batch, packed_batch
from data.examples import Example, Response
from tests.tiny import saved
from tests.trainers.architectures import MULTIMODAL, PACKABLE, build
from tests.trainers.fast_paths import fresh_compiler, fuse_layers, trim_last_block
from tests.trainers.scoring.test_scoring import examples, plain_scores
from trainers.kernels import compiling, fused, rotary
from trainers.memory.checkpointing import Checkpointing, checkpoint_blocks
from trainers.models import adapters
from trainers.models.files import ModelFiles
from trainers.models.quantized_linear import QuantizedLinear, make_plain
from trainers.patches.fusing import fused_forward
from trainers.patches.upcasting import upcast_layers
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

CPU, BF16 = torch.device("cpu"), torch.bfloat16


@pytest.fixture(autouse=True)
def steps_run(monkeypatch):
    """The names of the functions that a GPU would have compiled, as they run."""
    names = []
    monkeypatch.setattr(compiling, "_variant", lambda step, signature: names.append(step.__name__) or step)
    monkeypatch.setattr(rotary, "FUSED", set())
    return names


def with_adapters(model):
    """They are not zero, as new ones are."""
    model = adapters.unwrap_peft(adapters.add_adapter(model, Lora(rank=4, alpha=6))).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data = torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel())) / 10
    return model


def made(family, weights="fp32"):
    """A model whose weights bf16 holds exactly, and its twin in fp32."""

    def one(dtype):
        # With both of its two experts chosen, no rounding can send a token to another.
        both = {"num_local_experts": 2, "num_experts_per_tok": 2} if family in ("phimoe", "llama4_text") else {}
        model = build(family, **both)
        for weight in model.parameters():
            weight.data = weight.data.bfloat16().to(dtype)
        return with_adapters(model) if weights == "lora" else model

    return one(torch.float32 if weights == "fp32" else BF16), one(torch.float32)


def in_bf16(model, layout="packed", fuse=True):
    speed_up_layers(model, CPU, BF16)
    choose_packing(scorer := Scorer(model, BF16), layout, 64)
    upcast_layers(model)  # as a run's check of bf16 does
    if scorer.packed:
        trim_last_block(scorer)
    if fuse:
        fuse_layers(scorer)
    return scorer


def trained(model, score):
    """Scores, and the gradients of two micro-batches added up."""
    scores = [score(rows) for rows in (examples()[:1], examples()[1:])]
    for part in scores:
        (part * torch.linspace(-1, 2, len(part))).sum().backward()
    return [torch.cat(scores).detach(), *(w.grad.float() for w in model.parameters() if w.grad is not None)]


def errors(scorer, plain):
    """Of the scores and of each gradient, relative to those of a plain pass in fp32."""
    plain.zero_grad()
    found = trained(scorer.model, lambda rows: scorer(make_batch(rows, scorer.packed).to(scorer.model.device)))
    expected = trained(plain, lambda rows: plain_scores(plain, rows))
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)])


@functools.cache
def unfused_errors(family, weights):
    model, plain = made(family, weights)
    with patch.object(rotary, "FUSED", set()):
        return errors(in_bf16(model, fuse=False), plain)


def assert_near_plain_pass(scorer, plain, family="qwen3", weights="fp32"):
    """No further from it than bf16 is without the fused layers, give or take the luck of rounding."""
    found, usual = errors(scorer, plain), unfused_errors(family, weights)
    assert found[0] < 2e-3 and found.median() < 1.5 * usual.median() and found.max() < 2 * usual.max()


@pytest.mark.parametrize(
    ("family", "weights", "layout"),
    [
        ("llama", "fp32", "packed"),
        ("qwen2", "fp32", "padded"),
        ("qwen2", "lora", "packed"),
        ("qwen3", "fp32", "packed"),
        ("qwen3", "bf16", "packed"),
        ("gemma3_text", "fp32", "packed"),
        ("qwen3_5_text", "lora", "packed"),
    ],
)
def test_fused_layers_give_a_plain_passs_scores_and_gradients(family, weights, layout, steps_run, caplog):
    model, plain = made(family, weights)
    scorer = in_bf16(model, layout)
    steps_run.clear()
    assert_near_plain_pass(scorer, plain, family, weights)
    assert "The fused" not in caplog.text
    norms = sum("RMSNorm" in type(layer).__name__ for layer in model.modules())
    assert steps_run.count("_norm") + steps_run.count("_gated_norm") >= 2 * norms and "_gate_to_inputs" in steps_run
    assert ("_rotated" in steps_run) == scorer.packed


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["fp32", "lora"])
@pytest.mark.parametrize("family", [*PACKABLE, *MULTIMODAL])
def test_in_every_family_fusing_adds_little_to_the_error_of_bf16(family, weights, caplog):
    model, plain = made(family, weights)
    before, after = unfused_errors(family, weights), errors(in_bf16(model), plain)
    assert "The fused" not in caplog.text
    assert after[0] < 5e-3 and after.nanmedian() < 2 * before.nanmedian()


@pytest.mark.parametrize("weights", ["fp32", "lora"])
def test_fused_layers_can_be_checkpointed_and_tiled(weights):
    model, plain = made("qwen3", weights)
    scorer = in_bf16(model)
    checkpoint_blocks(model).setting = Checkpointing(blocks=True, tile=9)
    assert_near_plain_pass(scorer, plain, weights=weights)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_fused_layers_on_a_quantized_base_give_a_plain_passs_scores_and_gradients(kind, tmp_path, monkeypatch, caplog):
    files = ModelFiles(str(saved(build("qwen3").bfloat16(), tmp_path / "source")), "model.path")

    def one(plain=False):
        model = files.weights(BF16, quantized=kind)
        if plain:
            make_plain(model)
        return with_adapters(model.float() if plain else model)

    usual, scorer, bases = errors(in_bf16(one(), fuse=False), one(plain=True)), in_bf16(one()), set()
    adapted = fused.adapted
    monkeypatch.setattr(fused, "adapted", lambda hidden, base, *rest: bases.add(base) or adapted(hidden, base, *rest))
    found = errors(scorer, one(plain=True))
    assert len(found) == 1 + 2 * 14 and found[0] < 2e-3
    assert found.median() < 1.5 * usual.median() and found.max() < 2 * usual.max()
    assert len(bases) == 14 and all(isinstance(base, QuantizedLinear) for base in bases)
    assert "The fused" not in caplog.text
    checkpoint_blocks(scorer.model).setting = Checkpointing(blocks=True, tile=9)
    scorer.zero_grad()
    assert errors(scorer, one(plain=True)).max() < 2 * usual.max()


def assert_same_function(ours, theirs, *shapes):
    """In fp32, where a wrong term cannot hide in the rounding."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    found, expected = ours(*inputs), theirs(*inputs)
    upstream = [torch.randn_like(part) for part in expected]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(outputs, inputs, upstream) for outputs in (found, expected)))


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_the_norm_and_its_gradients_are_pytorchs(offset):
    assert_same_function(
        lambda x, added, w: fused.AddAndNorm.apply(x, added, w, offset, 0.3, torch.float32),
        lambda x, added, w: (torch.nn.functional.rms_norm(x + added, (6,), w + offset, 0.3), x + added),
        *((2, 5, 6), (2, 5, 6), (6,)),
    )


@pytest.mark.parametrize("activation", [torch.nn.SiLU(), torch.nn.GELU("tanh")], ids=str)
def test_the_gate_and_its_gradients_are_pytorchs(activation):
    is_silu = isinstance(activation, torch.nn.SiLU)
    assert_same_function(
        lambda gate, up: [fused.Gate.apply(gate, up, is_silu)], lambda gate, up: [activation(gate) * up], (5, 6), (5, 6)
    )


def doubled(function, at=None):
    def wrong(*args):
        result = function(*args)
        return 2 * result if at is None else [2 * part if place == at else part for place, part in enumerate(result)]

    return wrong


def never_added_to(weight, *factors, right=fused.weight_gradient):
    return right(weight, *factors) if weight.grad is None else None


@pytest.mark.parametrize(
    ("home", "name", "wrong", "weights", "refused"),
    [
        (fused, "_norm_to_weight", doubled(fused._norm_to_weight), "fp32", "Qwen3RMSNorm"),
        (fused, "_gate_to_inputs", doubled(fused._gate_to_inputs, 1), "fp32", "Qwen3MLP"),
        (fused, "weight_gradient", never_added_to, "fp32", "Linear"),
        (fused, "weight_gradient", never_added_to, "lora", "LoRA layer"),
        (
            rotary,
            "_rotated",
            lambda *args, right=rotary._rotated: right(*args[:4], False, BF16),
            "fp32",
            "rotary embedding",
        ),
        (compiling, "_variant", None, "fp32", "Qwen3RMSNorm"),  # as when there is no compiler
    ],
)
def test_a_fused_layer_that_is_wrong_or_fails_is_not_used(home, name, wrong, weights, refused, monkeypatch, caplog):
    monkeypatch.setattr(home, name, wrong)
    model, plain = made("qwen3", weights)
    assert_near_plain_pass(in_bf16(model), plain, weights=weights)
    assert f"The fused {refused} is not used" in caplog.text


def test_a_block_that_only_has_the_name_of_a_known_one_stays_as_it_is(caplog):
    model, plain = made("llama")
    usual = type(model.model.layers[0])
    scaled = type(usual.__name__, (usual,), {"forward": lambda *args, **options: 0.9 * usual.forward(*args, **options)})
    model.model.layers[1].__class__ = plain.model.layers[1].__class__ = scaled
    assert_near_plain_pass(in_bf16(model), plain, "llama")
    assert caplog.text.count("is not used") == 1 and "The fused LlamaDecoderLayer" in caplog.text


def test_dora_is_left_to_peft():
    model = get_peft_model(build("llama"), LoraConfig(target_modules=["q_proj"], use_dora=True)).get_base_model()
    assert fused_forward(model.model.layers[0].self_attn.q_proj, downcasts=True) is None


def test_outside_autocast_a_fused_model_computes_in_fp32():
    model, plain = made("qwen3")
    (scorer := in_bf16(model)).precision = torch.float32
    assert errors(scorer, plain).max() < 1e-4


def test_peft_does_not_upcast_an_adapters_input(monkeypatch):
    monkeypatch.setattr("trainers.kernels.linear.has_bf16", lambda: True)  # otherwise every product upcasts

    class Upcasts(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += (kwargs or {}).get("dtype") == torch.float32
            return function(*args, **kwargs or {})

    def upcasts(model):
        hidden = torch.ones(3, 32, dtype=BF16)
        with torch.autocast("cpu", BF16), Upcasts() as seen:
            model.model.layers[0].self_attn.q_proj(hidden)
        return seen.count

    model, _ = made("llama", "lora")
    assert upcasts(model) == 1
    speed_up_layers(model, CPU, BF16)
    assert upcasts(model) == 0


@pytest.mark.parametrize("backend", ["traced", pytest.param("inductor", marks=pytest.mark.slow)])
def test_all_is_compiled_as_the_model_loads_and_serves_any_batch(backend, monkeypatch, caplog):
    graphs = fresh_compiler(monkeypatch, runs_as_traced=backend == "traced")
    model, plain = made("qwen3")
    scorer, at_load = in_bf16(model), len(graphs)
    assert "is not used" not in caplog.text and at_load
    assert_near_plain_pass(scorer, plain)
    checkpoint_blocks(model)
    for rows in (examples(), [Example([0], [Response([0])])]):
        scorer(packed_batch(rows)).sum().backward()
        with torch.no_grad(), scorer.autocast(keep_casts=True):
            scorer(packed_batch(rows))
    assert len(graphs) == at_load


def test_a_function_is_compiled_again_for_a_length_that_its_first_trace_does_not_cover(monkeypatch):
    graphs = fresh_compiler(monkeypatch, runs_as_traced=True)
    step = compiling.compiled(lambda rows: rows + 1 if rows.shape[0] < 10 else rows + 2)
    assert [step(torch.zeros(length, 3))[0, 0] for length in (4, 9, 1, 10, 5, 50)] == [1, 1, 1, 2, 1, 2]
    assert len(graphs) == 2
