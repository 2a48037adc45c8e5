"""Sharding and several ranks, through NCCL on one GPU."""

import os
import subprocess
import sys
import threading
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import filesystem

from data.batching.batches import packed_batch
from tests.gpu.support import GPU, assert_same_curves, needs_gpu, not_rehearsed, our_warnings
from tests.support import Result, plainly
from tests.trainers.architectures import build
from tests.trainers.fast_paths import ATTENTION_AND_HEAD, FUSED_LAYERS, install
from tests.trainers.scoring.test_captured import all_gradients
from tests.trainers.scoring.test_scoring import examples, plain_scores
from trainers.distributed import sharding
from trainers.distributed.ranks import join_ranks
from trainers.models.structure import blocks
from trainers.scoring.fast_paths import speed_up_layers
from trainers.scoring.probe import choose_packing
from trainers.scoring.scorer import Scorer
from trainers.training.checkpoints import Checkpoints
from trainers.training.writing import BackgroundWrite

pytestmark = needs_gpu


@not_rehearsed
def test_fsdp_on_one_rank_of_nccl_gives_a_plain_passs_scores_and_gradients(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    ranks, source, device = join_ranks(), build("llama"), torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    try:
        speed_up_layers(model := deepcopy(source).to("meta"), device, torch.bfloat16)
        sharding.shard(scorer := Scorer(model, torch.bfloat16), blocks(model), torch.bfloat16, ranks)
        sharding.scatter_into(model, source, ranks)
        choose_packing(scorer, "packed", 64)
        install(scorer, *FUSED_LAYERS, *ATTENTION_AND_HEAD)
        for rows in (examples()[:1], examples()[1:]):
            scorer(packed_batch(rows).to(GPU)).sum().backward()
        ours = torch.cat([weight.grad.full_tensor().flatten().cpu() for weight in model.parameters()])
    finally:
        dist.destroy_process_group()
    plain_scores(source, examples()).sum().backward()
    assert (ours - all_gradients(source)).norm() < 0.02 * ours.norm() and our_warnings(caplog) == []


@not_rehearsed
@pytest.mark.parametrize(("parallel", "ranks"), [("ddp", 2), ("fsdp", 2), ("hsdp", 4)])
def test_ranks_of_nccl_follow_one_process_and_ddp_has_graphs(parallel, ranks, run, pairs, tmp_path):
    usual = ["model=tiny", "data=local", f"data.path={pairs}", "data.eval_fraction=0", "train.show_replies=0"]
    usual += ["train.batch_size=8", "train.lr=1e-4", "train.micro_tokens=16"]
    line = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    line += [f"--nproc-per-node={ranks}", Path(__file__).with_name("on_one_gpu.py"), *plainly(usual)]
    line += ["train.precision=fp16", f"parallel={parallel}", "train.save_every=1", "run_dir=ranks", "cache_dir=cache"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONFAULTHANDLER": "1"}
    done = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0 and "is not used" not in done.stdout + done.stderr, done.stderr[-5000:]
    assert_same_curves(Result(tmp_path / "ranks"), run(*usual, "train.layout=padded"), rel=5e-3)
    assert (tmp_path / "captured").exists() == (parallel == "ddp")


@not_rehearsed
def test_a_sharded_checkpoint_is_written_while_the_weights_change_and_a_graph_is_captured(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    ranks, source, device = join_ranks(), build("llama"), torch.device("cuda", 0)
    capturing, write = threading.Event(), filesystem._write_item
    monkeypatch.setattr(filesystem, "_write_item", lambda *given: capturing.wait(30) and write(*given))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    try:
        model, checkpoints = deepcopy(source).to("meta"), Checkpoints(tmp_path, ranks, keep=1)
        sharding.shard(Scorer(model, torch.bfloat16), blocks(model), torch.bfloat16, ranks)
        sharding.scatter_into(model, source, ranks)
        checkpoints.save("step-1", model, None, {}, background := BackgroundWrite(ranks))
        for weight in model.parameters():
            weight.detach().zero_()
        counter = torch.zeros(1, device=device)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            capturing.set()
            background.wait()
            counter += 1
        graph.replay()
        checkpoints.latest().load(model)
        found = [weight.full_tensor().cpu() for weight in model.parameters()]
    finally:
        dist.destroy_process_group()
    assert counter.item() == 1 and all(map(torch.equal, found, source.parameters()))
