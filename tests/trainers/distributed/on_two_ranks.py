"""Fused layers under DDP and FSDP, the order of FSDP's gathers, and its model for sampling. It writes results.json."""

import gc
import json
import sys
import weakref
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from conf.schema import Sampling
from data.batching.batches import packed_batch
from tests.support import configure
from tests.trainers.architectures import build
from tests.trainers.fast_paths import fuse_layers
from tests.trainers.patches.test_fusing import in_bf16, made
from tests.trainers.scoring.test_scoring import examples
from trainers.distributed.ranks import join_ranks
from trainers.distributed.sharding import full_tensor, scatter_into, shard
from trainers.kernels import compiling
from trainers.memory.checkpointing import checkpoint_blocks
from trainers.models.builder import BUILD_VERSION
from trainers.models.roles import policy_files
from trainers.models.structure import blocks
from trainers.models.vocabulary import Vocabulary
from trainers.sampling.engine import SamplingEngine
from trainers.scoring.executor import Executor
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer


def executor_of(model, source, sharded):
    ranks = join_ranks()
    speed_up_layers(model, ranks.device, torch.bfloat16)
    scorer = Scorer(model, torch.bfloat16)
    if sharded:
        shard(scorer, blocks(model), torch.bfloat16, ranks)
        scatter_into(model, source, ranks)
    choose_packing(scorer, "packed", 64)
    fuse_layers(scorer)
    return Executor(scorer, ranks, 20)


def backward(executor, rows):
    executor._replicate()
    executor.backward(executor.shard(rows, training=True), lambda micro, scores: scores.sum())


def worst_gradient(weights, sharded, checkpointed):
    """The largest relative difference from one process, and how often this rank's fused gate ran backward."""
    (model, source, alone), rows, steps = (made("qwen3", weights)[0] for _ in range(3)), examples() * 2, []
    compiling._variant = lambda step, signature: steps.append(step.__name__) or step
    executor = executor_of(model, source, sharded)
    if checkpointed:
        checkpoint_blocks(model)
    steps.clear()
    backward(executor, rows)
    gates = steps.count("_gate_to_inputs")
    in_bf16(alone)(packed_batch(examples())).sum().mul(2).backward()
    twins = zip(model.parameters(), alone.parameters(), strict=True)
    both = [(full_tensor(ours.grad), theirs.grad) for ours, theirs in twins if ours.requires_grad]
    return max(((a - b).norm() / b.norm()).item() for a, b in both), gates


def backward_order():
    """What is gathered, and when each block's work begins, in one backward pass."""
    model, source = (build("llama", num_hidden_layers=3) for _ in range(2))
    executor, events, gather = executor_of(model, source, sharded=True), [], _fsdp_param_group.foreach_all_gather
    names = {module: name.removeprefix("model.layers.") for name, module in model.named_modules()}

    def noted(parameters, *args):
        events.append(f"gather {names[parameters[0]._module_info.module].split('.')[0]}")
        return gather(parameters, *args)

    def note_backward(layer, inputs, output):
        events.clear()
        output.register_hook(lambda gradient: events.append(f"compute {names[layer].split('.')[0]}"))

    _fsdp_param_group.foreach_all_gather = noted
    for block in blocks(model):
        block.mlp.register_forward_hook(note_backward)
    backward(executor, examples()[:1])
    return events


def sampling_twin():
    """The types of the weights that a sharded policy samples with, and its samples beside an unsharded one's."""
    found = {}
    for parallel in ("fsdp", "ddp"):
        config = configure("model=tiny", "train.precision=bf16", f"parallel={parallel}")
        files = policy_files(config)
        tokenizer = files.tokenizer()
        vocabulary = Vocabulary(tokenizer, len(tokenizer), tokenizer.eos_token_id, files.stop_ids())
        policy = LoadedModel(config, files, vocabulary, join_ranks(), BUILD_VERSION)
        first = weakref.ref(policy.unsharded().model.get_input_embeddings().weight)
        gc.collect()
        keeps_weights, policy.builder.build = first() is not None, None  # a later draw builds nothing
        scorer = policy.unsharded()
        sampler = SamplingEngine(scorer, Sampling(max_new_tokens=4), [2], len(tokenizer))
        found[parallel] = {
            "keeps_weights": keeps_weights,
            "samples": [sample.ids for sample in sampler.sample([[5, 6, 7]], 4, [[0]])[0]],
            "bf16": [name for name, weight in scorer.model.named_parameters() if weight.dtype == torch.bfloat16],
            "matrices": [name for name, _ in scorer.model.named_parameters() if name.endswith("_proj.weight")],
        }
    return found


if __name__ == "__main__":
    results = {
        f"{weights} {'fsdp' if sharded else 'ddp'}": worst_gradient(weights, sharded, checkpointed)
        for weights, sharded, checkpointed in [
            *(("fp32", False, False), ("fp32", True, True), ("bf16", True, False)),
            *(("lora", False, True), ("lora", True, False)),
        ]
    }
    results["sampling"] = sampling_twin()
    results["order"] = backward_order()
    if join_ranks().main:
        Path("results.json").write_text(json.dumps(results))
