"""The collectives of a sharded micro-batch in bf16, counted on a fake process group of 8 ranks."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from data.errors import UserError
from pipeline.job import _joined
from tests.support import configure
from tests.trainers.architectures import build
from tests.trainers.scoring.test_scoring import examples
from trainers.distributed import sharding
from trainers.distributed.ranks import Ranks
from trainers.models.structure import blocks
from trainers.scoring.scorer import Scorer

LAYERS = 6
NAMES = {"_allgather_base_": "gather", "_reduce_scatter_base_": "scatter", "allreduce_": "reduce"}


class Collectives(TorchDispatchMode):
    """Counts them by their kind and their group's ranks."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(part for part in arguments if isinstance(part, torch.ScriptObject)))
            self.counts[NAMES[operation._opname], *dist.get_process_group_ranks(group)] += 1
        return operation(*arguments, **(options or {}))


@pytest.fixture
def sharded(monkeypatch):
    """Shards a Qwen3, which has four norms in each block, as rank 5 of 8 would."""
    monkeypatch.setattr(Ranks, "gather", lambda self, item: [item] * self.size)
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)

    def make(parallel, per_node):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(per_node))
        scorer = Scorer(build("qwen3", num_hidden_layers=LAYERS, layer_types=None).to("meta"), torch.bfloat16)
        sharding.shard(scorer, blocks(scorer.model), torch.bfloat16, Ranks(None, 5, 8, torch.device("cpu")), parallel)
        return scorer

    yield make
    sharding._mesh_of_nodes.cache_clear()
    dist.destroy_process_group()


def counted(scorer):
    with Collectives() as collectives:
        scorer(scorer.batch_of(examples())).sum().backward()
    return collectives.counts


@pytest.mark.parametrize(("parallel", "per_node"), [("fsdp", 4), ("hsdp", 8)])
def test_a_micro_batch_takes_three_collectives_for_each_block_and_two_for_all_else(sharded, parallel, per_node):
    scorer, types = sharded(parallel, per_node), set()
    attention = blocks(scorer.model)[2].self_attn
    attention.register_forward_hook(lambda own, *_: types.add((own.q_norm.weight.dtype, own.q_proj.weight.dtype)))
    assert counted(scorer) == {("gather", *range(8)): 2 * LAYERS + 1, ("scatter", *range(8)): LAYERS + 1}
    assert types == {(torch.float32, torch.bfloat16)}
    assert all(weight.grad.placements[0].is_shard(0) for weight in scorer.parameters())


def test_hsdp_gathers_within_a_node_and_sends_only_gradients_across_nodes_when_asked(sharded):
    scorer = sharded("hsdp", 4)
    within = {("gather", 4, 5, 6, 7): 2 * LAYERS + 1, ("scatter", 4, 5, 6, 7): LAYERS + 1}
    sharding.reduce_across_nodes(scorer, False)
    assert counted(scorer) == within
    sharding.reduce_across_nodes(scorer, True)
    assert counted(scorer) == within | {("reduce", 1, 5): LAYERS + 1}
    assert all(4 * weight.to_local().numel() == weight.numel() for weight in blocks(scorer.model)[0].parameters())


def test_hsdp_on_unequal_nodes_is_refused_before_the_job_begins(monkeypatch):
    monkeypatch.setattr(Ranks, "gather", lambda self, item: [2, 2, 1] if isinstance(item, int) else [item])
    with pytest.raises(UserError, match=r"one has 1 and another 2\. .* parallel=fsdp"):
        _joined([configure("parallel=hsdp")]).__enter__()
    with _joined([configure("parallel=fsdp")]) as ranks:
        assert ranks.main
