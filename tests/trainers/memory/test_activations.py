"""The counted activations beside those that a real pass keeps."""

from dataclasses import replace

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from conf.schema import Lora
from data.batching.batches import make_batch
from data.examples import Example, Response
from tests.trainers.architectures import build
from tests.trainers.fast_paths import install
from tests.trainers.scoring.test_captured import stand_in_for_a_gpu
from tests.trainers.scoring.test_fast_paths import packed
from trainers.memory.activations import Pass
from trainers.memory.checkpointing import Checkpointing
from trainers.memory.lengths import Lengths
from trainers.memory.shapes import ModelShape
from trainers.models.adapters import add_adapter, unwrap_peft
from trainers.models.structure import blocks
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer

PROMPT, COMPLETION, PAIRS = 64, 64, 2
WIDE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32}
EXPERTS = WIDE | {"moe_intermediate_size": 96}
DELTA = WIDE | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
MAMBA = WIDE | {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 32}
CASES = {
    "llama": WIDE,
    "qwen3": WIDE,
    "gpt2": {"n_embd": 128},
    "gpt_neox": {"hidden_size": 128, "intermediate_size": 512},
    "gemma2": WIDE | {"sliding_window": 512},
    "gemma3_text": WIDE | {"sliding_window": 512},
    "mixtral": WIDE,
    "qwen3_moe": EXPERTS,
    "gpt_oss": WIDE | {"sliding_window": 512},
    "qwen3_5_text": DELTA | {"head_dim": 16},
    "lfm2": WIDE,
    "bamba": MAMBA,
    "mamba": {"hidden_size": 128, "state_size": 16},
}


def kept_and_counted(family, rank=0, layout="packed", precision=torch.float32):
    model = build(family, **CASES[family]).to(precision if rank else torch.float32)
    model.set_attn_implementation("eager" if family in ("gemma2", "gpt_oss", "mamba") else "sdpa")
    model = unwrap_peft(add_adapter(model, Lora(rank=rank))) if rank else model
    speed_up_layers(model, torch.device("cpu"), precision)
    choose_packing(scorer := Scorer(model, precision), layout, 256)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    storages, hooks = {}, saved_tensors_hooks(lambda tensor: keep(tensor), lambda tensor: tensor)

    def keep(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            storages[storage.data_ptr()] = storage
        return tensor.detach()

    model.enable_input_require_grads()  # so that the first block is like any other
    blocks(model)[0].register_forward_pre_hook(lambda *_: hooks.__enter__())
    blocks(model)[-1].register_forward_hook(lambda *_: hooks.__exit__())
    pairs = [Example([3 + at] * PROMPT, [Response([token] * COMPLETION) for token in (8, 9)]) for at in range(PAIRS)]
    scorer(make_batch(pairs, scorer.packed))
    shape = replace(ModelShape.of(model, precision, "cpu"), packed=scorer.packed)
    lengths = Lengths.alike(PROMPT, COMPLETION, 2, PAIRS)
    load = lengths.load(lengths.tokens(scorer.packed).sum(), scorer.packed)
    counted = Pass(shape, load, "cpu", Checkpointing(), casts_weights=shape.held > shape.precision)
    return sum(storage.nbytes() for storage in storages.values()), sum(map(counted.kept, shape.blocks)), counted.least()


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", CASES)
def test_the_count_is_near_what_autograd_keeps_and_the_floor_is_below_it(family, rank):
    kept, counted, least = kept_and_counted(family, rank)
    assert counted == pytest.approx(kept, rel=0.15) and 0 < least < kept


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("prompt", "completion", "count"), [(128, 128, 2), (20, 6, 2), (60, 4, 8)])
def test_a_gpus_delta_net_is_counted_with_the_padding_of_its_chunks(prompt, completion, count, fused, monkeypatch):
    stand_in_for_a_gpu(monkeypatch)
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 1}
    scorer = packed(build("qwen3_5_text", **sizes, linear_num_value_heads=1), torch.bfloat16)
    install(scorer, "The fused {}", *["The fused state passing"] * fused)
    mixer, storages = blocks(scorer.model)[0].linear_attn, {}
    hooks = saved_tensors_hooks(lambda t: storages.setdefault(t.untyped_storage().data_ptr(), t.detach()), lambda t: t)
    mixer.register_forward_pre_hook(lambda *_: hooks.__enter__())
    mixer.register_forward_hook(lambda *_: hooks.__exit__())
    rows = [Example([3 + at] * prompt, [Response([20 + n] * completion) for n in range(count)]) for at in range(8)]
    scorer(make_batch(rows, packed=True, whole=True))
    shape = replace(ModelShape.of(scorer.model, torch.bfloat16, "cuda"), packed=True)
    load = Lengths.alike(prompt, completion, count, 8).average(8, packed=True)
    counted = Pass(shape, load, "cuda", Checkpointing(), False, before_ampere=not fused)._mixer(shape.blocks[0])
    assert counted == pytest.approx(sum(t.untyped_storage().nbytes() for t in storages.values()), rel=0.15)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_also_in_the_padded_layout(family):
    kept, counted, _ = kept_and_counted(family, layout="padded")
    assert counted == pytest.approx(kept, rel=0.15)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_text"])
def test_also_in_bf16(family, rank):
    kept, counted, _ = kept_and_counted(family, rank, precision=torch.bfloat16)
    assert counted == pytest.approx(kept, rel=0.15)
