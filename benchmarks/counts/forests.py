"""A default batch of real pairs, and its operations beside those of stock transformers.

Examples of one length that share nothing would hide any work that is done for each segment of a forest.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from benchmarks import rows, synthetic
from benchmarks.counts.fake_gpu import FakeGpu, place
from benchmarks.counts.steps import alone, load
from conf.schema import Train
from data.batching.batches import PaddedBatch, padded_batch
from data.examples import Example
from trainers.models.files import ModelFiles
from trainers.scoring.executor import Executor, Shard

BATCH_SIZE = Train().batch_size
_MAX_LENGTH = 1024
WHOLE = 1 << 20  # a budget of tokens under which a batch is one micro-batch


def hh_files() -> list[Path]:
    folder = os.environ.get("PREFTUNE_TEST_DATA")
    return sorted(Path(folder).glob("data/Anthropic/hh-rlhf/*/train.jsonl.gz")) if folder else []


def draw_batches(files: Sequence[Path], tokenizer: str, count: int) -> list[list[Example]]:
    """The files' first batches. Without files, the pairs are made up."""
    with TemporaryDirectory() as scratch:
        files = files or [synthetic.write_pairs(Path(scratch) / "pairs.jsonl", 12 * count * BATCH_SIZE)]
        drawn = rows.draw_pairs(
            files, count * BATCH_SIZE, ModelFiles(tokenizer, "--tokenizer").tokenizer(), _MAX_LENGTH
        )
    return [drawn.examples[at * BATCH_SIZE :][:BATCH_SIZE] for at in range(count)]


def _loss(scores: Tensor) -> Tensor:
    """Both sides have this one: DPO's, without a reference."""
    return -nn.functional.logsigmoid(scores[::2] - scores[1::2]).sum()


def our_pass(executor: Executor, shard: Shard) -> None:
    executor.backward(shard, lambda micro, scores: _loss(scores))


def stock_pass(model: PreTrainedModel, batch: PaddedBatch) -> None:
    """The same forward and backward pass on padded rows, with none of preftune's layers."""
    with torch.autocast(batch.input_ids.device.type, torch.bfloat16):
        logits = model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, use_cache=False).logits
    losses = nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1).float(), batch.input_ids[:, 1:].flatten(), reduction="none"
    )
    _loss(-(losses.view(len(logits), -1) * batch.attention_mask[:, 1:]).sum(1)).backward()


def our_operations(gpu: FakeGpu, model: PreTrainedModel, batches: Sequence[Sequence[Example]]) -> list[int]:
    """The operations of each batch's forward and backward pass, without CUDA graphs."""
    executor, counts = alone(load(model), WHOLE), []
    for examples in batches:
        shard = executor.shard(examples, training=True).built()
        model.zero_grad()
        gpu.restart()
        our_pass(executor, shard)
        counts.append(gpu.tally.operations.total())
    return counts


def stock_operations(gpu: FakeGpu, model: PreTrainedModel, examples: Sequence[Example]) -> int:
    place(model)
    batch = padded_batch(examples, whole=True).to(model.device)
    gpu.restart()
    stock_pass(model.eval(), batch)
    return gpu.tally.operations.total()
