import weakref

import pytest
import torch

from conf.schema import Lora
from data.batching.batches import packed_batch
from tests.trainers.architectures import build
from tests.trainers.fast_paths import trim_last_block
from tests.trainers.scoring.test_fast_paths import packed
from tests.trainers.scoring.test_scoring import assert_equals_plain_pass, examples, plain_scores
from trainers.memory.checkpointing import Checkpointing, checkpoint_blocks
from trainers.models.adapters import add_adapter, unwrap_peft
from trainers.models.structure import blocks, feed_forward

EVERYTHING = Checkpointing(blocks=True, tile=5, offload=True)


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3_moe", "gpt_oss", "llama4_text", "qwen3_5_text"])
def test_tiles_and_offloading_give_the_scores_and_gradients_of_a_plain_pass(family, layout):
    sizes = []

    def prepare(model):
        layer = feed_forward(blocks(model)[0])
        forward = layer.forward
        layer.forward = lambda hidden: sizes.append(hidden.shape[:-1].numel()) or forward(hidden)
        checkpoint_blocks(model).setting = EVERYTHING

    assert_equals_plain_pass(build(family), layout, layout, prepare)
    assert max(sizes) == 5


def test_they_do_so_for_adapters_and_beside_a_trimmed_last_block():
    model = unwrap_peft(add_adapter(build("llama"), Lora(rank=2)))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained:
        torch.nn.init.normal_(weight, std=0.1)
    expected = plain_scores(model, examples())
    gradients = torch.autograd.grad(expected.sum(), trained)
    trim_last_block(scorer := packed(model))
    checkpoint_blocks(model).setting = EVERYTHING
    scores = scorer(packed_batch(examples()))
    assert scorer.trims
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(torch.autograd.grad(scores.sum(), trained), gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("offload", [False, True])
def test_an_offloaded_input_leaves_its_device(offload):
    scorer, held = packed(build("llama")), []
    checkpoint_blocks(scorer.model).setting = Checkpointing(blocks=True, offload=offload)
    blocks(scorer.model)[1].register_forward_pre_hook(
        lambda _, args: held.append(weakref.ref(args[0].untyped_storage()))
    )
    scores = scorer(packed_batch(examples()))
    assert scores.requires_grad and (held[0]() is None) == offload
